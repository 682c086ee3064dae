"""Paged attention. Prefill and decode run one compiled kernel with one tile, so they sum alike.

A tile's rows are a few tokens times the query heads that share a KV head. Its keys begin at a
multiple of its width, and a tile that a row cannot see leaves that row exactly as it was. Queries
and softmax weights are rounded to the cache's type, which is what tensor cores multiply.

A side of a tile is a power of two, so a latent key is multiplied in two parts: the latent, which
is also the value, and the rest.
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
from engine_core.backends.cuda.attention_plan import MOST_PARTS, Choice, Division, plan_attention
from engine_core.backends.cuda.blocks import BLOCK_SIZE, Blocks, load_tile
from engine_core.backends.cuda.device import ceil_div, power_of_two
from engine_core.backends.cuda.language import INFINITY, Kernel, narrowed, put, tanh
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.interface import Attention

_BLOCK = tl.constexpr(BLOCK_SIZE)
_SEGMENT = tl.constexpr(attention_plan.SEGMENT)
_HEADER = tl.constexpr(attention_plan.HEADER)
_TASK_FIELDS = tl.constexpr(attention_plan.TASK_FIELDS)
_MERGE_FIELDS = tl.constexpr(attention_plan.MERGE_FIELDS)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_PEAK = tl.constexpr(-1e38)  # finite, since infinity minus itself is NaN

_PARTS_AT_ONCE = tl.constexpr(8)  # whose loads a merge has in flight
_MOST_PROGRAMS = 512  # for each group of heads; each takes tasks until none is left
_MOST_PART_FLOATS = 2**26
_SPARE_BYTES = 6144  # of shared memory, through which the softmax weights pass


class Chosen(NamedTuple):
    """The groups of tokens that each row attends to, in place of its whole context."""

    choice: Choice
    # For each row: whether its choice failed, and then the slot of each group's first token.
    slots: Tensor


class _Tile(NamedTuple):
    rows: int
    keys: int
    heads: int  # of the rows, for one token
    dim: int
    rest: int  # of a latent key
    warps: int
    stages: int


@cache
def _choose_tile(
    group: int, width: int, rest: int, dtype: torch.dtype, one_token: bool, biased: bool,
    capability: int, shared_memory: int,
) -> _Tile:  # fmt: skip
    """It depends on the model and the GPU, and never on the batch.

    Each is as large as the registers allow, since a program holds two sums for each of its results.
    """
    dim, rest = max(power_of_two(width), 16), rest and max(power_of_two(rest), 16)
    blackwell, widens = capability // 10 == 10, dtype == torch.int8
    if dtype == torch.float32:
        rows, keys, warps = (32, 32, 4) if dim <= 64 else (16, 16, 4)
    elif dim <= 128:
        keys = 64 if dim <= 64 or capability == 90 or blackwell else 32
        rows, warps = 64, 8 if blackwell and (dim == 128 or biased) else 4
    elif dim == 256:
        rows, keys, warps = 32, 32, 8 if widens else 4
    else:
        rows, keys, warps = 16 if widens or (blackwell and not rest) else 32, 64, 8
    if one_token:
        rows = min(rows, max(power_of_two(group), 16))
    heads = max(count for count in range(1, rows + 1) if group % count == 0)

    def fits(keys: int) -> bool:
        # Triton gives half of the stages to the look-up of a block, so 5 hold 2 or 3 tiles.
        loaded = dim + rest + (dim if widens or not rest else 0)
        held = rows * (dim + rest) + (3 if rows == 64 else 2) * keys * loaded
        return held * max(dtype.itemsize, 2) + _SPARE_BYTES <= shared_memory

    while keys > 16 and not fits(keys):
        keys //= 2
    return _Tile(rows, keys, heads, dim, rest, warps, 5 if fits(keys) else 3)


def attend(
    staging: Staging,
    batch: Batch,
    table: int,
    qkv: Tensor,
    blocks: Blocks,
    attention: Attention,
    out: Tensor,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    chosen: Chosen | None = None,
) -> None:
    device, (_, kv_heads, _, head_dim) = staging.device, blocks.keys.shape
    width = blocks.latent or head_dim
    heads = out.shape[1] // width
    tile = _choose_tile(
        heads // kv_heads, width, head_dim - width, blocks.keys.dtype, bool(chosen),
        position_bias is not None, device.capability, device.shared_memory,
    )  # fmt: skip
    groups, sees_ahead = heads // tile.heads, attention.causal and attention.sees_ahead
    lanes = ceil_div(2 * device.processors, groups)
    division = Division(
        1 if chosen else tile.rows // tile.heads, tile.keys, attention.window, attention.causal,
        lanes, sees_ahead, min(MOST_PARTS, _MOST_PART_FLOATS // (heads * tile.dim)),
        chosen.choice if chosen else None,
    )  # fmt: skip
    plan = staging.table(plan_attention, batch, division, table)
    parts = device.allocate((division.parts, heads, tile.dim), torch.float32)
    part_scales = device.allocate((division.parts, heads, 2), torch.float32)
    shape = {"HEADS": heads, "WIDTH": width, "DIM": tile.dim, "OUT_STRIDE": out.stride(0)}
    _attend(
        device, (groups, min(max(len(qkv), lanes), _MOST_PROGRAMS)),
        plan, qkv, *blocks[:3], sinks, position_bias, chosen.slots if chosen else None,
        out, parts, part_scales,
        KV_HEADS=kv_heads, HEAD_DIM=head_dim, REST=tile.rest, BLOCK_STRIDE=blocks.keys.stride(0),
        QKV_STRIDE=qkv.stride(0), HAS_FP8=blocks.scales is not None and device.capability >= 89,
        SCALE=float(attention.scale), SOFTCAP=attention.softcap, WINDOW=attention.window,
        CAUSAL=attention.causal, SEES_AHEAD=sees_ahead,
        REACH=0 if position_bias is None else position_bias.shape[1] // 2,
        BIAS_STRIDE=0 if position_bias is None else position_bias.stride(0),
        GROUP=chosen.choice.group if chosen else 0,
        CHOSEN_STRIDE=chosen.slots.stride(0) if chosen else 0,
        TILE_ROWS=tile.rows, TILE_KEYS=tile.keys, TILE_HEADS=tile.heads,
        num_warps=tile.warps, num_stages=tile.stages, **shape,
    )  # fmt: skip
    _merge_parts(
        device, (heads, min(len(qkv), lanes)), plan, parts, part_scales, sinks, out,
        num_warps=1, **shape,
    )  # fmt: skip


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
def _result(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    """A sink so high that its weight is infinite leaves zeros, as it should."""
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + heads).to(tl.float32) * _LOG2_E - peak)
    return total / mass[:, None]


@triton.jit
def _queries(
    rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr, STORED: tl.constexpr
) -> tl.tensor:
    dims = tl.arange(0, DIM)[None, :]
    queries = tl.load(rows[:, None] + dims, mask=live[:, None] & (dims < WIDTH), other=0)
    return narrowed(queries.to(tl.float32), tl.float16 if tl.int8 == STORED else STORED)


@triton.jit
def _tile_at(
    table: tl.tensor, first: tl.tensor, written: tl.tensor,
    BLOCK_STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr, GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Where a tile's keys begin, or if they lie in groups, each key's group; and their scales."""
    KEYS: tl.constexpr = written.shape[0]
    columns = tl.arange(0, KEYS)
    if GROUP:
        slots = tl.load(table + (first + columns) // GROUP, written, other=0)
        blocks, slots = (slots // _BLOCK).to(tl.int64) * BLOCK_STRIDE, slots % _BLOCK
        start, scales = (blocks + slots * HEAD_DIM)[:, None], blocks // 4 + slots + columns % GROUP
    else:
        block = tl.load(table + first // _BLOCK).to(tl.int64)
        tile = tl.cast(first, tl.int32) % _BLOCK // KEYS
        start = block * BLOCK_STRIDE + tile * (KEYS * HEAD_DIM)
        scales = block * (BLOCK_STRIDE // 4) + tile * KEYS + columns
    return start, scales


@triton.jit
def _products(
    queries: tl.tensor, keys: tl.tensor, scales: tl.tensor, at: tl.tensor, written: tl.tensor
) -> tl.tensor:
    products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if scales is not None:
        products *= tl.load(scales + at, written, other=0)[None, :]
    return products


@triton.jit
def _scores(
    products: tl.tensor, first: tl.tensor, positions: tl.tensor, lasts: tl.tensor, bias: tl.tensor,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, REACH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As powers of two, with minus infinity for the keys that a row may not see."""
    columns = tl.arange(0, products.shape[1])[None, :]
    if SOFTCAP is None:
        scores = products * (SCALE * _LOG2_E)
    else:
        scores = tanh(products * (SCALE / SOFTCAP)) * (SOFTCAP * _LOG2_E)
    if bias is not None:
        distances = tl.minimum(tl.maximum(columns + (first - positions)[:, None], -REACH), REACH)
        scores += tl.load(bias[:, None] + distances).to(tl.float32) * _LOG2_E
    visible = columns <= (lasts - first)[:, None]
    if WINDOW is not None:
        visible = visible & (columns > (positions - first - WINDOW)[:, None])
    return tl.where(visible, scores, -INFINITY)


@triton.jit
def _softmax(
    queries: tl.tensor, rest: tl.tensor, positions: tl.tensor, lasts: tl.tensor, bias: tl.tensor,
    keys: tl.tensor, values: tl.tensor, scales: tl.tensor, table: tl.tensor,
    begin: tl.tensor, end: tl.tensor,
    BLOCK_STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr,
    REACH: tl.constexpr, TILE_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One loop runs through all the segments, so that loads stay in flight across their ends."""
    peak, mass, total = _empty_softmax(queries.shape[0], queries.shape[1])
    columns, dims = tl.arange(0, TILE_KEYS), tl.arange(0, queries.shape[1])[None, :]
    rows = (columns % GROUP if GROUP else columns)[:, None] * HEAD_DIM
    earlier = _empty_softmax(queries.shape[0], queries.shape[1])  # the segments before this one
    for first in range(begin, end, TILE_KEYS):
        written = columns < end - first
        start, at = _tile_at(table, first, written, BLOCK_STRIDE, HEAD_DIM, GROUP)
        inside = written[:, None] & (dims < WIDTH)
        stored = load_tile(keys + start + (rows + dims), inside, HAS_FP8)
        if rest is None:
            products = _products(queries, stored, scales, at, written)
        else:
            ends = WIDTH + tl.arange(0, rest.shape[1])[None, :]
            in_rest = written[:, None] & (ends < HEAD_DIM)
            own = load_tile(keys + start + (rows + ends), in_rest, HAS_FP8)
            products = _products(queries, stored, scales, at + _BLOCK, written)
            products += _products(rest, own, scales, at, written)
        scores = _scores(products, first, positions, lasts, bias, SCALE, SOFTCAP, WINDOW, REACH)
        highest = tl.maximum(peak, tl.max(scores, axis=1))
        fade, weights = tl.exp2(peak - highest), tl.exp2(scores - highest[:, None])
        peak, mass = highest, mass * fade + tl.sum(weights, axis=1)
        if rest is None:
            stored = load_tile(values + start + (rows + dims), inside, HAS_FP8)
        elif scales is not None:  # Triton does not load codes ahead if two products share them
            stored = load_tile(keys + start + (rows + dims), inside, HAS_FP8, AGAIN=True)
        if scales is not None:
            weights *= tl.load(scales + at + _BLOCK, written, other=0)[None, :]
        total *= fade[:, None]
        total = tl.dot(weights.to(stored.dtype), stored, total, input_precision="ieee")
        if ((first + TILE_KEYS) // _SEGMENT > first // _SEGMENT) | (first + TILE_KEYS >= end):
            earlier = _merged(*earlier, peak, mass, total)
            peak, mass, total = _empty_softmax(queries.shape[0], queries.shape[1])
    return earlier


@Kernel
def _attend(
    plan: tl.tensor, qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, scales: tl.tensor,
    sinks: tl.tensor, bias: tl.tensor, chosen: tl.tensor,
    out: tl.tensor, parts: tl.tensor, part_scales: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr,
    DIM: tl.constexpr, REST: tl.constexpr, BLOCK_STRIDE: tl.constexpr, QKV_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr, HAS_FP8: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, CAUSAL: tl.constexpr,
    SEES_AHEAD: tl.constexpr, REACH: tl.constexpr, BIAS_STRIDE: tl.constexpr,
    GROUP: tl.constexpr, CHOSEN_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """`WIDTH` is a value's. `DIM` and `REST` are the two parts of a key, padded."""
    STORED: tl.constexpr = keys.dtype.element_ty
    first_head = tl.program_id(0) * TILE_HEADS
    kv_head = first_head // (HEADS // KV_HEADS)
    keys += kv_head * (_BLOCK * HEAD_DIM)
    if values is not None:
        values += kv_head * (_BLOCK * HEAD_DIM)
    if scales is not None:
        scales += kv_head * (2 * _BLOCK)
    # Addresses that were hoisted out of this loop would not fit in the registers.
    for index in tl.range(tl.program_id(1), tl.load(plan), tl.num_programs(1), disable_licm=True):
        tokens, dims = tl.arange(0, TILE_ROWS) // TILE_HEADS, tl.arange(0, DIM)
        heads = first_head + tl.arange(0, TILE_ROWS) % TILE_HEADS
        task = plan + _HEADER + index * _TASK_FIELDS
        first_row, live = tl.load(task).to(tl.int64), tokens < tl.load(task + 1)
        positions, table = tl.load(task + 2) + tokens, plan + tl.load(task + 3)
        begin, end = tl.load(task + 4), tl.load(task + 5)
        rows = qkv + first_row * QKV_STRIDE + (tokens * QKV_STRIDE + heads * HEAD_DIM)
        queries = _queries(rows, live, WIDTH, DIM, STORED)
        rest = _queries(rows + WIDTH, live, HEAD_DIM - WIDTH, REST, STORED) if REST else None
        if SEES_AHEAD:
            lasts = tl.load(plan + tl.load(plan + 3) + first_row + tokens, live, other=0)
        elif CAUSAL:
            lasts = positions
        else:
            lasts = tl.minimum(positions + (2**30 if WINDOW is None else WINDOW - 1), end - 1)
        if GROUP:
            table = chosen + first_row * CHOSEN_STRIDE + 1

        peak, mass, total = _softmax(
            queries, rest, positions, lasts,
            None if bias is None else bias + heads * BIAS_STRIDE + REACH,
            keys, values, scales, table, begin, end,
            BLOCK_STRIDE, HEAD_DIM, WIDTH, GROUP, HAS_FP8, SCALE, SOFTCAP, WINDOW, REACH, TILE_KEYS,
        )  # fmt: skip
        if GROUP:
            mass = tl.where(tl.load(table - 1) == 0, mass, float("nan"))
        parts_per_row = tl.load(task + 7)
        if parts_per_row == 0:
            targets = (tokens * OUT_STRIDE + heads * WIDTH)[:, None] + dims[None, :]
            inside = live[:, None] & (dims < WIDTH)[None, :]
            result = _result(peak, mass, total, sinks, heads)
            put(out + first_row * OUT_STRIDE + targets, result, inside, False)
        else:
            slots = (tl.load(task + 6) + tokens * parts_per_row) * HEADS + heads
            tl.store(parts + slots[:, None] * DIM + dims[None, :], total, mask=live[:, None])
            tl.store(part_scales + 2 * slots, peak, mask=live)
            tl.store(part_scales + 2 * slots + 1, mass, mask=live)


@Kernel
def _merge_parts(
    plan: tl.tensor, parts: tl.tensor, part_scales: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, OUT_STRIDE: tl.constexpr,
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
        places = out + row * OUT_STRIDE + head[:, None] * WIDTH + dims
        put(places, _result(peak, mass, total, sinks, head), dims < WIDTH, False)
