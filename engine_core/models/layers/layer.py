"""One layer of the decoder: a few parts, each of which adds to the hidden state."""

from dataclasses import dataclass
from typing import Generic

from engine_core.backends.interface import Feature, Tensor
from engine_core.models.layers.interface import MixerSpec, Part, PartSpec, Pass, Scope, needed
from engine_core.models.layers.streams import HyperConnection, StreamsSpec


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec | None
    mlp: PartSpec | None
    embedding: PartSpec | None = None  # adds the layer's own embedding of the token
    output_norms: bool = False  # of what each part adds to the hidden state
    residual_scale: float = 1.0  # of the same, if it is not normed
    scaled: bool = False  # the hidden state ends by being multiplied by a weight
    streams: StreamsSpec | None = None  # the mixer and the MLP read and write several
    ngrams: MixerSpec | None = None  # adds to the hidden state before the mixer does

    @property
    def parts(self) -> list[PartSpec]:
        return [part for part in (self.mixer, self.mlp, self.embedding, self.ngrams) if part]

    @property
    def features(self) -> set[Feature]:
        own = needed({Feature.GATES: self.scaled or self.residual_scale != 1})
        return own.union(*(each.features for each in (*self.parts, self.streams) if each))

    def num_weights(self, hidden_size: int, *, every_expert: bool) -> int:
        count = sum(part.num_weights(hidden_size, every_expert=every_expert) for part in self.parts)
        return count + (2 * self.streams.num_weights(hidden_size) if self.streams else 0)


class _Residual(Generic[Tensor]):
    """A part, with the norms before and after it."""

    def __init__(
        self, spec: LayerSpec, scope: Scope[Tensor], role: str, part: Part[Tensor], *, normed: bool
    ) -> None:
        self._backend, self._buffers, self._part = scope.backend, scope.buffers, part
        self._epsilon, self._scale = scope.norm_epsilon, spec.residual_scale
        self._gain = scope.gain(f"{role}_norm") if normed else None
        self._output_gain = scope.gain(f"{role}_output_norm") if spec.output_norms else None
        self._update = None
        if spec.output_norms or spec.residual_scale != 1:
            self._update = scope.buffers.add("update", scope.hidden_size, precise=True)

    def input(self, step: Pass[Tensor]) -> Tensor:
        hidden, normed = step[self._buffers.hidden], step[self._buffers.normed]
        if self._gain is None:
            return hidden
        self._backend.rms_norm(hidden, self._gain, self._epsilon, out=normed)
        return normed

    def run(self, step: Pass[Tensor]) -> None:
        backend, hidden = self._backend, step[self._buffers.hidden]
        if self._update is None:
            self._part.run(step, self.input(step), hidden, accumulate=True)
            return
        update = step[self._update]
        self._part.run(step, self.input(step), update, accumulate=False)
        if self._output_gain is None:
            backend.multiply(update, self._scale, hidden, accumulate=True)
        else:
            backend.rms_norm(update, self._output_gain, self._epsilon, hidden, accumulate=True)


def _connect(
    spec: LayerSpec, scope: Scope[Tensor], role: str, part: Part[Tensor]
) -> _Residual[Tensor] | HyperConnection[Tensor]:
    normed = role in ("mixer", "mlp")
    if normed and spec.streams:
        return HyperConnection(spec.streams, scope, role, part)
    return _Residual(spec, scope, role, part, normed=normed)


class Layer(Generic[Tensor]):
    """It reads and changes the pass's `hidden` buffer."""

    def __init__(self, spec: LayerSpec, scope: Scope[Tensor]) -> None:
        self._backend, self._hidden = scope.backend, scope.buffers.hidden
        self.mixer = spec.mixer.build(scope) if spec.mixer else None
        ngrams = spec.ngrams.build(scope) if spec.ngrams else None
        self.mixers = [each for each in (ngrams, self.mixer) if each]  # its first parts
        parts = {
            "ngrams": ngrams,
            "mixer": self.mixer,
            "mlp": spec.mlp.build(scope) if spec.mlp else None,
            "embedding": spec.embedding.build(scope) if spec.embedding else None,
        }
        self._parts = [_connect(spec, scope, role, part) for role, part in parts.items() if part]
        self._scale = scope.parameter("layer_scale", 1) if spec.scaled else None

    def store(self, step: Pass[Tensor]) -> int:
        """Does what later tokens need of this layer, and gives the part at which to `run` on."""
        assert self.mixer, "only a mixer caches"
        *before, last = self._parts[: len(self.mixers)]
        for part in before:
            part.run(step)
        if self.mixer.store(step, last.input(step)):
            return len(before)
        last.run(step)
        return len(self.mixers)

    def run(self, step: Pass[Tensor], first_part: int = 0) -> None:
        for part in self._parts[first_part:]:
            part.run(step)
        if self._scale is not None:
            self._backend.multiply(step[self._hidden], self._scale, step[self._hidden])
