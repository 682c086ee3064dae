"""Our own elementary functions, against the C library's."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from engine_core.backends import elementary

pytestmark = pytest.mark.filterwarnings("error")


def spread(random, least, most):
    return 10 ** random.uniform(least, most, 5000)


def test_exp(random):
    x = spread(random, -20, 2.84) * random.choice([-1, 1], 5000)
    assert_allclose(elementary.exp(x), list(map(math.exp, x)), rtol=5e-16)
    edges = [0, -np.inf, np.inf, np.nan, 710, -746, -745]
    assert_array_equal(elementary.exp(edges), [1, 0, np.inf, np.nan, np.inf, 0, 5e-324])


def test_log(random):
    x = np.concatenate([spread(random, -320, 308), 1 + spread(random, -15, 0), random.random(5000)])
    assert_allclose(elementary.log(x), list(map(math.log, x)), rtol=7e-16)
    edges = [1, 0, -0.0, np.inf, -1, np.nan]
    assert_array_equal(elementary.log(edges), [0, -np.inf, -np.inf, np.inf, np.nan, np.nan])


def test_cos_and_sin(random):
    x = np.concatenate([spread(random, -20, 8.1), -spread(random, 0, 2), np.arange(9) * np.pi / 2])
    expected = [list(map(function, x)) for function in (math.cos, math.sin)]
    assert_allclose(elementary.cos_and_sin(x), expected, rtol=7e-16, atol=1e-23)
    cos, sin = elementary.cos_and_sin(spread(random, 8, 38))
    assert_allclose(cos * cos + sin * sin, 1, rtol=1e-15)
