"""Attention over a cache of keys and values, which is the layer's own or an earlier layer's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np

from engine_core.backends.interface import Attention, Feature, HeadNorm, KvCache, Rotation, Tensor
from engine_core.backends.pages import KvPlace, Place
from engine_core.kv_cache.layout import KvSpec
from engine_core.models.layers.interface import Mixer, Pass, Rotations, Scope, needed
from engine_core.models.rope import Rope
from engine_core.models.weights import Linear, deinterleaved


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    attention: Attention
    rope: Rope | None
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False  # of each head of the queries and keys
    value_norms: bool = False  # and of the values too, with no gain
    gated: bool = False  # each query comes with as many values, whose sigmoids scale the result
    sinks: bool = False  # each head has a score of its own, which takes a share of the softmax
    keys_as_values: bool = False  # one projection gives both
    kv_source: int | None = None  # the layer whose cache it reads, having no keys of its own

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        """Of the keys that it makes."""
        return self.kv_heads * self.head_dim if self.kv_source is None else 0

    @property
    def projections(self) -> dict[str, int]:
        widths = {"query": self.query_width * (1 + self.gated), "key": self.kv_width}
        widths["value"] = 0 if self.keys_as_values else self.kv_width
        return {role: width for role, width in widths.items() if width}

    @property
    def features(self) -> set[Feature]:
        return needed(
            {
                Feature.GATES: self.gated or self.keys_as_values,
                Feature.SINKS: self.sinks,
                Feature.SHARED_KV: self.kv_source is not None,
                Feature.VALUE_NORMS: self.value_norms,
                Feature.QUERY_SCALES: self.rope and self.rope.query_growth,
            }
        )

    def num_weights(self, hidden_size: int, *, every_expert: bool) -> int:
        return hidden_size * (sum(self.projections.values()) + self.query_width)

    def build(self, scope: Scope[Tensor]) -> Mixer[Tensor]:
        return SelfAttention(self, scope)


class SelfAttention(Generic[Tensor]):
    """A row of its projection holds any gates, and then the queries, keys and values."""

    cache: KvCache[Tensor]
    _rotation: Rotation[Tensor] | None

    def __init__(self, spec: AttentionSpec, scope: Scope[Tensor]) -> None:
        self._spec, self._backend, queries = spec, scope.backend, spec.query_width
        self._project = projection(spec, scope)
        self._norm = head_norm(spec, scope) if spec.head_norms else None
        self._sinks = scope.parameter("sinks", spec.heads) if spec.sinks else None
        self._output = scope.linear({"output": scope.hidden_size}, queries, bias=spec.output_bias)
        width = spec.projections["query"] + 2 * spec.kv_width
        self._projected = scope.buffers.add("projected", width)
        self._attended = scope.buffers.add("mixed", queries)

        self._lender: SelfAttention[Tensor] | None = None
        self.caches: list[KvSpec] = []
        if spec.kv_source is None:
            block_bytes = scope.backend.kv_block_bytes(spec.kv_heads, spec.head_dim)
            self.caches.append(KvSpec(block_bytes, spec.kv_heads, spec.attention.window))
        else:
            lender = scope.earlier[spec.kv_source]
            assert isinstance(lender, SelfAttention)
            self._lender = lender

    def reserve(self, places: Sequence[Place], rotations: Rotations[Tensor]) -> None:
        spec = self._spec
        self._rotation = rotations(spec.rope) if spec.rope else None
        if self._lender:
            self.cache = self._lender.cache
        else:
            [place] = places
            assert isinstance(place, KvPlace)
            self.cache = self._backend.new_kv_cache(place, spec.kv_heads, spec.head_dim)

    def store(self, step: Pass[Tensor], x: Tensor) -> bool:
        spec, projected = self._spec, step[self._projected]
        if spec.keys_as_values and (width := spec.kv_width):
            self._project(x, projected[:, :-width], step.adapted)
            self._backend.multiply(projected[:, -2 * width : -width], 1.0, projected[:, -width:])
        else:
            self._project(x, projected, step.adapted)
        rope = self.cache.rope_queries if self._lender else self.cache.rope_and_store
        rope(step.batch, self._qkv(step), self._rotation, self._norm)
        return True

    def run(self, step: Pass[Tensor], x: Tensor, out: Tensor, *, accumulate: bool) -> None:
        spec, attended = self._spec, step[self._attended]
        self.store(step, x)
        self.cache.attend(step.batch, self._qkv(step), spec.attention, attended, self._sinks)
        if spec.gated:
            gates = step[self._projected][:, : spec.query_width]
            self._backend.multiply(attended, gates, attended, activation="sigmoid")
        self._output(attended, out, step.adapted, accumulate=accumulate)

    def _qkv(self, step: Pass[Tensor]) -> Tensor:
        projected = step[self._projected]
        return projected[:, self._spec.query_width :] if self._spec.gated else projected


def projection(spec: AttentionSpec, scope: Scope[Tensor]) -> Linear[Tensor]:
    order = None
    if spec.gated:  # each head's query is stored with its gate after it
        queries, gates = deinterleaved(spec.heads, [spec.head_dim] * 2)
        rest = np.arange(2 * spec.query_width, sum(spec.projections.values()))
        order = np.concatenate([gates, queries, rest])
    return scope.linear(spec.projections, scope.hidden_size, bias=spec.qkv_bias, order=order)


def head_norm(spec: AttentionSpec, scope: Scope[Tensor]) -> HeadNorm[Tensor]:
    query = scope.gain("query_norm", spec.head_dim)
    key = scope.gain("key_norm", spec.head_dim) if spec.kv_width else query
    return HeadNorm(query, key, scope.norm_epsilon, values=spec.value_norms)
