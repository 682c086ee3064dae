"""Attention over a few groups of tokens, which a small index chooses for each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from engine_core.backends.interface import (
    Feature,
    HeadNorm,
    IndexedCache,
    IndexedShape,
    Rotation,
    Tensor,
)
from engine_core.backends.pages import KvPlace, Place
from engine_core.kv_cache.layout import KvSpec
from engine_core.models.layers.attention import AttentionSpec, head_norm, projection
from engine_core.models.layers.interface import Pass, Rotations, Scope


@dataclass(frozen=True, kw_only=True)
class IndexedAttentionSpec(AttentionSpec):
    """It is gated, and has rope and norms of its heads."""

    index_heads: int
    index_dim: int
    group: int  # how many tokens make one
    chosen: int  # how many groups a row attends to, beside the one that is not complete

    @property
    def index_width(self) -> int:
        return (self.index_heads + 1) * self.index_dim

    @property
    def features(self) -> set[Feature]:
        return super().features | {Feature.INDEXED_ATTENTION}

    def num_weights(self, hidden_size: int, *, every_expert: bool) -> int:
        own = hidden_size * self.index_width
        return own + super().num_weights(hidden_size, every_expert=every_expert)

    def build(self, scope: Scope[Tensor]) -> "IndexedAttention[Tensor]":
        return IndexedAttention(self, scope)


class IndexedAttention(Generic[Tensor]):
    _cache: IndexedCache[Tensor]
    _rotation: Rotation[Tensor]

    def __init__(self, spec: IndexedAttentionSpec, scope: Scope[Tensor]) -> None:
        self._spec, self._backend, hidden = spec, scope.backend, scope.hidden_size
        self._project, self._norm = projection(spec, scope), head_norm(spec, scope)
        # It is small, and an error in it can drop a whole group.
        self._project_index = scope.linear({"index": spec.index_width}, hidden, quantized=False)
        query, key = (scope.gain(f"index_{each}_norm", spec.index_dim) for each in ("query", "key"))
        self._index_norm = HeadNorm(query, key, scope.norm_epsilon)
        self._output = scope.linear({"output": hidden}, spec.query_width, bias=spec.output_bias)
        self._projected = scope.buffers.add("projected", sum(spec.projections.values()))
        self._index = scope.buffers.add("index", spec.index_width, precise=True)
        self._attended = scope.buffers.add("mixed", spec.query_width)
        sizes = spec.kv_heads, spec.head_dim, spec.index_dim, spec.group, spec.chosen
        self._shape = IndexedShape(*sizes)
        self.caches = [KvSpec(scope.backend.indexed_block_bytes(self._shape), spec.kv_heads)]

    def reserve(self, places: Sequence[Place], rotations: Rotations[Tensor]) -> None:
        [place] = places
        assert isinstance(place, KvPlace) and self._spec.rope
        self._rotation = rotations(self._spec.rope)
        self._cache = self._backend.new_indexed_cache(place, self._shape)

    def store(self, step: Pass[Tensor], x: Tensor) -> bool:
        qkv, index = self._qkv(step), step[self._index]
        self._project(x, step[self._projected], step.adapted)
        self._project_index(x, index, step.adapted)
        norms = self._norm, self._index_norm
        self._cache.rope_and_store(step.batch, qkv, index, self._rotation, *norms)
        return True

    def run(self, step: Pass[Tensor], x: Tensor, out: Tensor, *, accumulate: bool) -> None:
        spec, attended, index = self._spec, step[self._attended], step[self._index]
        self.store(step, x)
        self._cache.attend(step.batch, self._qkv(step), index, spec.attention.scale, attended)
        gates = step[self._projected][:, : spec.query_width]
        self._backend.multiply(attended, gates, attended, activation="sigmoid")
        self._output(attended, out, step.adapted, accumulate=accumulate)

    def _qkv(self, step: Pass[Tensor]) -> Tensor:
        return step[self._projected][:, self._spec.query_width :]
