"""A causal convolution of each channel. A program keeps the latest rows of its channels in
registers, and takes a run of a sequence's rows one at a time."""

import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.batch import Batch
from engine_core.backends.cuda.device import ceil_div, power_of_two
from engine_core.backends.cuda.language import Kernel, put
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.cuda.state_plan import (
    EARLIER_ROWS,
    HEADER,
    RUN_FIELDS,
    Pieces,
    piece_of,
    plan_states,
)
from engine_core.backends.cuda.tiles import activated
from engine_core.backends.interface import Activation, StateShape

_RUN = 16
"""A tail is shorter, so each run but a sequence's first finds it in the rows before."""

_PROGRAMS_PER_PROCESSOR = 16


def convolve(
    staging: Staging,
    batch: Batch,
    tails: Pieces,
    shape: StateShape,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    activation: Activation | None,
    out: Tensor,
) -> None:
    device, tile = staging.device, min(power_of_two(shape.channels), 512)
    tiles = ceil_div(shape.channels, tile)
    lanes = ceil_div(_PROGRAMS_PER_PROCESSOR * device.processors, tiles)
    _convolve(
        device, (tiles, min(len(x), lanes)),
        staging.table(plan_states, batch, _RUN), *tails, x, weights, bias, out,
        CHANNELS=shape.channels, TAPS=shape.taps, DILATION=shape.dilation, ACTIVATION=activation,
        PAGE_STRIDE=tails.memory.stride(0), X_STRIDE=x.stride(0), WEIGHT_STRIDE=weights.stride(0),
        OUT_STRIDE=out.stride(0), TILE=tile, num_warps=4,
    )  # fmt: skip


@triton.jit
def _rows_from(
    first: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tuple:
    rows = ()
    for index in tl.static_range(COUNT):
        rows += (tl.load(first + index * STRIDE, inside, other=0).to(tl.float32),)  # type: ignore[assignment]
    return rows


@triton.jit
def _keep(tail: tl.tuple, first: tl.tensor, inside: tl.tensor, CHANNELS: tl.constexpr) -> None:
    for index in tl.static_range(len(tail)):
        tl.store(first + index * CHANNELS, tail[index], inside)


@Kernel
def _convolve(
    plan: tl.tensor, memory: tl.tensor, spot: tl.tensor,
    x: tl.tensor, weights: tl.tensor, bias: tl.tensor, out: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, ACTIVATION: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr, WEIGHT_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    SPAN: tl.constexpr = (TAPS - 1) * DILATION
    channels = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside, targets = channels < CHANNELS, plan + tl.load(plan + 1)
    taps = _rows_from(weights + channels, inside, TAPS, WEIGHT_STRIDE)
    offset = 0.0 if bias is None else tl.load(bias + channels, inside).to(tl.float32)
    for index in range(tl.program_id(1), tl.load(plan), tl.num_programs(1)):
        run = plan + HEADER + index * RUN_FIELDS
        first, end, source = tl.load(run), tl.load(run + 1), tl.load(run + 2)
        inputs = x + first.to(tl.int64) * X_STRIDE
        kept = piece_of(plan, source, memory, spot, PAGE_STRIDE) + channels
        ahead, target_ahead = tl.load(inputs + channels, inside), tl.load(targets + first)
        if source == EARLIER_ROWS:
            tail = _rows_from(inputs - SPAN * X_STRIDE + channels, inside, SPAN, X_STRIDE)
        else:
            tail = _rows_from(kept, inside & (source >= 0), SPAN, CHANNELS)
        tl.debug_barrier()  # every thread has read the slot before any overwrites it

        for row in range(first, end):
            latest, target = tail + (ahead.to(tl.float32),), target_ahead  # noqa: RUF005
            inputs += X_STRIDE
            ahead = tl.load(inputs + channels, inside & (row + 1 < end))
            target_ahead = tl.load(targets + row + 1, row + 1 < end)
            total = latest[0] * taps[0]
            for tap in tl.static_range(1, TAPS):
                total = tl.fma(latest[tap * DILATION], taps[tap], total)
            results = out + tl.cast(row, tl.int64) * OUT_STRIDE + channels
            put(results, activated(total + offset, ACTIVATION), inside, False)
            tail = latest[1:]
            if target >= 0:
                piece = piece_of(plan, target, memory, spot, PAGE_STRIDE)
                _keep(tail, piece + channels, inside, CHANNELS)

        late = tl.load(run + 3)
        if late >= 0:
            oldest = x + (late + 1 - SPAN).to(tl.int64) * X_STRIDE + channels
            _keep(_rows_from(oldest, inside, SPAN, X_STRIDE), kept, inside, CHANNELS)
