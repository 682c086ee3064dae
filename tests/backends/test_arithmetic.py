"""The rounding that every instruction set shares, in cases that no model's outputs would reach."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.cpu.instruction_sets import UNFUSED, available_instruction_sets
from tests.backends.operations import assert_same_bits, linear, normal, pack

FUSED = [name for name in available_instruction_sets() if name != UNFUSED]
pytestmark = pytest.mark.parametrize("instruction_set", FUSED)


def nearest_float(exact):
    guess = np.float32(float(exact))
    near = [np.nextafter(guess, np.float32(end)) for end in (-np.inf, np.inf)]
    return min([guess, *near], key=lambda x: (abs(Fraction(float(x)) - exact), x.view("u4") & 1))


@pytest.mark.parametrize("exponent", [0, 60, -126, -130], ids=lambda each: f"2^{each}")
def test_a_multiply_add_is_rounded_once(instruction_set, exponent, random):
    """Each product is within a hair of half its addend's last place, or is just that."""
    addends = np.ldexp(normal(random, 96), exponent)
    hairs = np.float32([1, 1 + 2**-23, 1 - 2**-23, 1 + 2**-12, 1 - 2**-12 + 2**-24])
    factors = np.ldexp(np.spacing(addends), 19) * random.choice(np.hstack([hairs, -hairs]), 96)
    x = np.stack([np.ones_like(hairs), np.ldexp(hairs, -20)], axis=1)
    weights = np.stack([addends, factors], axis=1)
    pairs = [list(map(Fraction, pair)) for pair in weights.tolist()]
    exact = [[c + a * Fraction(float(b)) for c, a in pairs] for b in x[:, 1]]
    expected = np.float32([list(map(nearest_float, row)) for row in exact])
    assert (np.float32(np.float64(exact)) != expected).any()  # rounding twice would show

    backend = CpuBackend(1, "float16", instruction_set)
    matrix = pack(backend, weights, "float32")
    assert_same_bits(linear(backend, matrix, x, 96), expected)


def test_a_caller_that_flushes_subnormals_changes_no_bit(instruction_set, random):
    weights, x = normal(random, 512, 64) * 1e-20, normal(random, 40, 64) * 1e-20

    def multiply():
        backend = CpuBackend(2, "float16", instruction_set)
        return linear(backend, pack(backend, weights, "float32"), x, 512)

    expected = multiply()
    try:
        assert torch.set_flush_denormal(True)
        actual = multiply()
        assert not (np.float32([1e-20]) * np.float32(1e-20)).any()  # and its own mode is kept
    finally:
        torch.set_flush_denormal(False)
    assert expected.all()
    assert_same_bits(actual, expected)
