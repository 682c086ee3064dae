"""Looks up rows of a matrix, whatever its layout, in float32."""

import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.cuda.device import ceil_div
from engine_core.backends.cuda.language import Kernel, put, resolved
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.cuda.transforms import inputs_of, inputs_per_program, rotated, scaled
from engine_core.backends.cuda.weights import Weights
from engine_core.backends.cuda.widening import weights_tile


def look_up(
    staging: Staging, tokens: Tensor, weights: Weights, out: Tensor, scale: float, accumulate: bool
) -> None:
    """`tokens` holds their number, and then their ids."""
    layout, piece = weights.layout, inputs_per_program(weights.layout)
    _embed(
        staging.device, (len(out), ceil_div(layout.inputs, piece)),
        tokens, staging.picks(), weights.memory, out, float(scale),
        LAYOUT=layout, OUT_STRIDE=out.stride(0), PIECE=piece, ACCUMULATE=accumulate,
    )  # fmt: skip


@Kernel
def _embed(
    tokens: tl.tensor, picks: tl.tensor, weights: tl.tensor, out: tl.tensor, scale: float,
    LAYOUT: tl.constexpr, OUT_STRIDE: tl.constexpr, PIECE: tl.constexpr, ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(tokens):
        return
    source = resolved(tl.load(tokens + 1 + row), picks).to(tl.int64)
    if LAYOUT.interleaved:
        source = source % (LAYOUT.outputs // 2) * 2 + source // (LAYOUT.outputs // 2)
    for index in tl.static_range(len(LAYOUT.parts)):
        _copy(
            source, weights, out + row * OUT_STRIDE, scale, LAYOUT.parts[index], PIECE, ACCUMULATE
        )


@triton.jit
def _copy(
    source: tl.tensor, weights: tl.tensor, out: tl.tensor, scale: tl.tensor,
    PART: tl.constexpr, PIECE: tl.constexpr, ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    """If the part has that row. What its encoding does to inputs is done in reverse to the row."""
    if (source >= PART.first_output) & (source < PART.first_output + PART.outputs):
        outputs, first = source - PART.first_output + tl.arange(0, 1), tl.program_id(1) * PIECE
        tile = weights_tile(weights, outputs, outputs >= 0, first, PART, PIECE, tl.float32)
        values, columns = tl.reshape(tile, (PIECE,)), first + tl.arange(0, PIECE)
        if PART.packing is not None:
            values = scaled(rotated(values, PART.packing.rotation), weights, columns, PART)
        places = out + inputs_of(weights, columns, PART)
        put(places, values * scale, columns < PART.inputs, ACCUMULATE)
