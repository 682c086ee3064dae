"""The forward pass of a BERT-style encoder.

A prompt comes whole, so no key or value outlives its layer and all layers share one cache.
"""

import dataclasses
from collections.abc import Sequence
from typing import Generic

import numpy as np

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.interface import Attention, KvCache, Tensor
from engine_core.backends.pages import KvPlace, Place
from engine_core.kv_cache.layout import CacheSpec, KvSpec
from engine_core.models.buffer import Buffer
from engine_core.models.encoder_spec import EncoderSpec
from engine_core.models.interface import Adapters, Extras, Pooler, VisionTower
from engine_core.models.settings import read_activation
from engine_core.models.weight_table import WeightTable
from engine_core.models.weights import Weights


class _Norm(Generic[Tensor]):
    def __init__(self, spec: EncoderSpec, module: str, weights: Weights[Tensor]) -> None:
        self._backend, self._epsilon = weights.backend, spec.layer_norm_eps
        self._gain = weights.vector(f"{module}.LayerNorm.weight", spec.hidden_size)
        self._bias = weights.vector(f"{module}.LayerNorm.bias", spec.hidden_size)

    def __call__(self, x: Tensor) -> None:
        self._backend.layer_norm(x, self._gain, self._bias, self._epsilon, out=x)


class _Layer(Generic[Tensor]):
    def __init__(self, spec: EncoderSpec, layer: str, weights: Weights[Tensor]) -> None:
        hidden, inner = spec.hidden_size, spec.intermediate_size
        qkv = [(f"{layer}.attention.self.{part}", hidden) for part in ("query", "key", "value")]
        self.qkv = weights.linear(qkv, hidden, bias=True)
        output = [(f"{layer}.attention.output.dense", hidden)]
        self.output = weights.linear(output, hidden, bias=True)
        self.attention_norm = _Norm(spec, f"{layer}.attention.output", weights)
        up, activation = [(f"{layer}.intermediate.dense", inner)], read_activation(spec.hidden_act)
        self.up = weights.linear(up, hidden, bias=True, activation=activation)
        self.down = weights.linear([(f"{layer}.output.dense", hidden)], inner, bias=True)
        self.mlp_norm = _Norm(spec, f"{layer}.output", weights)


class Encoder(Generic[Tensor]):
    weights_digest = ""
    weights: WeightTable | None = None
    pooler: Pooler[Tensor] | None = None
    adapters: Adapters | None = None
    tower: VisionTower[Tensor] | None = None

    def __init__(self, spec: EncoderSpec, weights: Weights[Tensor]) -> None:
        backend, hidden = weights.backend, spec.hidden_size
        self._spec, self._backend = spec, backend
        self._heads = spec.num_attention_heads, hidden // spec.num_attention_heads
        self.dtype, block_bytes = weights.dtype, backend.kv_block_bytes(*self._heads)
        self.caches: Sequence[CacheSpec] = [KvSpec(block_bytes, spec.num_attention_heads)]

        self._words = weights.vocabulary("embeddings.word_embeddings", spec.vocab_size, hidden)
        self._types, self._positions = (
            weights.exact(f"embeddings.{kind}_embeddings", rows, hidden).matrix
            for kind, rows in (
                ("token_type", spec.type_vocab_size),
                ("position", spec.max_position_embeddings),
            )
        )
        self._norm = _Norm(spec, "embeddings", weights)
        self._layers = [
            _Layer(spec, f"encoder.layer.{index}", weights)
            for index in range(spec.num_hidden_layers)
        ]
        self._cache: KvCache[Tensor] | None = None
        self._buffers = (
            Buffer(backend, hidden),
            Buffer(backend, 3 * hidden, self.dtype),
            Buffer(backend, hidden, self.dtype),
            Buffer(backend, spec.intermediate_size, self.dtype),
        )

    def reserve(self, places: Sequence[Place], max_model_len: int) -> None:
        [place] = places
        assert isinstance(place, KvPlace)
        self._cache = self._backend.new_kv_cache(place, *self._heads)

    def forward(self, batch: Batch, extras: Extras[Tensor] | None = None) -> Tensor:
        cache, adapted = self._cache, batch if self.adapters else None
        assert cache is not None, "reserve comes first"
        rows = len(batch.token_ids)
        hidden, qkv, attended, inner = (buffer.first(rows) for buffer in self._buffers)
        attention = Attention(self._heads[1] ** -0.5, causal=False)
        types = extras.token_type_ids if extras else None

        self._words.embed(batch, hidden)
        for table, ids in (
            (self._types, np.zeros(rows, np.int32) if types is None else types),
            (self._positions, self._position_ids(batch)),
        ):
            table.embed(dataclasses.replace(batch, token_ids=ids), hidden, accumulate=True)
        self._norm(hidden)
        for layer in self._layers:
            layer.qkv(hidden, qkv, adapted)
            cache.rope_and_store(batch, qkv, None)
            cache.attend(batch, qkv, attention, out=attended)
            layer.output(attended, hidden, adapted, accumulate=True)
            layer.attention_norm(hidden)
            layer.up(hidden, inner, adapted)
            layer.down(inner, hidden, adapted, accumulate=True)
            layer.mlp_norm(hidden)
        return hidden

    def logits(self, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        raise TypeError("An encoder gives no logits.")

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
