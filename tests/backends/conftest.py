"""The conformance suite runs on every backend, and on every instruction set that this machine has.

Its expected values come from numpy in float64, so all but the reference backend run without torch.
A subfolder runs it on another backend by importing the tests and overriding these fixtures.
"""

from functools import partial

import numpy as np
import pytest

from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.cpu.instruction_sets import available_instruction_sets, lineage
from tests.backends.traits import Traits

# Of the sets that extend one another, only the fastest. test_instruction_sets.py has the others.
_FASTEST = {lineage(name)[0]: name for name in reversed(available_instruction_sets())}
INSTRUCTION_SETS = [*reversed(_FASTEST.values())]


def _make(name: str, threads: int = 2, kv_cache_dtype: str = "float16"):
    if name != "reference":
        return CpuBackend(threads, kv_cache_dtype, name)
    from engine_core.backends.reference import ReferenceBackend

    return ReferenceBackend(1, kv_cache_dtype)  # on a busy machine, its threads mostly wait


@pytest.fixture(params=["reference", *INSTRUCTION_SETS])
def make_backend(request):
    return partial(_make, request.param)


@pytest.fixture(params=INSTRUCTION_SETS)
def make_invariant_backend(request):
    """The backends that promise equal bits."""
    return partial(_make, request.param)


@pytest.fixture
def traits():
    return Traits()


@pytest.fixture
def backend(make_backend):
    return make_backend()


@pytest.fixture
def random():
    return np.random.default_rng(0)
