import json
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import save_file

from engine_core.backends.interface import DTYPES
from engine_core.core.weight_update import SentUpdate
from engine_core.models import tensor_sources
from engine_core.proto.errors import ConfigError
from engine_core.proto.messages import TensorSpec
from tests.backends.operations import assert_same_bits
from tests.models.decoding import Model, random_prompts, rewrite, weights_of
from tests.tiny_models import write_tiny_llama, write_tiny_model

PROMPTS = random_prompts(20)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj.weight"


def shard(folder):
    tensors = weights_of(folder)
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    return folder


def test_shards_and_windows_text_change_neither_bits_nor_digest(tmp_path):
    whole = Model(write_tiny_llama(tmp_path, dtype="bfloat16"))
    for path in shard(tmp_path).glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    sharded = Model(tmp_path)
    assert sharded.loaded.weights_digest == whole.loaded.weights_digest
    assert_same_bits(sharded.logits(PROMPTS), whole.logits(PROMPTS))


def test_one_changed_weight_changes_the_digest(tmp_path):
    before = Model(write_tiny_llama(tmp_path)).loaded.weights_digest
    changed = weights_of(tmp_path)[UP]
    changed[-1, -1] += 1
    assert Model(rewrite(tmp_path, {UP: changed})).loaded.weights_digest != before


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_keep_their_type_and_widen_without_loss(tmp_path, dtype):
    kept = Model(write_tiny_llama(tmp_path, dtype=dtype), dtype=dtype)
    widened = Model(tmp_path, dtype="float32")
    assert (Model(tmp_path).loaded.dtype, widened.loaded.dtype) == (dtype, "float32")
    assert_same_bits(widened.logits(PROMPTS), kept.logits(PROMPTS))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrowing_rounds_the_matrices(tmp_path, dtype, backend):
    narrowed = Model(write_tiny_llama(tmp_path), dtype=dtype, backend=backend)
    rounded = {
        name: x.astype(DTYPES[dtype]) for name, x in weights_of(tmp_path).items() if x.ndim > 1
    }
    expected = Model(rewrite(tmp_path, rounded), dtype=dtype, backend=backend)
    assert narrowed.loaded.dtype == expected.loaded.dtype == dtype
    assert_same_bits(narrowed.logits(PROMPTS), expected.logits(PROMPTS))


def test_matrices_of_several_types_are_all_widened(tmp_path):
    write_tiny_llama(tmp_path, dtype="bfloat16")
    rewrite(tmp_path, {UP: weights_of(tmp_path)[UP].astype(np.float16)})
    assert Model(tmp_path).loaded.dtype == "float32"


def test_a_tied_matrix_may_be_stored_under_either_name_or_both(tmp_path):
    tied = Model(write_tiny_llama(tmp_path, tie_word_embeddings=True))
    matrix = weights_of(tmp_path)[EMBEDDING]
    for changes in ({HEAD: matrix}, {EMBEDDING: None}):
        assert Model(rewrite(tmp_path, changes)).loaded.weights_digest == tied.loaded.weights_digest
    differing = Model(rewrite(tmp_path, {EMBEDDING: matrix, HEAD: 2 * matrix}))
    assert_same_bits(differing.logits(PROMPTS), 2 * tied.logits(PROMPTS))


def test_stored_rope_frequencies_are_ignored(tmp_path):
    before = Model(write_tiny_llama(tmp_path)).loaded.weights_digest
    rewrite(tmp_path, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)})
    assert Model(tmp_path).loaded.weights_digest == before


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({UP: None}, {}, rf"1 missing \({UP}\)"),
        ({"extra.bias": np.ones(2, np.float32)}, {}, r"1 unused \(extra.bias\)"),
        ({UP: np.ones((64, 160), np.float32)}, {}, rf"{UP} is \[64, 160\], not \[160, 64\]"),
        ({"norm.weight": np.ones(64, np.float32)}, {}, "are the weight model.norm.weight"),
        ({UP: np.ones((160, 64), np.int8)}, {}, f"{UP} has type I8"),
        ({UP: np.full((160, 64), 1e5, np.float32)}, {"dtype": "float16"}, "float16 can hold"),
        ({UP: np.full((160, 64), np.nan, np.float32)}, {"quantization": "int8"}, "NaN"),
        ({}, {"quantization": "int4", "backend": "reference"}, "does not quantize"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, changes, options, message):
    with pytest.raises(ConfigError, match=message):
        Model(rewrite(write_tiny_llama(tmp_path), changes), **options)


def test_weights_that_memory_cannot_hold_are_refused_before_they_load(tmp_path, monkeypatch):
    write_tiny_llama(tmp_path, vocab_size=8000)
    monkeypatch.setattr("engine_core.backends.host.free_memory", lambda: 2_000_000)
    with pytest.raises(ConfigError, match="need 4 MB, and 2 MB are free"):
        Model(tmp_path)
    Model(tmp_path, quantization="int8")


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_named(tmp_path, kept):
    path = write_tiny_llama(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ConfigError, match=r"model\.safetensors, which may be cut short"):
        Model(tmp_path)


def test_a_file_that_changes_after_it_was_listed_is_refused(tmp_path):
    path = write_tiny_llama(tmp_path) / "model.safetensors"
    *_, last = tensor_sources.list_file(path)
    assert_same_bits(last.read(), weights_of(tmp_path)[last.name])
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ConfigError, match=r"model\.safetensors changed while it was being read"):
        last.read()


def test_a_header_is_parsed_once_however_many_experts_it_lists(tmp_path, monkeypatch):
    write_tiny_model(tmp_path, "qwen3_moe", num_experts=32)
    monkeypatch.setattr(tensor_sources, "safe_open", spy := Mock(wraps=tensor_sources.safe_open))
    Model(tmp_path)
    assert spy.call_count == 1


def test_a_missing_shard_is_named(tmp_path):
    (shard(write_tiny_llama(tmp_path)) / "part-1.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"has no part-1\.safetensors"):
        Model(tmp_path)


def test_dummy_weights_need_only_a_config_and_repeat(tmp_path):
    (write_tiny_llama(tmp_path, dtype="bfloat16", mlp_bias=True) / "model.safetensors").unlink()
    first, second = (Model(tmp_path, load_format="dummy") for _ in range(2))
    assert first.loaded.dtype == "bfloat16"
    assert first.loaded.weights_digest == second.loaded.weights_digest
    assert_same_bits(first.logits(PROMPTS), second.logits(PROMPTS))
    assert len(set(first.logits(PROMPTS).argmax(axis=1))) > 5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_holds_little_beside_the_weights(pytestconfig):
    """Neither the file's pages nor a second copy of the tied embedding, which takes 54 MB."""
    script = """
import re
from huggingface_hub import snapshot_download
from tests.models.decoding import Model
def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
model = Model("HuggingFaceTB/SmolLM2-135M-Instruct")
print(peak() - before - (model.checkpoint.folder / "model.safetensors").stat().st_size)
"""
    excess = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath)
    assert int(excess) < 45e6


def test_biases_that_a_checkpoint_may_hold_by_expert_are_sent_only_as_a_matrix(tmp_path):
    model = Model(write_tiny_model(tmp_path, "gpt_oss"))
    experts = "model.layers.0.mlp.experts"
    count, width = weights_of(tmp_path)[f"{experts}.down_proj_bias"].shape
    specs = [TensorSpec(f"{experts}.{n}.down_proj.bias", "float32", (width,)) for n in range(count)]
    with pytest.raises(ConfigError, match=f"{count} unknown"):
        SentUpdate(model.loaded.weights, specs)
