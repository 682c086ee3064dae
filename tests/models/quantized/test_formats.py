"""A quantized checkpoint gives the values that its library means, and transformers' logits."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file

from engine_core import LLMEngine, SamplingParams
from engine_core.backends.interface import Encoding, widened
from engine_core.core.weight_update import CheckpointUpdate
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.quantized import input_major
from engine_core.models.sources import open_source
from tests.backends.operations import assert_same_bits
from tests.models.decoding import Model, edit_json, random_prompts, weights_of
from tests.models.quantized import writers
from tests.models.quantized.writers import LINEARS, Compressed, awq, fp8, gptq, quantize, save
from tests.models.test_decoder import logprobs, transformers_logprobs
from tests.tiny_models import TINY_FAMILIES, write_tiny_llama, write_tiny_model
from tests.tiny_vision import TINY_VLMS, random_image

PROMPTS = random_prompts(24)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 32]}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "sym": False}
BY_GPTQMODEL = {"sym": False, "meta": {"quantizer": ["gptqmodel:5.6.0"]}}
asymmetric = partial(gptq, symmetric=False)


def compressed(*groups):
    """Where there are two, the first takes the attention."""
    patterns = [r"self_attn.*proj", LINEARS][-len(groups) :]
    return writers.compressed_settings(*groups), dict(zip(patterns, groups, strict=True))


def with_group_order(weights):
    """As llm-compressor wrote `actorder="group"`, which its newer releases no longer do."""
    order = np.random.default_rng(0).permutation(weights.shape[1])
    stored, values = Compressed("W4A16", group_size=32)(weights[:, order])
    codes = stored["weight_packed"].numpy()[..., None] >> np.arange(0, 32, 4) & 15
    places = order.argsort()
    stored["weight_packed"] = writers.words(codes.reshape(weights.shape)[:, places], 4)
    return stored | {"weight_g_idx": torch.from_numpy(places // 32).int()}, values[:, places]


FORMATS = {
    "awq": (AWQ, awq()),
    "awq, in part": (AWQ | {"modules_to_not_convert": ["k_proj"]}, {r"[qv]_proj|mlp": awq()}),
    "gptq": (GPTQ, gptq()),
    "gptq, a short last group": (GPTQ | {"group_size": 128}, gptq(size=128, ordered=True)),
    "gptq, whole rows": (GPTQ | {"group_size": -1, "bits": 8}, gptq(8, 0, g_idx=False)),
    "gptq, zero points": (GPTQ | {"sym": False}, asymmetric(ordered=True)),
    "gptq_v2": (GPTQ | {"sym": False, "format": "gptq_v2"}, asymmetric(zeros="true")),
    "gptq, by GPTQModel": (GPTQ | BY_GPTQMODEL, asymmetric(zeros="words less ones")),
    "gptq, overrides": (
        GPTQ
        | BY_GPTQMODEL
        | {"dynamic": {"+:q": {"bits": 2}, "+:k": {"bits": 3}, "-:v": {}}}
        | {"extra_config": {"up": {"bits": 8, "group_size": 16}, "down": {"bits": 16}}},
        {"q_proj": asymmetric(2, zeros="words less ones"), "k_proj": asymmetric(3)}
        | {"up_proj": gptq(8, 16), "gate_proj|lm_head": gptq()},
    ),
    "auto-round": (AUTO_ROUND | {"packing_format": "auto_round"}, asymmetric(zeros="true")),
    "auto-round as gptq": (AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, asymmetric()),
    "auto-round as awq": (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, awq()),
    "W4A16 and W8A16": compressed(*(Compressed(f"W{n}A16", group_size=32) for n in (4, 8))),
    "W3A16 and W6A16": compressed(
        Compressed("W3A16", group_size=32, symmetric=False), Compressed("W6A16", group_size=16)
    ),
    "W4A16_ASYM": compressed(Compressed("W4A16_ASYM", torch.float16, group_size=16)),
    "W4A16, group order": (compressed(Compressed("W4A16", group_size=32))[0], with_group_order),
    "W8A8": compressed(Compressed("W8A8", symmetric=False), Compressed("W8A8")),
    "W4AFP8": compressed(Compressed("W4AFP8", group_size=32)),
    "FP8 and FP8_DYNAMIC": compressed(Compressed("FP8"), Compressed("FP8_DYNAMIC")),
    "FP8_BLOCK and NVFP4": compressed(
        Compressed("FP8_BLOCK", block_structure=[24, 32]), Compressed("NVFP4")
    ),
    "MXFP8 and MXFP4": compressed(Compressed("MXFP8"), Compressed("MXFP4")),
    "fp8 as DeepSeek's": (FP8 | {"weight_block_size": [48, 128]}, fp8((48, 128))),
    "fp8 as Qwen's": (FP8, fp8(scale_type=torch.bfloat16)),
    "fp8 as Mistral's": (FP8 | {"weight_block_size": None}, fp8(None, torch.bfloat16)),
    "fp8, powers of two": (
        FP8 | {"scale_fmt": "ue8m0"},
        {"mlp": fp8(scale_type=torch.uint8, scale_fmt="ue8m0")}
        | {LINEARS: fp8(scale_type=torch.float8_e8m0fnu, scale_fmt="ue8m0")},
    ),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
        | {"quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}}},
        {"mlp": writers.modelopt_nvfp4, LINEARS: writers.modelopt_fp8},
    ),
}


def quantized(tmp_path, format, family="llama", **overrides):
    """A checkpoint, and one of plain floats with the same values."""
    settings, write = FORMATS[format]
    plain = write_tiny_model(tmp_path / "plain", family, **overrides)
    patterns = write if isinstance(write, dict) else {LINEARS: write}
    return quantize(plain, tmp_path / "quantized", settings, patterns), plain


def source_of(folder):
    return open_source(Checkpoint.open(str(folder), None, with_weights=True))


def assert_runs_as(folder, plain):
    expected = transformers_logprobs(plain, PROMPTS)
    load = partial(Model, folder, kv_cache_dtype="float32")
    assert_allclose(logprobs(load(backend="reference").logits(PROMPTS)), expected, atol=1e-3)
    model = load()
    assert model.description.quantization.bits < 32
    assert_allclose(logprobs(whole := model.logits(PROMPTS)), expected, atol=1e-2)
    assert_same_bits(model.logits(PROMPTS, most_chunk=7), whole)


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_keeps_its_values(tmp_path, format):
    folder, plain = quantized(tmp_path, format, num_hidden_layers=1)
    tensors, expected = source_of(folder).tensors, weights_of(plain)
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        assert_array_equal(tensor.as_floats().read(), expected[name], name)
        if tensor.quantized:
            assert isinstance(tensor.encoding, Encoding)
            assert_array_equal(widened(tensor.read_rows(17, 30)), expected[name][17:30], name)
            last = tensor.shape[0] - 3
            assert_array_equal(widened(tensor.read_rows(last, last + 2)), expected[name][-3:-1])
    assert_runs_as(folder, plain)


# These take matrices of any shape.
FORMATS["W4A16, whole rows"] = compressed(Compressed("W4A16", strategy="channel", group_size=None))
ANY_SHAPE = ["gptq, zero points", "fp8 as Qwen's", "W4A16, whole rows"]
FAMILY_FORMATS = {family: ANY_SHAPE[len(family) % 3] for family in TINY_FAMILIES}
FAMILY_FORMATS |= dict.fromkeys(("phi3", "qwen3_next", "qwen3_moe"), "gptq, zero points")
FAMILY_FORMATS |= dict.fromkeys(("deepseek_v3", "gpt_oss"), "fp8 as Qwen's")


@pytest.mark.parametrize(("family", "format"), FAMILY_FORMATS.items())
def test_every_family_runs_quantized(tmp_path, family, format):
    assert_runs_as(*quantized(tmp_path, format, family))


def test_gpt_oss_runs_as_openai_stores_it(tmp_path):
    plain = write_tiny_model(tmp_path / "plain", "gpt_oss", intermediate_size=96)
    folder = writers.quantize_stacks(plain, tmp_path, {"quant_method": "mxfp4"}, writers.mxfp4)
    tensors, expected, experts = (
        source_of(folder).tensors,
        weights_of(plain),
        "model.layers.1.mlp.experts",
    )
    up = tensors[f"{experts}.3.up_proj.weight"].as_floats().read()
    assert_array_equal(up, expected[f"{experts}.gate_up_proj"][3, :, 1::2].T)
    assert_runs_as(folder, plain)


@pytest.mark.parametrize("block", [(16, 32), None])
def test_experts_may_stay_in_stacks_of_fp8(tmp_path, block):
    plain = write_tiny_model(tmp_path / "plain", "qwen3_5_moe_text")
    settings = FP8 | {"weight_block_size": block}
    assert_runs_as(writers.quantize_stacks(plain, tmp_path, settings, fp8(block)), plain)


def change(folder, new_name=str, more=None):
    tensors = load_file(folder / "model.safetensors")
    return save(folder, {new_name(name): x for name, x in tensors.items()} | (more or {}))


def test_the_shards_of_an_ngram_table_share_one_scale(tmp_path):
    scale = torch.tensor([0.003]).bfloat16()

    def write(shard):
        codes = (shard / scale).to(torch.float8_e4m3fn)
        return {"weight": codes}, codes.float() * scale.float()

    plain = write_tiny_model(tmp_path / "plain", "qwen4_exp_text")
    folder = quantize(plain, tmp_path, FP8, {r"\.shard_": write})
    tables = {name.partition("shard_")[0] for name in weights_of(plain) if ".shard_" in name}
    assert_runs_as(change(folder, more={f"{table}weight_scale": scale for table in tables}), plain)


@pytest.mark.parametrize("family", ["mixtral", "lfm2_moe"])
def test_experts_may_have_the_names_that_llm_compressor_gives_them(tmp_path, family):
    def new_name(name):
        for old, new in {".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}.items():
            name = name.replace(old, new) if ".experts." in name else name
        return name

    folder, _ = quantized(tmp_path, "W4A16, whole rows", family)
    digest = Model(folder).loaded.weights_digest
    assert Model(change(folder, new_name)).loaded.weights_digest == digest


@pytest.mark.parametrize("inside", [False, True])
def test_the_text_half_of_a_multimodal_model_runs(tmp_path, inside):
    folder, _ = quantized(tmp_path, "fp8 as Mistral's", "ministral3")
    expected, text = Model(folder).logits(PROMPTS), json.loads((folder / "config.json").read_text())
    outer = {} if inside else {"quantization_config": text.pop("quantization_config")}
    config = {"model_type": "mistral3", "text_config": text, "tie_word_embeddings": False} | outer
    (folder / "config.json").write_text(json.dumps(config))
    tower, _ = fp8(None)(torch.ones(8, 8))
    change(folder, "language_model.{}".format, {f"vision_tower.q.{k}": tower[k] for k in tower})
    assert_same_bits(Model(folder).logits(PROMPTS), expected)


def test_a_quantized_tower_gives_what_its_values_give(tmp_path):
    write, mark = TINY_VLMS["qwen3_5"]
    write(plain := tmp_path / "plain")
    folder = shutil.copytree(plain, tmp_path / "quantized")
    quantize(plain, folder, FP8, {rf"visual.*(qkv|fc\d)\.weight|{LINEARS}": fp8()})
    prompt = {"prompt": f"hello {mark} cat", "multi_modal_data": {"image": [random_image()]}}
    results = []
    for each in (folder, plain):
        with LLMEngine.in_process(each, kv_cache_dtype="float32", threads=1) as engine:
            engine.add_request(
                "image", prompt, SamplingParams(max_tokens=4, temperature=0, logprobs=0)
            )
            while engine.has_unfinished_requests():
                outputs = engine.step()
        results.append(outputs[0].outputs[0])
    assert results[0].token_ids == results[1].token_ids
    assert results[0].cumulative_logprob == pytest.approx(results[1].cumulative_logprob, abs=1e-2)


def test_an_expert_that_was_never_calibrated_stays_packed_among_ordered_ones(tmp_path):
    plain = write_tiny_model(tmp_path / "plain", "mixtral")
    folder = quantize(plain, tmp_path, GPTQ, {r"experts\.2\.": gptq(), LINEARS: gptq(ordered=True)})
    slots = Model(folder).loaded.weights.slots
    assert all(slots[name].format.ordered for name in slots if ".experts." in name)
    assert_runs_as(folder, plain)


@pytest.mark.parametrize("format", ["awq", "gptq, zero points"])
def test_a_large_matrix_is_read_in_several_passes(tmp_path, monkeypatch, format):
    for name, value in {"_RUN_WEIGHTS": 1, "_RUNS_IN_PASS": 2, "_WORDS_IN_READ": 500}.items():
        monkeypatch.setattr(input_major, name, value)
    folder, plain = quantized(tmp_path, format, num_hidden_layers=1, intermediate_size=288)
    runs = list(source_of(folder).tensors[name := "model.layers.0.mlp.up_proj.weight"].runs())
    assert [first for first, _ in runs] == [0, 64, 128, 192, 256]
    assert_array_equal(np.vstack([widened(rows) for _, rows in runs]), weights_of(plain)[name])


def test_what_only_other_engines_need_is_passed_over(tmp_path):
    folder, _ = quantized(tmp_path, "gptq", "qwen2")
    expected, attention = Model(folder).logits(PROMPTS), "model.layers.0.self_attn"
    unneeded = {f"{attention}.{name}": torch.ones(1) for name in ("k_scale", "o_proj.input_scale")}
    change(folder, more=unneeded | {f"{attention}.o_proj.bias": torch.zeros(64).half()})
    model = Model(folder)
    assert_same_bits(model.logits(PROMPTS), expected)

    table = model.loaded.weights  # as after the deepest sleep
    model.backend.weight_memory.release(keep=False)
    model.backend.weight_memory.restore()
    update = CheckpointUpdate(table, table.place_checkpoint(model.checkpoint))
    while update.read_next():
        pass
    assert_same_bits(model.logits(PROMPTS), expected)


@pytest.mark.parametrize(
    ("format", "file", "content"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("modelopt", "hf_quant_config.json", {"quantization": FORMATS["modelopt"][0]}),
    ],
)
def test_an_older_upload_has_its_settings_in_a_file_of_their_own(tmp_path, format, file, content):
    folder, _ = quantized(tmp_path, format)
    digest = Model(folder).loaded.weights_digest
    edit_json(folder / "config.json", quantization_config=None)
    if format == "gptq":
        content = content | {"model_file_base_name": "gptq_model-4bit-32g"}
        (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    (folder / file).write_text(json.dumps(content))
    assert Model(folder).loaded.weights_digest == digest
    assert folder / file in source_of(folder).files


def test_such_a_file_completes_a_config_of_the_same_method_only(tmp_path):
    folder, _ = quantized(tmp_path, "gptq_v2")
    digest, settings = Model(folder).loaded.weights_digest, FORMATS["gptq_v2"][0]
    edit_json(folder / "config.json", quantization_config=GPTQ)
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    stale = {"w_bit": 4, "q_group_size": 64, "format": "gemm"}
    (folder / "quant_config.json").write_text(json.dumps(stale))
    assert Model(folder).loaded.weights_digest == digest


def test_a_copy_in_floats_that_kept_its_old_config_runs_as_any_other(tmp_path):
    folder = write_tiny_llama(tmp_path)
    expected = Model(folder).logits(PROMPTS)
    edit_json(folder / "config.json", quantization_config=FP8)
    model = Model(folder)
    assert model.description.quantization is None
    assert_same_bits(model.logits(PROMPTS), expected)
