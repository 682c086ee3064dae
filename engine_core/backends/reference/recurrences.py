"""Convolutions, the gated delta rule, Mamba-2 and n-grams, a token at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul, xor

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine_core.backends.batch import Batch
from engine_core.backends.interface import Activation, Decay, Matrix, NgramHashing, StateShape
from engine_core.backends.pages import StatePlace
from engine_core.backends.reference.rows import ACTIVATIONS
from engine_core.backends.reference.sampling import Picks
from engine_core.backends.torch_memory import read_state, write_state


class ReferenceStateCache:
    def __init__(self, places: Sequence[StatePlace], shape: StateShape) -> None:
        self._tails, self._matrices, self._shape = places[0], places[-1], shape

    def convolve(
        self,
        batch: Batch,
        x: Tensor,
        weights: Tensor,
        out: Tensor,
        *,
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        def advance(tail: Tensor, row: int) -> Tensor:
            latest = torch.cat([tail, x[row, None]])
            total = (latest[:: self._shape.dilation] * weights).sum(dim=0)
            out[row] = ACTIVATIONS[activation](total if bias is None else total + bias)
            return latest[1:]

        _scan(batch, self._tails, (-1, self._shape.channels), advance)

    def delta_rule(
        self,
        batch: Batch,
        qkv: Tensor,
        steps: Tensor,
        strengths: Tensor,
        decay: Decay[Tensor],
        out: Tensor,
    ) -> None:
        queries, keys = (
            each * torch.rsqrt(each.square().sum(dim=-1, keepdim=True) + 1e-6)
            for each in self._for_each_head(qkv[:, : -out.shape[1]])
        )
        values, (_, kept) = self._values(qkv[:, -out.shape[1] :]), _steps(steps, decay)

        def advance(state: Tensor, row: int) -> Tensor:
            state = state * kept[row]
            change = (values[row] - keys[row] @ state) * strengths[row, :, None, None].sigmoid()
            state = state + keys[row].mT * change
            out[row] = (queries[row] @ state).flatten() / math.sqrt(self._shape.key_dim)
            return state

        _scan(batch, self._matrices, self._shape[2:5], advance)

    def mamba2(
        self,
        batch: Batch,
        xbc: Tensor,
        steps: Tensor,
        decay: Decay[Tensor],
        skip: Tensor,
        out: Tensor,
    ) -> None:
        b, c = self._for_each_head(xbc[:, out.shape[1] :])
        x, (sizes, kept) = self._values(xbc[:, : out.shape[1]]), _steps(steps, decay)

        def advance(state: Tensor, row: int) -> Tensor:
            state = state * kept[row] + b[row].mT * (sizes[row] * x[row])
            out[row] = (c[row] @ state + skip[:, None, None] * x[row]).flatten()
            return state

        _scan(batch, self._matrices, self._shape[2:5], advance)

    def _values(self, x: Tensor) -> Tensor:
        return x.view(len(x), self._shape.heads, 1, -1)

    def _for_each_head(self, x: Tensor) -> tuple[Tensor, ...]:
        """Each half of `x`, as [rows, heads, 1, key_dim]."""
        groups = x.view(len(x), 2, -1, 1, self._shape.key_dim)
        return groups.repeat_interleave(self._shape.heads // groups.shape[2], dim=2).unbind(1)


class ReferenceNgramCache:
    """A state has the newest token first, each as its id plus 1, and 0 for the separator."""

    def __init__(self, place: StatePlace, hashing: NgramHashing, picks: Picks) -> None:
        self._place, self._hashing, self._picks = place, hashing, picks

    def embed(self, batch: Batch, table: Matrix[Tensor], out: Tensor) -> None:
        multipliers, sizes, separator = self._hashing
        token_ids = self._picks.resolve(batch.token_ids).tolist()
        hashes = np.empty((len(token_ids), len(multipliers) - 1), np.int64)

        def advance(history: Tensor, row: int) -> Tensor:
            token = token_ids[row]
            earlier = [int(each) - 1 if each else separator for each in history.tolist()]
            _, *hashes[row] = accumulate(map(mul, [token, *earlier], multipliers), xor)
            if token == separator:
                return torch.zeros_like(history)
            return torch.cat([torch.tensor([token + 1.0]), history[:-1]])

        _scan(batch, self._place, (-1,), advance)
        by_head = hashes.repeat(len(sizes) // hashes.shape[1], axis=1)
        found = by_head % sizes + np.cumsum([0, *sizes[:-1]])
        for ids, columns in zip(found.T, out.chunk(len(sizes), dim=1), strict=True):
            table.embed(replace(batch, token_ids=ids.astype(np.int32)), columns)


def _steps(steps: Tensor, decay: Decay[Tensor]) -> tuple[Tensor, Tensor]:
    """Each step's size and the part of the state that it keeps, as [rows, heads, 1, 1]."""
    sizes = functional.softplus(steps + decay.step_bias).clamp(*decay.step_limits)
    return sizes[..., None, None], torch.exp(-decay.log_rate.exp() * sizes)[..., None, None]


def _scan(
    batch: Batch, place: StatePlace, shape: Sequence[int], advance: Callable[[Tensor, int], Tensor]
) -> None:
    for sequence, (first, end) in enumerate(pairwise(batch.row_starts.tolist())):
        state = read_state(place, batch, sequence).view(*shape)
        for row in range(first, end):
            state = advance(state, row)
            write_state(place, batch, row, state)
