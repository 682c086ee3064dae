from itertools import product

import pytest

from engine_core.scheduling.step_time import StepLoad
from engine_core.tools.simulation.fitting import fit_costs
from engine_core.tools.simulation.profile import CoreProfile

COSTS = {
    "step_fixed_ms": 5,
    "step_token_ms": 1.5,
    "step_min_tokens": 4,
    "step_sample_ms": 0.25,
    "step_pair_ms": 0.0002,
    "step_context_ms": 0.001,
    "step_jitter": 0,
}
DECODES = [StepLoad(n, n, n * at, n * at) for n, at in product((1, 2, 3, 5, 9, 30), (50, 2000))]
PREFILLS = [StepLoad(n, 0, n * at, at) for n, at in product((40, 200, 512), (600, 4000))]


def timed(profile):
    return [(*load, profile.step_seconds(load)) for load in DECODES + PREFILLS]


def test_the_costs_behind_some_steps_are_found_despite_a_stall():
    stall = (*DECODES[0], 2.0)
    assert fit_costs([*timed(CoreProfile(**COSTS)), stall]) == pytest.approx(COSTS)


def test_the_spread_of_equal_steps_is_their_jitter():
    steps = timed(CoreProfile(**COSTS))
    both = [(*load, seconds * factor) for *load, seconds in steps for factor in (0.9, 1.1)]
    assert fit_costs(both)["step_jitter"] == pytest.approx(0.1, abs=0.002)


def test_no_cost_is_negative():
    costs = fit_costs(timed(CoreProfile(**COSTS | {"step_context_ms": -0.0004})))
    assert min(costs.values()) == costs["step_context_ms"] == 0
    assert costs["step_token_ms"] == pytest.approx(1.5, rel=0.1)
