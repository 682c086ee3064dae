"""Elementwise gates, and the operations on each of a row's equal runs."""

import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.cuda.device import Device, ceil_div, power_of_two
from engine_core.backends.cuda.language import Kernel, put
from engine_core.backends.cuda.rope import normed
from engine_core.backends.cuda.tiles import activated
from engine_core.backends.interface import Activation

_PIECE = tl.constexpr(1024)


def multiply(
    device: Device,
    x: Tensor,
    factor: Tensor | float,
    out: Tensor,
    activation: Activation | None,
    accumulate: bool,
) -> None:
    factors, number = (factor, 0.0) if isinstance(factor, Tensor) else (None, float(factor))
    _gate(
        device, (len(x), ceil_div(x.shape[1], _PIECE.value)), x, factors, number, out,
        WIDTH=x.shape[1], X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(0),
        FACTOR_STRIDE=factors.stride(0) if factors is not None and factors.ndim == 2 else 0,
        BY_COLUMN=factors is not None and factors.shape[-1] > 1,
        ACTIVATION=activation, ACCUMULATE=accumulate,
    )  # fmt: skip


@Kernel
def _gate(
    x: tl.tensor, factors: tl.tensor, number: float, out: tl.tensor,
    WIDTH: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr, BY_COLUMN: tl.constexpr,
    ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    """Each value is read by one thread alone, so `out` may be an input without a barrier."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _PIECE + tl.arange(0, _PIECE)
    inside = columns < WIDTH
    if factors is None:
        factor = tl.full((), number, tl.float32)
    elif BY_COLUMN:
        factor = tl.load(factors + row * FACTOR_STRIDE + columns, inside).to(tl.float32)
    else:
        factor = tl.load(factors + row * FACTOR_STRIDE).to(tl.float32)
    values = tl.load(x + row * X_STRIDE + columns, inside).to(tl.float32)
    put(
        out + row * OUT_STRIDE + columns, values * activated(factor, ACTIVATION), inside, ACCUMULATE
    )


def _by_runs(x: Tensor, runs: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the constants with which a program takes a few whole runs of one row."""
    padded = power_of_two(width := x.shape[1] // runs)
    tile = min(max(_PIECE.value // padded, 1), power_of_two(runs))
    constants = {"RUNS": runs, "WIDTH": width, "TILE": tile, "PADDED": padded}
    warps = min(max(tile * padded // 256, 1), 16)
    return (len(x), ceil_div(runs, tile)), constants | {"X_STRIDE": x.stride(0), "num_warps": warps}


@triton.jit
def _runs(
    RUNS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's runs, their columns, and which of those exist."""
    runs, dims = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, PADDED)[None, :]
    return runs, runs[:, None] * WIDTH + dims, (runs < RUNS)[:, None] & (dims < WIDTH)


def grouped_norm(
    device: Device,
    x: Tensor,
    gain: Tensor,
    epsilon: float,
    out: Tensor,
    groups: int,
    gate: Tensor | None,
    gate_first: bool,
) -> None:
    grid, constants = _by_runs(x, groups)
    _grouped_norm(
        device, grid, x, gain, gate, out, float(epsilon),
        GAINS=len(gain), GATE_STRIDE=0 if gate is None else gate.stride(0),
        OUT_STRIDE=out.stride(0), GATE_FIRST=gate_first, **constants,
    )  # fmt: skip


@Kernel
def _grouped_norm(
    x: tl.tensor, gain: tl.tensor, gate: tl.tensor, out: tl.tensor, epsilon: float,
    RUNS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, PADDED: tl.constexpr,
    GAINS: tl.constexpr, X_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr, GATE_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    _, columns, inside = _runs(RUNS, WIDTH, TILE, PADDED)
    values = tl.load(x + row * X_STRIDE + columns, inside, other=0).to(tl.float32)
    gains = tl.load(gain + columns % GAINS, inside).to(tl.float32)
    if gate is not None:
        gates = tl.load(gate + row * GATE_STRIDE + columns, inside, other=0).to(tl.float32)
        if GATE_FIRST:
            values *= activated(gates, "silu")
        else:
            gains *= activated(gates, "silu")
    values = normed(values, epsilon, WIDTH) * gains
    tl.debug_barrier()  # several threads may have read one value, and only one of them writes it
    put(out + row * OUT_STRIDE + columns, values, inside, False)


def root_scores(device: Device, queries: Tensor, keys: Tensor, out: Tensor) -> None:
    grid, constants = _by_runs(queries, out.shape[1])
    _root_scores(
        device, grid, queries, keys, out,
        KEY_STRIDE=keys.stride(0), OUT_STRIDE=out.stride(0), **constants,
    )  # fmt: skip


@Kernel
def _root_scores(
    x: tl.tensor, keys: tl.tensor, out: tl.tensor,
    RUNS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, PADDED: tl.constexpr,
    X_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    runs, columns, inside = _runs(RUNS, WIDTH, TILE, PADDED)
    queries = tl.load(x + row * X_STRIDE + columns, inside, other=0).to(tl.float32)
    products = queries * tl.load(keys + row * KEY_STRIDE + columns, inside, other=0).to(tl.float32)
    scores = tl.sum(products, axis=1) * WIDTH**-0.5
    size = tl.sqrt(tl.maximum(tl.abs(scores), 1e-6))
    roots = tl.where(scores > 0, size, tl.where(scores < 0, -size, scores))
    put(out + row * OUT_STRIDE + runs, roots, runs < RUNS, False)
