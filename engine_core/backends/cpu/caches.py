"""One layer's keys and values, or its recurrent state, for the C++ kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from engine_core.backends.batch import Batch, Floats
from engine_core.backends.cpu.launcher import Launcher
from engine_core.backends.cpu.matrices import ACTIVATIONS, FORMATS, CpuMatrix
from engine_core.backends.interface import (
    Activation,
    Attention,
    Decay,
    HeadNorm,
    IndexedShape,
    Matrix,
    NgramHashing,
    Rotation,
    StateShape,
)
from engine_core.backends.pages import KvPlace, StatePlace

if TYPE_CHECKING:
    from engine_core.backends.cpu._portable import _HeadNorm, _Recurrence, _Rotation


class CpuKvCache:
    def __init__(
        self,
        launcher: Launcher,
        place: KvPlace,
        kv_heads: int,
        head_dim: int,
        latent: int,
        dtype: str,
    ) -> None:
        self._launch, self._kernels = launcher.launch, launcher.kernels
        self._pages = (place, FORMATS[dtype], kv_heads, head_dim, latent)

    def rope_and_store(
        self,
        batch: Batch,
        qkv: Floats,
        rotation: Rotation[Floats] | None,
        norm: HeadNorm[Floats] | None = None,
    ) -> None:
        settings = _rotation(rotation), _norm(norm)
        self._launch(self._kernels.rope_and_store(self._pages, *settings, qkv), batch)

    def rope_queries(
        self,
        batch: Batch,
        queries: Floats,
        rotation: Rotation[Floats] | None,
        norm: HeadNorm[Floats] | None = None,
    ) -> None:
        settings = _rotation(rotation), _norm(norm)
        self._launch(self._kernels.rope_queries(self._pages, *settings, queries), batch)

    def attend(
        self,
        batch: Batch,
        qkv: Floats,
        attention: Attention,
        out: Floats,
        sinks: Floats | None = None,
        position_bias: Floats | None = None,
    ) -> None:
        scale, window, softcap, causal, sees_ahead = attention
        settings = (scale, window or 0, softcap or 0, causal, sees_ahead)
        operation = self._kernels.attend(self._pages, qkv, settings, sinks, position_bias, out)
        self._launch(operation, batch)


class CpuIndexedCache:
    def __init__(self, launcher: Launcher, place: KvPlace, shape: IndexedShape, dtype: str) -> None:
        self._launch, self._kernels = launcher.launch, launcher.kernels
        self._pages = (place, FORMATS[dtype], shape.kv_heads, shape.head_dim, 0), shape

    def rope_and_store(
        self,
        batch: Batch,
        qkv: Floats,
        index: Floats,
        rotation: Rotation[Floats],
        norm: HeadNorm[Floats],
        index_norm: HeadNorm[Floats],
    ) -> None:
        settings = _rotation(rotation), _norm(norm), _norm(index_norm)
        self._launch(self._kernels.store_indexed(self._pages, *settings, qkv, index), batch)

    def attend(self, batch: Batch, qkv: Floats, index: Floats, scale: float, out: Floats) -> None:
        self._launch(self._kernels.attend_indexed(self._pages, qkv, index, scale, out), batch)


def _rotation(rope: Rotation[Floats] | None) -> _Rotation | None:
    return (rope.table, rope.axes, rope.interleaved, rope.query_scales) if rope else None


def _norm(norm: HeadNorm[Floats] | None) -> _HeadNorm | None:
    return (norm.query_gain, norm.key_gain, norm.epsilon, norm.values) if norm else None


class CpuNgramCache:
    def __init__(self, launcher: Launcher, place: StatePlace, hashing: NgramHashing) -> None:
        self._launch, self._kernels = launcher.launch, launcher.kernels
        self._place, self._hashing = place, hashing

    def embed(self, batch: Batch, table: Matrix[Floats], out: Floats) -> None:
        assert isinstance(table, CpuMatrix)
        operation = self._kernels.embed_ngrams(self._place, self._hashing, table.packed, out)
        self._launch(operation, batch)


class CpuStateCache:
    def __init__(self, launcher: Launcher, places: Sequence[StatePlace], shape: StateShape) -> None:
        self._launch, self._kernels = launcher.launch, launcher.kernels
        self._tails, self._matrices, self._key_dim = places[0], places[-1], shape.key_dim

    def convolve(
        self,
        batch: Batch,
        x: Floats,
        weights: Floats,
        out: Floats,
        *,
        bias: Floats | None = None,
        activation: Activation | None = None,
    ) -> None:
        number = ACTIVATIONS[activation]
        self._launch(self._kernels.convolve(self._tails, x, weights, bias, number, out), batch)

    def delta_rule(
        self,
        batch: Batch,
        qkv: Floats,
        steps: Floats,
        strengths: Floats,
        decay: Decay[Floats],
        out: Floats,
    ) -> None:
        recurrence = self._recurrence(decay)
        self._launch(self._kernels.delta_rule(recurrence, qkv, steps, strengths, out), batch)

    def mamba2(
        self,
        batch: Batch,
        xbc: Floats,
        steps: Floats,
        decay: Decay[Floats],
        skip: Floats,
        out: Floats,
    ) -> None:
        self._launch(self._kernels.mamba2(self._recurrence(decay), xbc, steps, skip, out), batch)

    def _recurrence(self, decay: Decay[Floats]) -> _Recurrence:
        return self._matrices, self._key_dim, decay.log_rate, decay.step_bias, decay.step_limits
