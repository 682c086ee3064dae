"""DeepSeek's attention, which caches one short latent for all heads and never expands it.

A head's key is a matrix times the latent, so the head's query is multiplied by that matrix's
transpose instead. The head attends to the latents themselves, and only its result is expanded.
Prefill and decode both take this form, so their bits agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from engine_core.backends.interface import (
    Attention,
    Feature,
    HostArray,
    KvCache,
    LowRank,
    MatrixShape,
    Rotation,
    Tensor,
)
from engine_core.backends.pages import KvPlace, Place
from engine_core.kv_cache.layout import KvSpec
from engine_core.models.formats import convert
from engine_core.models.layers.interface import Pass, Rotations, Scope
from engine_core.models.rope import Rope
from engine_core.models.weights import Slot, Target, in_whole_runs

_NORM_EPSILON = 1e-6  # of both latents, whatever the model's other norms have


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    heads: int
    query_latent: int | None  # the queries pass through so many values
    latent: int
    key_dim: int  # of the part of a head's key that is not rotated
    value_dim: int
    attention: Attention
    rope: Rope  # of the rest of a key, which all heads share
    bias: bool = False

    @property
    def query_width(self) -> int:
        return self.heads * (self.key_dim + self.rope.width)

    @property
    def cached_width(self) -> int:
        return self.latent + self.rope.width

    @property
    def features(self) -> set[Feature]:
        return {Feature.LATENT_ATTENTION, Feature.GATES}

    def num_weights(self, hidden_size: int, *, every_expert: bool) -> int:
        narrow = self.query_latent or 0
        outer = hidden_size * (narrow + self.cached_width + self.heads * self.value_dim)
        by_head = self.heads * self.latent * (self.key_dim + self.value_dim)
        return outer + (narrow or hidden_size) * self.query_width + by_head

    def build(self, scope: Scope[Tensor]) -> "LatentAttention[Tensor]":
        return LatentAttention(self, scope)


class LatentAttention(Generic[Tensor]):
    _cache: KvCache[Tensor]
    _rotation: Rotation[Tensor]

    def __init__(self, spec: LatentAttentionSpec, scope: Scope[Tensor]) -> None:
        self._spec, self._backend = spec, scope.backend
        hidden, buffer = scope.hidden_size, scope.buffers.add
        if narrow := spec.query_latent:
            self._query_down = scope.linear({"query_down": narrow}, hidden, bias=spec.bias)
            self._query_gain = scope.gain("query_latent_norm", narrow)
            self._query_latents = buffer("query_latents", narrow)
        role = "query_up" if narrow else "query"
        self._query = scope.linear({role: spec.query_width}, narrow or hidden)
        self._kv_down = scope.linear({"kv_down": spec.cached_width}, hidden, bias=spec.bias)
        self._latent_gain = scope.gain("latent_norm", spec.latent)
        self._kv_up = _KvUp(spec, scope)
        values = spec.heads * spec.value_dim
        self._output = scope.linear({"output": hidden}, values, bias=spec.bias)

        self._queries, self._values = buffer("queries", spec.query_width), buffer("mixed", values)
        self._qk = buffer("projected", (spec.heads + 1) * spec.cached_width)
        self._attended = buffer("latents", spec.heads * spec.latent)
        block_bytes = scope.backend.kv_block_bytes(1, spec.cached_width, latent=spec.latent)
        self.caches = [KvSpec(block_bytes, 1)]

    def reserve(self, places: Sequence[Place], rotations: Rotations[Tensor]) -> None:
        spec = self._spec
        self._rotation = rotations(spec.rope)
        [place] = places
        assert isinstance(place, KvPlace)
        self._cache = self._backend.new_kv_cache(place, 1, spec.cached_width, spec.latent)

    def store(self, step: Pass[Tensor], x: Tensor) -> bool:
        spec, backend, qk = self._spec, self._backend, step[self._qk]
        key = qk[:, -spec.cached_width :]
        self._kv_down(x, key, step.adapted)
        latent = key[:, : spec.latent]
        backend.rms_norm(latent, self._latent_gain, _NORM_EPSILON, latent)
        if spec.query_latent:
            self._query_down(x, step[self._query_latents], step.adapted)
            x = step[self._query_latents]
            backend.rms_norm(x, self._query_gain, _NORM_EPSILON, x)
        self._query(x, queries := step[self._queries], step.adapted)
        self._kv_up.keys.linear(queries, qk[:, : -spec.cached_width], adapted=step.adapted)
        self._cache.rope_and_store(step.batch, qk, self._rotation)
        return True

    def run(self, step: Pass[Tensor], x: Tensor, out: Tensor, *, accumulate: bool) -> None:
        attended, values = step[self._attended], step[self._values]
        self.store(step, x)
        self._cache.attend(step.batch, step[self._qk], self._spec.attention, attended)
        self._kv_up.values.linear(attended, values, adapted=step.adapted)
        self._output(values, out, step.adapted, accumulate=accumulate)


class _KvUp(Generic[Tensor]):
    """The module that would expand a latent, taken apart by head. The keys' half is transposed."""

    def __init__(self, spec: LatentAttentionSpec, scope: Scope[Tensor]) -> None:
        weights, new = scope.weights, scope.backend.new_head_matrices
        self._key_dim, self._each = spec.key_dim, spec.key_dim + spec.value_dim
        name, shape = scope.name("kv_up"), (spec.heads * self._each, spec.latent)
        keys = MatrixShape(spec.latent, spec.key_dim)
        values = MatrixShape(spec.value_dim, spec.latent)
        if weights.formats.has(f"{name}.keys"):  # GGUF holds the halves as they are used
            self.keys = weights.by_head(f"{name}.keys", spec.heads, keys)
            self.values = weights.by_head(f"{name}.values", spec.heads, values)
        else:
            self._format = str(weights.formats.of(name, "transposed"))
            self.keys, self.values = (new(spec.heads, h, self._format) for h in (keys, values))
            write = in_whole_runs(self._each, self._write)
            weights.slots[f"{name}.weight"] = Slot(shape, write, self._format)
        weights.targets[name] = Target(self, 0, *shape)

    def _write(self, head: int, rows: HostArray) -> None:
        rows = convert(rows, self._format)
        self.keys.matrices[head].write(0, rows[: self._key_dim].T)
        self.values.matrices[head].write(0, rows[self._key_dim :])

    def adapt(self, slot: int, updates: Sequence[LowRank]) -> None:
        for head, keys in enumerate(self.keys.matrices):
            first = head * self._each
            middle, end = first + self._key_dim, first + self._each
            keys.adapt(slot, [u._replace(down=u.up[first:middle].T, up=u.down.T) for u in updates])
            self.values.matrices[head].adapt(
                slot, [u._replace(up=u.up[middle:end]) for u in updates]
            )
