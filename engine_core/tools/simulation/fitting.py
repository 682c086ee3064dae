"""Fits a profile's costs to the steps that a core has timed.

The scheduler's own model is a straight line that must be right about the next step. A profile must
be right about the sum of many steps, so long steps weigh more. A profile also has a *knee*: below
some number of tokens, reading the weights takes all the time, so fewer tokens cost no less.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

COSTS = ("step_fixed_ms", "step_token_ms", "step_sample_ms", "step_pair_ms", "step_context_ms")
KNEES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)

STALL = 3
"""A step that took this many times its prediction was held up by something else."""


class _Fit(NamedTuple):
    error: float
    knee: int
    costs: list[float]


def fit_costs(steps: Sequence[Sequence[float]]) -> dict[str, float]:
    """The fields of a `CoreProfile`, from rows of a `StepLoad` and the seconds that it took."""
    table = np.array(steps, dtype=np.float64)
    loads, seconds = table[:, :-1], table[:, -1]
    rough = min(_fits(loads, seconds, 1 / seconds))  # by relative errors, which a stall cannot sway
    usual = seconds < STALL * _terms(loads, rough.knee) @ rough.costs
    loads, seconds = loads[usual], seconds[usual]
    best = min(_fits(loads, seconds, seconds**-0.5))
    jitter = float(np.std(np.log(seconds / (_terms(loads, best.knee) @ best.costs))))
    costs = {name: float(f"{cost * 1e3:.4g}") for name, cost in zip(COSTS, best.costs, strict=True)}
    return costs | {"step_min_tokens": best.knee, "step_jitter": round(min(jitter, 1.0), 3)}


def _terms(loads: Floats, knee: int) -> Floats:
    return np.column_stack([np.ones(len(loads)), np.maximum(loads[:, 0], knee), loads[:, 1:]])


def _fits(loads: Floats, seconds: Floats, weights: Floats) -> Iterator[_Fit]:
    """Least squares at each knee, with each choice of terms that leaves no cost negative."""
    wanted = seconds * weights
    for knee in KNEES:
        rows = _terms(loads, knee) * weights[:, None]
        scale = np.linalg.norm(rows, axis=0)
        for chosen in product((0, 1), repeat=len(COSTS)):
            costs = np.linalg.lstsq(rows * chosen / scale, wanted)[0] * chosen / scale
            if costs.min() >= 0:
                yield _Fit(float(np.linalg.norm(rows @ costs - wanted)), knee, abs(costs).tolist())
