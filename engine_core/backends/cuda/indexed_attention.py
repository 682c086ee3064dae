"""Attention over the groups of tokens that an index chooses.

    | keys and values | rope positions [slots][3] | tokens' index keys | groups' index keys |

Each stage is a kernel of its own, since it reads what many programs of the one before have written:
store the tokens' index keys, pool the groups' keys, score the groups, choose, and attend.
"""

from itertools import accumulate

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.cuda.attention import Chosen, attend
from engine_core.backends.cuda.attention_plan import Choice, block_tables
from engine_core.backends.cuda.blocks import BLOCK_SIZE, block_bytes, blocks_at
from engine_core.backends.cuda.device import ceil_div, dtype_name, empty, power_of_two
from engine_core.backends.cuda.language import Kernel, narrowed
from engine_core.backends.cuda.rope import (
    PLACE_FIELDS,
    angles_of,
    normed,
    place_table,
    rope,
    turned,
)
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.cuda.trials import IndexedTrial, Trial
from engine_core.backends.interface import Attention, HeadNorm, IndexedShape, Rotation
from engine_core.backends.pages import KvPlace
from engine_core.backends.torch_memory import kv_blocks

_BLOCK = tl.constexpr(BLOCK_SIZE)
_PIECE = tl.constexpr(2048)  # of a row's scores
_ABOVE_INFINITY = tl.constexpr(0x7F800001)

_MOST_SCORES = 2**24
"""A large batch is scored in slabs of rows, so that its scratch space stays this small."""


def _index_parts(shape: IndexedShape, dtype: str) -> list[tuple[tuple[int, int], torch.dtype]]:
    held = torch.float32 if dtype == "float32" else torch.float16
    keys = [((count, shape.index_dim), held) for count in (BLOCK_SIZE, BLOCK_SIZE // shape.group)]
    return [((BLOCK_SIZE, 3), torch.int32), *keys]


def part_bytes(shape: IndexedShape, dtype: str) -> list[int]:
    """Of a block's keys and values, and of each part of its index."""
    sizes = (rows * width * held.itemsize for (rows, width), held in _index_parts(shape, dtype))
    return [block_bytes(shape.kv_heads, shape.head_dim, 0, dtype), *sizes]


class CudaIndexedCache:
    def __init__(
        self, staging: Staging, place: KvPlace, shape: IndexedShape, dtype: str, trials: set[Trial]
    ) -> None:
        self._staging, self._table, self._shape, self._trials = staging, place.table, shape, trials
        self._blocks = blocks_at(place, shape.kv_heads, shape.head_dim, 0, dtype)
        _, *starts = accumulate(part_bytes(shape, dtype)[:-1], initial=place.offset or 0)
        self._rope_positions, self._token_keys, self._group_keys = (
            kv_blocks(place._replace(offset=start), *part)
            for start, part in zip(starts, _index_parts(shape, dtype), strict=True)
        )
        self._context = 0  # the most tokens that a sequence can have

    def rope_and_store(
        self,
        batch: Batch,
        qkv: Tensor,
        index: Tensor,
        rotation: Rotation[Tensor],
        norm: HeadNorm[Tensor],
        index_norm: HeadNorm[Tensor],
    ) -> None:
        staging, (_, head_dim, dim, group, _) = self._staging, self._shape
        places, self._context = staging.table(place_table, batch, self._table), len(rotation.table)
        rope(staging, places, qkv, head_dim, rotation, norm, blocks=self._blocks)
        rope(staging, places, index[:, :-dim], dim, rotation, index_norm)
        tile_rows = min(ceil_div(1024, power_of_two(dim)), 64)
        grid, (angles, turning) = (ceil_div(len(index), tile_rows),), angles_of(staging, rotation)
        stored = self._rope_positions, self._token_keys
        shape = {"WIDTH": dim, "DIM": power_of_two(dim), "TILE_ROWS": tile_rows}
        shape |= {"ROPE_STRIDE": stored[0].stride(0), "BLOCK_STRIDE": stored[1].stride(0)}
        _store_index(
            staging.device, grid, places, *stored, index[:, -dim:], STRIDE=index.stride(0), **shape
        )
        _pool_groups(
            staging.device, grid, places, *stored, self._group_keys, *angles, index_norm.key_gain,
            float(index_norm.epsilon), GROUP=group, **shape, **turning,
        )  # fmt: skip

    def attend(self, batch: Batch, qkv: Tensor, index: Tensor, scale: float, out: Tensor) -> None:
        shape, choice = self._shape, Choice(self._shape.group, self._shape.chosen)
        heads = out.shape[1] // shape.head_dim, index.shape[1] // shape.index_dim - 1
        self._trials.add(IndexedTrial(shape, *heads, dtype_name(qkv)))
        chosen = Chosen(choice, self._choose(batch, index, heads[1]))
        blocks, attention = self._blocks, Attention(scale)
        attend(self._staging, batch, self._table, qkv, blocks, attention, out, chosen=chosen)

    def _choose(self, batch: Batch, index: Tensor, heads: int) -> Tensor:
        device, (_, _, dim, group, chosen) = self._staging.device, self._shape
        contexts = self._staging.table(_context_table, batch, self._table)
        pieces = ceil_div(self._context, group * _PIECE.value)
        slab = min(ceil_div(_MOST_SCORES, pieces * _PIECE.value), len(index))
        scores = device.allocate((slab, pieces * _PIECE.value), torch.float32)
        slots = empty(device, (len(index), chosen + 2), torch.int32)
        padded = max(power_of_two(dim), 16)
        tile = min(max(2**15 // (padded * self._group_keys.itemsize**2), 16), 64)
        for first in range(0, len(index), slab):
            rows = min(slab, len(index) - first)
            lanes = min(ceil_div(4 * device.processors, rows), pieces * _PIECE.value // tile)
            _score_groups(
                device, (rows, lanes), contexts, scores, pieces, first, index, self._group_keys,
                GROUP=group, CHOSEN=chosen, HEADS=heads, WIDTH=dim, DIM=padded,
                STRIDE=index.stride(0), BLOCK_STRIDE=self._group_keys.stride(0),
                TILE_HEADS=max(power_of_two(heads), 16), TILE_GROUPS=tile, num_stages=3,
            )  # fmt: skip
            _choose_groups(
                device, (rows,), contexts, scores, pieces, first, slots,
                GROUP=group, CHOSEN=chosen, STRIDE=slots.stride(0), num_warps=8,
            )  # fmt: skip
        return slots


def _context_table(batch: Batch, table: int) -> Ints:
    """How many rows follow; for each its length and where its blocks are listed; those lists."""
    (blocks, starts), rows = block_tables(batch, table), len(batch.positions)
    lists = starts.repeat(np.diff(batch.row_starts)) + 1 + 2 * rows
    contexts = np.stack([batch.positions + 1, lists], axis=1)
    return np.concatenate([[rows], contexts.ravel(), blocks], dtype=np.int32)


@Kernel
def _store_index(
    places: tl.tensor, rope_positions: tl.tensor, token_keys: tl.tensor, new_keys: tl.tensor,
    WIDTH: tl.constexpr, DIM: tl.constexpr, TILE_ROWS: tl.constexpr, STRIDE: tl.constexpr,
    ROPE_STRIDE: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    dims, axes = tl.arange(0, DIM)[None, :], tl.arange(0, 4)[None, :]
    live, place = rows < tl.load(places), places + 1 + rows * PLACE_FIELDS
    block, slot = tl.load(place, live, 0).to(tl.int64), tl.load(place + 1, live, 0) % _BLOCK
    keys = tl.load(new_keys + rows.to(tl.int64) * STRIDE + dims, live & (dims < WIDTH))
    keys = narrowed(keys.to(tl.float32), token_keys.dtype.element_ty)
    tl.store(token_keys + block * BLOCK_STRIDE + slot * WIDTH + dims, keys, live & (dims < WIDTH))
    by_axis = tl.load(place + 2 + axes, live & (axes < 3))
    tl.store(rope_positions + block * ROPE_STRIDE + slot * 3 + axes, by_axis, live & (axes < 3))


@Kernel
def _pool_groups(
    places: tl.tensor, rope_positions: tl.tensor, token_keys: tl.tensor, group_keys: tl.tensor,
    table: tl.tensor, axes: tl.tensor, gain: tl.tensor, epsilon: float,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, TILE_ROWS: tl.constexpr,
    ROPE_STRIDE: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
    HALF: tl.constexpr, TABLE_STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    """Each row that ends a group makes that group's key."""
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    dims = tl.arange(0, DIM)[None, :]
    live, place = rows < tl.load(places), places + 1 + rows * PLACE_FIELDS
    block, position = tl.load(place, live, 0).to(tl.int64), tl.load(place + 1, live, 0)
    live &= position % GROUP == GROUP - 1
    first, inside = position // GROUP * GROUP, live & (dims < WIDTH)
    slot, total = first % _BLOCK, tl.full((TILE_ROWS, DIM), 0, tl.float32)
    for member in range(GROUP):
        own = token_keys + block * BLOCK_STRIDE + (slot + member) * WIDTH + dims
        total += tl.load(own, inside, other=0).to(tl.float32)
    keys = normed(total / GROUP, epsilon, WIDTH) * tl.load(gain + dims, dims < WIDTH, other=0)
    by_axis = rope_positions + block * ROPE_STRIDE + slot * 3
    keys = turned(keys, first, by_axis, live, table, axes, 0, HALF, TABLE_STRIDE, INTERLEAVED)
    keys = narrowed(keys, group_keys.dtype.element_ty)
    tl.store(group_keys + block * BLOCK_STRIDE + slot // GROUP * WIDTH + dims, keys, inside)


@triton.jit
def _context(contexts: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A row's length, which is 0 for a spare one, and its block table."""
    own, live = contexts + 1 + 2 * row, row < tl.load(contexts)
    return tl.load(own, live, other=0), contexts + tl.load(own + 1, live, other=0)


@Kernel
def _score_groups(
    contexts: tl.tensor, scores: tl.tensor, pieces: int, first_row: int,
    index: tl.tensor, group_keys: tl.tensor,
    GROUP: tl.constexpr, CHOSEN: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    DIM: tl.constexpr, STRIDE: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    IN_BLOCK: tl.constexpr = _BLOCK // GROUP
    row = first_row + tl.program_id(0)
    length, blocks = _context(contexts, row)
    complete = length // GROUP
    if complete <= CHOSEN:
        return
    heads, dims = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, DIM)[None, :]
    own = index + row.to(tl.int64) * STRIDE + heads * WIDTH + dims
    queries = tl.load(own, (heads < HEADS) & (dims < WIDTH), other=0).to(tl.float32)
    queries = narrowed(queries, group_keys.dtype.element_ty)
    scores += tl.program_id(0) * pieces * _PIECE
    for first in range(tl.program_id(1) * TILE_GROUPS, complete, tl.num_programs(1) * TILE_GROUPS):
        groups = first + tl.arange(0, TILE_GROUPS)
        there = groups < complete
        block = tl.load(blocks + groups // IN_BLOCK, there, other=0).to(tl.int64)
        places = (block * BLOCK_STRIDE + groups % IN_BLOCK * WIDTH)[:, None] + dims
        keys = tl.load(group_keys + places, there[:, None] & (dims < WIDTH), other=0)
        products = tl.dot(keys, tl.trans(queries), input_precision="ieee")
        tl.store(scores + groups, tl.sum(tl.where(products < 0, 0, products), axis=1), there)


@triton.jit
def _levels(scores: tl.tensor, first: tl.tensor, scored: tl.tensor) -> tl.tensor:
    """No score is negative, so their bits are in their order, with NaN above all."""
    groups = first + tl.arange(0, _PIECE)
    return tl.load(scores + groups, groups < scored, 0).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _count_from(scores: tl.tensor, scored: tl.tensor, level: tl.tensor) -> tl.tensor:
    """How many scores reach a level above 0."""
    counts = tl.full((_PIECE,), 0, tl.int32)
    for first in range(0, scored, _PIECE):
        counts += (_levels(scores, first, scored) >= level).to(tl.int32)
    return tl.sum(counts)


@Kernel
def _choose_groups(
    contexts: tl.tensor, scores: tl.tensor, pieces: int, first_row: int, slots: tl.tensor,
    GROUP: tl.constexpr, CHOSEN: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Searches for the lowest score that is chosen, and lists the groups in their own order."""
    row = first_row + tl.program_id(0)
    length, blocks = _context(contexts, row)
    scores += tl.program_id(0) * pieces * _PIECE
    slots += row.to(tl.int64) * STRIDE + 1
    complete = length // GROUP
    scored = tl.where(complete > CHOSEN, complete, 0)  # if all are chosen, all tie at 0
    low, high = tl.full((), 0, tl.int32), tl.where(scored > 0, _ABOVE_INFINITY, 0)
    while high - low > 1:
        middle = low + (high - low) // 2
        count = _count_from(scores, scored, middle)
        low, high = tl.where(count >= CHOSEN, middle, low), tl.where(count <= CHOSEN, middle, high)
    tl.store(slots - 1, _count_from(scores, scored, _ABOVE_INFINITY))

    ties, listed = CHOSEN - _count_from(scores, scored, low + 1), tl.full((), 0, tl.int32)
    for first in range(0, complete, _PIECE):
        groups, levels = first + tl.arange(0, _PIECE), _levels(scores, first, scored)
        tied = (levels == low) & (groups < complete)
        taken = (levels > low) | (tied & (tl.cumsum(tied.to(tl.int32)) <= ties))
        places = listed + tl.cumsum(taken.to(tl.int32)) - 1
        block = tl.load(blocks + groups * GROUP // _BLOCK, taken, other=0)
        # More than are chosen may be NaN.
        tl.store(
            slots + places, block * _BLOCK + groups * GROUP % _BLOCK, taken & (places < CHOSEN)
        )
        ties -= tl.sum(tied.to(tl.int32))
        listed += tl.sum(taken.to(tl.int32))
    if length % GROUP > 0:
        last = tl.load(blocks + complete * GROUP // _BLOCK) * _BLOCK + complete * GROUP % _BLOCK
        tl.store(slots + tl.minimum(complete, CHOSEN), last)
