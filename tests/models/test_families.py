import json
import re

import pytest
from transformers import AutoConfig

from engine_core.models.checkpoint import Checkpoint, NotNativeError
from engine_core.models.families import FAMILIES, read_spec
from engine_core.proto.errors import ConfigError

WRAPPERS = ("gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe")
WRAPPERS += ("qwen4", "qwen4_exp", "qwen4_moe")
NGRAMS = {"model_type": "qwen4_exp_text", "ple_layer_ids": [2], "eos_token_id": 5}


def spec_of(folder, **config):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    return read_spec(Checkpoint.open(str(folder), None, with_weights=False))


def summary(spec):
    """Rope keeps settings that have no effect, so compare what it gives."""
    ropes = [
        (rope.table(7, 8).tolist(), rope.interleaved, rope.query_growth) for rope in spec.ropes
    ]
    return re.sub(r"Rope\(.*?query_growth", "", repr(spec)), ropes


@pytest.mark.parametrize(
    "config", [{}, {"num_attention_heads": 64, "use_sliding_window": True, "rope_scaling": None}]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_agree_with_transformers(tmp_path, family, config):
    """A config that leaves all to the defaults equals one in which transformers wrote them out."""
    if family == "lfm2_moe":  # transformers has no default for these
        config = config | {"layer_types": ["full_attention"] * 32}
    if family == "glm4_moe":  # its default would have rope turn an odd number of values
        config = config | {"head_dim": 128}
    config = {"text_config": config} if family in WRAPPERS and config else config
    bare = spec_of(tmp_path, model_type=family, **config)
    theirs = AutoConfig.from_pretrained(tmp_path)
    assert summary(bare) == summary(spec_of(tmp_path, **theirs.to_dict()))
    assert bare.vocab_size == theirs.get_text_config().vocab_size


def test_gemma_3_declares_its_context_with_the_scaling_counted(tmp_path):
    scaling = {"rope_type": "linear", "factor": 8}
    spec = spec_of(tmp_path, model_type="gemma3_text", rope_scaling=scaling)
    assert spec.max_model_len == 131072


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        ({"type": "linear", "factor": 4}, 4000),
        ({"type": "dynamic", "factor": 4}, 1000),
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 1000}, 4000),
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 250}, 1000),
        ({"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}, 1000),
    ],
)
def test_the_longest_context_counts_rope_scaling(tmp_path, scaling, expected):
    spec = spec_of(tmp_path, max_position_embeddings=1000, rope_scaling=scaling)
    assert spec.max_model_len == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_size": "big"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 5}, r"\(32\) is not a multiple of num_key_value_heads \(5\)"),
        ({"head_dim": 7}, "head_dim is 7"),
        ({"hidden_size": 8}, "head_dim is 0"),
        ({"is_causal": False}, "bidirectional"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"rope_scaling": "yarn"}, "must be an object"),
        ({"rope_scaling": {"type": "linear"}}, "needs a factor"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "64 values"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window is 0"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "1 entries.* is 32"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9, and there are 8 experts"),
        ({"model_type": "phi3", "rope_scaling": [1]}, "rope_scaling must be an object"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3", "text_config": 3}, "text_config must be an object"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers has 1 entries"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling"),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 5}, "of linear_num_key_heads"),
        ({"model_type": "qwen3_next", "linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "only 'silu'"),
        ({"model_type": "qwen3_5_text", "rope_scaling": {"mrope_section": [1]}}, "mrope_section"),
        ({"model_type": "qwen4_text", "hc_count": 1}, "hc_count"),
        ({"model_type": "qwen4_text", "output_gate_type": "tanh"}, "'tanh'; it must be"),
        ({"model_type": "qwen4_text", "indexer_kv_heads": 2}, "indexer_kv_heads is 2"),
        ({"model_type": "qwen4_text", "indexer_compress_ratio": 32}, "must be 1, 2, 4, 8 or 16"),
        ({"model_type": "qwen4_text", "indexer_budget": 6}, "of indexer_compress_ratio"),
        ({"model_type": "qwen4_text", "indexer_head_dim": 128}, "less than the 256 values"),
        ({"model_type": "qwen4_exp_text", "indexer_n_heads": 4}, "but no indexer_kv_heads"),
        (NGRAMS | {"ple_layer_ids": [0]}, "holds 0, which is no linear_attention layer"),
        (NGRAMS | {"ple_layer_ids": [4]}, "holds 4, which is no linear_attention layer"),
        (NGRAMS | {"ple_embed_dim": 100}, "not a multiple of the 16 heads"),
        (NGRAMS | {"heads_per_ngram": 1024}, "2048 heads"),
        (NGRAMS | {"ple_conv_kernel_size": 7}, "convolution over 19 tokens"),
        (NGRAMS | {"ngram_vocab_size_base": 10**8}, r"a table of 16\d{8} rows"),
        (NGRAMS | {"vocab_size": 2**25}, "n-grams allow at most"),
        (NGRAMS | {"eos_token_id": []}, "eos_token_id is"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 26}, "layer 5 no earlier layer"),
        ({"model_type": "gemma4_text", "vocab_size_per_layer_input": 9}, "less than vocab_size"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
        ({"model_type": "gemma4_text", "per_layer_config": {"5": {"skip": []}}}, "skip"),
        ({"model_type": "deepseek_v3", "n_group": 7}, "not a multiple of n_group"),
        ({"model_type": "deepseek_v3", "n_group": 128, "topk_group": 3}, "cannot be chosen"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "only 'sigmoid'"),
        ({"model_type": "nemotron_h", "n_groups": 7}, "not a multiple of n_groups"),
        ({"model_type": "nemotron_h", "time_step_limit": [2, 1]}, "must ascend"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "-E"}, "none of its layers"),
        ({"model_type": "lfm2", "block_ff_dim": 1}, "0 inner values"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(tmp_path, config, message):
    with pytest.raises(ConfigError, match=f"In its config.json: .*{message}") as refusal:
        spec_of(tmp_path, **config)
    assert not isinstance(refusal.value, NotNativeError)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mamba"}, "'mamba'.*native decoders are llama"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"hidden_act": "mish"}, "activation is 'mish'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "spiral"}}, "'spiral'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "each type of layer"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 32}, "'linear_attention'"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M?"}, "of type '\\?'"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4'"),
    ],
)
def test_a_setting_that_no_family_runs_is_left_to_transformers(tmp_path, config, message):
    with pytest.raises(NotNativeError, match=message):
        spec_of(tmp_path, **config)
