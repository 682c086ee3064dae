"""What a layer does to each row by itself: a dense MLP, experts, or both side by side."""

import math
from dataclasses import dataclass, replace
from typing import Any, Generic

from engine_core.backends.interface import (
    Activation,
    Experts,
    ExpertsShape,
    Feature,
    Routing,
    Tensor,
)
from engine_core.models.layers.interface import Pass, Scope, needed

_PLAIN_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")  # which every backend has


@dataclass(frozen=True)
class DenseSpec:
    inner: int
    activation: Activation
    bias: bool = False
    gated: bool = True

    @property
    def features(self) -> set[Feature]:
        return needed({Feature.GATES: self.activation not in _PLAIN_ACTIVATIONS})

    def num_weights(self, hidden_size: int, *, every_expert: bool) -> int:
        return (2 + self.gated) * hidden_size * self.inner

    def build(self, scope: Scope[Tensor]) -> "Dense[Tensor]":
        return Dense(self, scope)


@dataclass(frozen=True)
class ExpertsSpec:
    shape: ExpertsShape
    routing: Routing[Any] | None = None  # without its vectors; by default, a plain softmax
    choice_bias: bool = False  # a weight for each expert, which counts only in choosing them
    expert_scales: bool = False  # a weight for each expert, which scales its result
    bias: bool = False  # on the router and on every expert
    transposed: bool = False  # they are stored as [inputs, outputs], a gate before each up
    shared: DenseSpec | None = None  # an expert that every row uses
    shared_gate: bool = False  # which a sigmoid of the row scales
    latent: bool = False  # the rows are projected to `shape.hidden` values, and back
    latent_bias: bool = False

    @property
    def features(self) -> set[Feature]:
        shape = self.shape
        varied = self.routing or self.bias or self.latent or shape.clamp or not shape.gated
        gates = self.shared_gate or shape.activation not in _PLAIN_ACTIVATIONS
        return needed({Feature.EXPERT_VARIANTS: varied, Feature.GATES: gates})

    def num_weights(self, hidden_size: int, *, every_expert: bool) -> int:
        shape = self.shape
        inner = (shape.count if every_expert else shape.chosen) * shape.inner
        shared = self.shared.num_weights(hidden_size, every_expert=True) if self.shared else 0
        return shape.hidden * ((2 + shape.gated) * inner + 2 * self.latent * hidden_size) + shared

    def build(self, scope: Scope[Tensor]) -> "RoutedExperts[Tensor]":
        return RoutedExperts(self, scope)


@dataclass(frozen=True)
class SideBySideSpec:
    """Gemma 4's: the sum of a dense MLP and experts, each with norms of its own."""

    dense: DenseSpec
    experts: ExpertsSpec

    @property
    def features(self) -> set[Feature]:
        return self.dense.features | self.experts.features | {Feature.EXPERT_VARIANTS}

    def num_weights(self, hidden_size: int, *, every_expert: bool) -> int:
        halves = self.dense, self.experts
        return sum(half.num_weights(hidden_size, every_expert=every_expert) for half in halves)

    def build(self, scope: Scope[Tensor]) -> "SideBySide[Tensor]":
        return SideBySide(self, scope)


class Dense(Generic[Tensor]):
    def __init__(self, spec: DenseSpec, scope: Scope[Tensor], kind: str = "") -> None:
        """`kind` comes before the name of each role."""
        roles, hidden = [f"{kind}gate"] * spec.gated + [f"{kind}up"], scope.hidden_size
        options = {"bias": spec.bias, "gated": spec.gated, "activation": spec.activation}
        self._up = scope.linear(dict.fromkeys(roles, spec.inner), hidden, **options)
        self._down = scope.linear({f"{kind}down": hidden}, spec.inner, bias=spec.bias)
        self._inner = scope.buffers.add("inner", spec.inner)

    def run(self, step: Pass[Tensor], x: Tensor, out: Tensor, *, accumulate: bool) -> None:
        self._up(x, step[self._inner], step.adapted)
        self._down(step[self._inner], out, step.adapted, accumulate=accumulate)


class RoutedExperts(Generic[Tensor]):
    def __init__(self, spec: ExpertsSpec, scope: Scope[Tensor]) -> None:
        self._spec, self._backend = spec, scope.backend
        weights, shape, hidden, buffer = scope.weights, spec.shape, scope.hidden_size, scope.buffers
        # Routers with a sigmoid are trained in float32, and some are stored so.
        dtype = "float32" if spec.routing and spec.routing.sigmoid else ""
        router = scope.name("router")
        self._router = weights.exact(router, shape.count, hidden, bias=spec.bias, dtype=dtype)
        self._logits = buffer.add("router_logits", shape.count, precise=True)
        self._routing = _routing(spec, scope)

        self._experts = _experts(spec, scope)
        self._up_bias = self._down_bias = None
        if spec.bias:
            biases = scope.name("expert_up_bias"), scope.name("expert_down_bias")
            self._up_bias, self._down_bias = weights.expert_biases(shape, *biases)

        if spec.latent:
            bias = spec.latent_bias
            self._narrow = scope.linear({"latent_down": shape.hidden}, hidden, bias=bias)
            self._widen = scope.linear({"latent_up": hidden}, shape.hidden, bias=bias)
            self._latents = buffer.add("expert_inputs", shape.hidden)
            self._mixed = buffer.add("expert_outputs", shape.hidden, precise=True)
        self._shared = Dense(spec.shared, scope, "shared_") if spec.shared else None
        if spec.shared_gate:
            self._shared_gate = scope.linear({"shared_scale": 1}, hidden, quantized=False)
            self._shared_scales = buffer.add("shared_scales", 1, precise=True)
            self._shared_results = buffer.add("shared_results", hidden, precise=True)

    def run(self, step: Pass[Tensor], x: Tensor, out: Tensor, *, accumulate: bool) -> None:
        self.route(step, x)
        if self._spec.latent:
            self._narrow(x, step[self._latents], step.adapted)
            self.mix(step, step[self._latents], step[self._mixed], accumulate=False)
            self._widen(step[self._mixed], out, step.adapted, accumulate=accumulate)
        else:
            self.mix(step, x, out, accumulate=accumulate)
        if self._shared and self._spec.shared_gate:
            results, scales = step[self._shared_results], step[self._shared_scales]
            self._shared.run(step, x, results, accumulate=False)
            self._shared_gate(x, scales, step.adapted)
            self._backend.multiply(results, scales, out, activation="sigmoid", accumulate=True)
        elif self._shared:
            self._shared.run(step, x, out, accumulate=True)

    def route(self, step: Pass[Tensor], x: Tensor) -> None:
        self._router(x, step[self._logits])

    def mix(self, step: Pass[Tensor], x: Tensor, out: Tensor, *, accumulate: bool) -> None:
        """By the logits that `route` last gave."""
        self._experts.mix(
            x,
            step[self._logits],
            out,
            routing=self._routing,
            up_bias=self._up_bias,
            down_bias=self._down_bias,
            accumulate=accumulate,
        )


def _experts(spec: ExpertsSpec, scope: Scope[Tensor]) -> Experts[Tensor]:
    weights, down = scope.weights, scope.name("expert_down")
    ups = list(map(scope.name, ["expert_gate"] * spec.shape.gated + ["expert_up"]))
    # GGUF and quantized checkpoints hold them as any other family's.
    if spec.transposed and not weights.formats.has(ups[0].format(0)):
        return weights.transposed_experts(spec.shape, scope.name("expert_gate_and_up"), down)
    return weights.experts(spec.shape, ups, down)


def _routing(spec: ExpertsSpec, scope: Scope[Tensor]) -> Routing[Tensor] | None:
    count = spec.shape.count
    return spec.routing and replace(
        spec.routing,
        bias=scope.parameter("choice_bias", count) if spec.choice_bias else None,
        expert_scales=scope.parameter("expert_scales", count) if spec.expert_scales else None,
    )


class SideBySide(Generic[Tensor]):
    """Only the dense half reads the normed rows. The router and the experts norm their own."""

    def __init__(self, spec: SideBySideSpec, scope: Scope[Tensor]) -> None:
        self._backend, self._epsilon, hidden = scope.backend, scope.norm_epsilon, scope.hidden_size
        self._dense, self._experts = spec.dense.build(scope), spec.experts.build(scope)
        router = scope.weights.vector(
            scope.name("router_gain"), hidden, scale=1 / math.sqrt(hidden)
        )
        self._router_gain, self._experts_gain = router, scope.gain("experts_norm")
        self._output_gains = scope.gain("dense_output_norm"), scope.gain("experts_output_norm")
        self._hidden, self._normed = scope.buffers.hidden, scope.buffers.add("renormed", hidden)
        self._half = scope.buffers.add("half", hidden, precise=True)

    def run(self, step: Pass[Tensor], x: Tensor, out: Tensor, *, accumulate: bool) -> None:
        norm, epsilon = self._backend.rms_norm, self._epsilon
        hidden, normed, half = step[self._hidden], step[self._normed], step[self._half]
        norm(hidden, self._router_gain, epsilon, normed)
        self._experts.route(step, normed)
        norm(hidden, self._experts_gain, epsilon, normed)
        self._dense.run(step, x, half, accumulate=False)
        norm(half, self._output_gains[0], epsilon, out, accumulate=accumulate)
        self._experts.mix(step, normed, half, accumulate=False)
        norm(half, self._output_gains[1], epsilon, out, accumulate=True)
