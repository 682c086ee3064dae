"""A GGUF file as a weight source: its tensors under transformers' names, and as it holds them.

GGUF names a tensor by what it does, so one table gives its role in the decoder, and the family
gives that role's name. A tensor with no role is refused, unless it can change no result.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec
import numpy as np

from engine_core.backends.interface import HostArray
from engine_core.models.families import FAMILIES
from engine_core.models.gguf import layouts
from engine_core.models.gguf.architectures.rope import FACTORS, LONG_FACTORS, SHORT_FACTORS
from engine_core.models.gguf.config import derive_config
from engine_core.models.gguf.file import GgufFile
from engine_core.models.gguf.keys import Keys
from engine_core.models.gguf.layouts import Tensors
from engine_core.models.gguf.tensors import BlockTensor, computed
from engine_core.models.layers.attention import AttentionSpec
from engine_core.models.layers.latent_attention import LatentAttentionSpec
from engine_core.models.layers.layer import LayerSpec
from engine_core.models.layers.mlps import ExpertsSpec, SideBySideSpec
from engine_core.models.layers.recurrent import GatedDeltaSpec
from engine_core.models.spec import ModelSpec
from engine_core.models.tensor_sources import SourceTensor, StoredFile, WeightSource
from engine_core.proto.errors import ConfigError

# The roles of modules, which have a `.weight` and perhaps a `.bias`. {} is an expert's number.
_MODULES = {
    "token_embd": "embedding",
    "output_norm": "final_norm",
    "token_embd_norm": "final_norm",  # LFM2's name for it
    "output": "head",
    "per_layer_token_embd": "table",
    "per_layer_model_proj": "table_projection",
    "per_layer_proj_norm": "table_norm",
    "attn_norm": "mixer_norm",
    "attn_qkv": "query",  # where the family has one matrix too
    "attn_q": "query",
    "attn_k": "key",
    "attn_v": "value",
    "attn_q_norm": "query_norm",
    "attn_k_norm": "key_norm",
    "attn_output": "output",
    "attn_q_a": "query_down",
    "attn_q_a_norm": "query_latent_norm",
    "attn_q_b": "query_up",
    "attn_kv_a_mqa": "kv_down",
    "attn_kv_a_norm": "latent_norm",
    "attn_kv_b": "kv_up",
    "ssm_in": "state_input",
    "ssm_conv1d": "convolution",
    "ssm_norm": "state_norm",
    "ssm_out": "state_output",
    "shortconv.in_proj": "state_input",
    "shortconv.conv": "convolution",
    "shortconv.out_proj": "state_output",
    "ffn_norm": "mlp_norm",
    "post_attention_norm": "mlp_norm",
    "ffn_gate": "gate",
    "ffn_up": "up",
    "ffn_down": "down",
    "ffn_gate_inp": "router",
    "ffn_gate.{}": "expert_gate",
    "ffn_up.{}": "expert_up",
    "ffn_down.{}": "expert_down",
    "ffn_gate_shexp": "shared_gate",
    "ffn_up_shexp": "shared_up",
    "ffn_down_shexp": "shared_down",
    "ffn_gate_inp_shexp": "shared_scale",
    "ffn_latent_down": "latent_down",
    "ffn_latent_up": "latent_up",
}
_GATED_DELTA_MODULES = {
    "attn_qkv": "delta_qkv",
    "ssm_in": "delta_qkv",
    "attn_gate": "delta_gate",
    "ssm_ba": "delta_strength",
    "ssm_beta": "delta_strength",
    "ssm_alpha": "delta_step",
}
_GEMMA_MODULES = {
    "post_attention_norm": "mixer_output_norm",
    "post_ffw_norm": "mlp_output_norm",
    "post_ffw_norm_1": "dense_output_norm",
    "pre_ffw_norm_2": "experts_norm",
    "post_ffw_norm_2": "experts_output_norm",
    "inp_gate": "embedding_gate",
    "proj": "embedding_output",
    "post_norm": "embedding_output_norm",
}
_MTP_MODULES = {
    "nextn.enorm": "embedding_norm",
    "nextn.hnorm": "hidden_norm",
    "nextn.eh_proj": "projection",
    "nextn.shared_head_norm": "final_norm",
}
# The roles of tensors that belong to no module.
_PARAMETERS = {
    "attn_sinks.weight": "sinks",
    "ssm_a": "log_rate",
    "ssm_d": "skip",
    "ssm_dt.bias": "step_bias",
    "exp_probs_b.bias": "choice_bias",
    "ffn_up_exps.bias": "expert_up_bias",
    "ffn_down_exps.bias": "expert_down_bias",
    "ffn_gate_inp.scale": "router_gain",
    "ffn_down_exps.scale": "expert_scales",
    "layer_output_scale.weight": "layer_scale",
}
# Scales for rounding activations and the cache, and an MTP head's copies of the vocabulary.
_UNUSED = re.compile(r"\.(input|k|v)_scale$|\.nextn\.(embed_tokens|shared_head_head)\.")

# A module, then any expert's number or piece of a matrix, and which of its tensors it is.
_TENSOR_NAME = re.compile(r"(.+?)(\.[0-9]+|\.keys|\.values)?(\.weight|\.bias)")

_PAIRED_HEADS = ("llama", "mistral3", "smollm3", "granite", "nemotron_h", "nemotron_h_moe")


def open_gguf_source(file: GgufFile) -> WeightSource:
    tensors: dict[str, SourceTensor] = {}
    try:
        config = derive_config(file)
        for tensor in _list(file, FAMILIES[config["model_type"]](config)):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ConfigError(f"it holds the weight {tensor.name} twice.")
    except (ConfigError, msgspec.ValidationError) as error:
        raise ConfigError(f"Cannot run {file.paths[0]}: {error}") from None
    return WeightSource(tensors, file.paths, "gguf")


def _list(file: GgufFile, spec: ModelSpec) -> Iterator[SourceTensor]:
    names, count, blocks = spec.names, len(spec.layers), Keys(file).blocks
    for index, tensors in _by_layer(file, spec).items():
        if index is None:
            own = {"embedding": names.embedding, "final_norm": names.final_norm, "head": names.head}
            tables = {role: name for role, name in names.modules.items() if "table" in role}
            yield from _named(tensors, _MODULES, own | tables, spec.norm_offset)
        elif index < count:
            prefix = names.layer.format(index)
            yield from _of_layer(tensors, file.architecture, spec, spec.layers[index], prefix)
        elif index == count < blocks and (mtp := spec.mtp):
            ends = {name: tensors.pop(name) for name in list(tensors) if name.startswith("nextn.")}
            own = {role: getattr(mtp, role) for role in _MTP_MODULES.values()}
            yield from _named(ends, _MTP_MODULES, own, spec.norm_offset)
            yield from _of_layer(tensors, file.architecture, spec, mtp.layer, mtp.layer_prefix)
        elif index >= blocks:  # further MTP layers only guess, and are not run
            raise ConfigError(f"it has tensors of blk.{index}, and its block_count is {blocks}.")


def _by_layer(file: GgufFile, spec: ModelSpec) -> dict[int | None, Tensors]:
    files = {path: StoredFile.at(path) for path in file.paths}
    tensors = {
        name: BlockTensor.of(entry, files[entry.path])
        for name, entry in file.tensors.items()
        if name not in (FACTORS, LONG_FACTORS, SHORT_FACTORS) and not _UNUSED.search(name)
    }
    for name, tensor in list(tensors.items()):
        own = name.removesuffix(".weight") + ".scale"
        apart = "expert_scales" in spec.names.modules and own.endswith("ffn_down_exps.scale")
        if tensor.stored_type == "NVFP4" and own in tensors and not apart:
            scales = tensors.pop(own).check(math.prod(tensor.shape[:-2])).read()
            tensors[name] = replace(tensor, scales=tuple(map(float, scales.ravel())))
    layers: dict[int | None, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        match = re.fullmatch(r"blk\.([0-9]{1,9})\.(.+)", name)
        layers[int(match[1]) if match else None][match[2] if match else name] = tensor
    return layers


def _of_layer(
    tensors: Tensors, architecture: str, spec: ModelSpec, layer: LayerSpec, prefix: str
) -> Iterator[SourceTensor]:
    roles, modules = _MODULES | (_GEMMA_MODULES if layer.output_norms else {}), spec.names.modules
    match mixer := layer.mixer:
        case AttentionSpec() if modules["query"] != modules["key"]:
            layouts.split_qkv(tensors, mixer)
            if architecture in _PAIRED_HEADS:
                layouts.unpair_heads(tensors, mixer)
        case LatentAttentionSpec():
            layouts.name_halves(tensors, mixer)
        case GatedDeltaSpec():
            roles |= _GATED_DELTA_MODULES
            if mixer.interleaved:
                layouts.name_pieces(tensors)
            else:
                layouts.untile_value_heads(tensors, mixer)
    experts = layer.mlp.experts if isinstance(layer.mlp, SideBySideSpec) else layer.mlp
    if isinstance(experts, ExpertsSpec):
        layouts.unstack_experts(tensors, experts)
        if experts.transposed:  # here they are not, so they are named as other families' are
            names = spec.names.with_experts("mlp.experts", "gate_proj", "up_proj", "down_proj")
            modules = names.modules
    own = {role: prefix + name for role, name in modules.items()}
    return _named(tensors, roles, own, spec.norm_offset)


def _named(
    tensors: Tensors, roles: Mapping[str, str], names: Mapping[str, str], norm_offset: float
) -> Iterator[SourceTensor]:
    for stored, tensor in tensors.items():
        role, suffix, expert = _PARAMETERS.get(stored), "", ""
        if not role and (match := _TENSOR_NAME.fullmatch(stored)):
            module, piece, suffix = match.groups("")
            if role := roles.get(f"{module}.{{}}") if piece else None:
                expert = piece[1:]
            else:
                role, suffix = roles.get(module), piece + suffix
        if role is None or role not in names:
            raise ConfigError(
                f"it has the tensor {tensor.name:.100}, which may change the model's results and "
                "is not supported."
            )
        restored = _restored(tensor, role, norm_offset) if suffix != ".bias" else tensor
        yield replace(restored, name=names[role].format(expert) + suffix)


def _restored(tensor: SourceTensor, role: str, norm_offset: float) -> SourceTensor:
    """With the shape and the values that transformers stores."""
    flat = (math.prod(tensor.shape),)
    match role:
        case "state_norm" | "skip":
            return computed(tensor, flat)
        case "log_rate":
            return computed(tensor, flat, _log_rates)
        case "convolution":
            return computed(tensor, (flat[0] // tensor.shape[-1], 1, tensor.shape[-1]))
        case "shared_scale" if len(tensor.shape) == 1:
            return replace(tensor, shape=(1, *flat))
    if role.endswith("_norm") and norm_offset:
        return computed(tensor, flat, np.subtract, np.float32(norm_offset))
    return tensor


def _log_rates(negated: HostArray) -> HostArray:
    with np.errstate(divide="ignore"):  # a rate of 0 is stored for one that is too small to hold
        return np.log(-negated.astype(np.float64))
