"""Gated residual streams, or hyper-connections: a hidden state of several rows side by side.

All begin as the token's embedding. A part reads a gated mean of them, where it would read a norm,
and adds its result to each with a weight. The head reads them in the same way.
"""

from dataclasses import dataclass, replace
from typing import Generic

from engine_core.backends.batch import Batch
from engine_core.backends.interface import Feature, Tensor
from engine_core.models.layers.interface import Part, Pass, Scope, Tensors


@dataclass(frozen=True)
class StreamsSpec:
    count: int
    rank: int  # of the matrices that make the gates

    @property
    def features(self) -> set[Feature]:
        return {Feature.GATES}

    def num_weights(self, hidden_size: int) -> int:
        """Of one part's connection."""
        return self.count * hidden_size * (2 * self.rank + self.count)


def each_stream(x: Tensor, count: int, width: int) -> list[Tensor]:
    return [x[:, index * width : (index + 1) * width] for index in range(count)]


class StreamMixer(Generic[Tensor]):
    """Makes one row of the streams. Its roles are within the given module."""

    def __init__(self, spec: StreamsSpec, scope: Scope[Tensor], module: str) -> None:
        self.scope = scope = replace(scope, prefix=f"{module}.")
        self._count, whole = spec.count, spec.count * scope.hidden_size
        # All that reads the normed streams would divide by their count, so the gain does that.
        gain, share = f"{scope.name('stream_norm')}.weight", 1 / spec.count
        self._gain = scope.weights.vector(gain, whole, scope.norm_offset * share, scale=share)
        self._down = scope.linear({"stream_down": spec.rank}, whole, activation="silu")
        self._up = scope.linear({"stream_up": whole}, spec.rank, activation="sigmoid")
        self.normed = scope.buffers.add("normed_streams", whole)
        self._inner = scope.buffers.add("inner", spec.rank)
        self._gates = scope.buffers.add("stream_gates", whole)

    def __call__(
        self, x: Tensor, out: Tensor, spare: Tensors[Tensor], adapted: Batch | None = None
    ) -> None:
        scope, count = self.scope, self._count
        normed, inner, gates = spare[self.normed], spare[self._inner], spare[self._gates]
        scope.backend.grouped_norm(x, self._gain, scope.norm_epsilon, normed, groups=count)
        self._down(normed, inner, adapted)
        self._up(inner, gates, adapted)
        streams = (each_stream(each, count, scope.hidden_size) for each in (normed, gates))
        for index, (stream, gate) in enumerate(zip(*streams, strict=True)):
            scope.backend.multiply(stream, gate, out, accumulate=index > 0)


class HyperConnection(Generic[Tensor]):
    """A part, with the mixer before it and the weights by which it writes."""

    def __init__(
        self, spec: StreamsSpec, scope: Scope[Tensor], role: str, part: Part[Tensor]
    ) -> None:
        self._backend, self._buffers, self._part = scope.backend, scope.buffers, part
        self._count, self._width = spec.count, scope.hidden_size
        self._mix = StreamMixer(spec, scope, scope.name(f"{role}_norm"))
        outputs, whole = {"stream_weights": spec.count}, spec.count * scope.hidden_size
        self._weigh = self._mix.scope.linear(outputs, whole, activation="sigmoid", quantized=False)
        self._weights = scope.buffers.add("stream_weights", spec.count, precise=True)
        self._update = scope.buffers.add("update", scope.hidden_size, precise=True)

    def input(self, step: Pass[Tensor]) -> Tensor:
        mixed = step[self._buffers.normed]
        self._mix(step[self._buffers.hidden], mixed, step, step.adapted)
        return mixed

    def run(self, step: Pass[Tensor]) -> None:
        backend, weights, update = self._backend, step[self._weights], step[self._update]
        mixed = self.input(step)
        self._weigh(step[self._mix.normed], weights, step.adapted)
        backend.multiply(weights, 2.0, weights)
        self._part.run(step, mixed, update, accumulate=False)
        streams = each_stream(step[self._buffers.hidden], self._count, self._width)
        for stream, weight in zip(streams, each_stream(weights, self._count, 1), strict=True):
            backend.multiply(update, weight, stream, accumulate=True)
