"""Rounds floats to Q4_K or Q5_K, by the search of the CPU's kernels/fitting.cpp.

A run's levels are `step * code - depth`. Its step and depth are whole multiples, or factors, of its
block's units. Nothing that is computed for one row reads another.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from engine_core.backends.batch import Floats
from engine_core.backends.cuda.device import Device, ceil_div, uploaded
from engine_core.backends.cuda.language import INFINITY, Kernel
from engine_core.backends.cuda.transforms import rotated
from engine_core.backends.interface import Encoding, QuantizedRows

_RUN, _RUNS, _LARGEST_FACTOR = tl.constexpr(32), tl.constexpr(8), tl.constexpr(63)
_BLOCK = tl.constexpr(_RUN * _RUNS)
_ROWS = tl.constexpr(16)


def fit(
    device: Device, weights: Floats, encoding: Encoding, column_scales: Floats
) -> QuantizedRows:
    if (encoding.run, encoding.block, encoding.factor_bits, encoding.offsets) != (32, 256, 6, True):
        raise ValueError(f"Weights cannot be rounded to {encoding}.")
    (rows, inputs), rotation = weights.shape, encoding.rotation
    if rotation and (inputs % rotation or encoding.block % rotation):
        raise ValueError(f"The rotation does not fit {inputs} inputs.")
    blocks = encoding.blocks(inputs)
    codes = device.allocate((rows, blocks * encoding.block), torch.uint8)
    units = device.allocate((rows, blocks, 2), torch.float16)
    factors = device.allocate((rows, blocks * _RUNS.value, 2), torch.int8)
    given = (uploaded(device, each, torch.float32) for each in (weights, column_scales))
    _fit(
        device, (ceil_div(rows, _ROWS.value), blocks), *given, codes, units, factors, rows,
        INPUTS=inputs, TOP=2**encoding.bits - 1, ROTATION=rotation, num_warps=16,
    )  # fmt: skip
    waits = [device.download(each) for each in (codes, units, factors)]
    of_inputs, of_blocks, of_runs = (wait() for wait in waits)
    scales, offsets = np.moveaxis(of_blocks, 2, 0)
    of_steps, of_depths = np.moveaxis(of_runs[:, : encoding.runs(inputs)], 2, 0)
    arrays = of_inputs[:, :inputs], scales, offsets, of_steps, of_depths
    return QuantizedRows(encoding, *arrays, column_scales=column_scales)


@Kernel
def _fit(
    weights: tl.tensor, column_scales: tl.tensor, codes: tl.tensor, units: tl.tensor,
    factors: tl.tensor, row_count: int,
    INPUTS: tl.constexpr, TOP: tl.constexpr, ROTATION: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)[:, None, None]
    runs, within = tl.arange(0, _RUNS)[None, :, None], tl.arange(0, _RUN)[None, None, :]
    live, columns = rows < row_count, tl.program_id(1) * _BLOCK + runs * _RUN + within
    values = tl.load(weights + rows * INPUTS + columns, live & (columns < INPUTS), other=0)
    values /= tl.load(column_scales + columns, columns < INPUTS, other=1)
    values = rotated(values, ROTATION)

    # The levels whose ends are each run's extremes. A depth cannot be negative.
    depths = -tl.minimum(tl.min(values, 2, keep_dims=True), 0)
    steps = (tl.max(values, 2, keep_dims=True) + depths) / TOP
    step_unit, depth_unit = _unit(steps), _unit(depths)
    # Most runs gain by a shorter step: reaching the two extremes costs the other weights more.
    least = tl.full(steps.shape, INFINITY, tl.float32)
    best_step, best_depth = tl.full(steps.shape, 1, tl.float32), tl.full(steps.shape, 0, tl.float32)
    for trial in range(25):
        of_step = _bounded(_nearest(steps / step_unit) - (trial // 5 - 1), 1)
        step = of_step * step_unit
        centred = _nearest((depths + (step - steps) * (TOP / 2)) / depth_unit)
        of_depth = _bounded(centred + (trial % 5 - 2), 0)
        places = (values + of_depth * depth_unit) * (1 / step)
        misses = places - _code(places, TOP)
        error = tl.sum(misses * misses, 2, keep_dims=True) * step * step
        best_step = tl.where(error < least, of_step, best_step)
        best_depth = tl.where(error < least, of_depth, best_depth)
        least = tl.minimum(least, error)

    blocks = rows * tl.num_programs(1) + tl.program_id(1)
    places = (values + best_depth * depth_unit) * (1 / (best_step * step_unit))
    tl.store(codes + blocks * _BLOCK + runs * _RUN + within, _code(places, TOP).to(tl.uint8), live)
    tl.store(units + 2 * blocks, step_unit.to(tl.float16), live)
    tl.store(units + 2 * blocks + 1, (-depth_unit).to(tl.float16), live)
    tl.store(factors + 2 * (blocks * _RUNS + runs), best_step.to(tl.int8), live)
    tl.store(factors + 2 * (blocks * _RUNS + runs) + 1, best_depth.to(tl.int8), live)


@triton.jit
def _unit(sizes: tl.tensor) -> tl.tensor:
    """A positive float16 of which the largest factor reaches the block's largest size."""
    largest = tl.max(sizes, 1, keep_dims=True)
    return (largest / _LARGEST_FACTOR + 2.0**-24).to(tl.float16).to(tl.float32)


@triton.jit
def _nearest(values: tl.tensor) -> tl.tensor:
    return values + 1.5 * 2**23 - 1.5 * 2**23


@triton.jit
def _bounded(factors: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(factors, LEAST), _LARGEST_FACTOR)


@triton.jit
def _code(places: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    return _nearest(tl.minimum(tl.maximum(places, 0), TOP))
