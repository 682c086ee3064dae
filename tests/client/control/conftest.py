import pytest

from tests.client.control.engines import answers, open_engine
from tests.tiny_models import write_tiny_llama
from tests.tiny_tokenizers import BOS, EOS


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Other weights for `tiny_model`."""
    folder = tmp_path_factory.mktemp("trained")
    return write_tiny_llama(folder, seed=5, bos_token_id=BOS, eos_token_id=EOS)


@pytest.fixture(scope="session")
def old(tiny_model):
    return answers(open_engine(tiny_model))


@pytest.fixture(scope="session")
def new(trained, old):
    fresh = answers(open_engine(trained))
    assert fresh != old
    return fresh


@pytest.fixture
def engine(tiny_model):
    with open_engine(tiny_model) as engine:
        yield engine
