"""Embeddings of the n-grams that end at a token, which a layer adds to the residual streams.

They give one value, and a key for each stream. A stream takes as much of the value as it agrees
with its key, and also a convolution of what it took at a few earlier tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from engine_core.backends.interface import (
    Feature,
    NgramCache,
    NgramHashing,
    StateCache,
    StateShape,
    Tensor,
)
from engine_core.backends.pages import Place, StatePlace
from engine_core.kv_cache.layout import StateSpec
from engine_core.models.layers.interface import Pass, Rotations, Scope
from engine_core.models.layers.streams import each_stream


@dataclass(frozen=True, kw_only=True)
class NgramSpec:
    hashing: NgramHashing
    shards: tuple[int, ...]  # the rows of each tensor that the table is stored in
    head_dim: int
    streams: int
    taps: int
    dilation: int

    @property
    def width(self) -> int:
        return len(self.hashing.sizes) * self.head_dim

    @property
    def features(self) -> set[Feature]:
        return {Feature.NGRAM_EMBEDDINGS, Feature.RECURRENCES, Feature.GATES}

    def num_weights(self, hidden_size: int, *, every_expert: bool) -> int:
        table = sum(self.shards) * self.head_dim
        return (self.streams + 1) * hidden_size * self.width + every_expert * table

    def build(self, scope: Scope[Tensor]) -> "NgramEmbedding[Tensor]":
        return NgramEmbedding(self, scope)


class NgramEmbedding(Generic[Tensor]):
    """Its input and its result are as wide as all the streams."""

    _history: NgramCache[Tensor]
    _tail: StateCache[Tensor]

    def __init__(self, spec: NgramSpec, scope: Scope[Tensor]) -> None:
        self._spec, self._backend, self._epsilon = spec, scope.backend, scope.norm_epsilon
        self._hidden_size, whole = scope.hidden_size, spec.streams * scope.hidden_size
        shards = [(scope.name("ngram_table").format(i), n) for i, n in enumerate(spec.shards)]
        self._table = scope.weights.table(shards, spec.head_dim)
        widths = {"ngram_key": whole, "ngram_value": scope.hidden_size}
        self._project = scope.linear(widths, spec.width)
        self._query_gain, self._key_gain, self._convolution_gain = (
            scope.gain(f"ngram_{each}_norm", whole) for each in ("query", "key", "convolution")
        )
        self._filters = scope.weights.filters(scope.name("ngram_convolution"), whole, spec.taps)
        self._shape = StateShape(whole, spec.taps, dilation=spec.dilation)
        history = StateSpec(1, len(spec.hashing.multipliers) - 1)
        self.caches = [history, *(StateSpec(*size) for size in self._shape.sizes)]
        self._embedded = scope.buffers.add("ngrams", spec.width)
        self._projected = scope.buffers.add("projected", sum(widths.values()))
        self._normed = scope.buffers.add("normed_streams", whole)
        self._scores = scope.buffers.add("ngram_scores", spec.streams, precise=True)

    def reserve(self, places: Sequence[Place], rotations: Rotations[Tensor]) -> None:
        history, tail = (place for place in places if isinstance(place, StatePlace))
        self._history = self._backend.new_ngram_cache(history, self._spec.hashing)
        self._tail = self._backend.new_state_cache([tail], self._shape)

    def store(self, step: Pass[Tensor], x: Tensor) -> bool:
        return False

    def run(self, step: Pass[Tensor], x: Tensor, out: Tensor, *, accumulate: bool) -> None:
        backend, count, width = self._backend, self._spec.streams, self._hidden_size
        projected, normed, scores = step[self._projected], step[self._normed], step[self._scores]
        self._history.embed(step.batch, self._table, step[self._embedded])
        self._project(step[self._embedded], projected, step.adapted)
        keys, value = projected[:, :-width], projected[:, -width:]
        self._norm(keys, self._key_gain, keys)
        self._norm(x, self._query_gain, normed)
        backend.root_scores(normed, keys, scores)

        taken, convolved = normed, keys  # in buffers that are done with
        streams = each_stream(taken, count, width), each_stream(scores, count, 1)
        for stream, score in zip(*streams, strict=True):
            backend.multiply(value, score, stream, activation="sigmoid")
        backend.multiply(taken, 1.0, out, accumulate=accumulate)
        self._norm(taken, self._convolution_gain, taken)
        self._tail.convolve(step.batch, taken, self._filters, convolved, activation="silu")
        backend.multiply(convolved, 1.0, out, accumulate=True)

    def _norm(self, x: Tensor, gain: Tensor, out: Tensor) -> None:
        self._backend.grouped_norm(x, gain, self._epsilon, out, groups=self._spec.streams)
