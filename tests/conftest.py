import contextlib
import gc
import logging
import os
import secrets
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.client.launch import real_ray
from tests.client.launch.ray_stand_in import NODES, StandIn
from tests.processes import Core
from tests.quick import Quick
from tests.tiny_tokenizers import BOS, EOS, write_tokenizer, write_wordpiece

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

if os.environ.get("ENGINE_CORE_TEST_GPU") != "1":  # or every core would choose the GPU
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

# Idle threads of torch and numpy would spin on the processors that the other tests need.
os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_NUM_THREADS="1")

# A shell starts a background job with SIGINT ignored, and our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip slow tests: see tests/quick.py")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "slow: it computes for a second or more, so --quick omits it"
    )
    config.addinivalue_line("markers", "exhaustive: see tests/backends/cuda/conftest.py")
    if config.option.quick:
        config.pluginmanager.register(Quick())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """torch and transformers make a million objects, which every full collection would walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def runtime_folder():
    """Keeps the tests' sockets and packed weights away from the user's own."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_RUNTIME_DIR", folder)
        patch.setenv("ENGINE_CORE_WEIGHT_CACHE", f"{folder}/weights")
        patch.delenv("ENGINE_CORE_SECRET", raising=False)
        yield Path(folder)


@pytest.fixture(scope="session")
def new_address(runtime_folder):
    return lambda: f"ipc://{runtime_folder}/{secrets.token_hex(4)}.sock"


@pytest.fixture
def own_sockets(runtime_folder, monkeypatch):
    """The folder in which this test's launched cores put their sockets, and nobody else's do."""
    folder = Path(tempfile.mkdtemp(dir=runtime_folder))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    return folder / f"engine-core-{os.getuid()}"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a tiny random Llama, a byte-level tokenizer and a chat template."""
    from tests.tiny_models import write_tiny_llama

    folder = tmp_path_factory.mktemp("tiny")
    return write_tokenizer(write_tiny_llama(folder, bos_token_id=BOS, eos_token_id=EOS))


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory):
    """A BERT whose vectors have 48 dimensions, for at most 32 tokens."""
    from tests.tiny_models import write_pooling, write_tiny_encoder

    folder = write_tiny_encoder(tmp_path_factory.mktemp("embedder"))
    return write_wordpiece(write_pooling(folder, max_seq_length=32))


@pytest.fixture(scope="session")
def tiny_reranker(tmp_path_factory):
    from tests.tiny_models import write_tiny_encoder

    return write_wordpiece(write_tiny_encoder(tmp_path_factory.mktemp("reranker"), scores=True))


@pytest.fixture(scope="session")
def tiny_classifier(tmp_path_factory):
    """A ModernBERT whose labels are bad, fair and good."""
    from transformers import AutoModelForSequenceClassification

    from tests.tiny_encoders import LABELS, write_tiny

    folder = tmp_path_factory.mktemp("classifier")
    write_tiny(folder, "modernbert", AutoModelForSequenceClassification, **LABELS)
    return write_wordpiece(folder)


@pytest.fixture(scope="session")
def tiny_adapters(tiny_model, tmp_path_factory):
    """The folders of two adapters for `tiny_model`."""
    from tests.tiny_models import write_tiny_adapter

    folder = tmp_path_factory.mktemp("adapters")
    return [write_tiny_adapter(folder / str(seed), tiny_model, seed=seed) for seed in (1, 2)]


@pytest.fixture(scope="session")
def embedder_core(tiny_embedder, new_address):
    with Core.real(tiny_embedder, new_address(), "--threads", "1") as core:
        yield core


@pytest.fixture(scope="session")
def reranker_core(tiny_reranker, new_address):
    with Core.real(tiny_reranker, new_address(), "--threads", "1") as core:
        yield core


@pytest.fixture(scope="session")
def classifier_core(tiny_classifier, new_address):
    with Core.real(tiny_classifier, new_address(), "--threads", "1") as core:
        yield core


@pytest.fixture(scope="session")
def lora_core(tiny_model, new_address):
    with Core.real(tiny_model, new_address(), "--threads", "1", "--enable-lora") as core:
        yield core


@pytest.fixture(scope="session")
def tiny_core(tiny_model, new_address):
    """A second thread would only spin: test_same_bits.py runs this model on several."""
    with Core.real(tiny_model, new_address(), "--threads", "1") as core:
        yield core


@pytest.fixture(scope="session")
def fake_core(new_address):
    with Core.fake(new_address()) as core:
        yield core


@pytest.fixture(scope="session")
def chatless_core(new_address):
    """A fake core with no chat template."""
    with Core.fake(new_address(), chats=False) as core:
        yield core


@pytest.fixture
def ray_cluster(monkeypatch):
    """Two nodes of a stand-in, or under `make test-ray` of Ray itself."""
    if real_ray.VARIABLE in os.environ:
        with contextlib.closing(real_ray.RealCluster(NODES)) as cluster:
            monkeypatch.setenv("RAY_ADDRESS", cluster.address)
            yield cluster
    else:
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        monkeypatch.setitem(sys.modules, "ray", StandIn(NODES))
        yield sys.modules["ray"]


@pytest.fixture(autouse=True)
def log_level():
    """A command that runs in this process sets it, and later tests read the log."""
    logger = logging.getLogger("engine_core")
    level = logger.level
    yield
    logger.setLevel(level)
