"""A GGUF file must run as the checkpoint does that holds the same values as safetensors."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine_core.backends.interface import Encoding
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.families import FAMILIES
from engine_core.models.sources import open_source
from engine_core.proto.errors import ConfigError
from tests.backends.operations import assert_same_bits
from tests.models.decoding import Model, random_prompts, rewrite, weights_of
from tests.tiny_gguf import ARCHITECTURES, SETTINGS, write_gguf, write_tiny_gguf
from tests.tiny_models import write_tiny_adapter, write_tiny_model

PROMPTS = random_prompts(40)
ORIGINAL = {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 8.0} | ORIGINAL
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1, 2, 2, 3, 3]}
LONGROPE |= {"long_factor": [1, 2, 4, 5, 7, 9]}
GROUPS_OF_ONE = {"n_group": 1, "topk_group": 1}


def assert_runs_as_its_folder(path, **options):
    ours, theirs = (
        Model(each, kv_cache_dtype="float32", **options) for each in (path, path.parent)
    )
    assert ours.description.max_model_len == theirs.description.max_model_len
    prompts = [PROMPTS[0][: ours.context]]
    assert_allclose(ours.logits(prompts), theirs.logits(prompts), atol=2e-4)


def test_every_family_that_llama_cpp_converts_is_tested():
    wrappers = {name for name in FAMILIES if f"{name}_text" in FAMILIES} | {"mistral3"}
    assert FAMILIES.keys() - wrappers - ARCHITECTURES.keys() == {"qwen4_text", "qwen4_moe_text"}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in ARCHITECTURES),
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3 | ORIGINAL}),
        ("llama", {"rope_scaling": YARN | {"attention_factor": 0.7, "beta_fast": 2.0}}),
        ("mistral", {"sliding_window": 12}),
        ("qwen2", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("qwen3_5_text", {"linear_num_key_heads": 2, "linear_num_value_heads": 6}),
        ("deepseek_v3", {"q_lora_rank": None, "norm_topk_prob": False}),
        ("nemotron_h", {"moe_latent_size": 32, "hybrid_override_pattern": "EM*ME"}),
        ("gemma2", {"num_hidden_layers": 46, "query_pre_attn_scalar": 16}),  # as its 27B has
    ],
)
def test_the_metadata_gives_the_models_config(tmp_path, family, settings):
    assert_runs_as_its_folder(write_tiny_gguf(tmp_path, family, "F32", **settings))


@pytest.mark.parametrize("context", [None, 64])
def test_longrope_has_its_short_or_its_long_factors(tmp_path, context):
    path = write_tiny_gguf(tmp_path, "phi3", "F32", rope_scaling=LONGROPE, **ORIGINAL)
    assert_runs_as_its_folder(path, max_model_len=context)


def whole_kv_b(tensors):
    for name in [name for name in tensors if "attn_k_b" in name]:
        halves = tensors.pop(name).swapaxes(1, 2), tensors.pop(name.replace("k_b", "v_b"))
        tensors[name.replace("k_b", "kv_b")] = np.vstack(np.concatenate(halves, 1))


def whole_qkvz(tensors):
    for name in [name for name in tensors if "attn_gate" in name]:
        rows = np.vstack([tensors.pop(name.replace("gate", "qkv")), tensors.pop(name)])
        tensors[name.replace("attn_gate", "ssm_in")] = np.sort(rows, axis=0)


OLD_LATENT = dict.fromkeys(("attention.key_length_mla", "attention.value_length_mla"))
OLD_LATENT |= {"attention.key_length": 40, "attention.value_length": 20}
OLD_ROUTING = dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_gating_func"))


@pytest.mark.parametrize(
    ("family", "keys", "edit", "settings"),
    [
        ("llama", {"rope.dimension_count": None, "expert_count": 0}, None, {}),
        ("llama", {"attention.head_count_kv": None}, None, {"num_key_value_heads": 4}),
        ("gpt_oss", {"rope.scaling.yarn_truncate": None}, None, {}),
        ("gemma3_text", {"rope.freq_base_swa": None}, None, {"rope_local_base_freq": 1e4}),
        ("deepseek_v3", OLD_LATENT | OLD_ROUTING, whole_kv_b, GROUPS_OF_ONE),
        ("qwen3_next", {}, whole_qkvz, {}),
        ("qwen4_exp_text", {"attention.compress_ratios": [0] * 3}, None, {"indexer_budget": 64}),
    ],
)
def test_files_of_older_converters_run(tmp_path, family, keys, edit, settings):
    keys = {f"{ARCHITECTURES[family]}.{key}": value for key, value in keys.items()}
    assert_runs_as_its_folder(write_tiny_gguf(tmp_path, family, "F32", keys, edit, **settings))


def mixed(name):
    """Modules that share a matrix differ, as in files that llama-quantize makes."""
    return "Q5_1" if re.search("attn_(qkv|v|v_b)|ffn_up", name) else "Q8_0"


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "qwen3_next", "deepseek_v3"])
def test_rearranged_matrices_stay_packed_and_take_the_originals_adapters(tmp_path, family):
    path = write_tiny_gguf(tmp_path, family, mixed)
    adapter = write_tiny_adapter(tmp_path / "adapter", tmp_path, targets=r"_attn\.\w*proj\w*")
    results = []
    for each in (path, tmp_path):
        model = Model(each, enable_lora=True)
        model.loaded.adapters.install(0, model.loaded.adapters.read(str(adapter)))
        results.append((model.logits(PROMPTS), model.logits(PROMPTS, slots=[0])))
        if each is path:
            assert_same_bits(model.logits(PROMPTS, 7, slots=[0]), results[0][1])
            slots = model.loaded.weights.slots
            large = [name for name in slots if re.search(r"out_proj|qkv|kv_b|[qkv]_proj", name)]
            assert large and all(isinstance(slots[name].format, Encoding) for name in large)
    (plain, adapted), (exact_plain, exact_adapted) = results
    # Only the rounding of activations to 8 bits sets them apart.
    assert np.median(abs(plain - exact_plain)) < 0.06
    assert np.median(abs(adapted - exact_adapted)) < 0.06
    assert np.median(abs(adapted - plain)) > 0.3


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "glm4_moe"])
def test_an_mtp_head_is_found(tmp_path, family):
    config = Checkpoint.local(write_tiny_model(tmp_path, family, **SETTINGS[family]))
    spec = FAMILIES[family](config.read_json("config.json"))
    weights, mtp, random = weights_of(tmp_path), spec.mtp, np.random.default_rng(0)
    last = {name: x for name, x in weights.items() if name.startswith("model.layers.1.")}
    head = {name.replace("model.layers.1.", mtp.layer_prefix): x for name, x in last.items()}
    ends = {mtp.projection: (64, 128), mtp.final_norm: 64, mtp.hidden_norm: 64}
    ends = {
        f"{k}.weight": random.normal(0, 0.3, s)
        for k, s in (ends | {mtp.embedding_norm: 64}).items()
    }
    rewrite(tmp_path, head | {name: np.float32(x) for name, x in ends.items()})
    path = write_gguf(tmp_path, tmp_path / "model.gguf", "F32")
    assert_runs_as_its_folder(path)
    model, listed = (
        Model(path, speculative_method="mtp"),
        open_source(Checkpoint.local(path)).tensors,
    )
    assert model.description.load_mtp(model.backend, model.loaded)
    for name, expected in ends.items():
        assert_allclose(listed[name].read(), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["IQ1_M", "IQ2_XXS", "IQ3_S", "TQ2_0"])
def test_a_rare_type_runs_packed_in_more_bits_and_says_so(tmp_path, caplog, kind):
    path = write_tiny_gguf(tmp_path, types=kind, hidden_size=256, num_hidden_layers=1)
    with caplog.at_level("INFO"):
        model = Model(path)
    assert re.search(rf"8 tensors .*\({kind}\) are widened to more bits.* 0\.[23] MB", caplog.text)
    assert np.median(abs(model.logits(PROMPTS) - Model(tmp_path).logits(PROMPTS))) < 0.06


def test_a_file_that_pools_its_last_token_embeds(tmp_path):
    path = write_tiny_gguf(tmp_path, "qwen3", "F32", {"qwen3.pooling_type": 3})
    expected = Model(tmp_path, runner="pooling").pooled(PROMPTS)
    assert_allclose(Model(path).pooled(PROMPTS), expected, atol=1e-5)


def adding(name):
    return lambda tensors: tensors.update({name: tensors["token_embd.weight"][0]})


def dropping(start):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(start)]


@pytest.mark.parametrize(
    ("family", "keys", "edit", "message"),
    [
        ("llama", {"general.architecture": "rwkv7"}, None, "architecture is 'rwkv7'; the supp"),
        ("llama", {"llama.attention.clamp_kqv": 8.0}, None, "it sets llama.attention.clamp_kqv"),
        ("llama", {"prism.hadamard.version": 1}, None, "it sets prism.hadamard.version"),
        ("llama", {"llama.expert_used_count": 2}, None, "it sets llama.expert_used_count"),
        ("llama", {"llama.attention.causal": False}, None, "causal is False, and only True"),
        ("llama", {"llama.rope.scaling.type": "ntk"}, None, "rope.scaling.type is 'ntk'"),
        ("llama", {"llama.embedding_length": None}, None, "it has no llama.embedding_length"),
        ("llama", {"llama.block_count": "2"}, None, "block_count is '2'. Expected `int`"),
        ("llama", {"llama.block_count": 1}, None, "tensors of blk.1, and block_count is 1"),
        ("llama", {"llama.attention.head_count": 0}, None, "head_count is 0"),
        ("llama", {"llama.attention.head_count": [4, 2]}, None, "head_count differs among layers"),
        ("llama", {"llama.attention.head_count_kv": 4}, None, r"attn_k.weight is \[32, 64\]"),
        ("llama", {}, adding("blk.0.ffn_norm_ada_up.weight"), "tensor blk.0.ffn_norm_ada_up"),
        ("llama", {}, adding("blk.0.attn_q.scale"), "the tensor blk.0.attn_q.scale"),
        ("llama", {}, adding("blk.0.attn_q_norm.weight"), "1 unused .*q_norm"),
        ("llama", {}, dropping("blk.1.ffn_down"), "1 missing .*layers.1.mlp.down_proj"),
        ("llama", {}, dropping("blk."), "not a whole model"),
        ("qwen3", {"qwen3.pooling_type": 4}, None, "qwen3.pooling_type is 4"),
        ("deepseek_v3", {"deepseek2.expert_gating_func": 1}, None, "DeepSeek-V2's routing"),
        ("qwen4_exp_text", {"qwen4exp.ple.layer_multipliers": [3, 5, 7]}, None, r"is \[3, 5, 7\]"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, family, keys, edit, message):
    with pytest.raises(ConfigError, match=message):
        Model(write_tiny_gguf(tmp_path, family, "F32", keys, edit))
