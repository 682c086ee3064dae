"""GGUF files of tiny checkpoints, laid out as llama.cpp's converter lays them out.

The names come from the `gguf` package, and nothing comes from the engine's reader. Each change of
layout is made to the weights' indices, so that what the file holds can be put back in their places.
"""

import json
import math
import re
from collections import defaultdict

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as ValueType
from safetensors.numpy import load_file, save_file

from tests.tiny_models import write_tiny_model

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **{each: each for each in ("phi3", "smollm3", "granite", "qwen2", "qwen3", "gemma2", "lfm2")},
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), "gemma4"),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), "deepseek2"),
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen4_exp_text": "qwen4exp",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "glm4moe",
    "nemotron_h": "nemotron_h_moe",
    "lfm2_moe": "lfm2moe",
}

_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
_ONES = {"mscale": 1.0, "mscale_all_dim": 1.0}
_GEMMA4 = {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
_LFM = {"conv_bias": False, "conv_L_cache": 3, "rope_theta": 1e6}
_DELTA = {"linear_conv_kernel_dim": 4, "linear_value_head_dim": 32}
_LATENT = {"qk_nope_head_dim": 32, "norm_topk_prob": True}
# A GGUF file has no place for some settings, so these are as in the real models. The rest are
# defaults of transformers' that a file states.
SETTINGS = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None, "rope_theta": 1e6, "num_experts_per_tok": 2},
    "ministral3": {
        "rope_parameters": _YARN | _ONES | {"rope_theta": 300.0, "llama_4_scaling_beta": 0.3}
    },
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "rope_theta": 2e6}
    | {"use_sliding_window": False, "sliding_window": None},
    "qwen2": {"use_sliding_window": False, "sliding_window": None},
    "qwen3": {"use_sliding_window": False, "sliding_window": None},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True, "num_hidden_layers": 2},
    "qwen3_next": _DELTA | {"mlp_only_layers": [], "partial_rotary_factor": 0.25},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA,
    "qwen4_exp_text": _DELTA
    | {"ple_layer_ids": [3], "ple_embed_dim": 128, "split_ngram_parts": 1}
    | {"ngram_size": 3, "ple_conv_kernel_size": 4},
    "gemma2": {"query_pre_attn_scalar": 24},
    "gemma3_text": {"query_pre_attn_scalar": 24, "sliding_window_pattern": 6}
    | {"num_hidden_layers": 6},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": {"swiglu_limit": 7.0, "rope_theta": 150_000.0, "intermediate_size": 32},
    "deepseek_v3": _LATENT | {"rope_scaling": _YARN | {"mscale": 0.8, "mscale_all_dim": 0.8}},
    "glm4_moe": {"partial_rotary_factor": 0.5, "norm_topk_prob": True},
    "glm4_moe_lite": _LATENT | {"mlp_layer_types": ["dense", "sparse"]},
    "nemotron_h": {"conv_kernel": 4, "norm_topk_prob": True},
    "lfm2": _LFM,
    "lfm2_moe": _LFM | {"routed_scaling_factor": 1.0},
}


def write_tiny_gguf(folder, family="llama", types="Q8_0", metadata=None, edit=None, **overrides):
    """Returns the file. Beside it, `folder` is the same model as safetensors."""
    write_tiny_model(folder, family, **SETTINGS.get(family, {}) | overrides)
    return write_gguf(folder, folder / "model.gguf", types, metadata, edit)


def write_gguf(folder, path, types="Q8_0", metadata=None, edit=None, **writer_options):
    """Converts a float32 checkpoint, and then gives it the values that the file holds.

    `types` is the matrices' type, or gives it for each name. Rows that are not whole blocks are
    F16. `metadata` adds keys, or drops those given as None. `edit` may change the dict of indices,
    by name, as another converter would.
    """
    config = json.loads((folder / "config.json").read_text())
    weights, architecture = load_file(folder / "model.safetensors"), _architecture(config)
    whole = {name: weights.pop(name) for name in list(weights) if weights[name].dtype == np.int64}
    config |= {name.rpartition(".")[2]: each.tolist() for name, each in whole.items()}
    flat = np.concatenate([each.ravel() for each in weights.values()]).astype(np.float32)
    ends = np.cumsum([each.size for each in weights.values()])
    indices = {
        name: np.arange(end - each.size, end).reshape(each.shape)
        for (name, each), end in zip(weights.items(), ends, strict=True)
    }
    tensors = _convert(indices, config, architecture)
    if edit:
        edit(tensors)

    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    own = {f"{architecture}.{key}": value for key, value in _metadata(config, tensors).items()}
    for key, value in (own | (metadata or {})).items():
        if key.endswith("layer_multipliers"):
            writer.add_key_value(key, value, ValueType.ARRAY, ValueType.UINT64)
        elif value is not None:
            writer.add_key_value(key, value, ValueType.get_type(value))
    for name, values in _rope_tensors(config).items():
        writer.add_tensor(name, np.float32(values))
    random = np.random.default_rng(0)
    for name, places in tensors.items():
        values = flat[places]
        if values.ndim == 1 or re.search(r"norm|conv|gate_inp|bias|ssm_[ad]$", name):
            writer.add_tensor(name, _changed(name, values, architecture))
            continue
        kind = Type[types(name) if callable(types) else types]
        kind = Type.F16 if values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind
        writer.add_tensor(name, blocks := quantize(values, kind, random), raw_dtype=kind)
        flat[places] = gguf.dequantize(blocks, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    held = {name: flat[places] for name, places in indices.items()}
    save_file(held | whole, folder / "model.safetensors", metadata={"format": "pt"})
    return path


# Where a block has its float16 scale, if not at its start.
_SCALE_AT = {Type.Q2_K: 80, Type.Q3_K: 108, Type.Q6_K: 208}
_MIDDLE_CODES = {Type.Q2_K: 1.5, Type.Q4_K: 7.5, Type.Q5_K: 15.5}  # a second scale centres these


def quantize(values, kind, random):
    """For a type that the package only decodes: random blocks, whose values spread as widely."""
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:
        length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(values.size // length, size), dtype=np.uint8)
    spread = random.uniform(0.5, 1.5, (len(blocks), 1))

    def scaled(scale):
        scales = np.float16(scale * spread * [1, _MIDDLE_CODES.get(kind, 0)])
        if kind == Type.NVFP4:
            blocks[:, :4] = random.integers(8, 40, (len(blocks), 4))
        elif kind == Type.IQ1_M:  # in the top nibble of each of its last four words
            nibbles = scales[:, :1].view(np.uint16) >> [0, 4, 8, 12] & 15
            blocks[:, -7::2] = blocks[:, -7::2] & 15 | nibbles << 4
        else:
            at, width = _SCALE_AT.get(kind, 0), 4 if kind in _MIDDLE_CODES else 2
            blocks[:, at : at + width] = scales.view(np.uint8)[:, :width]
        return blocks.reshape(*values.shape[:-1], -1)

    return scaled(values.std() / gguf.dequantize(scaled(1.0), kind).std())


def _architecture(config):
    dense = config["model_type"] == "nemotron_h" and "E" not in config["hybrid_override_pattern"]
    return "nemotron_h" if dense else ARCHITECTURES[config["model_type"]]


def _changed(name, values, architecture):
    if name.endswith("ssm_a"):
        return -np.exp(values)
    centred = re.fullmatch(r"gemma[23]|qwen(3next|35|35moe|4exp)", architecture)
    return values + 1 if centred and re.search(r"(?<!ssm_)norm", name) else values


_RESPELLED = {
    r"dt_bias$": "dt_proj.bias",
    r"(e_score_correction|_proj)_bias$": r"\1.bias",
    r"expert_bias$": "expert_bias.bias",
    r"(sinks|layer_scalar|_proj)$": r"\1.weight",
    r"^mtp\.layers\.0\.": "model.layers.{}.",
    r"^mtp\.fc\.": "model.layers.{}.eh_proj.",
    r"^mtp\.pre_fc_norm_(e|h)\w+": r"model.layers.{}.\1norm",
    r"^mtp\.norm": "model.layers.{}.shared_head.norm",
}
_UNMAPPED = {
    **{f"{each}.weight": f"nextn.{each}.weight" for each in ("eh_proj", "enorm", "hnorm")},
    "shared_head.norm.weight": "nextn.shared_head_norm.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
}
# The package does not know Qwen4's names.
_QWEN4 = {
    r"hc_|input_mix_weight_": "",
    r"model\.hyper_connection_mixer\.": "output_hc_",
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    r"block_inject_weight": "inject",
    r"self_attn\.indexer\.(.)_layernorm": r"indexer.\1_norm",
    r"self_attn\.indexer\.index_": "indexer.",
    r".*ngram_embedding\.shard_0": "per_layer_token_embd",
    r"ple\.(\w+?)(_proj)?\.": r"ple_\1.",
    r"model\.layers": "blk",
}
_STACKS = {"w1": "gate", "w3": "up", "w2": "down"}


def _respelled(name, changes):
    for pattern, replacement in changes.items():
        name = re.sub(pattern, replacement, name)
    return name


def _convert(indices, config, architecture):
    layers = config["num_hidden_layers"]
    known = architecture.replace("qwen4exp", "qwen35moe")
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
    names, tensors, experts = gguf.get_tensor_name_map(kind, layers + 1), {}, defaultdict(dict)
    for name, whole in indices.items():
        name = _respelled(name, _RESPELLED).format(layers)
        if match := re.search(r"(\d+)\.\w+\.experts\.(\d+)\.(\w+?)(_proj)?\.weight", name):
            stack = f"blk.{match[1]}.ffn_{_STACKS.get(match[3], match[3])}_exps.weight"
            experts[stack][int(match[2])] = whole
            continue
        for part, places in _laid_out(name, whole, config, architecture).items():
            match = re.search(r"layers\.(\d+)\.(.+)", part)
            if match and match[2] in _UNMAPPED:
                tensors[f"blk.{match[1]}.{_UNMAPPED[match[2]]}"] = places
            elif re.search(r"hyper_connection|indexer|\.ple\.", part):
                tensors[_respelled(part, _QWEN4)] = places
            else:
                tensors[names.get_name(part, (".weight", ".bias"))] = places
    stacks = {name: [each[i] for i in sorted(each)] for name, each in experts.items()}
    return tensors | {name: np.stack(matrices) for name, matrices in stacks.items()}


def _laid_out(name, x, config, architecture):
    """What the converter makes of one tensor, still under transformers' kind of name."""
    pairs = architecture.startswith(("llama", "mistral", "smollm", "granite", "nemotron"))
    if pairs and (match := re.search(r"\.([qk])_proj\.", name)):
        heads = config["num_attention_heads" if match[1] == "q" else "num_key_value_heads"]
        return {name: x.reshape(heads, 2, -1, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)}
    if re.search(r"\.conv(1d)?\.weight", name):
        x = x[:, 0]
    if (
        architecture.startswith(("qwen35", "qwen4"))
        and "linear_attn" in name
        and ".norm" not in name
    ):
        return {name: _tiled(name, x, config)}
    if "in_proj_qkvz" in name:
        keys, by_head = config["linear_key_head_dim"], np.split(x, config["linear_num_key_heads"])
        edges = [keys, 2 * keys, keys + len(by_head[0]) // 2]
        *qkv, z = map(np.vstack, zip(*(np.split(h, edges) for h in by_head), strict=True))
        return {name.replace("qkvz", "qkv"): np.vstack(qkv), name.replace("qkvz", "z"): z}
    if "index_qk_proj" in name:
        queries, key = np.split(x, [-config["indexer_head_dim"]])
        return {name.replace("qk_", "q_"): queries, name.replace("qk_", "k_"): key}
    if "kv_b_proj" in name:
        by_head = x.reshape(config["num_attention_heads"], -1, x.shape[1])
        keys, values = np.split(by_head, [config["qk_nope_head_dim"]], axis=1)
        return {
            name.replace("kv_b", "k_b"): keys.swapaxes(1, 2),
            name.replace("kv_b", "v_b"): values,
        }
    if architecture == "gpt-oss" and "experts" in name and x.ndim == 3:
        x = x.swapaxes(1, 2)
    if "experts.gate_up_proj" in name and architecture != "gemma4":
        gate, up = (x[:, ::2], x[:, 1::2]) if architecture == "gpt-oss" else np.split(x, 2, axis=1)
        return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
    if re.search(r"mixer\.(A_log|D)$", name):
        return {name: x[:, None]}
    if name.endswith("mixer.norm.weight"):
        return {name: x.reshape(config["n_groups"], -1)}
    return {name.replace("mixer.dt_proj", "mixer.dt"): x}


def _tiled(name, x, config):
    """Qwen3.5's value heads come to take the key heads in turn."""
    if "out_proj" in name:
        return _tiled("", x.T, config).T
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    kept = 2 * key_heads * config["linear_key_head_dim"] if re.search("qkv|conv", name) else 0
    heads = np.split(x[kept:], value_heads)
    group = value_heads // key_heads
    return np.concatenate([x[:kept], *(head for i in range(group) for head in heads[i::group])])


_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "head_dim": "attention.key_length attention.value_length",
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), "expert_count"),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), "expert_used_count"),
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_latent_size": "moe_latent_size",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    **dict.fromkeys(("first_k_dense_replace", "num_dense_layers"), "leading_dense_block_count"),
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank attention.value_length",
    "qk_rope_head_dim": "rope.dimension_count",
    "v_head_dim": "attention.value_length_mla",
    "full_attention_interval": "full_attention_interval",
    **dict.fromkeys(("linear_conv_kernel_dim", "conv_kernel"), "ssm.conv_kernel"),
    **dict.fromkeys(("linear_key_head_dim", "ssm_state_size"), "ssm.state_size"),
    **dict.fromkeys(("linear_num_key_heads", "n_groups"), "ssm.group_count"),
    **dict.fromkeys(("linear_num_value_heads", "mamba_num_heads"), "ssm.time_step_rank"),
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
    "conv_L_cache": "shortconv.l_cache",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
_SCALING_KEYS = {
    "rope_type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "truncate": "yarn_truncate",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
    "mscale_all_dim": "yarn_log_multiplier",
}


def _with_rope(config):
    return config | (config.get("rope_scaling") or config.get("rope_parameters") or {})


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _metadata(config, tensors):
    given, family = _with_rope(config), config["model_type"]
    keys = {key: given[name] for name in _KEYS if name in given for key in _KEYS[name].split()}
    guesses = any(".nextn." in name for name in tensors)
    keys["block_count"] = config["num_hidden_layers"] + guesses
    keys["nextn_predict_layers"] = 1 if guesses else None
    share = given.get("partial_rotary_factor", 1)
    keys.setdefault("rope.dimension_count", int(_head_dim(config) * share))
    if given.get("rope_type") in ("linear", "yarn"):
        keys |= {f"rope.scaling.{key}": given.get(name) for name, key in _SCALING_KEYS.items()}
    if "long_factor" in given:
        original = given["original_max_position_embeddings"]
        keys["rope.scaling.original_context_length"] = original
        stretch = math.log(config["max_position_embeddings"] / original, original)
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + stretch)
    if "mrope_section" in given:
        keys["rope.dimension_sections"] = [*given["mrope_section"], 0]
    if "n_routed_experts" in config:
        keys["expert_weights_scale"] = config["routed_scaling_factor"]
        keys["expert_weights_norm"] = config["norm_topk_prob"]
    if heads := keys.get("ssm.time_step_rank"):
        width = config.get("linear_value_head_dim") or config["mamba_head_dim"]
        keys["ssm.inner_size"] = heads * width
    if family in ("deepseek_v3", "glm4_moe", "lfm2_moe"):
        keys["expert_gating_func"] = gguf.ExpertGatingFuncType.SIGMOID.value
    return keys | _own_metadata(config, tensors, keys)


def _own_metadata(config, tensors, keys):
    layers, family = range(config["num_hidden_layers"]), config["model_type"]
    kv_heads = config["num_key_value_heads"]
    attending = [kv_heads * (f"blk.{i}.attn_output.weight" in tensors) for i in layers]
    inner = [len(tensors.get(f"blk.{i}.ffn_up.weight", ())) for i in layers]
    if "kv_lora_rank" in config:
        rotated, strength = config["qk_rope_head_dim"], keys.get("rope.scaling.yarn_log_multiplier")
        return {
            "attention.head_count_kv": 1,
            "attention.key_length": config["kv_lora_rank"] + rotated,
            "attention.key_length_mla": config["qk_nope_head_dim"] + rotated,
            "rope.scaling.yarn_log_multiplier": strength and strength / 10,
        }
    if family.startswith("gemma4"):
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
        sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        global_heads = config["num_global_key_value_heads"]
        return {
            **dict.fromkeys(sizes, config["global_head_dim"]),
            **{f"{size}_swa": config["head_dim"] for size in sizes},
            "attention.sliding_window_pattern": slides,
            "attention.head_count_kv": [kv_heads if each else global_heads for each in slides],
            "feed_forward_length": inner,
            "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        }
    if family == "qwen4_exp_text":
        group = config["indexer_compress_ratio"]
        return {
            "attention.compress_ratios": [group if each else 0 for each in attending],
            "ple.layers": [number - 1 for number in config["ple_layer_ids"]],
            "ple.eos_token_id": config["eos_token_id"],
            "embedding_length_per_layer_input": tensors["per_layer_token_embd.weight"].shape[1],
        }
    if family == "nemotron_h":
        own = {"attention.head_count_kv": attending, "feed_forward_length": inner}
        return own | {"rope.scaling.finetuned": False}
    if family.startswith("lfm2"):
        return {"attention.head_count_kv": attending, "feed_forward_length": inner[0]}
    return (
        {"expert_feed_forward_length": config["intermediate_size"]} if family == "gpt_oss" else {}
    )


def _rope_tensors(config):
    """Each pair's frequency is divided by its number here."""
    rope = _with_rope(config)
    if "global_head_dim" in config:
        turning = config["global_head_dim"] // 8
        return {"rope_freqs.weight": [1] * turning + [1e30] * (3 * turning)}
    if "long_factor" in rope:
        return {f"rope_factors_{each}.weight": rope[f"{each}_factor"] for each in ("long", "short")}
    if rope.get("rope_type") != "llama3":
        return {}
    width, low, high = _head_dim(config), rope["low_freq_factor"], rope["high_freq_factor"]
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, width, 2) / width)
    kept = ((rope["original_max_position_embeddings"] / wavelengths - low) / (high - low)).clip(
        0, 1
    )
    return {"rope_freqs.weight": 1 / (kept + (1 - kept) / rope["factor"])}
