"""Elementary functions of doubles, with the same bits on every processor.

numpy's and the C library's differ in their last bits from one processor and version to the next.
These use only operations whose results IEEE 754 fixes, each as a numpy call of its own, so that
nothing can fuse two of them. They are accurate to a few units in a double's last place.

Whatever the host computes on the way to a token, a logprob or a vector uses these, `math.sqrt`
and the four operations of arithmetic. It uses neither `**` with floats nor `@`.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Doubles = NDArray[np.float64]

# All pieces but the last have so few bits that their products with a quotient are exact.
_LN_2 = tuple(map(float.fromhex, ("0x1.62e42feep-1", "0x1.a39ef35793c76p-33")))
_HALF_PI = tuple(map(float.fromhex, ("0x1.921fb5p0", "0x1.110b46p-26", "0x1.1a62633145c07p-54")))
_LARGEST_ANGLE = 2**27

_EXP_SERIES = [1 / math.factorial(n) for n in range(14)]
_COS_SERIES = [(-1) ** n / math.factorial(2 * n) for n in range(9)]
_SIN_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)]
_ATANH_SERIES = [1 / (2 * n + 1) for n in range(11)]


def exp(x: ArrayLike) -> Doubles:
    bounded = np.clip(np.asarray(x, np.float64), -750, 750)
    exponent, rest = _divide(bounded, _LN_2)
    with np.errstate(all="ignore"):
        result: Doubles = np.ldexp(_polynomial(_EXP_SERIES, rest), exponent.astype(np.int32))
    return result


def log(x: ArrayLike) -> Doubles:
    x = np.asarray(x, np.float64)
    with np.errstate(all="ignore"):
        # x = m 2^e with m between sqrt(1/2) and sqrt(2), and ln m = 2 atanh((m - 1) / (m + 1)).
        mantissa, exponent = np.frexp(x)
        is_low = mantissa < math.sqrt(0.5)
        mantissa, exponent = np.where(is_low, 2 * mantissa, mantissa), exponent - is_low
        ratio = (mantissa - 1) / (mantissa + 1)
        of_mantissa = 2 * ratio * _polynomial(_ATANH_SERIES, ratio * ratio)
        finite = exponent * _LN_2[0] + (of_mantissa + exponent * _LN_2[1])
    return np.select([x == 0, x == np.inf, x > 0], [-np.inf, np.inf, finite], np.nan)


def cos_and_sin(angles: Doubles) -> tuple[Doubles, Doubles]:
    """Past 2^27 radians, the error grows with the angle."""
    if (huge := np.abs(angles) > _LARGEST_ANGLE).any():
        angles = np.where(huge, np.fmod(angles, math.tau), angles)
    quarters, rest = _divide(angles, _HALF_PI)
    square, quadrant = rest * rest, quarters.astype(np.int32)
    cos, sin = _polynomial(_COS_SERIES, square), rest * _polynomial(_SIN_SERIES, square)
    swapped, sign = (quadrant & 1).astype(bool), 1.0 - (quadrant & 2)
    return np.where(swapped, -sin, cos) * sign, np.where(swapped, cos, sin) * sign


def total(values: Doubles) -> float:
    """From the first to the last. The order of `sum` is numpy's to choose."""
    return float(values.cumsum()[-1])


def _divide(x: Doubles, divisor: Sequence[float]) -> tuple[Doubles, Doubles]:
    """The nearest whole quotient, and what is left. The divisor is the sum of its pieces."""
    quotient = np.rint(x * (1 / math.fsum(divisor)))
    for piece in divisor:
        x = x - quotient * piece
    return quotient, x


def _polynomial(coefficients: Sequence[float], x: Doubles) -> Doubles:
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result += coefficient
        result *= x
    return result + coefficients[0]
