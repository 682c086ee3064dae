"""A 16-bit matrix stays exact where 12 bits would be worse than inputs in bfloat16."""

from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.interface import DTYPES
from engine_core.core.weight_update import CheckpointUpdate
from engine_core.models import loader
from engine_core.models.checkpoint import Checkpoint
from tests.backends.operations import assert_same_bits, linear, pack
from tests.models.decoding import Model, random_prompts, rewrite, weights_of
from tests.models.test_formats import held
from tests.models.test_sharding import Divided
from tests.tiny_models import write_tiny_llama, write_tiny_model

PROMPTS = random_prompts(40)
BFLOAT16 = DTYPES["bfloat16"]
GATE, UP = (f"model.layers.1.mlp.{each}_proj.weight" for each in ("gate", "up"))
GAIN = "model.layers.1.post_attention_layernorm.weight"


def scale_column(folder, factors, column=5):
    tensors = weights_of(folder)
    for name, factor in factors.items():
        tensors[name][..., column] *= BFLOAT16.type(factor)
    return rewrite(folder, tensors)


@pytest.fixture
def planted(tmp_path):
    """The same function, from a column 256 times as large and an input as much smaller."""
    folder = write_tiny_llama(tmp_path / "planted", dtype="bfloat16")
    return scale_column(folder, {GATE: 256, UP: 256, GAIN: 1 / 256})


def exact_names(model):
    return {name for name, format in held(model).items() if format != "int12"}


@pytest.mark.parametrize("size", [1, 8, 64, 4096])
def test_a_huge_weight_in_each_run_is_worse_than_bfloat16_only_if_its_input_is_small(size):
    random, backend = np.random.default_rng(0), CpuBackend(1, "float16")
    weights, x = random.standard_normal((2, 64, 256), np.float32)
    weights[:, ::64] *= size
    matrix = pack(backend, weights, "int12")

    def error_ratio():
        ours = linear(backend, matrix, x, 64) - x @ weights.T
        theirs = (x.astype(BFLOAT16).astype(np.float32) - x) @ weights.T
        return np.square(ours).sum() / np.square(theirs).sum()

    assert error_ratio() < 0.6
    x[:, ::64] /= size
    assert (error_ratio() > 1) == (size >= 64)


def test_only_the_matrices_with_outliers_stay_exact_and_the_logits_stay_close(planted, monkeypatch):
    model, exact = Model(planted), Model(planted, dtype="bfloat16").logits(PROMPTS)
    assert exact_names(model) == {GATE, UP}
    monkeypatch.setattr(loader, "find_outliers", lambda _: [])
    rounded = Model(planted, weight_cache_bytes=0)
    errors = [np.median(abs(each.logits(PROMPTS) - exact)) for each in (model, rounded)]
    assert errors[0] < 0.002 * exact.std() and errors[1] > 10 * errors[0]


def test_ranks_keep_the_same_matrices_exact(planted):
    divided, exact = Divided(planted, 2), Model(planted, dtype="bfloat16").logits(PROMPTS)
    for share in divided.shares:
        slots = share.weights.slots
        assert {name for name in slots if slots[name].format == "bfloat16"} == {GATE, UP}
    assert np.median(abs(divided.logits(PROMPTS) - exact)) < 0.002 * exact.std()


def test_one_part_of_a_fused_matrix_may_stay_exact_and_it_is_measured_so(tmp_path):
    folder, sizes = write_tiny_llama(tmp_path, dtype="bfloat16"), []
    for factor in (1, 256):
        model = Model(scale_column(folder, {UP: factor}))
        sizes.append(model.description.measure(CpuBackend(1, "float16")).weight_bytes)
    assert exact_names(model) == {UP} and sizes[0] < sizes[1]
    exact = Model(folder, dtype="bfloat16").logits(PROMPTS)
    assert 0 < np.median(abs(model.logits(PROMPTS) - exact)) < 0.002 * exact.std()


def test_an_unused_column_is_no_outlier(tmp_path):
    down = "model.layers.0.mlp.down_proj.weight"
    folder = scale_column(write_tiny_llama(tmp_path, dtype="bfloat16"), {down: 0})
    assert not exact_names(Model(folder))


def test_the_experts_of_a_layer_stay_exact_together(tmp_path):
    folder = write_tiny_model(tmp_path, "qwen3_moe", dtype="bfloat16")
    before = held(Model(folder))
    downs = [name for name in before if ".layers.2.mlp.experts." in name and "down" in name]
    model = Model(scale_column(folder, {downs[1]: 4096}))
    assert len(downs) > 2 and held(model) == before | dict.fromkeys(downs, "bfloat16")


def test_a_later_start_recalls_them_until_the_file_changes(planted, tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "find_outliers", find := Mock(wraps=loader.find_outliers))
    start = partial(Model, planted, weight_cache_dir=tmp_path / "cache")
    first, later = start(), start()
    assert find.call_count == 1
    for other in (later, start(weight_cache_bytes=0)):
        assert other.loaded.weights_digest == first.loaded.weights_digest
        assert_same_bits(other.logits(PROMPTS), first.logits(PROMPTS))
    scale_column(planted, {GATE: 1 / 256})
    assert exact_names(start()) == {UP}


def test_an_update_keeps_the_formats_and_the_digest_tells_them_apart(planted, tmp_path):
    launched, plain = Model(planted), Model(write_tiny_llama(tmp_path / "plain", dtype="bfloat16"))
    expected, digests = launched.logits(PROMPTS), []
    for model in (launched, plain):
        table = model.loaded.weights
        update = CheckpointUpdate(table, table.place_checkpoint(Checkpoint.local(str(planted))))
        while update.read_next():
            pass
        digests.append(table.model_digest(update.digests()))
    assert_same_bits(launched.logits(PROMPTS), expected)
    assert not exact_names(plain)
    assert digests[0] == launched.loaded.weights_digest != digests[1]
