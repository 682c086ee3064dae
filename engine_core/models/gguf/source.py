"""A GGUF file as a weight source: its tensors under transformers' names, and as it holds them.

Each tensor has a role in the decoder, and the family gives that role's name. A tensor with no role
is refused, unless it can change no result.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec
import numpy as np

from engine_core.backends import elementary
from engine_core.backends.interface import HostArray
from engine_core.models.families import FAMILIES
from engine_core.models.gguf import layouts
from engine_core.models.gguf.architectures.qwen import check_hashing
from engine_core.models.gguf.architectures.rope import FACTOR_TENSORS
from engine_core.models.gguf.config import derive_config
from engine_core.models.gguf.file import GgufFile
from engine_core.models.gguf.keys import Keys
from engine_core.models.gguf.layouts import Tensors
from engine_core.models.gguf.roles import (
    GATED_DELTA_MODULES,
    GEMMA_MODULES,
    MODULES,
    MTP_MODULES,
    PARAMETERS,
    STREAM_MODULES,
)
from engine_core.models.gguf.tensors import BlockTensor, computed
from engine_core.models.layers.attention import AttentionSpec
from engine_core.models.layers.indexed_attention import IndexedAttentionSpec
from engine_core.models.layers.latent_attention import LatentAttentionSpec
from engine_core.models.layers.layer import LayerSpec
from engine_core.models.layers.mlps import ExpertsSpec, SideBySideSpec
from engine_core.models.layers.ngrams import NgramSpec
from engine_core.models.layers.recurrent import GatedDeltaSpec
from engine_core.models.spec import ModelSpec, MtpSpec, StreamMtpSpec
from engine_core.models.tensor_sources import SourceTensor, StoredFile, WeightSource
from engine_core.proto.errors import ConfigError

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
    names, count, keys = spec.names, len(spec.layers), Keys(file)
    layers = _by_layer(file, spec)
    ends = layers.pop(None, {})
    for index, layer in enumerate(spec.layers):
        tensors = layers.pop(index, {})
        if isinstance(layer.ngrams, NgramSpec):
            check_hashing(keys, layer.ngrams.hashing.multipliers, layer.ngrams.hashing.sizes)
            tensors["ple_table.0.weight"] = ends.pop("per_layer_token_embd.weight")
        yield from _of_layer(tensors, file.architecture, spec, layer, names.layer.format(index))
    yield from _of_streams(ends, "output_hc_", spec, names.final_norm)
    own = {"embedding": names.embedding, "final_norm": names.final_norm, "head": names.head}
    tables = {role: name for role, name in names.modules.items() if role.startswith("table")}
    yield from _named(ends, MODULES, own | tables, spec.norm_offset)

    # What is left only guesses further tokens, and at most its first layer is run.
    if beyond := [index for index in layers if index and index >= keys.blocks]:
        raise ConfigError(f"it has tensors of blk.{beyond[0]}, and block_count is {keys.blocks}.")
    if spec.mtp and count in layers:
        yield from _of_mtp(layers[count], file.architecture, spec, spec.mtp)


def _by_layer(file: GgufFile, spec: ModelSpec) -> dict[int | None, Tensors]:
    files = {path: StoredFile.at(path) for path in file.paths}
    tensors = {
        name: BlockTensor.of(entry, files[entry.path])
        for name, entry in file.tensors.items()
        if name not in FACTOR_TENSORS and not _UNUSED.search(name)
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


def _of_mtp(
    tensors: Tensors, architecture: str, spec: ModelSpec, mtp: MtpSpec
) -> Iterator[SourceTensor]:
    yield from _of_streams(tensors, "nextn.hc_head_", spec, mtp.final_norm)
    own = _take(tensors, "nextn.")
    if isinstance(mtp, StreamMtpSpec):
        layouts.split_mtp_projection(own)
    names = {role: getattr(mtp, role) for role in MTP_MODULES.values() if hasattr(mtp, role)}
    yield from _named(own, MTP_MODULES, names, spec.norm_offset)
    yield from _of_layer(tensors, architecture, spec, mtp.layer, mtp.layer_prefix)


def _of_streams(
    tensors: Tensors, stem: str, spec: ModelSpec, module: str
) -> Iterator[SourceTensor]:
    if spec.streams:
        own, modules = _take(tensors, stem), spec.names.modules
        layouts.split(own, "down_inject", down=spec.streams.rank, inject=spec.streams.count)
        names = {role: f"{module}.{modules[role]}" for role in STREAM_MODULES.values()}
        yield from _named(own, STREAM_MODULES, names, spec.norm_offset)


def _take(tensors: Tensors, stem: str) -> Tensors:
    taken = [name for name in tensors if name.startswith(stem)]
    return {name.removeprefix(stem): tensors.pop(name) for name in taken}


def _of_layer(
    tensors: Tensors, architecture: str, spec: ModelSpec, layer: LayerSpec, prefix: str
) -> Iterator[SourceTensor]:
    roles, modules = MODULES | (GEMMA_MODULES if layer.output_norms else {}), spec.names.modules
    match mixer := layer.mixer:
        case AttentionSpec() if modules["query"] != modules["key"]:
            layouts.split_qkv(tensors, mixer)
            if architecture in _PAIRED_HEADS:
                layouts.unpair_heads(tensors, mixer)
            if isinstance(mixer, IndexedAttentionSpec):
                layouts.join_indexer(tensors, mixer)
            elif spec.streams:  # the file has turned its indexer off
                _take(tensors, "indexer.")
        case LatentAttentionSpec():
            layouts.name_halves(tensors, mixer)
        case GatedDeltaSpec():
            roles |= GATED_DELTA_MODULES
            if mixer.interleaved:
                layouts.name_pieces(tensors)
            else:
                layouts.untile_value_heads(tensors, mixer)
    experts = layer.mlp.experts if isinstance(layer.mlp, SideBySideSpec) else layer.mlp
    if isinstance(experts, ExpertsSpec):
        layouts.unstack_experts(tensors, experts)
    own = {role: prefix + name for role, name in modules.items()}
    yield from _of_streams(tensors, "hc_attn_", spec, own["mixer_norm"])
    yield from _of_streams(tensors, "hc_ffn_", spec, own["mlp_norm"])
    yield from _named(tensors, roles, own, spec.norm_offset)


def _named(
    tensors: Tensors, roles: Mapping[str, str], names: Mapping[str, str], norm_offset: float
) -> Iterator[SourceTensor]:
    for stored, tensor in tensors.items():
        role, suffix, expert = PARAMETERS.get(stored), "", ""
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
        case "convolution" | "ngram_convolution":
            return computed(tensor, (flat[0] // tensor.shape[-1], 1, tensor.shape[-1]))
        case "shared_scale" if len(tensor.shape) == 1:
            return replace(tensor, shape=(1, *flat))
    if role.endswith("_norm") and norm_offset:
        return computed(tensor, flat, np.subtract, np.float32(norm_offset))
    return tensor


def _log_rates(negated: HostArray) -> HostArray:
    """A rate of 0 is stored for one that is too small to hold."""
    return elementary.log(-negated)
