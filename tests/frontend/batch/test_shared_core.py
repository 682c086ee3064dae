"""Another client pauses the core, puts it to sleep or updates it in the middle of a batch."""

from functools import partial

import pytest

from engine_core import LLM, ConfigError
from engine_core.frontend.batch import runner
from engine_core.frontend.batch.output_file import OutputFile
from tests.frontend.batch.batches import Batch, line
from tests.frontend.http.servers import say
from tests.processes import Core
from tests.tiny_models import write_tiny_llama
from tests.tiny_tokenizers import BOS, EOS

LINES = [
    line(str(seed), prompt="hello", seed=seed, max_tokens=1 + 9 * seed, ignore_eos=True)
    for seed in range(8)
]


@pytest.fixture(scope="module")
def core(tiny_model, new_address):
    with Core.real(tiny_model, new_address(), "--threads", "1", "--max-num-seqs", "2") as core:
        yield core


@pytest.fixture(scope="module")
def other(core):
    with LLM.connect(core.address) as llm:
        yield llm


@pytest.fixture
def batch(tmp_path, core):
    batch = Batch(tmp_path, core)
    batch.write(LINES)
    return batch


@pytest.fixture(scope="module")
def expected(tmp_path_factory, core):
    calm = Batch(tmp_path_factory.mktemp("calm"), core)
    calm.write(LINES)
    assert calm.run_here().answered == len(LINES)
    return calm.texts()


@pytest.fixture
def disturb(monkeypatch):
    """Does `first` at the batch's first row, and the next of `later` whenever the batch says that
    it waits. It gives what the batch has said."""

    def arrange(first, *later):
        append, at_row, at_notice, said = OutputFile.append, [first], list(later), []

        def append_and_act(self, row):
            append(self, row)
            while at_row:
                at_row.pop()()

        def listen(notice):
            said.append(notice)
            if at_notice:
                at_notice.pop(0)()

        monkeypatch.setattr(OutputFile, "append", append_and_act)
        monkeypatch.setattr(runner, "_say", listen)
        monkeypatch.setattr(runner, "WATCH_SECONDS", 0.01)
        return said

    return arrange


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
@pytest.mark.parametrize("level", ["pause", 0, 1, 2])
def test_a_pause_or_a_sleep_changes_no_row(batch, other, expected, disturb, level, mode):
    if level == "pause":
        said = disturb(partial(other.pause_generation, mode), other.resume_generation)
    else:
        reload = [other.update_weights] if level == 2 else []
        said = disturb(partial(other.sleep, level, mode), other.wake_up, *reload)
    batch.run_here()
    assert batch.texts() == expected and batch.count() == len(LINES)
    assert ("paused" if level == "pause" else "asleep") in said[0]


def test_lines_that_are_cut_off_are_run_again(tmp_path, new_address, disturb):
    with Core.fake(new_address(), pause_seconds=0.05) as core, LLM.connect(core.address) as other:
        batch, slow = Batch(tmp_path, core), "<|pause|>" + say("0123456789")
        batch.write([line("a", prompt=say("a")), line("b", prompt=slow, n=2)])
        disturb(lambda: (other.pause_generation(), other.resume_generation()))
        batch.run_here()
    assert batch.texts() == [("a", "a"), ("b", "0123456789")]


def test_embeddings_that_are_aborted_are_run_again(tmp_path, embedder_core, monkeypatch):
    batch = Batch(tmp_path, embedder_core)
    batch.write([line("a", "/v1/embeddings", input=["hello", "world"])])
    with LLM.connect(embedder_core.address) as other:

        def abort_what_waits():
            if embedder_core.stats()["num_waiting_reqs"]:
                other.pause_generation()
                other.resume_generation()

        cores = runner.Service.cores
        monkeypatch.setattr(runner.Service, "cores", lambda self: abort_what_waits() or cores(self))
        other.pause_generation()
        try:
            assert batch.run_here().failed == 0
        finally:
            other.resume_generation()
        vectors = [each.outputs.embedding for each in other.embed(["hello", "world"])]
    [row] = batch.rows()
    assert [each["embedding"] for each in row["response"]["body"]["data"]] == vectors


@pytest.mark.parametrize("mode", ["wait", "keep"])
def test_other_weights_stop_a_run_and_the_next_until_the_first_are_back(
    batch, other, expected, disturb, tiny_model, tmp_path, mode
):
    trained = write_tiny_llama(tmp_path / "trained", seed=5, bos_token_id=BOS, eos_token_id=EOS)

    def update():
        other.pause_generation(mode)
        other.update_weights(trained)
        other.resume_generation()

    disturb(update)
    try:
        for _ in range(2):
            with pytest.raises(ConfigError, match=r"weights: \w+ then.* An update has brought"):
                batch.run_here()
            assert 0 < batch.count() < len(LINES) and set(batch.texts()) < set(expected)
    finally:
        other.update_weights(tiny_model)
    batch.run_here()
    assert batch.texts() == expected and batch.count() == len(LINES)


def test_updated_weights_go_on_in_a_core_that_is_launched_with_them(
    batch, other, tiny_model, tiny_core
):
    other.update_weights(tiny_model)
    batch.write(LINES[:1])
    batch.run_here()
    batch.write(LINES[:2])
    batch.core = tiny_core
    assert batch.run_here().answered == 2
