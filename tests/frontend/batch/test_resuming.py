"""What a second run keeps, redoes and refuses."""

import json
import os
import shutil
from pathlib import Path

import pytest

from engine_core import ConfigError
from engine_core.client.core_client import CoreClient
from engine_core.core.assembly import assemble_engine
from engine_core.core.in_process import InProcessCore
from engine_core.frontend.batch.output_file import OutputFile
from engine_core.frontend.batch.provenance import Origin, Provenance
from engine_core.proto.config import make_config
from engine_core.proto.messages import ControlState
from tests.fake_core import fake_engine
from tests.frontend.batch.batches import Batch, line
from tests.frontend.http.servers import say
from tests.tiny_models import write_tiny_llama
from tests.tiny_tokenizers import BOS, EOS, write_tokenizer

VERSION_1 = Path(__file__).with_name("version_1")
"""Commit eb94376 wrote its out.jsonl on the fake core, which was put to sleep in mid-run."""


@pytest.fixture
def batch(tmp_path, fake_core):
    return Batch(tmp_path, fake_core)


@pytest.fixture
def old_batch(batch):
    shutil.copytree(VERSION_1, batch.target.parent, dirs_exist_ok=True)
    return batch


def launching(model, **options):
    config = make_config(model=model, **{"threads": 1} | options)
    return lambda: CoreClient.over(lambda: InProcessCore(assemble_engine(config)))


def test_failed_lines_are_redone_once_their_cause_is_fixed(batch):
    lines = [line("a", prompt=say("1")), line("b", prompt=say("2"), model="typo")]
    batch.write([*lines, line("c", prompt=say("3"), model="mine"), "{oops"])
    assert batch.run_here().failed == 3
    [kept] = [row for row in batch.rows() if not row["error"]]

    batch.write([lines[0], line("b", prompt=say("2")), line("c", prompt=say("3"), model="mine")])
    tally = batch.run_here(served_model_name=["mine"])
    assert (tally.answered, tally.earlier, tally.failed, tally.changed) == (3, 1, 0, 0)
    assert batch.texts() == [("a", "1"), ("b", "2"), ("c", "3")]
    assert batch.count() == 3 and batch.rows()[0] == kept


def test_a_line_that_is_only_saved_differently_has_not_changed(batch):
    batch.write([line(1, prompt="é", max_tokens=2)])
    batch.run_here()
    body = {"max_tokens": 2.0, "seed": None, "prompt": "é"}
    batch.write([json.dumps({"body": body, "url": "/v1/completions", "custom_id": "1"})])
    tally = batch.run_here()
    assert (tally.earlier, tally.changed) == (1, 0)


def test_a_file_of_version_1_keeps_its_answers_and_has_the_rest_redone(old_batch):
    before = old_batch.rows()
    statuses = sorted(row["response"]["status_code"] for row in before if row["response"])
    assert statuses == [200] * 4 + [400, 503, 503]
    assert old_batch.target.read_text().count('"finish_reason":"abort"') == 2
    for earlier in (2, 8):
        tally = old_batch.run_here()
        assert (tally.answered, tally.earlier, tally.failed, tally.changed) == (8, earlier, 0, 0)
    assert old_batch.count() == 8
    assert old_batch.rows()[:2] == [row for row in before if "done" in str(row["custom_id"])]
    assert dict(old_batch.texts()) == {
        "done": "one",
        "also done": "two",
        "7": "three",
        "float": "four",
        "cut": "five 5 5 5 5 5 5",
        "cut too": "six 6 6 6 6 6 6",
        "asleep": "seven",
        "asleep too": "eight",
    }


def test_a_file_of_version_1_is_refused_under_another_name_or_version(old_batch):
    with pytest.raises(ConfigError, match="add --served-model-name fake"):
        old_batch.run_here(served_model_name=["other"])
    assert old_batch.target.read_bytes() == (VERSION_1 / "out.jsonl").read_bytes()

    info = fake_engine(make_config(model="fake")).info
    provenance = Provenance("out", [Origin("fake", None, 0)], info, ["fake"], {})
    provenance.observe([ControlState(weights_version=3, weights_digest="trained")])
    with pytest.raises(ConfigError, match=r"from version 0 .* has version 3"):
        provenance.check(3)


def test_a_quantization_with_a_hyphen_in_its_name_is_recognized_again():
    info = fake_engine(make_config(model="fake")).info
    info.fingerprint["quantization"] = "compressed-tensors"
    written = Provenance("out", [], info, ["fake"], {}).admit("fake", 0)
    resumed = Provenance("out", [Origin("fake", written, 0)], info, ["fake"], {})
    resumed.check(0)
    assert resumed.admit("fake", 0) == written


def test_a_kill_while_rows_are_being_removed_loses_nothing(old_batch):
    before = old_batch.target.read_bytes()
    (old_batch.target.parent / ".out.jsonl.tmp").write_bytes(before[:100])  # all that it leaves
    assert old_batch.run_here().answered == old_batch.count() == 8
    assert sorted(os.listdir(old_batch.target.parent)) == ["in.jsonl", "out.jsonl"]


def test_a_full_disk_while_rows_are_being_removed_loses_nothing(old_batch, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ConfigError, match=r"Cannot remove the failed rows .* No space"):
        old_batch.run_here()
    assert old_batch.target.read_bytes() == (VERSION_1 / "out.jsonl").read_bytes()
    assert sorted(os.listdir(old_batch.target.parent)) == ["in.jsonl", "out.jsonl"]


def test_the_file_keeps_its_lock_its_mode_and_its_link_when_rows_are_removed(old_batch):
    old_batch.target.chmod(0o600)
    (link := old_batch.target.with_name("link")).symlink_to(old_batch.target)
    output = OutputFile(link)
    assert output.remove_non_answers() == 6
    with pytest.raises(ConfigError, match="Another run"):
        OutputFile(old_batch.target)
    output.close()
    assert link.is_symlink() and old_batch.count() == 2 and link.stat().st_mode & 0o777 == 0o600


@pytest.fixture
def begun(tmp_path, tiny_model):
    """One line is answered, one has failed and one is to come."""
    batch, lines = Batch(tmp_path, None), [line("a", prompt="a"), line("b", prompt="b", n=0)]
    batch.write(lines)
    batch.run_here(launching(tiny_model))
    batch.write([*lines, line("c", prompt="c")])
    return batch


def test_another_model_is_refused_and_the_file_is_left_alone(begun, tiny_model, tmp_path):
    other = write_tiny_llama(tmp_path / "other", seed=5, bos_token_id=BOS, eos_token_id=EOS)
    before = begun.target.read_bytes()
    for core, cause in [
        (launching(write_tokenizer(other)), r"\(weights: \w+ then, \w+ now\)"),
        (launching(tiny_model, quantization="int8"), "quantization: none then, int8 now"),
        (launching(tiny_model, dtype="float16"), "dtype: .* float16 now"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            begun.run_here(core, served_model_name=[str(tiny_model)])
        assert begun.target.read_bytes() == before


def test_the_same_weights_go_on_under_another_path_and_with_other_sizes(
    begun, tiny_model, tmp_path
):
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    sizes = {"threads": 2, "max_model_len": 64, "kv_cache_memory_bytes": 45000, "max_num_seqs": 2}
    tally = begun.run_here(launching(moved, **sizes))
    assert (tally.answered, tally.earlier) == (2, 1)


def test_another_adapter_under_the_same_name_is_refused(tmp_path, lora_core, tiny_adapters):
    one, two = tiny_adapters
    batch = Batch(tmp_path, lora_core)
    batch.write([line(name, prompt="a", model=name, max_tokens=2) for name in ("x", "y")])
    assert batch.run_here(lora_modules=[f"x={one}"]).answered == 1
    with pytest.raises(ConfigError, match=r"from 'x'.*\(adapter: \w+ then, \w+ now\)"):
        batch.run_here(lora_modules=[f"x={two}", f"y={two}"])
    with pytest.raises(ConfigError, match=r"adapter: \w+ then, none now"):
        batch.run_here(served_model_name=["x"])
    assert batch.run_here(lora_modules=[f"y={two}"]).answered == 2
