"""How kernels are declared, and the arithmetic that several of them share.

What a model fixes (widths, strides, types) is a constant, in capitals. What changes from step to
step is an `int` or lies in a table, and never causes a compilation.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from engine_core.backends.cuda.device import Device

INFINITY = tl.constexpr(float("inf"))


class Kernel:
    def __init__(self, function: Callable[..., None]) -> None:
        # Triton would compile again for an integer that is 1, and for a multiple of 16.
        parameters = inspect.signature(function).parameters.values()
        counts = [parameter.name for parameter in parameters if parameter.annotation is int]
        self._jitted = triton.jit(function, do_not_specialize=counts)

    def __call__(
        self, device: Device, grid: tuple[int, ...], *arguments: Any, **constants: Any
    ) -> None:
        # Fusion would let the compiler round one expression differently in two kernels.
        device.launch(self._jitted, grid, *arguments, enable_fp_fusion=False, **constants)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x  # near 0 the subtraction below would lose every digit
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.1, x * series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def fits(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Whether a float32 rounds to a finite value of the type."""
    overflow = 65520.0 if tl.float16 == DTYPE else INFINITY
    return tl.abs(x) < overflow


@triton.jit
def narrowed(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounded to the type, or NaN if it does not fit. Infinity could pass for a mask in a score."""
    return tl.where(fits(x, DTYPE), x, float("nan")).to(DTYPE)


@triton.jit
def resolved(token_id: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """The token that an id stands for, which may be `picked`."""
    pick = tl.load(picks - 1 - token_id, mask=token_id < 0, other=0)
    return tl.where(token_id < 0, tl.maximum(pick, 0), token_id)


@triton.jit
def plus(sums: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """`sums + terms`, in a form that Triton does not reorder.

    If one step of a tile covers all the inputs, Triton would turn `dot(x, weights) + terms` into a
    chain of sums that starts from `terms`. A shallower tile would then give other bits.
    """
    return tl.fma(sums, 1.0, terms)


@triton.jit
def put(places: tl.tensor, values: tl.tensor, inside: tl.tensor, ACCUMULATE: tl.constexpr) -> None:
    if ACCUMULATE:
        values = plus(values, tl.load(places, mask=inside).to(tl.float32))
    tl.store(places, values.to(places.dtype.element_ty), mask=inside)
