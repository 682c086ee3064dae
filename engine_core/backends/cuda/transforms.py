"""What an encoding does to its inputs: their order, their column scales and their rotation."""

import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.cuda.device import Device, ceil_div, empty, power_of_two
from engine_core.backends.cuda.language import Kernel, put
from engine_core.backends.cuda.layouts import CHUNK, Layout


def inputs_per_program(layout: Layout) -> int:
    rotations = [part.packing.rotation for part in layout.parts if part.packing]
    return max([min(power_of_two(layout.inputs), 1024), CHUNK, *rotations])


def transformed(
    device: Device,
    layout: Layout,
    words: Tensor,
    x: Tensor,
    choices: Tensor | None = None,
) -> Tensor:
    """All of x as the first part reads it, then as the second does, and so on.

    With `choices`, an equal number for each row, a row is repeated for each expert that it chose.
    """
    rows, piece = len(x if choices is None else choices), inputs_per_program(layout)
    out = empty(device, (len(layout.parts) * rows, layout.inputs), x.dtype)
    _transform(
        device, (rows, ceil_div(layout.inputs, piece), len(layout.parts)), x, words, choices, out,
        LAYOUT=layout, REPEATS=rows // len(x), X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(0),
        EXPERT_STRIDE=words.stride(0), PIECE=piece,
    )  # fmt: skip
    return out


@Kernel
def _transform(
    x: tl.tensor, words: tl.tensor, choices: tl.tensor, out: tl.tensor,
    LAYOUT: tl.constexpr, REPEATS: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    inside = columns < LAYOUT.inputs
    if choices is not None:
        words += tl.load(choices + row).to(tl.int64) * EXPERT_STRIDE
    for index in tl.static_range(len(LAYOUT.parts)):
        if tl.program_id(2) == index:
            sources = inputs_of(words, columns, LAYOUT.parts[index])
            values = tl.load(x + row // REPEATS * X_STRIDE + sources, inside, other=0)
            values = scaled(values.to(tl.float32), words, columns, LAYOUT.parts[index])
            if LAYOUT.parts[index].packing is not None:
                values = rotated(values, LAYOUT.parts[index].packing.rotation)
            target = index * tl.num_programs(0) + row
            put(out + target * OUT_STRIDE + columns, values, inside, False)


@triton.jit
def inputs_of(words: tl.tensor, columns: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """The input that each of a part's columns takes."""
    if PART.packing is not None and PART.packing.order is not None:
        columns = tl.load(words + PART.packing.order + columns, columns < PART.inputs, other=0)
    return columns


@triton.jit
def scaled(
    values: tl.tensor, words: tl.tensor, columns: tl.tensor, PART: tl.constexpr
) -> tl.tensor:
    if PART.packing is not None and PART.packing.column_scales is not None:
        scales = tl.load(
            words + PART.packing.column_scales + columns, columns < PART.inputs, other=0
        )
        values *= scales.to(tl.float32, bitcast=True)
    return values


@triton.jit
def rotated(values: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`quantized.rotate`, bit for bit, along the last dimension. A SIZE of 0 does nothing."""
    if SIZE:
        signs = (1 - 2 * tl.arange(0, 2)).to(tl.float32)[None, :, None]
        for stage in tl.static_range(16):
            if 1 << stage < SIZE:
                pairs = tl.reshape(values, (values.numel // (2 << stage), 2, 1 << stage))
                sums = tl.sum(pairs, 1, keep_dims=True)
                differences = tl.sum(pairs * signs, 1, keep_dims=True)
                values = tl.reshape(tl.where(signs > 0, sums, differences), values.shape)
        values *= SIZE**-0.5
    return values
