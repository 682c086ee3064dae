"""Experts that are chosen, weighted or built otherwise than by default."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine_core.backends.interface import Clamp, ExpertsShape, Routing
from tests.backends.definitions import ACTIVATIONS, activated, product
from tests.backends.operations import assert_same_bits, normal, upload, upload_columns

SHAPE = ExpertsShape(count=20, hidden=35, inner=21, chosen=3, normalize=True, activation="silu")
GROUPED = {"sigmoid": True, "bias": True, "groups": 5, "chosen_groups": 2, "scale": 2.5}
KINDS = {
    "DeepSeek-V3": (SHAPE, GROUPED | {"epsilon": 1e-20}, False),
    "Nemotron-H": (SHAPE._replace(gated=False, activation="relu2"), GROUPED, False),
    "LFM2": (SHAPE, {"sigmoid": True, "epsilon": 0.1}, False),
    "unnormalized": (SHAPE._replace(normalize=False), {"sigmoid": True, "bias": True}, False),
    "grouped softmax": (SHAPE, {"groups": 2, "bias": True, "epsilon": 0.1}, False),
    "Gemma 4": (SHAPE._replace(activation="gelu_tanh"), {"expert_scales": True}, False),
    "gpt-oss": (SHAPE._replace(clamp=Clamp(1.5, 1.702)), {}, True),
}
VECTORS = ("bias", "expert_scales")


class Mixture:
    def __init__(self, random, shape, routing, biased):
        vectors = {name: normal(random, shape.count) / 4 for name in VECTORS if name in routing}
        self.shape, self.routing, self.biased = shape, Routing(**routing | vectors), biased
        sizes = shape.gate_and_up[:2], shape.down[:2]
        self.weights = [normal(random, shape.count, *size) / 4 for size in sizes]
        self.biases = [normal(random, shape.count, size[0]) * biased for size in sizes]

    def run(self, backend, x, logits):
        experts = backend.new_experts(self.shape, "float32")
        for matrices, values in zip((experts.gate_and_up, experts.down), self.weights, strict=True):
            for matrix, own in zip(matrices, values, strict=True):
                matrix.write(0, own)
        held = {name: getattr(self.routing, name) for name in VECTORS}
        held = {name: upload(backend, each) for name, each in held.items() if each is not None}
        up, down = (upload(backend, each.ravel()) if self.biased else None for each in self.biases)
        x, logits, out = (upload_columns(backend, each) for each in (x, logits, x))
        routing = dataclasses.replace(self.routing, **held)
        experts.mix(x, logits, out, routing=routing, up_bias=up, down_bias=down, accumulate=False)
        return backend.read(out)

    def expected(self, x, logits):
        return [
            sum(weight * self._expert(expert, row) for expert, weight in self._route(own))
            for row, own in zip(x, logits.astype(np.float64), strict=True)
        ]

    def _route(self, logits):
        rule, scores = self.routing, np.exp(logits)
        scores /= 1 + scores if rule.sigmoid else scores.sum()
        merits = scores if rule.bias is None else scores + rule.bias
        groups = np.split(np.arange(len(logits)), rule.groups)
        groups.sort(key=lambda group: -sum(sorted(merits[group])[-2:]))
        allowed = np.concatenate(groups[: rule.chosen_groups])
        chosen = sorted(allowed, key=lambda expert: (-merits[expert], expert))[: self.shape.chosen]
        weights = scores[chosen] * rule.scale
        weights /= scores[chosen].sum() + rule.epsilon if self.shape.normalize else 1
        weights *= 1 if rule.expert_scales is None else rule.expert_scales[chosen]
        return zip(chosen, weights, strict=True)

    def _expert(self, expert, x):
        y = product(x, self.weights[0][expert]) + self.biases[0][expert]
        if self.shape.clamp:
            (gate, up), (limit, alpha) = np.split(y, 2), self.shape.clamp
            gate, up = gate.clip(max=limit), up.clip(-limit, limit)
            inner = (up + 1) * gate * ACTIVATIONS["sigmoid"](alpha * gate)
        else:
            inner = activated(y, self.shape.gated, self.shape.activation)
        return product(inner, self.weights[1][expert]) + self.biases[1][expert]


@pytest.mark.parametrize("kind", KINDS)
def test_experts_are_chosen_weighted_and_run_as_defined(backend, random, kind):
    mixture, x, logits = (
        Mixture(random, *KINDS[kind]),
        normal(random, 30, 35),
        normal(random, 30, 20),
    )
    logits[0] = 0  # every expert and every group ties, but for a bias
    assert_allclose(mixture.run(backend, x, logits), mixture.expected(x, logits), atol=1e-4)


def test_the_first_of_equal_groups_is_chosen(backend, random):
    mixture = Mixture(random, SHAPE, {"sigmoid": True, "groups": 5, "chosen_groups": 2}, False)
    x, logits = normal(random, 1, 35), np.tile(np.float32([0, 2, 1, 0]), (1, 5))
    assert_allclose(mixture.run(backend, x, logits), mixture.expected(x, logits), atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_rows_bits_depend_on_no_other_row_or_thread(make_invariant_backend, random, kind):
    mixture, x, logits = (
        Mixture(random, *KINDS[kind]),
        normal(random, 90, 35),
        normal(random, 90, 20),
    )
    x[-1], logits[-2], logits[-3, 4] = np.nan, np.nan, np.nan
    together = mixture.run(make_invariant_backend(3), x, logits)
    assert np.isnan(together[-3:]).all()
    for rows in (slice(5, 6), slice(20, 31)):
        apart = mixture.run(make_invariant_backend(1), x[rows], logits[rows])
        assert_same_bits(apart, together[rows])
