"""Undoes what llama.cpp's converter does to the layout of a layer's tensors.

Each function changes a layer's tensors in place. They are keyed by their GGUF names, without the
layer's prefix. A tensor that is absent is left for the loader to miss.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from engine_core.backends.interface import HostArray
from engine_core.models.gguf.tensors import (
    BlockTensor,
    ComputedTensor,
    JoinedTensor,
    KvUpTensor,
    Order,
)
from engine_core.models.layers.attention import AttentionSpec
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


def interleave_projections(tensors: Tensors, spec: GatedDeltaSpec) -> None:
    """Qwen3-Next's are one matrix that goes key head by key head. Older files keep it so."""
    qkv, gate = tensors.get("attn_qkv.weight"), tensors.get("attn_gate.weight")
    if isinstance(qkv, BlockTensor) and isinstance(gate, BlockTensor):
        halves = qkv.check(spec.channels), gate.check(spec.value_width, *qkv.shape[1:])
        keys, rows = spec.key_heads * spec.key_dim, spec.channels + spec.value_width
        parts = np.split(np.arange(rows), [keys, 2 * keys, spec.channels])
        order = np.hstack([part.reshape(spec.key_heads, -1) for part in parts]).ravel()
        tensors["attn_qkv.weight"] = JoinedTensor(qkv.name, (rows, qkv.shape[-1]), halves, order)
        del tensors["attn_gate.weight"]


def join_kv_up(tensors: Tensors, spec: LatentAttentionSpec) -> None:
    """Older files have the whole matrix, and some have it beside its halves."""
    keys, values = tensors.pop("attn_k_b.weight", None), tensors.pop("attn_v_b.weight", None)
    whole = "attn_kv_b.weight" in tensors
    if isinstance(keys, BlockTensor) and isinstance(values, BlockTensor) and not whole:
        keys.check(spec.heads, spec.latent, spec.key_dim)
        values.check(spec.heads, spec.value_dim, spec.latent)
        shape = (spec.heads * (spec.key_dim + spec.value_dim), spec.latent)
        tensors["attn_kv_b.weight"] = KvUpTensor(keys.name, shape, keys, values)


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
