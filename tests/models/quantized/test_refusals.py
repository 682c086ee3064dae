"""A checkpoint that would run wrongly is refused with the cause."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from engine_core.models.checkpoint import Checkpoint
from engine_core.proto.errors import ConfigError
from tests.models.decoding import Model, edit_json
from tests.models.quantized.test_formats import AWQ, FORMATS, FP8, GPTQ, change, quantized

MODULE = "model.layers.0.mlp.down_proj."


def compressed(format="pack-quantized", weights=None, **others):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights or {"num_bits": 4}}}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": groups,
    } | others


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quantized by 'bitsandbytes'"),
        ({"load_in_8bit": True}, "quantized by 'bitsandbytes'"),
        ({"bits": 4, "group_size": 64}, "quantized by 'mlx'"),
        ({"quant_method": "exl3", "bits": 4.0}, "quantized by 'exl3'"),
        ("awq", "quantization_config must be an object"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin' rather than"),
        (GPTQ | {"format": "bitblas"}, "format is 'bitblas'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation is set"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 64}}, "adapter is set"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (GPTQ | {"dynamic": {"mlp": {"bits": 5}}}, "bits is 5 rather than one of 2, 3, 4, 8"),
        (GPTQ | {"group_size": "128"}, "Expected `int | null`, got `str` - at `group_size`"),
        (AWQ | {"version": "GEMV"}, "version is 'gemv' rather than 'gemm'"),
        (AWQ | {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        ({"quant_method": "auto-round", "packing_format": "mlx"}, "packing_format is 'mlx'"),
        (compressed("marlin-24"), "format is 'marlin-24'"),
        (compressed("dense"), "format is 'dense'"),
        (compressed(weights={"type": "codebook"}), "type is 'codebook'"),
        (compressed(weights={"type": "float", "num_bits": 6}), "num_bits of float weights is 6"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask'"),
        (compressed(transform_config={"config_groups": {"R4": {}}}), "transform_config is set"),
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype is 'fp4'"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "GPTQModel's FP8"),
        (FP8 | {"weight_block_size": [0, 128]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
    ],
)
def test_a_config_alone_shows_what_cannot_run(tmp_path, settings, cause):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    with pytest.raises(ConfigError, match=r"In its config\.json") as refusal:
        Checkpoint.open(str(tmp_path), None, with_weights=True)
    assert cause in str(refusal.value)


def with_nan(tensor):
    values = tensor.float()
    values.view(-1)[-1] = torch.nan
    return values.to(tensor.dtype)


@pytest.mark.parametrize(
    ("format", "suffix", "spoil", "cause"),
    [
        ("awq", "scales", lambda x: None, f"it has no {MODULE}scales"),
        ("awq", "qzeros", lambda x: x[:-1], "qzeros is [4, 8], not [5, 8]"),
        ("awq", "qweight", lambda x: x.short(), "qweight has type I16, not I32"),
        ("awq", "qweight", lambda x: x.flatten(), "qweight has the shape [1280]"),
        ("gptq", "qweight", lambda x: None, f"it has no {MODULE}qweight"),
        ("gptq", "qweight", lambda x: x[:-1], "qweight is [19, 64], not [20, 64]"),
        ("gptq", "g_idx", lambda x: x.flip(0) // 2, "does not put 32 inputs in each group"),
        ("gptq", "scales", with_nan, "scales holds NaN"),
        ("gptq", "bias", lambda _: torch.ones(64), f"1 unused ({MODULE}bias)"),
        ("gptq", "weight", lambda _: torch.ones(64, 160), "stored both quantized and not"),
        ("W4A16_ASYM", "weight_zero_point", lambda x: None, "has no model.layers.0.mlp.down_proj"),
        ("W4A16_ASYM", "weight_shape", lambda x: x - 8, "has 64 rows, and weight_shape 56"),
        ("W4AFP8", "weight", lambda x: 2 * x, "more than the config's 4 bits"),
        ("fp8 as Qwen's", "weight_scale_inv", lambda x: None, f"has no {MODULE}weight_scale"),
        ("fp8 as Qwen's", "weight_scale_inv", lambda x: x.T, "[5, 4], which fits no division"),
        ("fp8 as Qwen's", "weight", with_nan, "it holds NaN"),
        ("fp8 as Qwen's", "weight", lambda x: x.bfloat16(), "has scales, but its type is BF16"),
        ("fp8 as Qwen's", "weight", lambda x: x.view(torch.int8), "has type I8, not"),
        ("FP8_BLOCK and NVFP4", "weight_global_scale", lambda x: 0 * x, "global_scale is 0.0"),
        ("modelopt", "pre_quant_scale", lambda _: torch.ones(160), "1 unused"),
    ],
)
def test_tensors_that_disagree_are_named(tmp_path, format, suffix, spoil, cause):
    folder, _ = quantized(tmp_path, format, num_hidden_layers=1)
    old = load_file(folder / "model.safetensors").get(MODULE + suffix)
    with pytest.raises(ConfigError) as refusal:
        Model(change(folder, more={MODULE + suffix: spoil(old)}))
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"bits": 8}, r"qzeros is \[5, 8\], which fits no width of \[8\] bits"),
        ({"group_size": 128}, r"fits no division of \[64, 160\] weights into groups of 1 by 128"),
        ({"format": "gptq_v2"}, "every zero point is 7 and not 8.* should probably be 'gptq'"),
        ({"quant_method": "awq"}, "The awq weights of model.layers.0.mlp.down_proj do not agree"),
    ],
)
def test_so_is_a_config_that_describes_other_tensors(tmp_path, changes, cause):
    folder, _ = quantized(tmp_path, "gptq", num_hidden_layers=1)
    edit_json(folder / "config.json", quantization_config=FORMATS["gptq"][0] | changes)
    with pytest.raises(ConfigError, match=cause):
        Model(folder)


def test_a_file_that_was_cut_short_is_named(tmp_path):
    path = quantized(tmp_path, "awq", num_hidden_layers=1)[0] / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ConfigError, match=r"model\.safetensors, which may be cut short"):
        Model(path.parent)


def test_reading_quantized_weights_needs_no_torch(tmp_path):
    folder, _ = quantized(tmp_path, "FP8_BLOCK and NVFP4", num_hidden_layers=1)
    code = "import sys; from tests.models.decoding import Model; Model(sys.argv[1]); "
    subprocess.run(
        [sys.executable, "-c", code + "assert 'torch' not in sys.modules", folder], check=True
    )
