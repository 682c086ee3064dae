"""Which format each matrix is held in, and what the options mean for a quantized checkpoint."""

import logging

import pytest
from numpy.testing import assert_allclose

from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.interface import DTYPES, Encoding
from engine_core.models.catalog import open_model, vet_weights
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.formats import ROUNDINGS
from engine_core.proto.config import EngineConfig, make_config
from engine_core.proto.engine_args import split_options
from engine_core.proto.errors import ConfigError, InvalidRequestError
from engine_core.proto.options import choices_of
from tests.backends.operations import assert_same_bits
from tests.models.decoding import Model, random_prompts, rewrite, weights_of
from tests.models.quantized.writers import LINEARS, awq, gptq, quantize
from tests.models.test_sharding import Divided
from tests.tiny_gguf import write_tiny_gguf
from tests.tiny_models import write_tiny_adapter, write_tiny_llama, write_tiny_model

PROMPTS = random_prompts(12)
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    new = tmp_path_factory.mktemp
    plain = write_tiny_llama(new("plain"))
    return {
        "plain": plain,
        "awq": quantize(plain, new("awq"), AWQ, {LINEARS: awq()}),
        "Q8_0": write_tiny_gguf(new("q8")),
        "F16": write_tiny_gguf(new("f16"), types="F16"),
    }


def held(model):
    slots = model.loaded.weights.slots
    return {name: str(slot.format) for name, slot in slots.items() if slot.format}


def test_the_option_lists_every_format_that_floats_can_be_quantized_to():
    own = {name for name, each in ROUNDINGS.items() if each.vocabulary}
    assert own <= set(choices_of(EngineConfig)["quantization"])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("awq", {"quantization": "awq_marlin", "load_format": "safetensors"}),
        ("Q8_0", {"quantization": "gguf", "load_format": "gguf", "dtype": "half"}),
    ],
)
def test_vllms_options_change_nothing_if_they_agree_with_the_checkpoint(models, kind, options):
    config, *_ = split_options(model=str(models[kind]), **options)
    told = Model(models[kind], **{name: getattr(config, name) for name in options})
    plain = Model(models[kind])
    assert told.description.quantization == plain.description.quantization
    assert told.loaded.dtype == plain.loaded.dtype
    assert_same_bits(told.logits(PROMPTS), plain.logits(PROMPTS))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("awq", {"quantization": "gptq"}, "quantization is 'gptq', but .* is 'awq'"),
        ("Q8_0", {"quantization": "int4"}, r"already quantized \(Q8_0\)"),
        ("plain", {"quantization": "fp8"}, "is not quantized.* int8 or int4"),
        ("awq", {"quantization": "awq", "load_format": "dummy"}, "dummy weights are not quantized"),
        ("awq", {"load_format": "gguf"}, "is in safetensors files"),
        ("Q8_0", {"load_format": "safetensors"}, "is a GGUF file"),
        ("awq", {"model_impl": "transformers"}, "cannot read weights in awq"),
        ("F16", {"model_impl": "transformers"}, "run only as native models"),
    ],
)
def test_options_that_disagree_are_refused(models, kind, options, message):
    with pytest.raises(ConfigError, match=message):
        Model(models[kind], **options)


@pytest.mark.parametrize("kind", ["awq", "Q8_0"])
def test_a_backend_without_the_kernels_refuses_before_any_weight_is_read(models, kind):
    class Lacking(CpuBackend):
        name, features = "cuda", frozenset()

    config = make_config(model=str(models[kind]))
    with pytest.raises(ConfigError, match=r"cuda backend has no kernels for GGUF .* --device cpu"):
        open_model(Checkpoint.from_config(config), config, Lacking(1, "float16"))
    if kind == "awq":  # or downloaded
        bare = Checkpoint.open(config.model, None, with_weights=False)
        with pytest.raises(ConfigError, match="cuda backend has no kernels"):
            vet_weights(bare, config, Lacking(1, "float16"))


def test_a_gguf_file_of_floats_is_quantized_as_its_safetensors_are(models):
    file = models["F16"]
    assert Model(file).description.quantization is None
    ours, theirs = (Model(each, quantization="int8") for each in (file, file.parent))
    assert_same_bits(ours.logits(PROMPTS), theirs.logits(PROMPTS))


def test_dtype_rounds_only_what_the_checkpoint_left_unquantized(models):
    formats = held(Model(models["awq"], dtype="bfloat16"))
    assert formats.pop("lm_head.weight") == formats.pop("model.embed_tokens.weight") == "bfloat16"
    assert set(formats.values()) == {"W4A16"}


def test_a_float32_router_does_not_widen_the_other_matrices(tmp_path):
    model = Model(write_tiny_gguf(tmp_path, "qwen3_moe", "BF16"))
    wide = [name for name, format in held(model).items() if format != "int12"]
    assert wide == [f"model.layers.{layer}.mlp.gate.weight" for layer in (0, 1)]


def test_the_parts_of_one_matrix_keep_their_own_types(tmp_path):
    types = {"attn_k": "F16", "attn_v": "Q5_1", "ffn_gate": "Q4_0"}
    file = write_tiny_gguf(tmp_path, types=lambda name: types.get(name.split(".")[-2], "Q8_0"))
    model, layer = Model(file), "model.layers.0.{}_proj.weight"
    parts = "self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"
    found = [held(model)[layer.format(part)] for part in parts]
    assert found == ["Q8_0", "int12", "Q5_1", "Q4_0", "Q8_0"]
    exact = Model(tmp_path).logits(PROMPTS)
    assert abs(model.logits(PROMPTS) - exact).mean() < 0.03 * exact.std()


def test_what_is_widened_keeps_its_values_and_gets_one_line(tmp_path, caplog):
    """A router, and a layer's experts of which one has other bits."""
    plain = write_tiny_model(tmp_path / "plain", "qwen3_moe", mlp_only_layers=[])
    writers = {r"0\.mlp\.gate\.weight": gptq(), r"0\.mlp\.experts\.1\.up_proj": gptq()}
    folder = quantize(plain, tmp_path / "gptq", GPTQ, writers)
    with caplog.at_level(logging.INFO, "engine_core.models.loader"):
        model = Model(folder)
    [line] = [each.message for each in caplog.records if "widened" in each.message]
    assert line.startswith("2 tensors of") and line.endswith(" MB.")
    assert_same_bits(model.logits(PROMPTS), Model(plain).logits(PROMPTS))


def test_memory_is_judged_by_the_packed_size_before_any_is_read(tmp_path, monkeypatch):
    file = write_tiny_gguf(tmp_path, types="Q4_0", vocab_size=32_000)
    monkeypatch.setattr("engine_core.backends.host.free_memory", lambda: 3_000_000)
    assert Model(file).description.quantization == ("gguf", 4.5)
    with pytest.raises(ConfigError, match="need 17 MB, and 3 MB are free"):
        Model(file, backend="reference")  # which widens everything
    monkeypatch.setattr("engine_core.backends.host.free_memory", lambda: 1_000_000)
    monkeypatch.setattr("engine_core.models.loader.fill_through", None)
    with pytest.raises(ConfigError, match=r"need 2 MB, and 1 MB are free. Try a checkpoint with"):
        Model(file)
    config = make_config(model=str(file))
    with pytest.raises(ConfigError, match="need 2 MB"):  # as before a download
        vet_weights(Checkpoint.from_config(config), config, CpuBackend(1, "float16"))


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_moe"])
def test_ranks_divide_quantized_weights_between_runs(tmp_path, family):
    sizes = {"intermediate_size": 96, "moe_intermediate_size": 96, "head_dim": 16}
    plain = write_tiny_model(tmp_path / "plain", family, **sizes)
    folder = quantize(plain, tmp_path / "awq", AWQ, {LINEARS: awq()})
    first, cached = (Divided(folder, 2, kv_cache_dtype="float32") for _ in range(2))
    assert all(each.weight_memory.mapped_bytes for each in cached._backends)
    assert any(isinstance(each.format, Encoding) for each in first.shares[1].weights.slots.values())
    expected = Model(plain, kv_cache_dtype="float32").logits(PROMPTS)
    assert_allclose(first.logits(PROMPTS), expected, atol=5e-3)
    assert_same_bits(cached.logits(PROMPTS), first.logits(PROMPTS))


@pytest.mark.parametrize(
    ("settings", "writer", "cause"),
    [
        ({"group_size": 64}, gptq(size=64), "in runs of 64 inputs, and .* at input 96"),
        ({"desc_act": True}, gptq(ordered=True), "whose inputs are in activation order"),
    ],
)
def test_a_matrix_that_ranks_cannot_divide_is_named(tmp_path, settings, writer, cause):
    plain = write_tiny_llama(tmp_path / "plain", intermediate_size=128, head_dim=48)
    folder = quantize(plain, tmp_path / "gptq", GPTQ | settings, {LINEARS: writer})
    with pytest.raises(ConfigError, match=f"0.self_attn.o_proj cannot be divided so.*{cause}"):
        Divided(folder, 2)


def test_an_adapters_copy_of_a_quantized_weight_is_refused_with_the_cause(models, tmp_path):
    file, name = models["Q8_0"], "model.embed_tokens.weight"
    copy = {f"base_model.model.{name}": weights_of(file.parent)[name].astype(DTYPES["bfloat16"])}
    rewrite(write_tiny_adapter(tmp_path, file.parent), copy, "adapter_model.safetensors")
    with pytest.raises(InvalidRequestError, match="since that is Q8_0"):
        Model(file, enable_lora=True).loaded.adapters.read(str(tmp_path))
