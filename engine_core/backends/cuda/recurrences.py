"""The gated delta rule and Mamba-2: one recurrence, token by token, for prefill and decode alike.

A head's state is held transposed, as [value_dim][key_dim]. Its rows never meet, so a program keeps
a few of them in registers through all of a sequence's tokens. A program is one warp, whose sums
need no shared memory and no barrier, and it loads each token's inputs a token ahead.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.batch import Batch
from engine_core.backends.cuda.convolution import convolve
from engine_core.backends.cuda.device import ceil_div, dtype_name, power_of_two
from engine_core.backends.cuda.language import Kernel, put
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.cuda.state_plan import (
    HEADER,
    RUN_FIELDS,
    piece_of,
    pieces_at,
    plan_states,
)
from engine_core.backends.cuda.trials import ConvolutionTrial, RecurrenceTrial, Trial
from engine_core.backends.interface import Activation, Decay, StateShape
from engine_core.backends.pages import StatePlace

_TILE_FLOATS = 1024
"""32 for each thread. One sequence of Qwen3.5-9B then has a warp for each scheduler of an H100."""

_PROGRAMS_PER_PROCESSOR = 32


class CudaStateCache:
    def __init__(
        self, staging: Staging, places: Sequence[StatePlace], shape: StateShape, trials: set[Trial]
    ) -> None:
        self._staging, self._shape, self._trials = staging, shape, trials
        self._tails, self._matrices = (pieces_at(staging, places[index]) for index in (0, -1))

    def convolve(
        self,
        batch: Batch,
        x: Tensor,
        weights: Tensor,
        out: Tensor,
        *,
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        shape = self._shape
        _check(batch, x=(x, shape.channels), out=(out, shape.channels))
        self._trials.add(ConvolutionTrial(shape, activation, bias is not None, dtype_name(x)))
        convolve(self._staging, batch, self._tails, shape, x, weights, bias, activation, out)

    def delta_rule(
        self,
        batch: Batch,
        qkv: Tensor,
        steps: Tensor,
        strengths: Tensor,
        decay: Decay[Tensor],
        out: Tensor,
    ) -> None:
        _check(batch, strengths=(strengths, self._shape.heads))
        keys = self._key_width(batch, qkv, steps, out)
        self._recur(batch, qkv, (0, keys, 2 * keys), steps, strengths, decay, None, out)

    def mamba2(
        self,
        batch: Batch,
        xbc: Tensor,
        steps: Tensor,
        decay: Decay[Tensor],
        skip: Tensor,
        out: Tensor,
    ) -> None:
        keys, values = self._key_width(batch, xbc, steps, out), out.shape[1]
        self._recur(batch, xbc, (values + keys, values, 0), steps, None, decay, skip, out)

    def _key_width(self, batch: Batch, x: Tensor, steps: Tensor, out: Tensor) -> int:
        heads, key_dim, value_dim = self._shape[2:5]
        groups = max((x.shape[1] - heads * value_dim) // (2 * key_dim), 1)
        width = heads * value_dim + 2 * math.gcd(groups, heads) * key_dim
        _check(batch, x=(x, width), steps=(steps, heads), out=(out, heads * value_dim))
        return groups * key_dim

    def _recur(
        self,
        batch: Batch,
        x: Tensor,
        columns: tuple[int, int, int],
        steps: Tensor,
        strengths: Tensor | None,
        decay: Decay[Tensor],
        skip: Tensor | None,
        out: Tensor,
    ) -> None:
        """`columns` says where the queries, the keys and the values begin in a row of `x`."""
        device, (heads, key_dim, value_dim) = self._staging.device, self._shape[2:5]
        groups, keys = (x.shape[1] - out.shape[1]) // (2 * key_dim), power_of_two(key_dim)
        self._trials.add(RecurrenceTrial(self._shape, groups, skip is None, dtype_name(x)))
        tile = min(max(_TILE_FLOATS // keys, 1), power_of_two(value_dim))
        tiles = heads * ceil_div(value_dim, tile)
        lanes = ceil_div(_PROGRAMS_PER_PROCESSOR * device.processors, tiles)
        _recur(
            device, (tiles, min(len(x), lanes)),
            self._staging.table(plan_states, batch), *self._matrices, x, steps, strengths,
            decay.log_rate, decay.step_bias, skip, out, *map(float, decay.step_limits),
            QUERIES_AT=columns[0], KEYS_AT=columns[1], VALUES_AT=columns[2],
            SHARERS=heads // groups, KEY_DIM=key_dim, VALUE_DIM=value_dim,
            PAGE_STRIDE=self._matrices.memory.stride(0), X_STRIDE=x.stride(0),
            STEP_STRIDE=steps.stride(0), OUT_STRIDE=out.stride(0),
            STRENGTH_STRIDE=0 if strengths is None else strengths.stride(0),
            KEYS=keys, TILE=tile, num_warps=1,
        )  # fmt: skip


def _check(batch: Batch, **operands: tuple[Tensor, int]) -> None:
    rows = len(batch.positions)
    for name, (tensor, width) in operands.items():
        if len(tensor) < rows or tensor.shape[1] != width:
            raise ValueError(f"{name} is {tuple(tensor.shape)}, and should be {(rows, width)}.")


@triton.jit
def _step_size(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Softplus within limits. NaN is kept, which `tl.maximum` would not do."""
    small = tl.exp(-tl.abs(x))
    z = small / (2 + small)  # log(1 + small) is 2 * atanh(z), whose series keeps every digit
    square, series = z * z, 1 / 13
    for term in tl.static_range(6):
        series = series * square + 1 / (11 - 2 * term)
    size = tl.where(x < 0, 0, x) + 2 * z * series
    return tl.where(size < least, least, tl.where(size > most, most, size))


@triton.jit
def _inputs(
    row: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, steps: tl.tensor,
    strengths: tl.tensor, targets: tl.tensor, in_key: tl.tensor, in_value: tl.tensor,
    X_STRIDE: tl.constexpr, STEP_STRIDE: tl.constexpr, STRENGTH_STRIDE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """They keep their types, since to widen one would be to wait for it."""
    row = tl.cast(row, tl.int64)
    step = tl.load(steps + row * STEP_STRIDE)
    return (
        tl.load(queries + row * X_STRIDE, in_key, other=0),
        tl.load(keys + row * X_STRIDE, in_key, other=0),
        tl.load(values + row * X_STRIDE, in_value, other=0),
        step,
        step if strengths is None else tl.load(strengths + row * STRENGTH_STRIDE),
        tl.load(targets + row),
    )


@Kernel
def _recur(
    plan: tl.tensor, memory: tl.tensor, spots: tl.tensor,
    x: tl.tensor, steps: tl.tensor, strengths: tl.tensor,
    log_rate: tl.tensor, step_bias: tl.tensor, skip: tl.tensor, out: tl.tensor,
    least_step: float, most_step: float,
    QUERIES_AT: tl.constexpr, KEYS_AT: tl.constexpr, VALUES_AT: tl.constexpr,
    SHARERS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr, STEP_STRIDE: tl.constexpr,
    STRENGTH_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, KEYS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The delta rule has `strengths`. Mamba-2 has `skip`, and its C, B and x are q, k and v."""
    TILES: tl.constexpr = (VALUE_DIM + TILE - 1) // TILE
    head, dims = tl.program_id(0) // TILES, tl.arange(0, KEYS)
    columns = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    in_key, in_value = dims < KEY_DIM, columns < VALUE_DIM
    within, inside = columns[:, None] * KEY_DIM + dims[None, :], in_value[:, None] & in_key[None, :]
    shared, own = x + head // SHARERS * KEY_DIM + dims, head * VALUE_DIM + columns
    operands = (
        shared + QUERIES_AT, shared + KEYS_AT, x + VALUES_AT + own, steps + head,
        None if strengths is None else strengths + head, plan + tl.load(plan + 1), in_key, in_value,
    )  # fmt: skip
    rate, bias = -tl.exp(tl.load(log_rate + head)), tl.load(step_bias + head)
    skipped = 0.0 if skip is None else tl.load(skip + head)
    spot = spots + 2 * head
    for index in range(tl.program_id(1), tl.load(plan), tl.num_programs(1)):
        run = plan + HEADER + index * RUN_FIELDS
        first, end, source = tl.load(run), tl.load(run + 1), tl.load(run + 2)
        ahead = _inputs(first, *operands, X_STRIDE, STEP_STRIDE, STRENGTH_STRIDE)
        piece = piece_of(plan, source, memory, spot, PAGE_STRIDE)
        state = tl.load(piece + within, inside & (source >= 0), other=0)
        tl.debug_barrier()  # every thread has read the slot before any overwrites it

        for row in range(first, end):
            query, key, value, step, strength, target = ahead
            following = tl.minimum(row + 1, end - 1)
            ahead = _inputs(following, *operands, X_STRIDE, STEP_STRIDE, STRENGTH_STRIDE)
            query, key, value = query.to(tl.float32), key.to(tl.float32), value.to(tl.float32)
            size = _step_size(step.to(tl.float32) + bias, least_step, most_step)
            kept = tl.exp(rate * size)
            if strengths is None:
                change = size * value
            else:
                key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
                query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
                recalled = tl.sum(state * key[None, :], axis=1) * kept
                change = (value - recalled) * (1 / (1 + tl.exp(-strength.to(tl.float32))))
            state = tl.fma(state, kept, change[:, None] * key[None, :])
            result = tl.sum(state * query[None, :], axis=1)
            if skip is not None:
                result += skipped * value
            put(out + tl.cast(row, tl.int64) * OUT_STRIDE + own, result, in_value, False)
            if target >= 0:
                tl.store(piece_of(plan, target, memory, spot, PAGE_STRIDE) + within, state, inside)
