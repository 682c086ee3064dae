"""The ways in which quantized weights are stored, in terms that no file format or backend owns.

A weight is `step * level + shift`. Its level comes from its own code. Its step and shift are shared
by a *run* of adjacent inputs:

    level = code - zero, or code - the run's zero point, or table[code]
    step  = scale, or scale * the run's factor
    shift = nothing, or offset, or offset * the run's offset factor

With factors, one scale and one offset serve a *block* of several runs, as in GGUF's K-quants.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from engine_core.backends.interface.tensors import DTYPES

SCALE_TYPES: dict[str, np.dtype[Any]] = {
    **DTYPES,
    "float8_e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "float8_e8m0fnu": np.dtype(ml_dtypes.float8_e8m0fnu),
}


@dataclass(frozen=True, slots=True)
class Encoding:
    name: str = field(compare=False)  # for people
    bits: int  # of a code
    run: int  # 0 for a whole row. A row's last run may be short.
    scale_type: str = "float16"  # one of SCALE_TYPES, and the offsets' type too
    zero: int = 0
    zero_points: bool = False
    table: tuple[float, ...] = field(default=(), repr=False)
    offsets: bool = False
    block: int = 0  # the inputs that share a scale, if runs have factors
    factor_bits: int = 0  # factors are unsigned with offsets, and signed without
    # One more float32 for each row, by which its scales are multiplied or divided.
    row_scales: Literal["multiply", "divide"] | None = None
    input_bits: Literal[8, 16] = 8  # the coarsest rounding of activations that it allows
    # The codes may apply to transformed inputs. In this order, a row of inputs is gathered by
    # `order`, multiplied by `column_scales`, and each `rotation` of them are multiplied by
    # Sylvester's Hadamard matrix of that size, made orthonormal.
    ordered: bool = False
    column_scales: bool = False
    rotation: int = 0

    def __str__(self) -> str:
        return self.name

    @property
    def transforms_inputs(self) -> bool:
        return self.ordered or self.column_scales or bool(self.rotation)

    def runs(self, inputs: int) -> int:
        return -(-inputs // (self.run or inputs))

    def blocks(self, inputs: int) -> int:
        """How many scales a row has."""
        return -(-inputs // self.block) if self.block else self.runs(inputs)

    def row_bytes(self, inputs: int) -> float:
        """With no padding. A backend may take a little more."""
        copies = 2 if self.offsets else 1
        of_runs = self.runs(inputs) * (copies * self.factor_bits / 8 + self.zero_points)
        of_blocks = self.blocks(inputs) * copies * SCALE_TYPES[self.scale_type].itemsize
        return inputs * self.bits / 8 + of_runs + of_blocks + (4 if self.row_scales else 0)


class Part(NamedTuple):
    """Some adjacent outputs of a matrix. They share their order and their column scales."""

    outputs: int
    format: str | Encoding


Format = str | Encoding | tuple[Part, ...]
"""One of DTYPES; "int8" or "int12", which round floats as they come; an encoding; or parts.

If a gated matrix has parts, they are its two halves.
"""


def parts_of(format: Format, outputs: int) -> tuple[Part, ...]:
    """Neighbours are joined wherever that changes nothing."""
    if not isinstance(format, tuple):
        return (Part(outputs, format),)
    if sum(part.outputs for part in format) != outputs:
        raise ValueError(f"Parts of {[part.outputs for part in format]} are not {outputs} outputs.")
    joined: list[Part] = []
    for size, own in format:
        apart = isinstance(own, Encoding) and (own.ordered or own.column_scales)
        if joined and joined[-1].format == own and not apart:
            size += joined.pop().outputs
        joined.append(Part(size, own))
    return tuple(joined)


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# The two codes that mean NaN count as 0 here, since NaN would make an encoding unequal to itself.
E4M3: tuple[float, ...] = tuple(
    np.nan_to_num(np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(float))
)

Q4_0 = Encoding("Q4_0", 4, 32, zero=8)
Q4_1 = Encoding("Q4_1", 4, 32, offsets=True)
Q5_0 = Encoding("Q5_0", 5, 32, zero=16)
Q5_1 = Encoding("Q5_1", 5, 32, offsets=True)
Q8_0 = Encoding("Q8_0", 8, 32, zero=128)
Q2_K = Encoding("Q2_K", 2, 16, offsets=True, block=256, factor_bits=4)
Q3_K = Encoding("Q3_K", 3, 16, zero=4, block=256, factor_bits=6)
Q4_K = Encoding("Q4_K", 4, 32, offsets=True, block=256, factor_bits=6)
Q5_K = Encoding("Q5_K", 5, 32, offsets=True, block=256, factor_bits=6)
Q6_K = Encoding("Q6_K", 6, 16, zero=32, block=256, factor_bits=8)
IQ4_NL = Encoding("IQ4_NL", 4, 32, table=_IQ4)
IQ4_XS = Encoding("IQ4_XS", 4, 32, table=_IQ4, block=256, factor_bits=6)
MXFP4 = Encoding("MXFP4", 4, 32, "float8_e8m0fnu", table=_E2M1)
MXFP4_A16 = Encoding("MXFP4", 4, 32, "float8_e8m0fnu", table=_E2M1, input_bits=16)

GGUF_ENCODINGS = {
    encoding.name: encoding
    for encoding in (
        *(Q4_0, Q4_1, Q5_0, Q5_1, Q8_0),
        *(Q2_K, Q3_K, Q4_K, Q5_K, Q6_K),
        *(IQ4_NL, IQ4_XS, MXFP4),
    )
}


def integers(
    bits: int, run: int, scale_type: str, *, zero_points: bool = False, ordered: bool = False
) -> Encoding:
    """As GPTQ, AWQ and compressed-tensors have them. With no zero points, the middle code is 0."""
    return Encoding(
        f"W{bits}A16",
        bits,
        run,
        scale_type,
        zero=0 if zero_points else 2 ** (bits - 1),
        zero_points=zero_points,
        input_bits=16,
        ordered=ordered,
    )


def fp8(run: int, scale_type: str) -> Encoding:
    """A scale that several rows share is repeated for each."""
    return Encoding("FP8", 8, run, scale_type, table=E4M3, input_bits=16)


def nvfp4(row_scales: Literal["multiply", "divide"]) -> Encoding:
    """The tensor's own scale is repeated for each row."""
    return Encoding(
        "NVFP4", 4, 16, "float8_e4m3fn", table=_E2M1, row_scales=row_scales, input_bits=16
    )
