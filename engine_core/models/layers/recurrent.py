"""Mixers that keep a state of a fixed size: gated delta, Mamba-2 and a short convolution.

Each projects a row, convolves part of that with the same part of the few rows before it, and
projects the result back. The first two also feed the convolution into a recurrence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np

from engine_core.backends.interface import (
    Activation,
    Decay,
    Feature,
    StateCache,
    StateShape,
    Tensor,
)
from engine_core.backends.pages import Place, StatePlace
from engine_core.kv_cache.layout import StateSpec
from engine_core.models.layers.interface import Pass, Rotations, Scope
from engine_core.models.weights import deinterleaved


class _RecurrentSpec:
    @property
    def features(self) -> set[Feature]:
        return {Feature.RECURRENCES, Feature.GATES}


@dataclass(frozen=True, kw_only=True)
class GatedDeltaSpec(_RecurrentSpec):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    activation: Activation
    interleaved: bool = False  # its projections are stored key head by key head
    gate: Activation = "silu"  # of the values that scale its result

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_width

    def num_weights(self, hidden_size: int, *, every_expert: bool) -> int:
        return hidden_size * (self.channels + 2 * self.value_width + 2 * self.value_heads)

    def build(self, scope: Scope[Tensor]) -> "GatedDelta[Tensor]":
        return GatedDelta(self, scope)


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec(_RecurrentSpec):
    heads: int
    head_dim: int
    groups: int  # the heads of a group share their B and C, and are normed together
    state_size: int
    taps: int
    activation: Activation
    bias: bool = False
    convolution_bias: bool = True
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        return self.inner + 2 * self.groups * self.state_size

    def num_weights(self, hidden_size: int, *, every_expert: bool) -> int:
        return hidden_size * (self.channels + 2 * self.inner + self.heads)

    def build(self, scope: Scope[Tensor]) -> "Mamba2[Tensor]":
        return Mamba2(self, scope)


@dataclass(frozen=True, kw_only=True)
class ShortConvolutionSpec(_RecurrentSpec):
    taps: int
    bias: bool = False

    def num_weights(self, hidden_size: int, *, every_expert: bool) -> int:
        return 4 * hidden_size**2

    def build(self, scope: Scope[Tensor]) -> "ShortConvolution[Tensor]":
        return ShortConvolution(self, scope)


class _Recurrent(Generic[Tensor]):
    """The state and the convolution, which all three have."""

    _state: StateCache[Tensor]

    def __init__(
        self, scope: Scope[Tensor], shape: StateShape, activation: Activation | None, *, bias: bool
    ) -> None:
        self._backend, self._shape, self._activation = scope.backend, shape, activation
        self._epsilon, name = scope.norm_epsilon, scope.name("convolution")
        self._filters = scope.weights.filters(name, shape.channels, shape.taps)
        self._bias = scope.weights.vector(f"{name}.bias", shape.channels) if bias else None
        self._convolved = scope.buffers.add("convolved", shape.channels)
        self.caches = [StateSpec(*size) for size in shape.sizes]

    def reserve(self, places: Sequence[Place], rotations: Rotations[Tensor]) -> None:
        own = [place for place in places if isinstance(place, StatePlace)]
        self._state = self._backend.new_state_cache(own, self._shape)

    def store(self, step: Pass[Tensor], x: Tensor) -> bool:
        return False

    def _convolve(self, step: Pass[Tensor], x: Tensor) -> Tensor:
        out = step[self._convolved]
        self._state.convolve(
            step.batch, x, self._filters, out, bias=self._bias, activation=self._activation
        )
        return out


class GatedDelta(_Recurrent[Tensor]):
    def __init__(self, spec: GatedDeltaSpec, scope: Scope[Tensor]) -> None:
        heads, hidden = spec.value_heads, scope.hidden_size
        shape = StateShape(spec.channels, spec.taps, heads, spec.key_dim, spec.value_dim)
        super().__init__(scope, shape, spec.activation, bias=False)
        self._gate, order, rates_order = spec.gate, None, None
        if spec.interleaved:
            group = heads // spec.key_heads
            parts = [spec.key_dim] * 2 + [group * spec.value_dim] * 2
            order = np.concatenate(deinterleaved(spec.key_heads, parts))
            rates_order = np.concatenate(deinterleaved(spec.key_heads, [group] * 2))
        widths = {"delta_qkv": spec.channels, "delta_gate": spec.value_width}
        self._project = scope.linear(widths, hidden, order=order)
        # An error in a rate compounds from token to token, and these are few.
        rates = {"delta_strength": heads, "delta_step": heads}
        self._rate = scope.linear(rates, hidden, order=rates_order, quantized=False)
        self._decay = Decay(scope.parameter("log_rate", heads), scope.parameter("step_bias", heads))
        # This gain alone is stored without the model's offset.
        self._gain = scope.weights.vector(f"{scope.name('state_norm')}.weight", spec.value_dim)
        self._output = scope.linear({"state_output": hidden}, spec.value_width)
        self._projected = scope.buffers.add("projected", sum(widths.values()))
        self._rates = scope.buffers.add("rates", 2 * heads, precise=True)
        self._mixed = scope.buffers.add("mixed", spec.value_width)

    def run(self, step: Pass[Tensor], x: Tensor, out: Tensor, *, accumulate: bool) -> None:
        projected, rates, mixed = step[self._projected], step[self._rates], step[self._mixed]
        backend, channels, heads = self._backend, self._shape.channels, self._shape.heads
        self._project(x, projected, step.adapted)
        self._rate(x, rates, step.adapted)
        qkv, gate = self._convolve(step, projected[:, :channels]), projected[:, channels:]
        strengths, steps = rates[:, :heads], rates[:, heads:]
        self._state.delta_rule(step.batch, qkv, steps, strengths, self._decay, mixed)
        fused = gate if self._gate == "silu" else None  # the only one that the norm can apply
        backend.grouped_norm(mixed, self._gain, self._epsilon, mixed, groups=heads, gate=fused)
        if fused is None:
            backend.multiply(mixed, gate, mixed, activation=self._gate)
        self._output(mixed, out, step.adapted, accumulate=accumulate)


class Mamba2(_Recurrent[Tensor]):
    """A row of its projection holds the gate, the channels to convolve, and each head's step."""

    def __init__(self, spec: Mamba2Spec, scope: Scope[Tensor]) -> None:
        heads, hidden = spec.heads, scope.hidden_size
        shape = StateShape(spec.channels, spec.taps, heads, spec.state_size, spec.head_dim)
        super().__init__(scope, shape, spec.activation, bias=spec.convolution_bias)
        self._spec, width = spec, spec.inner + spec.channels + heads
        self._project = scope.linear({"state_input": width}, hidden, bias=spec.bias)
        rates = scope.parameter("log_rate", heads), scope.parameter("step_bias", heads)
        self._decay, self._skip = Decay(*rates, spec.step_limits), scope.parameter("skip", heads)
        self._gain = scope.gain("state_norm", spec.inner)
        self._output = scope.linear({"state_output": hidden}, spec.inner, bias=spec.bias)
        self._projected = scope.buffers.add("projected", width)
        self._mixed = scope.buffers.add("mixed", spec.inner)

    def run(self, step: Pass[Tensor], x: Tensor, out: Tensor, *, accumulate: bool) -> None:
        spec, projected, mixed = self._spec, step[self._projected], step[self._mixed]
        self._project(x, projected, step.adapted)
        gate, steps = projected[:, : spec.inner], projected[:, -spec.heads :]
        convolved = self._convolve(step, projected[:, spec.inner : -spec.heads])
        self._state.mamba2(step.batch, convolved, steps, self._decay, self._skip, mixed)
        self._backend.grouped_norm(
            mixed, self._gain, self._epsilon, mixed, groups=spec.groups, gate=gate, gate_first=True
        )
        self._output(mixed, out, step.adapted, accumulate=accumulate)


class ShortConvolution(_Recurrent[Tensor]):
    """A row of its projection holds a gate for the input, one for the result, and the input."""

    def __init__(self, spec: ShortConvolutionSpec, scope: Scope[Tensor]) -> None:
        hidden = scope.hidden_size
        super().__init__(scope, StateShape(hidden, spec.taps), None, bias=spec.bias)
        self._project = scope.linear({"state_input": 3 * hidden}, hidden, bias=spec.bias)
        self._output = scope.linear({"state_output": hidden}, hidden, bias=spec.bias)
        self._projected = scope.buffers.add("projected", 3 * hidden)

    def run(self, step: Pass[Tensor], x: Tensor, out: Tensor, *, accumulate: bool) -> None:
        projected, width = step[self._projected], self._shape.channels
        self._project(x, projected, step.adapted)
        before, after, values = (projected[:, i * width : (i + 1) * width] for i in range(3))
        self._backend.multiply(values, before, values)
        convolved = self._convolve(step, values)
        self._backend.multiply(convolved, after, convolved)
        self._output(convolved, out, step.adapted, accumulate=accumulate)
