"""Norms and rotates heads in place, and writes keys and values to their slots."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.cuda.blocks import BLOCK_SIZE, Blocks, to_codes
from engine_core.backends.cuda.device import ceil_div, power_of_two
from engine_core.backends.cuda.language import Kernel, fits, narrowed
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.interface import HeadNorm, Rotation

PLACE_FIELDS = tl.constexpr(5)


def place_table(batch: Batch, block_table: int) -> Ints:
    """How many rows follow, and for each its block, its position and its three rope positions."""
    positions = batch.positions
    table = np.empty(1 + PLACE_FIELDS.value * len(positions), np.int32)
    table[0], places = len(positions), table[1:].reshape(len(positions), PLACE_FIELDS.value)
    tables = batch.table_starts(block_table).repeat(np.diff(batch.row_starts))
    places[:, 0], places[:, 1] = batch.block_ids[tables + positions // BLOCK_SIZE], positions
    places[:, 2:] = positions[:, None] if batch.rope_positions is None else batch.rope_positions
    return table


def angles_of(
    staging: Staging, rotation: Rotation[Tensor] | None
) -> tuple[tuple[Tensor | None, Tensor | None], dict[str, int]]:
    """The arguments and the constants that `turned` needs of a rotation."""
    if rotation is None:
        return (None, None), {"HALF": 0, "TABLE_STRIDE": 0, "INTERLEAVED": False}
    table, axes = rotation.table, None if rotation.axes is None else staging.constant(rotation.axes)
    constants = {"HALF": table.shape[1] // 2, "TABLE_STRIDE": table.stride(0)}
    return (table, axes), constants | {"INTERLEAVED": rotation.interleaved}


def rope(
    staging: Staging,
    places: Tensor,
    qkv: Tensor,
    head_dim: int,
    rotation: Rotation[Tensor] | None,
    norm: HeadNorm[Tensor] | None,
    latent: int = 0,
    blocks: Blocks | None = None,
) -> None:
    """Without `blocks`, every head of `qkv` is a query."""
    kv_heads = blocks.keys.shape[1] if blocks else 0
    heads = qkv.shape[1] // head_dim - (1 if latent else 2) * kv_heads
    angles, turning = angles_of(staging, rotation)
    gains = (norm.query_gain, norm.key_gain) if norm else (None, None)
    dim = power_of_two(head_dim)
    tile_rows = min(ceil_div(2048, dim), 64)
    _rope_and_store(
        staging.device, (ceil_div(len(qkv), tile_rows), heads + kv_heads),
        places, qkv, *(blocks[:3] if blocks else [None] * 3), *angles,
        rotation.query_scales if rotation else None, *gains, float(norm.epsilon if norm else 0),
        HEADS=heads, KV_HEADS=kv_heads, HEAD_DIM=head_dim, DIM=dim, LATENT=latent,
        TILE_ROWS=tile_rows, BLOCK=BLOCK_SIZE, BLOCK_STRIDE=blocks.keys.stride(0) if blocks else 0,
        QKV_STRIDE=qkv.stride(0), NORM_VALUES=bool(norm and norm.values), num_warps=8, **turning,
    )  # fmt: skip


@triton.jit
def normed(x: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Each row over its root mean square. Past `WIDTH` it holds zeros."""
    return x * tl.rsqrt(tl.sum(x * x, axis=1) / WIDTH + epsilon)[:, None]


@triton.jit
def turned(
    x: tl.tensor, positions: tl.tensor, by_axis: tl.tensor, live: tl.tensor,
    table: tl.tensor, axes: tl.tensor,
    FIRST: tl.constexpr, HALF: tl.constexpr, TABLE_STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rotates each row from its column `FIRST`. `by_axis` points to its three rope positions."""
    dims = tl.arange(0, x.shape[1])[None, :]
    own = (dims + -FIRST % (2 * HALF)) % (2 * HALF)
    if INTERLEAVED:
        pairs, low, others = own // 2, own % 2 == 0, dims + 1 - own % 2 * 2
    else:
        pairs, low, others = own % HALF, own < HALF, dims + HALF - own // HALF * (2 * HALF)
    if axes is None:
        angles = table + positions * TABLE_STRIDE + pairs
    else:
        angles = table + tl.load(by_axis + tl.load(axes + pairs), live, 0) * TABLE_STRIDE + pairs
    cos, sin = tl.load(angles).to(tl.float32), tl.load(angles + HALF).to(tl.float32)
    turns = (dims >= FIRST) & (dims < FIRST + 2 * HALF)
    partners = tl.gather(x, tl.broadcast_to(tl.where(turns, others, dims), x.shape), axis=1)
    return tl.where(turns, x * cos + partners * tl.where(low, -sin, sin), x)


@Kernel
def _rope_and_store(
    places: tl.tensor, qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, scales: tl.tensor,
    table: tl.tensor, axes: tl.tensor, query_scales: tl.tensor,
    query_gain: tl.tensor, key_gain: tl.tensor, epsilon: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, DIM: tl.constexpr,
    LATENT: tl.constexpr, TILE_ROWS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
    QKV_STRIDE: tl.constexpr, NORM_VALUES: tl.constexpr,
    HALF: tl.constexpr, TABLE_STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of a few tokens. That of a key also stores the value."""
    FIRST: tl.constexpr = HEAD_DIM - 2 * HALF if LATENT else 0
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    head, dims = tl.program_id(1), tl.arange(0, DIM)[None, :]
    live, is_key = rows < tl.load(places), head >= HEADS
    inside, place = live & (dims < HEAD_DIM), places + 1 + rows * PLACE_FIELDS
    if LATENT and query_gain is None and query_scales is None:  # most of a query stays as it is
        inside &= is_key | (dims >= FIRST)
    block, position = tl.load(place, live, other=0), tl.load(place + 1, live, other=0)
    own = qkv + rows.to(tl.int64) * QKV_STRIDE + head * HEAD_DIM + dims
    x, value = tl.load(own, inside, other=0).to(tl.float32), None
    if values is not None:
        value = tl.load(own + KV_HEADS * HEAD_DIM, inside & is_key, other=0).to(tl.float32)

    if query_gain is not None:
        gain = tl.load(tl.where(is_key, key_gain, query_gain) + dims, dims < HEAD_DIM, other=0)
        x = normed(x, epsilon, HEAD_DIM) * gain.to(tl.float32)
    if table is not None:
        x = turned(
            x, position, place + 2, live, table, axes, FIRST, HALF, TABLE_STRIDE, INTERLEAVED
        )
    if query_scales is not None:
        x *= tl.where(is_key, 1, tl.load(query_scales + position).to(tl.float32))
    tl.debug_barrier()  # several threads may have read one value, and only one of them writes it
    tl.store(own, x.to(qkv.dtype.element_ty), inside)
    if NORM_VALUES and values is not None:
        value = normed(value, epsilon, HEAD_DIM)
        tl.store(own + KV_HEADS * HEAD_DIM, value.to(qkv.dtype.element_ty), inside & is_key)

    if keys is not None:  # noqa: SIM102  (one is known when it is compiled, and one is not)
        if is_key:
            start, slot = block.to(tl.int64) * BLOCK_STRIDE, position % BLOCK
            slots = start + ((head - HEADS) * BLOCK + slot) * HEAD_DIM + dims
            if scales is None:
                _store_floats(x, value, keys, values, slots, inside, LATENT)
            else:
                scale = scales + start // 4 + (head - HEADS) * (2 * BLOCK) + slot
                _store_codes(x, value, keys, values, slots, inside, scale, live, LATENT, BLOCK)


@triton.jit
def _all_fit(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.min(fits(x, DTYPE).to(tl.int32), axis=1)[:, None] > 0


@triton.jit
def _store_floats(
    key: tl.tensor, value: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor,
    inside: tl.tensor, LATENT: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = keys.dtype.element_ty
    if LATENT:
        broken = tl.where(tl.arange(0, key.shape[1]) < LATENT, 0.0, float("nan"))[None, :]
        tl.store(keys + slots, tl.where(_all_fit(key, DTYPE), key, broken).to(DTYPE), inside)
    else:
        sound = fits(value, DTYPE)
        tl.store(keys + slots, narrowed(tl.where(sound, key, value), DTYPE), inside)
        tl.store(values + slots, tl.where(sound, value, 0).to(DTYPE), inside)


@triton.jit
def _store_codes(
    key: tl.tensor, value: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor,
    inside: tl.tensor, scale: tl.tensor, live: tl.tensor, LATENT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Attention multiplies in float16, so a token must fit that as well."""
    if LATENT:
        in_latent = tl.arange(0, key.shape[1])[None, :] < LATENT
        key, value = tl.where(in_latent, 0, key), tl.where(in_latent, key, 0)
    sound = _all_fit(key, tl.float16) & _all_fit(value, tl.float16)
    key_codes, key_scale = to_codes(tl.where(sound, key, 0))
    value_codes, value_scale = to_codes(tl.where(sound, value, 0))
    tl.store(scale, tl.where(sound, key_scale, float("nan")), live)
    tl.store(scale + BLOCK, value_scale, live)
    if LATENT:
        tl.store(keys + slots, key_codes | value_codes, inside)
    else:
        tl.store(keys + slots, key_codes, inside)
        tl.store(values + slots, value_codes, inside)
