"""Paged attention. Prefill and decode run one compiled kernel with one tile, so they sum alike.

A tile's rows are a few tokens times the query heads that share a KV head. Its keys begin at a
multiple of its width, and a tile that a row cannot see leaves that row exactly as it was. Queries
and softmax weights are rounded to the cache's type, which is what tensor cores multiply.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.batch import Batch
from engine_core.backends.cuda import attention_plan
from engine_core.backends.cuda.attention_plan import MOST_PARTS, Division, plan_attention
from engine_core.backends.cuda.device import ceil_div, power_of_two
from engine_core.backends.cuda.language import INFINITY, Kernel, narrowed, put, tanh
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.interface import Attention

_SEGMENT = tl.constexpr(attention_plan.SEGMENT)
_HEADER = tl.constexpr(attention_plan.HEADER)
_TASK_FIELDS = tl.constexpr(attention_plan.TASK_FIELDS)
_MERGE_FIELDS = tl.constexpr(attention_plan.MERGE_FIELDS)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_PEAK = tl.constexpr(-1e38)  # finite, since infinity minus itself is NaN

_PARTS_AT_ONCE = tl.constexpr(8)  # whose loads a merge has in flight
_MOST_PROGRAMS = 512  # for each group of heads; each takes tasks until none is left


class _Tile(NamedTuple):
    rows: int
    keys: int
    heads: int  # of the rows, for one token
    dim: int
    warps: int
    stages: int


@cache
def _choose_tile(group: int, head_dim: int, dtype: torch.dtype, shared_memory: int) -> _Tile:
    """It depends on the model and the GPU, and never on the batch."""
    dim = max(power_of_two(head_dim), 16)
    if dtype == torch.float32:
        rows, keys, warps = (32, 32, 4) if dim <= 64 else (16, 16, 4)
    else:
        rows, keys, warps = (64, 64, 4) if dim <= 128 else (32, 32, 4)
    heads = max(count for count in range(1, rows + 1) if group % count == 0)
    # Triton gives half of the stages to the look-up of a block, so five hold three tiles.
    stages = 5 if (rows + 6 * keys) * dim * dtype.itemsize < shared_memory else 3
    return _Tile(rows, keys, heads, dim, warps, stages)


def attend(
    staging: Staging,
    batch: Batch,
    table: int,
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    attention: Attention,
    out: Tensor,
) -> None:
    device = staging.device
    _, kv_heads, block_size, head_dim = keys.shape
    heads = out.shape[1] // head_dim
    tile = _choose_tile(heads // kv_heads, head_dim, keys.dtype, device.shared_memory)
    groups = heads // tile.heads
    lanes = ceil_div(2 * device.processors, groups)
    division = Division(
        tile.rows // tile.heads, tile.keys, attention.window, attention.causal, lanes
    )
    plan = staging.table(plan_attention, batch, division, table)
    parts = device.allocate((MOST_PARTS, heads, tile.dim), torch.float32)
    part_scales = device.allocate((MOST_PARTS, heads, 2), torch.float32)
    shape = {"HEADS": heads, "HEAD_DIM": head_dim, "DIM": tile.dim, "OUT_STRIDE": out.stride(0)}
    _attend(
        device, (groups, min(max(len(qkv), lanes), _MOST_PROGRAMS)),
        plan, qkv, keys, values, out, parts, part_scales,
        KV_HEADS=kv_heads, BLOCK=block_size, BLOCK_STRIDE=keys.stride(0),
        QKV_STRIDE=qkv.stride(0),
        SCALE=float(attention.scale), SOFTCAP=attention.softcap, WINDOW=attention.window,
        CAUSAL=attention.causal, TILE_ROWS=tile.rows, TILE_KEYS=tile.keys, TILE_HEADS=tile.heads,
        num_warps=tile.warps, num_stages=tile.stages, **shape,
    )  # fmt: skip
    _merge_parts(
        device, (heads, min(len(qkv), lanes)), plan, parts, part_scales, out, num_warps=1, **shape
    )


@triton.jit
def _merged(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor,
    new_peak: tl.tensor, new_mass: tl.tensor, new_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Two softmaxes as one. Merging with an empty one is exact."""
    highest = tl.maximum(peak, new_peak)
    old, new = tl.exp2(peak - highest), tl.exp2(new_peak - highest)
    return highest, mass * old + new_mass * new, total * old[:, None] + new_total * new[:, None]


@triton.jit
def _empty_softmax(ROWS: tl.constexpr, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each row: the highest score, the sum of the weights, and the weighted sum of values."""
    peak, mass = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.full((ROWS,), 0, tl.float32)
    return peak, mass, tl.full((ROWS, DIM), 0, tl.float32)


@triton.jit
def _softmax(
    queries: tl.tensor, positions: tl.tensor, keys: tl.tensor, values: tl.tensor, table: tl.tensor,
    begin: tl.tensor, end: tl.tensor,
    BLOCK_STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, CAUSAL: tl.constexpr, TILE_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One loop runs through all the segments, so that loads stay in flight across their ends."""
    peak, mass, total = _empty_softmax(queries.shape[0], queries.shape[1])
    columns, dims = tl.arange(0, TILE_KEYS), tl.arange(0, queries.shape[1])
    places = columns[:, None] * HEAD_DIM + dims[None, :]
    earlier = _empty_softmax(queries.shape[0], queries.shape[1])  # the segments before this one
    for first in range(begin, end, TILE_KEYS):
        block = tl.load(table + first // BLOCK).to(tl.int64)
        start = block * BLOCK_STRIDE + first % BLOCK // TILE_KEYS * (TILE_KEYS * HEAD_DIM)
        written = (columns < end - first)[:, None] & (dims < HEAD_DIM)[None, :]
        stored = tl.load(keys + start + places, mask=written, other=0)
        scores = tl.dot(queries, tl.trans(stored), input_precision="ieee")
        if SOFTCAP is None:
            scores *= SCALE * _LOG2_E
        else:
            scores = tanh(scores * (SCALE / SOFTCAP)) * (SOFTCAP * _LOG2_E)
        if CAUSAL:
            visible = columns[None, :] <= (positions - first)[:, None]
        else:
            visible = (columns < end - first)[None, :]
        if WINDOW is not None:
            visible = visible & (columns[None, :] > (positions - first - WINDOW)[:, None])
        scores = tl.where(visible, scores, -INFINITY)
        highest = tl.maximum(peak, tl.max(scores, axis=1))
        fade, weights = tl.exp2(peak - highest), tl.exp2(scores - highest[:, None])
        stored = tl.load(values + start + places, mask=written, other=0)
        total *= fade[:, None]
        total = tl.dot(weights.to(stored.dtype), stored, total, input_precision="ieee")
        peak, mass = highest, mass * fade + tl.sum(weights, axis=1)
        if ((first + TILE_KEYS) // _SEGMENT > first // _SEGMENT) | (first + TILE_KEYS >= end):
            earlier = _merged(*earlier, peak, mass, total)
            peak, mass, total = _empty_softmax(queries.shape[0], queries.shape[1])
    return earlier


@Kernel
def _attend(
    plan: tl.tensor, qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor,
    parts: tl.tensor, part_scales: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, DIM: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_STRIDE: tl.constexpr, QKV_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, CAUSAL: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    first_head = tl.program_id(0) * TILE_HEADS
    own = first_head // (HEADS // KV_HEADS) * (BLOCK * HEAD_DIM)
    # Addresses that were hoisted out of this loop would not fit in the registers.
    for index in tl.range(tl.program_id(1), tl.load(plan), tl.num_programs(1), disable_licm=True):
        tokens, dims = tl.arange(0, TILE_ROWS) // TILE_HEADS, tl.arange(0, DIM)
        heads = first_head + tl.arange(0, TILE_ROWS) % TILE_HEADS
        task = plan + _HEADER + index * _TASK_FIELDS
        first_row, live = tl.load(task).to(tl.int64), tokens < tl.load(task + 1)
        positions, table = tl.load(task + 2) + tokens, plan + tl.load(task + 3)
        begin, end = tl.load(task + 4), tl.load(task + 5)
        inside = live[:, None] & (dims < HEAD_DIM)[None, :]
        places = (tokens * QKV_STRIDE + heads * HEAD_DIM)[:, None] + dims[None, :]
        queries = tl.load(qkv + first_row * QKV_STRIDE + places, mask=inside, other=0)
        queries = narrowed(queries.to(tl.float32), keys.dtype.element_ty)

        peak, mass, total = _softmax(
            queries, positions, keys + own, values + own, table, begin, end,
            BLOCK_STRIDE, HEAD_DIM, BLOCK, SCALE, SOFTCAP, WINDOW, CAUSAL, TILE_KEYS,
        )  # fmt: skip
        parts_per_row = tl.load(task + 7)
        if parts_per_row == 0:
            targets = (tokens * OUT_STRIDE + heads * HEAD_DIM)[:, None] + dims[None, :]
            put(out + first_row * OUT_STRIDE + targets, total / mass[:, None], inside, False)
        else:
            slots = (tl.load(task + 6) + tokens * parts_per_row) * HEADS + heads
            tl.store(parts + slots[:, None] * DIM + dims[None, :], total, mask=live[:, None])
            tl.store(part_scales + 2 * slots, peak, mask=live)
            tl.store(part_scales + 2 * slots + 1, mass, mask=live)


@Kernel
def _merge_parts(
    plan: tl.tensor, parts: tl.tensor, part_scales: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, DIM: tl.constexpr, OUT_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    head, dims = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, DIM)[None, :]
    merges = plan + tl.load(plan + 2)
    for index in range(tl.program_id(1), tl.load(plan + 1), tl.num_programs(1)):
        merge = merges + index * _MERGE_FIELDS
        row, first_part = tl.load(merge).to(tl.int64), tl.load(merge + 1)
        peak, mass, total = _empty_softmax(1, DIM)
        count = tl.load(merge + 2)
        for first in range(0, count, _PARTS_AT_ONCE):
            for offset in tl.static_range(_PARTS_AT_ONCE):
                slot, there = (first_part + first + offset) * HEADS + head, first + offset < count
                new_peak = tl.load(part_scales + 2 * slot, there, other=_NO_PEAK)
                new_mass = tl.load(part_scales + 2 * slot + 1, there, other=0)
                new_total = tl.load(parts + slot[:, None] * DIM + dims, there, other=0)
                peak, mass, total = _merged(peak, mass, total, new_peak, new_mass, new_total)
        places = out + row * OUT_STRIDE + head[:, None] * HEAD_DIM + dims
        put(places, total / mass[:, None], dims < HEAD_DIM, False)
