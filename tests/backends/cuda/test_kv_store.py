"""A core on the cuda backend starts from another's blocks."""

from functools import partial

import pytest

from engine_core.backends.cuda import self_check
from tests.backends.cuda.test_engine import TWO_HEADS
from tests.backends.cuda.test_families import write_small
from tests.runner.driving import request
from tests.tiny_models import write_tiny_model


@pytest.mark.parametrize(
    "family", ["llama", pytest.param("qwen3_5_text", marks=pytest.mark.exhaustive)]
)
def test_a_block_that_was_saved_with_two_steps_in_flight_gives_the_same_bits(
    drive, tmp_path, monkeypatch, caplog, family
):
    monkeypatch.setattr(self_check, "check_kernels", lambda *_: None)
    write = partial(write_tiny_model, **TWO_HEADS) if family == "llama" else write_small
    model = write(tmp_path / "model", family)
    options = {"max_model_len": 70, "max_num_seqs": 1, "max_num_batched_tokens": 32}
    options |= {"enforce_eager": True, "kv_store": tmp_path / "store", "kv_store_loads": "always"}
    asked, first = request(range(10, 76), max_tokens=1), drive(model, **options)
    expected = first.together([asked])
    assert first.engine.scheduler.stats().kv_store_saved_bytes
    assert (again := drive(model, **options).together([asked])) == expected
    assert again[0].num_cached_tokens == 64 and "block store" not in caplog.text


def test_without_batch_invariance_nothing_is_shared(drive, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(self_check, "check_kernels", lambda *_: None)
    model = write_tiny_model(tmp_path / "model", "llama", num_hidden_layers=1, **TWO_HEADS)
    options = {"max_model_len": 2, "enforce_eager": True, "batch_invariant": False}
    drive(model, kv_store=tmp_path, max_num_batched_tokens=2, **options)
    assert "The block store is not used" in caplog.text
