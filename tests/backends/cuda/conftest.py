"""These tests run in Triton's interpreter, or with ENGINE_CORE_TEST_GPU=1 on a real GPU.

The interpreter and the compiler are slow, so `make test` leaves out the *exhaustive* tests: those
with that mark, and in a module that names its `USUAL` tests or cases, all the others.
ENGINE_CORE_TEST_EXHAUSTIVE=1 runs them too, and so does a GPU.
"""

import os
from functools import partial
from importlib.util import find_spec

import pytest

from tests.backends.traits import Traits

ON_GPU = os.environ.get("ENGINE_CORE_TEST_GPU") == "1"
EXHAUSTIVE = ON_GPU or os.environ.get("ENGINE_CORE_TEST_EXHAUSTIVE") == "1"

collect_ignore_glob = ["test_compile*.py"] if ON_GPU else ["test_on_gpu.py"]
collect_ignore_glob += [] if ON_GPU or find_spec("triton") else ["*.py"]

# Time on a GPU is limited, so whole models go first, and the hundreds of small encodings last.
_PLACES = {
    "on_gpu": -4,
    "engine": -3,
    "speculation": -3,
    "families": -2,
    "formats": -1,
    "torch_modules": -1,
    "encodings": 1,
}


def pytest_collection_modifyitems(config, items):
    def is_usual(item):
        usual = getattr(getattr(item, "module", None), "USUAL", None)
        named = usual is None or item.name in usual or item.originalname in usual
        return named and not item.get_closest_marker("exhaustive")

    if not EXHAUSTIVE:
        config.hook.pytest_deselected(items=[item for item in items if not is_usual(item)])
        items[:] = filter(is_usual, items)
    if ON_GPU:
        items.sort(key=lambda item: _PLACES.get(item.path.stem.removeprefix("test_"), 0))


@pytest.fixture
def device():
    from engine_core.backends.cuda.gpu import Gpu
    from tests.backends.cuda.interpreter import Interpreter

    return Gpu(0, 0.9) if ON_GPU else Interpreter()


@pytest.fixture
def drive(device, monkeypatch):
    """Makes a whole core on the cuda backend, as `--device cuda` does."""
    from tests.runner.driving import Driver

    if not ON_GPU:
        monkeypatch.setattr("engine_core.backends.select.count_gpus", lambda: 1)
        monkeypatch.setattr("engine_core.backends.select._cuda_obstacle", lambda: None)
        monkeypatch.setattr("engine_core.backends.cuda.gpu.Gpu", lambda *_: device)
        monkeypatch.setattr("engine_core.backends.cuda.backend.GRAPH_ROWS", (1, 4))
    return partial(Driver, device="cuda")


@pytest.fixture
def make_backend(device):
    from engine_core.backends.cuda.adapters import AdapterLimits
    from engine_core.backends.cuda.backend import CudaBackend

    def make(threads=1, kv_cache_dtype="float16", **options):
        return CudaBackend(device, kv_cache_dtype, AdapterLimits(slots=8, rank=32), **options)

    return make


@pytest.fixture
def make_invariant_backend(make_backend):
    return make_backend


@pytest.fixture
def traits():
    formats = ("float16", "float32", *["bfloat16", "int8"] * EXHAUSTIVE)
    return Traits(formats, narrows=True, slow=not ON_GPU)
