"""From a prompt's hidden states to its embedding, its score or the odds of its labels.

Each prompt is reduced by itself, in one order, so its bits do not depend on the batch or on the
processor: numpy sums down the first axis row by row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine_core.backends import elementary
from engine_core.backends.batch import Floats
from engine_core.backends.interface import Activation, Backend, Tensor
from engine_core.models.buffer import Buffer
from engine_core.models.interface import Pooled
from engine_core.models.weights import Weights
from engine_core.proto.pooling_params import PoolingTask

_LOGIT_ROWS_AT_ONCE = 16


def _weighted_mean(states: Floats, first: int) -> Floats:
    weights = np.arange(first + 1, first + len(states) + 1)[:, None]
    mean: Floats = (states * weights.astype(np.float32)).sum(axis=0) / int(weights.sum())
    return mean


MODES: dict[str, Callable[[Floats, int], Floats]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(axis=0) + 0,  # processors differ on the larger of 0 and -0
    "mean": lambda states, _: states.sum(axis=0) / len(states),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(axis=0) / math.sqrt(len(states)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}
"""Under the names that sentence-transformers gives them, and in its order. Each takes the states to
pool, and the position of the first."""


def _softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    odds = elementary.exp(logits - logits.max())
    return odds / elementary.total(odds)


Finish = Literal["normalize", "sigmoid", "softmax", "identity"]

_FINISHES: dict[Finish, Callable[[NDArray[np.float64]], NDArray[np.float64]]] = {
    "normalize": lambda vector: vector / max(math.sqrt(elementary.total(vector * vector)), 1e-12),
    "sigmoid": lambda logits: 1 / (1 + elementary.exp(-logits)),
    "softmax": _softmax,
    "identity": lambda values: values,
}


class Norm(NamedTuple):
    module: str
    epsilon: float
    bias: bool


class Projection(NamedTuple):
    """A linear layer, then its activation, then its layer norm."""

    module: str
    outputs: int
    bias: bool = True
    activation: Activation | Literal["tanh"] | None = None
    norm: Norm | None = None
    own_folder: str | None = None  # if its weights are not among the model's


class Classifier(NamedTuple):
    """A family's sequence-classification head. `module` has an output for each label."""

    mode: str
    module: str
    bias: bool = True
    hidden: tuple[Projection, ...] = ()  # the layers before that one


class TokenLogit(NamedTuple):
    """A token's logit after the prompt, less that of another token."""

    token_id: int
    against: int | None = None


@dataclass(frozen=True, kw_only=True)
class PoolingSpec:
    task: PoolingTask
    modes: tuple[str, ...]  # their results are joined end to end
    projections: tuple[Projection, ...] = ()
    logits: tuple[TokenLogit, ...] = ()  # one for each label, in place of the projections
    finish: Finish = "normalize"  # what a request's use_activation turns on
    activation: bool  # whether it is on by default
    labels: tuple[str, ...] = ()
    max_seq_length: int | None = None  # the longest prompt that it was tuned for
    dimensions: int | None = None  # the most that an embedding keeps
    # A frontend acts on these two: it sets skip_tokens, and takes that token off a prompt's end.
    pools_prompt: bool = True
    pad_token_id: int | None = None

    def width(self, hidden_size: int) -> int:
        whole = self.projections[-1].outputs if self.projections else len(self.modes) * hidden_size
        return min(whole, self.dimensions or whole)

    def finished(self, values: Floats, prompt: Pooled) -> Floats:
        kept = prompt.dimensions or self.dimensions
        # A model's own Normalize comes before its own cut, so that vector is shorter than 1.
        if prompt.dimensions or prompt.activation:
            values = values[:kept]
        wanted = self.activation if prompt.activation is None else prompt.activation
        if not wanted or not np.isfinite(values).all():
            return values[:kept].copy()
        return _FINISHES[self.finish](values.astype(np.float64))[:kept].astype(np.float32)


class LayerNorm(Generic[Tensor]):
    def __init__(self, norm: Norm, size: int, weights: Weights[Tensor]) -> None:
        self._backend, self._epsilon = weights.backend, norm.epsilon
        self._gain = weights.vector(f"{norm.module}.weight", size)
        if norm.bias:
            self._bias = weights.vector(f"{norm.module}.bias", size)
        else:
            self._bias = self._backend.empty(size)
            self._backend.write(self._bias, np.zeros(size, np.float32))

    def __call__(self, x: Tensor, out: Tensor) -> None:
        self._backend.layer_norm(x, self._gain, self._bias, self._epsilon, out)


class _Projecting(Generic[Tensor]):
    def __init__(self, step: Projection, inputs: int, weights: Weights[Tensor]) -> None:
        self._backend, self._activation = weights.backend, step.activation
        fused = None if step.activation == "tanh" or step.activation == "relu" else step.activation
        self._linear = weights.exact(
            step.module, step.outputs, inputs, bias=step.bias, dtype="float32", activation=fused
        )
        self._norm = LayerNorm(step.norm, step.outputs, weights) if step.norm else None
        self._out = Buffer(weights.backend, step.outputs)

    def __call__(self, x: Tensor, rows: int) -> Tensor:
        backend, out = self._backend, self._out.first(rows)
        self._linear(x, out)
        if self._activation == "tanh":
            backend.softcap(out, 1.0)
        elif self._activation == "relu":  # which not every backend has
            backend.write(out, np.maximum(backend.read(out), 0) + 0)
        if self._norm:
            self._norm(out, out)
        return out


class HostPooler(Generic[Tensor]):
    """Reduces on the host, and projects on the backend."""

    def __init__(self, spec: PoolingSpec, hidden_size: int, weights: Weights[Tensor]) -> None:
        backend, width = weights.backend, len(spec.modes) * hidden_size
        self._spec, self._backend = spec, backend
        self._reduced = Buffer(backend, width)
        self._projections = []
        for step in spec.projections:
            self._projections.append(_Projecting(step, width, weights))
            width = step.outputs

    def pool(self, hidden: Tensor, prompts: Sequence[Pooled]) -> list[Floats]:
        x = self._reduce(hidden, prompts)
        for project in self._projections:
            x = project(x, len(prompts))
        return list(map(self._spec.finished, self._backend.read(x), prompts))

    def _reduce(self, hidden: Tensor, prompts: Sequence[Pooled]) -> Tensor:
        backend, modes, out = self._backend, self._spec.modes, self._reduced.first(len(prompts))
        if modes in (("cls",), ("lasttoken",)):
            rows = [each.rows[each.skip_tokens if modes == ("cls",) else -1] for each in prompts]
            backend.take_rows(hidden, rows, out)
            return out
        states = backend.read(hidden)
        with np.errstate(all="ignore"):  # the caller sees what is not finite
            parts = [
                MODES[mode](
                    states[each.rows.start : each.rows.stop][each.skip_tokens :], each.skip_tokens
                )
                for each in prompts
                for mode in modes
            ]
        backend.write(out, np.concatenate(parts).reshape(len(prompts), -1))
        return out


class LogitPooler(Generic[Tensor]):
    """Asks a language model how likely a few tokens are to come next, such as "yes" and "no"."""

    def __init__(
        self,
        spec: PoolingSpec,
        backend: Backend[Tensor],
        logits: Callable[[Tensor, Sequence[int]], Tensor],
    ) -> None:
        self._spec, self._backend, self._logits = spec, backend, logits

    def pool(self, hidden: Tensor, prompts: Sequence[Pooled]) -> list[Floats]:
        rows = [each.rows[-1] for each in prompts]
        values: list[Floats] = []
        for first in range(0, len(rows), _LOGIT_ROWS_AT_ONCE):
            logits = self._logits(hidden, rows[first : first + _LOGIT_ROWS_AT_ONCE])
            values += map(self._choose, self._backend.read(logits))
        return list(map(self._spec.finished, values, prompts))

    def _choose(self, logits: Floats) -> Floats:
        with np.errstate(all="ignore"):  # the caller sees what is not finite
            chosen = [logits[a] - (0 if b is None else logits[b]) for a, b in self._spec.logits]
        return np.array(chosen, np.float32)
