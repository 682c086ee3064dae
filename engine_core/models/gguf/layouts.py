"""Undoes what llama.cpp's converter does to the layout of a layer's tensors.

Each function changes a layer's tensors in place. They are keyed by their GGUF names, without the
layer's prefix. A tensor that is absent is left for the loader to miss.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from engine_core.backends.interface import HostArray
from engine_core.models.gguf.tensors import BlockTensor, ComputedTensor, Order, computed
from engine_core.models.layers.attention import AttentionSpec
from engine_core.models.layers.indexed_attention import IndexedAttentionSpec
from engine_core.models.layers.latent_attention import LatentAttentionSpec
from engine_core.models.layers.mlps import ExpertsSpec
from engine_core.models.layers.recurrent import GatedDeltaSpec
from engine_core.models.tensor_sources import SourceTensor

Tensors = dict[str, SourceTensor]


def _taken(tensors: Tensors, module: str) -> Iterator[tuple[str, BlockTensor]]:
    """Removes a module's weight and its bias, and gives each with that suffix."""
    for suffix in (".weight", ".bias", ""):
        if isinstance(tensor := tensors.get(module + suffix), BlockTensor):
            del tensors[module + suffix]
            yield suffix, tensor


def split(tensors: Tensors, fused: str, **heights: int) -> None:
    for suffix, tensor in _taken(tensors, fused):
        for module, piece in zip(heights, tensor.split(*heights.values()), strict=True):
            tensors[module + suffix] = piece


def split_qkv(tensors: Tensors, spec: AttentionSpec) -> None:
    keys = spec.kv_heads * spec.head_dim
    split(tensors, "attn_qkv", attn_q=spec.projections["query"], attn_k=keys, attn_v=keys)


def unpair_heads(tensors: Tensors, spec: AttentionSpec) -> None:
    """The two values that rope turns together are stored as neighbours, not half a head apart."""
    for module, heads in (("attn_q", spec.heads), ("attn_k", spec.kv_heads)):
        for suffix, tensor in _taken(tensors, module):
            places = np.arange(tensor.check(heads * spec.head_dim).shape[0])
            if spec.head_dim % 2 == 0:
                places = places.reshape(heads, -1, 2).swapaxes(1, 2).ravel()
            tensors[module + suffix] = tensor.reordered(places)


def untile_value_heads(tensors: Tensors, spec: GatedDeltaSpec) -> None:
    """Qwen3.5's are stored with the key heads taking turns, not each key head's together."""
    heads, width, channels = spec.value_heads, spec.value_width, spec.channels
    split(tensors, "attn_qkv_gate", attn_qkv=channels, attn_gate=width)
    split(tensors, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
    if heads == spec.key_heads:
        return

    def places(count: int, kept: int) -> Order:
        by_head = np.arange(kept, count).reshape(heads // spec.key_heads, spec.key_heads, -1)
        return np.concatenate([np.arange(kept), by_head.swapaxes(0, 1).ravel()])

    rows = dict.fromkeys(("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"), heads) | {"attn_gate": width}
    for module, count in (rows | {"attn_qkv": channels, "ssm_conv1d": channels}).items():
        for suffix, tensor in _taken(tensors, module):
            kept = channels - width if count == channels else 0  # the queries and keys
            tensors[module + suffix] = tensor.check(count).reordered(places(count, kept))
    if isinstance(output := tensors.get("ssm_out.weight"), BlockTensor):
        output.check(output.shape[0], width)
        tensors["ssm_out.weight"] = replace(output, input_order=places(width, 0).argsort())


def name_pieces(tensors: Tensors) -> None:
    """Qwen3-Next has one projection, stored in two pieces. Older files have it whole."""
    for index, module in enumerate(("attn_qkv", "attn_gate")):
        if piece := tensors.pop(f"{module}.weight", None):
            tensors[f"ssm_in.{index}.weight"] = piece


def name_halves(tensors: Tensors, spec: LatentAttentionSpec) -> None:
    """Latent attention's kv_b is stored by head, as it is used, with the keys' half transposed.

    Older files have the whole matrix, and some have that beside the halves.
    """
    shapes = {"keys": (spec.latent, spec.key_dim), "values": (spec.value_dim, spec.latent)}
    for half, (outputs, inputs) in shapes.items():
        stored = tensors.pop(f"attn_{half[0]}_b.weight", None)
        if isinstance(stored, BlockTensor) and "attn_kv_b.weight" not in tensors:
            stored.check(spec.heads, outputs, inputs)
            flat = replace(stored, shape=(spec.heads * outputs, inputs))
            tensors[f"attn_kv_b.{half}.weight"] = flat


def join_indexer(tensors: Tensors, spec: IndexedAttentionSpec) -> None:
    """Qwen4's indexer makes its queries and its key with one matrix."""
    queries, key = (tensors.pop(f"indexer.{each}_proj.weight", None) for each in "qk")
    if isinstance(queries, BlockTensor) and isinstance(key, BlockTensor):
        inputs = queries.shape[-1]
        halves = queries.check(spec.index_width - spec.index_dim), key.check(spec.index_dim, inputs)
        whole = ComputedTensor(queries.name, (spec.index_width, inputs), _one_above_other, halves)
        tensors["indexer.qk_proj.weight"] = whole


def split_mtp_projection(tensors: Tensors) -> None:
    """Qwen4's has one matrix for the embedding and one for a stream, stored side by side."""
    if isinstance(both := tensors.get("eh_proj.weight"), BlockTensor):
        width = both.check(both.shape[0], 2 * both.shape[0]).shape[0]
        for name, first in (("e_proj.weight", 0), ("eh_proj.weight", width)):
            tensors[name] = computed(both, (width, width), np.take, first + np.arange(width), 1)


def unstack_experts(tensors: Tensors, spec: ExpertsSpec) -> None:
    """Each expert's matrices become `ffn_gate.3.weight` and so on, as in the oldest files."""
    count, inner = spec.shape.count, spec.shape.inner
    for name in list(tensors):
        match = re.fullmatch(r"ffn_(gate|up|down|gate_up)_exps\.weight", name)
        if not match or not isinstance(stack := tensors.pop(name), BlockTensor):
            continue
        for index, matrix in enumerate(stack.unstack(count)):
            pieces = matrix.split(inner, inner) if match[1] == "gate_up" else [matrix]
            for kind, piece in zip(match[1].split("_"), pieces, strict=True):
                tensors[f"ffn_{kind}.{index}.weight"] = piece
    gate, up = tensors.get("ffn_gate_exps.bias"), tensors.get("ffn_up_exps.bias")
    if isinstance(gate, BlockTensor) and isinstance(up, BlockTensor):
        halves = gate.check(count, inner), up.check(*gate.shape)
        tensors["ffn_up_exps.bias"] = ComputedTensor(up.name, (count, 2 * inner), _by_turns, halves)
        del tensors["ffn_gate_exps.bias"]


def _by_turns(gates: HostArray, ups: HostArray) -> HostArray:
    return np.stack([gates, ups], axis=-1)


def _one_above_other(upper: HostArray, lower: HostArray) -> HostArray:
    return np.vstack([upper, lower])
