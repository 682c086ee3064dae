"""From a prompt's hidden states to its embedding or its score.

Each prompt is reduced by itself, in one order, so its bits do not depend on the batch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple

import numpy as np

from engine_core.backends.batch import Floats
from engine_core.backends.interface import Tensor
from engine_core.models.buffer import Buffer
from engine_core.models.interface import Pooled
from engine_core.models.weights import Weights


def _weighted_mean(states: Floats, first: int) -> Floats:
    weights = np.arange(first + 1, first + len(states) + 1, dtype=np.float32)[:, None]
    mean: Floats = (states * weights).sum(axis=0) / weights.sum()
    return mean


MODES: dict[str, Callable[[Floats, int], Floats]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(axis=0),
    "mean": lambda states, _: states.sum(axis=0) / len(states),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(axis=0) / math.sqrt(len(states)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}
"""Under the names that sentence-transformers gives them, and in its order. Each takes the states to
pool, and the position of the first."""


class Projection(NamedTuple):
    module: str
    outputs: int
    bias: bool = True
    tanh: bool = False
    own_folder: str | None = None  # if its weights are not among the model's


@dataclass(frozen=True, kw_only=True)
class PoolingSpec:
    task: Literal["embed", "score"]
    modes: tuple[str, ...]  # their results are joined end to end
    projections: tuple[Projection, ...] = ()
    activation: bool  # by default: the L2 norm of an embedding, the sigmoid of a score
    max_seq_length: int | None = None  # the longest prompt that it was tuned for
    dimensions: int | None = None  # the most that an embedding keeps
    pools_prompt: bool = True  # a frontend acts on it, by skip_tokens

    def width(self, hidden_size: int) -> int:
        whole = self.projections[-1].outputs if self.projections else len(self.modes) * hidden_size
        return min(whole, self.dimensions or whole)


class HostPooler(Generic[Tensor]):
    """Reduces on the host, and projects on the backend."""

    def __init__(self, spec: PoolingSpec, hidden_size: int, weights: Weights[Tensor]) -> None:
        backend, width = weights.backend, len(spec.modes) * hidden_size
        self._spec, self._backend = spec, backend
        self._reduced = Buffer(backend, width)
        self._projections = []
        for step in spec.projections:
            linear = weights.exact(
                step.module, step.outputs, width, bias=step.bias, dtype="float32"
            )
            self._projections.append((linear, Buffer(backend, step.outputs), step.tanh))
            width = step.outputs

    def pool(self, hidden: Tensor, prompts: Sequence[Pooled]) -> list[Floats]:
        x = self._reduce(hidden, prompts)
        for linear, buffer, tanh in self._projections:
            out = buffer.first(len(prompts))
            linear(x, out)
            if tanh:
                self._backend.softcap(out, 1.0)
            x = out
        return list(map(self._finish, self._backend.read(x), prompts))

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

    def _finish(self, values: Floats, prompt: Pooled) -> Floats:
        kept = prompt.dimensions or self._spec.dimensions
        # A model's own Normalize comes before its own cut, so that vector is shorter than 1.
        if prompt.dimensions or prompt.activation:
            values = values[:kept]
        wanted = self._spec.activation if prompt.activation is None else prompt.activation
        if not wanted or not np.isfinite(values).all():
            return values[:kept].copy()
        wide = values.astype(np.float64)
        if self._spec.task == "score":
            return np.exp(-np.logaddexp(0, -wide)).astype(np.float32)
        return (wide[:kept] / max(math.sqrt(np.square(wide).sum()), 1e-12)).astype(np.float32)
