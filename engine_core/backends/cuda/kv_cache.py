"""One layer's keys and values, each [blocks, KV heads, slots, head_dim], and how they get there.

A stored value is always finite, since attention multiplies those that a row may not see by zero.
A token whose value is NaN, or too large, stores NaN in its key, where a mask does hide it.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.cuda.attention import attend
from engine_core.backends.cuda.device import ceil_div, power_of_two
from engine_core.backends.cuda.lacking import refuse
from engine_core.backends.cuda.language import Kernel, fits, narrowed
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.interface import Attention, Feature, HeadNorm, Rotation
from engine_core.backends.pages import KvPlace
from engine_core.backends.torch_memory import kv_blocks

BLOCK_SIZE = 64
"""A tile of keys lies within one block, so it is one contiguous read."""

_PLACE_FIELDS = tl.constexpr(5)


class AttentionUse(NamedTuple):
    """What selects one compiled attention kernel."""

    heads: int
    kv_heads: int
    head_dim: int
    attention: Attention
    dtype: torch.dtype  # of the queries and the result


class CudaKvCache:
    def __init__(
        self,
        staging: Staging,
        place: KvPlace,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        uses: set[AttentionUse],
    ) -> None:
        self._staging, self._uses, self._table = staging, uses, place.table
        shape = 2, kv_heads, BLOCK_SIZE, head_dim
        self._keys, self._values = kv_blocks(place, shape, dtype).unbind(1)

    def rope_and_store(
        self,
        batch: Batch,
        qkv: Tensor,
        rotation: Rotation[Tensor] | None,
        norm: HeadNorm[Tensor] | None = None,
    ) -> None:
        staging, (_, kv_heads, _, head_dim) = self._staging, self._keys.shape
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        table = rotation.table if rotation else None
        axes = None if not rotation or rotation.axes is None else staging.constant(rotation.axes)
        gains = (norm.query_gain, norm.key_gain) if norm else (None, None)
        dim = power_of_two(head_dim)
        tile_rows = min(ceil_div(2048, dim), 64)
        _rope_and_store(
            staging.device, (ceil_div(len(qkv), tile_rows), heads + kv_heads),
            staging.table(_place_table, batch, self._table), qkv, self._keys, self._values,
            table, axes, *gains, float(norm.epsilon if norm else 0),
            HEADS=heads, KV_HEADS=kv_heads, HEAD_DIM=head_dim, DIM=dim, TILE_ROWS=tile_rows,
            BLOCK=BLOCK_SIZE, BLOCK_STRIDE=self._keys.stride(0), QKV_STRIDE=qkv.stride(0),
            HALF=0 if table is None else table.shape[1] // 2,
            TABLE_STRIDE=0 if table is None else table.stride(0), num_warps=8,
        )  # fmt: skip

    def rope_queries(self, *arguments: object, **options: object) -> None:
        refuse(Feature.SHARED_KV)

    def attend(
        self,
        batch: Batch,
        qkv: Tensor,
        attention: Attention,
        out: Tensor,
        sinks: Tensor | None = None,
        position_bias: Tensor | None = None,
    ) -> None:
        if sinks is not None or position_bias is not None:
            refuse(Feature.POSITION_BIAS if sinks is None else Feature.SINKS)
        _, kv_heads, _, head_dim = self._keys.shape
        heads = out.shape[1] // head_dim
        self._uses.add(AttentionUse(heads, kv_heads, head_dim, attention, qkv.dtype))
        attend(self._staging, batch, self._table, qkv, self._keys, self._values, attention, out)


def _place_table(batch: Batch, block_table: int) -> Ints:
    """How many rows follow, and for each its block, its position and its three rope positions."""
    positions = batch.positions
    table = np.empty(1 + _PLACE_FIELDS.value * len(positions), np.int32)
    table[0], places = len(positions), table[1:].reshape(len(positions), _PLACE_FIELDS.value)
    tables = batch.table_starts(block_table).repeat(np.diff(batch.row_starts))
    places[:, 0], places[:, 1] = batch.block_ids[tables + positions // BLOCK_SIZE], positions
    places[:, 2:] = positions[:, None] if batch.rope_positions is None else batch.rope_positions
    return table


@Kernel
def _rope_and_store(
    places: tl.tensor, qkv: tl.tensor, keys: tl.tensor, values: tl.tensor,
    table: tl.tensor, axes: tl.tensor, query_gain: tl.tensor, key_gain: tl.tensor, epsilon: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr, BLOCK: tl.constexpr, QKV_STRIDE: tl.constexpr, HALF: tl.constexpr,
    TABLE_STRIDE: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of a few tokens. That of a key also stores the value."""
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    head, dims = tl.program_id(1), tl.arange(0, DIM)[None, :]
    live = rows < tl.load(places)
    inside, place = live & (dims < HEAD_DIM), places + 1 + rows * _PLACE_FIELDS
    block, position = tl.load(place, live, other=0), tl.load(place + 1, live, other=0)
    own = qkv + rows.to(tl.int64) * QKV_STRIDE + head * HEAD_DIM + dims
    x = tl.load(own, inside, other=0).to(tl.float32)
    is_key = head >= HEADS
    value = tl.load(own + KV_HEADS * HEAD_DIM, inside & is_key, other=0).to(tl.float32)

    if query_gain is not None:
        gain = tl.load(tl.where(is_key, key_gain, query_gain) + dims, dims < HEAD_DIM, other=0)
        x = x * tl.rsqrt(tl.sum(x * x, axis=1) / HEAD_DIM + epsilon)[:, None] * gain.to(tl.float32)
    if table is not None:
        pairs = dims % HALF
        if axes is None:
            angles = table + position * TABLE_STRIDE + pairs
        else:
            by_axis = tl.load(place + 2 + tl.load(axes + pairs), live, other=0)
            angles = table + by_axis * TABLE_STRIDE + pairs
        cos, sin = tl.load(angles).to(tl.float32), tl.load(angles + HALF).to(tl.float32)
        others = tl.broadcast_to(tl.where(dims < HALF, dims + HALF, pairs), (TILE_ROWS, DIM))
        turned = x * cos + tl.gather(x, others, axis=1) * tl.where(dims < HALF, -sin, sin)
        x = tl.where(dims < 2 * HALF, turned, x)
    tl.debug_barrier()  # several threads may have read one value, and only one of them writes it
    tl.store(own, x.to(qkv.dtype.element_ty), inside)

    if is_key:
        within = ((head - HEADS) * BLOCK + position % BLOCK) * HEAD_DIM + dims
        slots = block.to(tl.int64) * BLOCK_STRIDE + within
        sound = fits(value, values.dtype.element_ty)
        tl.store(keys + slots, narrowed(tl.where(sound, x, value), keys.dtype.element_ty), inside)
        tl.store(values + slots, tl.where(sound, value, 0).to(values.dtype.element_ty), inside)
