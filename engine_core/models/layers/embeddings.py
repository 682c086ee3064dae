"""Gemma 4's embeddings by layer: a short vector for each layer, looked up once for all of them."""

import math
from dataclasses import dataclass
from typing import Generic

from engine_core.backends.interface import Activation, Feature, Tensor
from engine_core.models.layers.interface import BufferKey, Buffers, Pass, Scope


@dataclass(frozen=True, kw_only=True)
class EmbeddingTableSpec:
    vocab_size: int
    layers: int
    width: int  # for each layer

    def buffer(self, buffers: Buffers[Tensor]) -> BufferKey:
        """It holds every layer's vector from the start of a pass to the end."""
        return buffers.add("layer_embeddings", self.layers * self.width, precise=True)

    def num_weights(self, hidden_size: int, *, looked_up: bool) -> int:
        return self.layers * self.width * (hidden_size + looked_up * self.vocab_size)


@dataclass(frozen=True)
class LayerEmbeddingSpec:
    table: EmbeddingTableSpec
    layer: int
    activation: Activation

    @property
    def features(self) -> set[Feature]:
        return {Feature.GATES}

    def num_weights(self, hidden_size: int, *, every_expert: bool) -> int:
        return 2 * hidden_size * self.table.width

    def build(self, scope: Scope[Tensor]) -> "LayerEmbedding[Tensor]":
        return LayerEmbedding(self, scope)


class EmbeddingTable(Generic[Tensor]):
    """A layer's vector joins the token's row of a table to a projection of its usual embedding."""

    def __init__(self, spec: EmbeddingTableSpec, scope: Scope[Tensor]) -> None:
        self._spec, self._backend, whole = spec, scope.backend, spec.layers * spec.width
        self._table = scope.weights.vocabulary(scope.name("table"), spec.vocab_size, whole)
        self._project = scope.linear({"table_projection": whole}, scope.hidden_size)
        self._gain = scope.gain("table_norm", spec.width)
        # The projection is divided by the root of its inputs, which only the norm's epsilon feels.
        self._epsilon = scope.norm_epsilon * scope.hidden_size
        self.buffer = spec.buffer(scope.buffers)

    def look_up(self, step: Pass[Tensor], embeddings: Tensor) -> None:
        spec, backend, out = self._spec, self._backend, step[self.buffer]
        self._project(embeddings, out, step.adapted)
        backend.grouped_norm(out, self._gain, self._epsilon, out, groups=spec.layers)
        self._table.embed(step.batch, out, scale=math.sqrt(spec.width), accumulate=True)
        backend.multiply(out, math.sqrt(0.5), out)


class LayerEmbedding(Generic[Tensor]):
    """Gates the layer's vector by the hidden state, and widens it."""

    def __init__(self, spec: LayerEmbeddingSpec, scope: Scope[Tensor]) -> None:
        self._backend, hidden, width = scope.backend, scope.hidden_size, spec.table.width
        self._gate = scope.linear({"embedding_gate": width}, hidden, activation=spec.activation)
        self._output = scope.linear({"embedding_output": hidden}, width)
        self._all = spec.table.buffer(scope.buffers)
        self._own = slice(spec.layer * width, (spec.layer + 1) * width)
        self._gated = scope.buffers.add("inner", width)

    def run(self, step: Pass[Tensor], x: Tensor, out: Tensor, *, accumulate: bool) -> None:
        gated = step[self._gated]
        self._gate(x, gated, step.adapted)
        self._backend.multiply(gated, step[self._all][:, self._own], gated)
        self._output(gated, out, step.adapted, accumulate=accumulate)
