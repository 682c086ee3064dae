"""Chooses each row's experts, and lists the rows of each expert, without leaving the device.

A pair is a row and one of its choices: pair `row * chosen + rank`, from the best choice down.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.cuda.device import Device, power_of_two
from engine_core.backends.cuda.language import INFINITY, Kernel
from engine_core.backends.cuda.tiles import activated
from engine_core.backends.interface import ExpertsShape, Routing

_PIECE = tl.constexpr(1024)


class Routes(NamedTuple):
    choices: Tensor  # [pairs]: the expert
    shares: Tensor  # [pairs]: its weight in the row's sum
    lists: Tensor  # [experts, rows]: pairs
    lengths: Tensor  # [experts]


def route(device: Device, shape: ExpertsShape, rule: Routing[Tensor], logits: Tensor) -> Routes:
    rows, groups = len(logits), rule.groups if rule.chosen_groups < rule.groups else 1
    routes = Routes(
        device.allocate((rows * shape.chosen,), torch.int32),
        device.allocate((rows * shape.chosen,), torch.float32),
        device.allocate((shape.count, rows), torch.int32),
        device.allocate((shape.count,), torch.int32),
    )
    _choose(
        device, (rows,), logits, rule.bias, rule.expert_scales, routes.choices, routes.shares,
        float(rule.epsilon), float(rule.scale),
        GROUPS=groups, PADDED_GROUPS=power_of_two(groups), CHOSEN_GROUPS=rule.chosen_groups,
        SIZE=shape.count // groups, PADDED_SIZE=power_of_two(shape.count // groups),
        STRIDE=logits.stride(0), CHOSEN=shape.chosen, SIGMOID=rule.sigmoid,
        NORMALIZE=shape.normalize, num_warps=1,
    )  # fmt: skip
    pairs = len(routes.choices)
    _list_pairs(device, (shape.count,), routes.choices, routes.lists, routes.lengths, pairs, rows)
    return routes


@Kernel
def _choose(
    logits: tl.tensor, bias: tl.tensor, expert_scales: tl.tensor, choices: tl.tensor,
    shares: tl.tensor, epsilon: float, scale: float,
    GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, STRIDE: tl.constexpr, CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_GROUPS * PADDED_SIZE)
    experts = places
    real = places < SIZE
    if GROUPS > 1:
        experts = places // PADDED_SIZE * SIZE + places % PADDED_SIZE
        real = (places // PADDED_SIZE < GROUPS) & (places % PADDED_SIZE < SIZE)
    values = tl.load(logits + row * STRIDE + experts, real, other=-INFINITY).to(tl.float32)
    # The scores are these over the divisor, which is NaN if any logit is.
    scores = activated(values, "sigmoid") if SIGMOID else tl.exp(values - tl.max(values))
    divisor = 1 + 0 * tl.sum(scores) if SIGMOID else tl.sum(scores)
    merits = values  # rounding may make two scores equal, where their logits differ
    if bias is not None or GROUPS > 1:
        merits = scores / divisor
    if bias is not None:
        merits += tl.load(bias + experts, real).to(tl.float32)
    # A broken or spare row must still choose distinct experts that exist.
    merits = tl.where(real & (merits == merits), merits, -INFINITY)
    if GROUPS > 1:
        by_group = tl.reshape(merits, (PADDED_GROUPS, PADDED_SIZE))
        merits = tl.reshape(_of_best_groups(by_group, CHOSEN_GROUPS), merits.shape)
    ranks = tl.full(places.shape, CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        free = (ranks == CHOSEN) & real
        best = tl.max(tl.where(free, merits, -INFINITY))
        choice = tl.min(tl.where(free & (merits == best), places, places.shape[0]))
        ranks = tl.where(places == choice, rank, ranks)
    chosen = ranks < CHOSEN
    if NORMALIZE:
        divisor = tl.sum(scores * chosen.to(tl.float32)) + epsilon * divisor
    weights = scores / divisor * scale
    if expert_scales is not None:
        weights *= tl.load(expert_scales + experts, real).to(tl.float32)
    tl.store(choices + row * CHOSEN + ranks, experts, mask=chosen)
    tl.store(shares + row * CHOSEN + ranks, weights, mask=chosen)


@triton.jit
def _of_best_groups(merits: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """[groups, experts]. Only the groups whose best two have the highest sums keep their merits."""
    groups, within = tl.arange(0, merits.shape[0]), tl.arange(0, merits.shape[1])[None, :]
    best = tl.max(merits, 1)
    place = tl.min(tl.where(merits == best[:, None], within, merits.shape[1]), 1)
    sums = best + tl.max(tl.where(within == place[:, None], -INFINITY, merits), 1)
    own, other, earlier = sums[:, None], sums[None, :], groups[None, :] < groups[:, None]
    better = tl.sum(((other > own) | ((other == own) & earlier)).to(tl.int32), 1)
    return tl.where(better[:, None] < COUNT, merits, -INFINITY)


@Kernel
def _list_pairs(
    choices: tl.tensor, lists: tl.tensor, lengths: tl.tensor, pair_count: int, list_stride: int
) -> None:
    expert, length = tl.program_id(0), 0
    for first in range(0, pair_count, _PIECE):
        pairs = first + tl.arange(0, _PIECE)
        own = tl.load(choices + pairs, mask=pairs < pair_count, other=-1) == expert
        places = length + tl.cumsum(own.to(tl.int32)) - 1
        tl.store(lists + expert * list_stride + places, pairs, mask=own)
        length += tl.sum(own.to(tl.int32))
    tl.store(lengths + expert, length)
