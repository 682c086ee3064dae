"""One file whose lines are for several models."""

import pytest

from engine_core import LLM
from engine_core.frontend.api.config import ModelOptions, ModelPlan
from engine_core.frontend.batch.output_file import OutputFile
from engine_core.proto.config import PoolConfig
from engine_core.proto.errors import ConfigError, EngineDeadError
from tests.frontend.batch.batches import Batch, line
from tests.frontend.batch.test_resuming import VERSION_1
from tests.frontend.http.servers import say
from tests.processes import Core
from tests.tiny_tokenizers import FAIL, HANG

LINES = [
    line("text", prompt=say("hi")),
    line("vector", "/v1/embeddings", input="a cat"),
    line("lost", "/v1/embeddings", input="a cat", model="other"),
]


def plan(core, *names):
    options = ModelOptions(served_model_name=list(names) or None)
    return ModelPlan(options, PoolConfig(recovery_timeout=0), None, [core.address])


def models_of(batch):
    return {row["custom_id"]: row["response"]["body"].get("model") for row in batch.rows()}


def test_each_line_chooses_and_each_model_is_held_to_its_own_answers(
    tmp_path, fake_core, embedder_core, reranker_core, tiny_embedder
):
    both = "--connect", fake_core.address, "--connect", embedder_core.address
    (batch := Batch(tmp_path, None, *both)).write(LINES)
    assert "2 answered, 1 failed" in batch.run().stderr
    assert models_of(batch) == {"text": "fake", "vector": str(tiny_embedder), "lost": None}

    before = batch.target.read_bytes()
    for stranger in (plan(reranker_core), plan(reranker_core, str(tiny_embedder))):
        with pytest.raises(ConfigError, match=f"came from '{tiny_embedder}'"):
            batch.run_plans(plan(fake_core), stranger)
        assert batch.target.read_bytes() == before

    # The models may be renamed and reordered, and others may join them.
    tally = batch.run_plans(plan(reranker_core), plan(embedder_core, "other"), plan(fake_core))
    assert (tally.answered, tally.earlier) == (3, 2) and models_of(batch)["lost"] == "other"


def test_a_file_of_version_1_goes_on_beside_another_model(tmp_path, fake_core, embedder_core):
    batch = Batch(tmp_path, None)
    for path in (batch.source, batch.target):
        path.write_bytes((VERSION_1 / path.name).read_bytes())
    tally = batch.run_plans(plan(embedder_core), plan(fake_core))
    assert (tally.answered, tally.earlier, batch.count()) == (8, 2, 8)


def test_the_other_models_finish_when_one_is_lost(tmp_path, fake_core, new_address):
    lines = [line(f"{m}{n}", model=m, prompt="a") for n in range(300) for m in ("doomed", "fake")]
    (batch := Batch(tmp_path, None)).write(
        [line("end", model="doomed", prompt=[HANG, FAIL]), *lines]
    )
    lost = pytest.raises(EngineDeadError, match=r"^doomed: .* Run the same command")
    with Core.fake(new_address()) as doomed, lost:
        batch.run_plans(plan(doomed, "doomed"), plan(fake_core))
    assert list(models_of(batch).values()).count("fake") == 300
    assert not any(row["error"] for row in batch.rows() if row["custom_id"] != "end")


def test_the_other_models_go_on_while_one_is_paused(tmp_path, fake_core, new_address, monkeypatch):
    """The paused model has more lines than there are slots, and they come first."""
    waiting = [line(f"p{n}", model="paused", prompt=say(f"é {n}")) for n in range(600)]
    (batch := Batch(tmp_path, None)).write([*waiting, line("last", model="fake", prompt=say("a"))])
    append = OutputFile.append

    def append_and_resume(self, row):
        append(self, row)
        if row.custom_id == "last":
            other.resume_generation()

    monkeypatch.setattr(OutputFile, "append", append_and_resume)
    with Core.fake(new_address(), max_num_seqs=8) as core, LLM.connect(core.address) as other:
        other.pause_generation("keep")
        batch.run_plans(plan(core, "paused"), plan(fake_core))
    assert batch.rows()[0]["custom_id"] == "last"
    assert batch.texts() == sorted([("last", "a"), *((f"p{n}", f"é {n}") for n in range(600))])
