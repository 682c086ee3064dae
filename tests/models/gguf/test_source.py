"""What a GGUF file lists must be what the checkpoint held before it was converted."""

import pickle
import re
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from engine_core.backends.interface import widened
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.families import read_spec
from engine_core.models.gguf.file import GgufFile
from engine_core.models.gguf.source import open_gguf_source
from engine_core.models.tensor_sources import list_tensors
from tests.tiny_gguf import ARCHITECTURES, write_tiny_gguf


def original_tensors(folder):
    checkpoint = Checkpoint.open(str(folder), None, with_weights=True)
    named = read_spec(checkpoint).names.apply(list_tensors(checkpoint).values())
    tensors = {name: tensor.read() for name, tensor in named.items()}
    config = checkpoint.read_json("config.json")
    return {k: x for name in tensors for k, x in as_used(name, tensors[name], config).items()}


def as_used(name, x, config):
    """Three matrices are listed as the engine multiplies them, so that they can stay packed."""
    if config["model_type"] == "gpt_oss" and re.search(r"experts.+weight", name):
        halves = {"gate": x.T[::2], "up": x.T[1::2]} if "gate_up" in name else {"": x.T}
        return {name.replace("gate_up", half): rows for half, rows in halves.items()}
    if "kv_b_proj" in name:
        heads, edge = np.split(x, config["num_attention_heads"]), config["qk_nope_head_dim"]
        pieces = {"keys": [h[:edge].T for h in heads], "values": [h[edge:] for h in heads]}
    elif "qkvz" in name:
        heads, key = np.split(x, config["linear_num_key_heads"]), config["linear_key_head_dim"]
        edges = pairwise([0, key, 2 * key, key + len(heads[0]) // 2])
        qkv = [head[start:end] for start, end in edges for head in heads]
        pieces = {"0": qkv, "1": [head[key + len(head) // 2 :] for head in heads]}
    else:
        return {name: x}
    return {name.replace("weight", f"{k}.weight"): np.vstack(rows) for k, rows in pieces.items()}


def assert_lists_the_original(path):
    listed = pickle.loads(pickle.dumps(open_gguf_source(GgufFile.open(path)).tensors))
    original = original_tensors(path.parent)
    assert listed.keys() == original.keys()
    for name, expected in original.items():
        tensor = listed[name]
        assert tensor.shape == expected.shape, name
        if expected.ndim == 2:
            assert_array_equal(tensor.read(), expected, name)
            rows = widened(tensor.read_rows(first := len(expected) // 3, len(expected)))
            assert_array_equal(rows, expected[first:], name)
        else:  # the converter rounds when it adds 1, or takes an exponential
            assert_allclose(tensor.read(), expected, atol=2e-7, err_msg=name)
    return listed


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_every_tensor_has_its_original_name_shape_and_values(tmp_path, family):
    listed = assert_lists_the_original(write_tiny_gguf(tmp_path, family, "Q4_1"))
    for name, tensor in listed.items():
        if tensor.stored_type == "Q4_1" and "indexer" not in name:  # whose inputs are never rounded
            assert str(tensor.encoding) == "Q4_1", name


def joined(fused, *modules, axis=0):
    """An edit that stores some modules as one, as some versions of the converter do."""

    def edit(tensors):
        for name in [name for name in tensors if f".{modules[-1]}." in name]:
            pieces = [tensors.pop(name.replace(modules[-1], each)) for each in modules]
            tensors[name.replace(modules[-1], fused)] = np.concatenate(pieces, axis)

    return edit


def a_tensor_for_each_expert(tensors):
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{i}"): x for i, x in enumerate(tensors.pop(name))}


def without_axes_of_one(tensors):
    """As llama-quantize leaves them."""
    tensors |= {name: x[0] for name, x in tensors.items() if x.ndim > 1 and len(x) == 1}


QKV = joined("attn_qkv", "attn_q", "attn_k", "attn_v")


@pytest.mark.parametrize(
    ("family", "edit", "settings"),
    [
        ("llama", QKV, {"attention_bias": True}),
        ("qwen3_5_text", QKV, {}),
        ("qwen3_5_text", joined("attn_qkv_gate", "attn_qkv", "attn_gate"), {}),
        ("qwen3_5_text", joined("ssm_beta_alpha", "ssm_beta", "ssm_alpha"), {}),
        ("qwen4_exp_text", joined("hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject"), {}),
        ("glm4_moe", joined("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1), {}),
        ("mixtral", a_tensor_for_each_expert, {}),
        ("qwen3_5_moe_text", without_axes_of_one, {}),
    ],
)
def test_other_converters_layouts_list_the_same_tensors(tmp_path, family, edit, settings):
    assert_lists_the_original(write_tiny_gguf(tmp_path, family, edit=edit, **settings))


def test_an_nvfp4_tensor_or_expert_is_multiplied_by_its_own_scale(tmp_path):
    def add_scales(tensors):
        some = tensors["output_norm.weight"]
        tensors["blk.0.attn_q.scale"], tensors["blk.0.attn_q.input_scale"] = some[:1], some[1:2]
        tensors["blk.1.ffn_up_exps.scale"] = some[:5]

    path = write_tiny_gguf(tmp_path, "mixtral", "NVFP4", edit=add_scales)
    listed, blocks = open_gguf_source(GgufFile.open(path)).tensors, original_tensors(tmp_path)
    scales = blocks["model.norm.weight"]
    for name, scale in {
        "0.self_attn.q_proj": scales[0],
        "0.self_attn.k_proj": 1,
        "1.block_sparse_moe.experts.3.w3": scales[3],
    }.items():
        name = f"model.layers.{name}.weight"
        assert_allclose(listed[name].read(), scale * blocks[name], rtol=1e-6)
