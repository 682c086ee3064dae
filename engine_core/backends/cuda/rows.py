"""The operations that treat each row by itself: copies, norms and the softcap."""

from collections.abc import Sequence

import numpy as np
import triton.language as tl
from torch import Tensor

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.cuda.device import Device, ceil_div, power_of_two, uploaded
from engine_core.backends.cuda.language import Kernel, put, tanh

_PIECE = tl.constexpr(1024)


def _pieces(rows: int, width: int) -> tuple[int, int]:
    return rows, ceil_div(width, _PIECE.value)


def token_table(batch: Batch) -> Ints:
    """How many tokens follow, and their ids."""
    return np.concatenate([[len(batch.token_ids)], batch.token_ids], dtype=np.int32)


def copy_rows(
    device: Device,
    x: Tensor,
    out: Tensor,
    *,
    sources: Sequence[int] | None = None,
    targets: Sequence[int] | None = None,
    accumulate: bool = False,
) -> None:
    """Row `sources[i]` of `x` goes to row `targets[i]` of `out`. Either is by default i."""
    count = next(len(rows) for rows in (sources, targets, x) if rows is not None)
    tables = [
        None if rows is None else uploaded(device, np.asarray(rows, np.int32))
        for rows in (sources, targets)
    ]
    _copy_rows(
        device, _pieces(count, x.shape[1]), x, out, *tables,
        WIDTH=x.shape[1], X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(0), ACCUMULATE=accumulate,
    )  # fmt: skip


@Kernel
def _copy_rows(
    x: tl.tensor, out: tl.tensor, sources: tl.tensor, targets: tl.tensor,
    WIDTH: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0)
    source = index if sources is None else tl.load(sources + index)
    target = index if targets is None else tl.load(targets + index)
    columns = tl.program_id(1) * _PIECE + tl.arange(0, _PIECE)
    values = tl.load(x + source.to(tl.int64) * X_STRIDE + columns, mask=columns < WIDTH)
    places = out + target.to(tl.int64) * OUT_STRIDE + columns
    put(places, values.to(tl.float32), columns < WIDTH, ACCUMULATE)


def norm(
    device: Device,
    x: Tensor,
    gain: Tensor,
    bias: Tensor | None,
    epsilon: float,
    out: Tensor,
    accumulate: bool,
) -> None:
    """A layer norm if there is a bias, and otherwise an RMS norm."""
    padded = power_of_two(x.shape[1])
    _norm(
        device, (len(x),), x, gain, bias, out, float(epsilon),
        WIDTH=x.shape[1], PADDED=padded, X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(0),
        ACCUMULATE=accumulate, num_warps=min(max(padded // 512, 1), 16),
    )  # fmt: skip


@Kernel
def _norm(
    x: tl.tensor, gain: tl.tensor, bias: tl.tensor, out: tl.tensor, epsilon: float,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside = columns < WIDTH
    values = tl.load(x + row * X_STRIDE + columns, mask=inside, other=0).to(tl.float32)
    gains = tl.load(gain + columns, mask=inside).to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0)
    values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * gains
    if bias is not None:
        values += tl.load(bias + columns, mask=inside).to(tl.float32)
    put(out + row * OUT_STRIDE + columns, values, inside, ACCUMULATE)


def softcap(device: Device, x: Tensor, cap: float) -> None:
    _softcap(device, _pieces(*x.shape), x, float(cap), WIDTH=x.shape[1], STRIDE=x.stride(0))


@Kernel
def _softcap(x: tl.tensor, cap: float, WIDTH: tl.constexpr, STRIDE: tl.constexpr) -> None:
    columns = tl.program_id(1) * _PIECE + tl.arange(0, _PIECE)
    places = x + tl.program_id(0).to(tl.int64) * STRIDE + columns
    values = tl.load(places, mask=columns < WIDTH).to(tl.float32)
    put(places, cap * tanh(values / cap), columns < WIDTH, False)
