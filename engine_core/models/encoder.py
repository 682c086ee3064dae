"""The one encoder, which is driven by a spec. Each token attends in both directions.

A prompt comes whole, so no key or value outlives its layer and all layers share one cache.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

import numpy as np

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.interface import Attention, HostArray, KvCache, Rotation, Tensor
from engine_core.backends.pages import KvPlace, Place
from engine_core.kv_cache.layout import CacheSpec, KvSpec
from engine_core.models.buffer import Buffer
from engine_core.models.encoder_spec import EncoderSpec
from engine_core.models.interface import Extras, Model
from engine_core.models.pooling import LayerNorm, Norm
from engine_core.models.rope import Rope
from engine_core.models.weights import Slot, Weights

_NUM_BUCKETS = 32
_BUCKETS_REACH = 91  # the least distance in the last bucket


class _Activations(NamedTuple, Generic[Tensor]):
    hidden: Tensor
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    inner: Tensor


class _Layer(Generic[Tensor]):
    def __init__(
        self, spec: EncoderSpec, index: int, weights: Weights[Tensor], position_bias: Tensor | None
    ) -> None:
        hidden, inner, prefix = spec.hidden_size, spec.intermediate_size, spec.names.layer
        names = {role: prefix.format(index) + name for role, name in spec.names.modules.items()}
        qkv = [(names[role], hidden) for role in ("query", "key", "value")]
        self._qkv = weights.linear(qkv, hidden, bias=spec.attention_bias)
        self._output = weights.linear([(names["output"], hidden)], hidden, bias=spec.attention_bias)
        self._up = weights.linear(
            [(names["up"], 2 * inner if spec.gated_mlp else inner)],
            hidden,
            bias=spec.mlp_bias,
            gated=spec.gated_mlp,
            activation=spec.activation,
        )
        self._down = weights.linear([(names["down"], hidden)], inner, bias=spec.mlp_bias)
        self._attention = Attention(1 / math.sqrt(spec.head_dim), spec.windows[index], causal=False)
        self._position_bias = position_bias
        self._pre_norm = spec.pre_norm
        self._mlp_norm = _norm(spec, names["mlp_norm"], weights)
        self._attention_norm = None  # the first layer's input has just been normed
        if index or not spec.pre_norm:
            self._attention_norm = _norm(spec, names["attention_norm"], weights)

    def run(
        self,
        batch: Batch,
        adapted: Batch | None,
        cache: KvCache[Tensor],
        rotation: Rotation[Tensor] | None,
        x: _Activations[Tensor],
    ) -> None:
        self._qkv(self._before(self._attention_norm, x), x.qkv, adapted)
        cache.rope_and_store(batch, x.qkv, rotation)
        cache.attend(batch, x.qkv, self._attention, x.attended, position_bias=self._position_bias)
        self._output(x.attended, x.hidden, adapted, accumulate=True)
        self._after(self._attention_norm, x)
        self._up(self._before(self._mlp_norm, x), x.inner, adapted)
        self._down(x.inner, x.hidden, adapted, accumulate=True)
        self._after(self._mlp_norm, x)

    def _before(self, norm: LayerNorm[Tensor] | None, x: _Activations[Tensor]) -> Tensor:
        if not (norm and self._pre_norm):
            return x.hidden
        norm(x.hidden, x.normed)
        return x.normed

    def _after(self, norm: LayerNorm[Tensor] | None, x: _Activations[Tensor]) -> None:
        if norm and not self._pre_norm:
            norm(x.hidden, x.hidden)


class Encoder(Model[Tensor]):
    def __init__(self, spec: EncoderSpec, weights: Weights[Tensor]) -> None:
        backend, hidden, names = weights.backend, spec.hidden_size, spec.names
        self._spec, self._backend = spec, backend
        self._heads = spec.num_heads, spec.head_dim
        self.dtype, block_bytes = weights.dtype, backend.kv_block_bytes(*self._heads)
        self.caches: Sequence[CacheSpec] = [KvSpec(block_bytes, spec.num_heads)]

        self._words = weights.vocabulary(names.words, spec.vocab_size, hidden)
        self._types, self._positions = (
            weights.exact(module, rows, hidden).matrix if rows else None
            for module, rows in (
                (names.token_types, spec.num_token_types),
                (names.positions, spec.num_positions),
            )
        )
        self._embedding_norm = _norm(spec, names.embedding_norm, weights)
        bias = _position_bias(spec, weights) if spec.position_bias else None
        self._layers = [_Layer(spec, index, weights, bias) for index in range(spec.num_layers)]
        self._final_norm = _norm(spec, names.final_norm, weights) if spec.pre_norm else None
        self._cache: KvCache[Tensor] | None = None
        self._rotations: dict[Rope | None, Rotation[Tensor]] = {}
        self._buffers = (
            Buffer(backend, hidden),
            Buffer(backend, hidden if spec.pre_norm else 1, self.dtype),
            Buffer(backend, 3 * hidden, self.dtype),
            Buffer(backend, hidden, self.dtype),
            Buffer(backend, spec.intermediate_size, self.dtype),
        )

    def reserve(self, places: Sequence[Place], max_model_len: int) -> None:
        [place] = places
        assert isinstance(place, KvPlace)
        self._cache = self._backend.new_kv_cache(place, *self._heads)
        for rope in filter(None, set(self._spec.ropes)):
            table = self._backend.empty(max_model_len, rope.width)
            self._backend.write(table, rope.table(0, max_model_len))
            self._rotations[rope] = Rotation(table)

    def forward(self, batch: Batch, extras: Extras[Tensor] | None = None) -> Tensor:
        cache, adapted = self._cache, batch if self.adapters else None
        assert cache is not None, "reserve comes first"
        x = _Activations(*(buffer.first(len(batch.token_ids)) for buffer in self._buffers))
        self._embed(batch, extras.token_type_ids if extras else None, x.hidden)
        for layer, rope in zip(self._layers, self._spec.ropes, strict=True):
            layer.run(batch, adapted, cache, self._rotations.get(rope), x)
        if self._final_norm:
            self._final_norm(x.hidden, x.hidden)
        return x.hidden

    def logits(self, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        raise TypeError("An encoder gives no logits.")

    def _embed(self, batch: Batch, types: Ints | None, out: Tensor) -> None:
        self._words.embed(batch, out)
        for table, ids in (
            (self._types, np.zeros_like(batch.token_ids) if types is None else types),
            (self._positions, self._position_ids(batch)),
        ):
            if table:
                table.embed(dataclasses.replace(batch, token_ids=ids), out, accumulate=True)
        self._embedding_norm(out, out)

    def _position_ids(self, batch: Batch) -> Ints:
        """RoBERTa counts on from its padding token's id, and does not count that token."""
        if not self._spec.first_position:
            return batch.positions
        pad = self._spec.first_position - 1
        counts = batch.token_ids != pad
        totals = np.concatenate([[0], counts.cumsum()])
        before = totals[batch.row_starts[:-1]].repeat(np.diff(batch.row_starts))
        ids: Ints = ((totals[1:] - before) * counts + pad).astype(np.int32)
        return ids


def _norm(spec: EncoderSpec, module: str, weights: Weights[Tensor]) -> LayerNorm[Tensor]:
    return LayerNorm(Norm(module, spec.norm_epsilon, spec.norm_bias), spec.hidden_size, weights)


def _position_bias(spec: EncoderSpec, weights: Weights[Tensor]) -> Tensor:
    """A checkpoint has a row for each bucket of distances, and attention takes a column for each
    distance. So the columns are made again whenever the rows are written."""
    buckets = list(map(_bucket, range(-_BUCKETS_REACH, _BUCKETS_REACH + 1)))
    stored = np.zeros((_NUM_BUCKETS, spec.num_heads), np.float32)
    bias = weights.backend.empty(spec.num_heads, len(buckets))

    def write(first: int, rows: HostArray) -> None:
        stored[first : first + len(rows)] = rows
        weights.backend.write(bias, np.ascontiguousarray(stored[buckets].T))

    weights.slots[f"{spec.names.position_bias}.weight"] = Slot(stored.shape, write)
    return bias


def _bucket(offset: int) -> int:
    """Of a key that far after its query. Each direction has half of the buckets: one for each
    distance below 8, and then two for each doubling."""
    half, distance = _NUM_BUCKETS // 2, abs(offset)
    within = distance if distance < 8 else (distance**2).bit_length() + 1
    return min(within, half - 1) + (half if offset > 0 else 0)
