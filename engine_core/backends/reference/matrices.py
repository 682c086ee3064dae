"""Linear layers, embeddings and experts."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine_core.backends.batch import Batch
from engine_core.backends.interface import (
    Clamp,
    ExpertsShape,
    HostArray,
    LowRank,
    MatrixShape,
    QuantizedRows,
    Routing,
    widened,
)
from engine_core.backends.reference.rows import ACTIVATIONS, deliver
from engine_core.backends.reference.sampling import Picks

# Weights are widened this many at a time, so that no float32 copy of a whole matrix exists.
_WIDENED_WEIGHTS = 2**20


class ReferenceMatrix:
    def __init__(self, shape: MatrixShape, weights: Tensor, picks: Picks) -> None:
        self._shape, self._weights, self._picks = shape, weights, picks
        self._updates: dict[int, list[tuple[int, Tensor, Tensor]]] = {}

    def write(self, first_output: int, weights: HostArray | QuantizedRows) -> None:
        self._weights[first_output : first_output + len(weights)] = _tensor(widened(weights))

    def adapt(self, slot: int, updates: Sequence[LowRank]) -> None:
        self._updates[slot] = [
            (first, _tensor(down), _tensor(up) * scale) for first, down, up, scale in updates
        ]

    def embed(
        self, batch: Batch, out: Tensor, *, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        rows = self._weights[self._picks.resolve(batch.token_ids)].float() * scale
        deliver(rows, out[: len(rows)], accumulate)

    def linear(
        self,
        x: Tensor,
        out: Tensor,
        *,
        bias: Tensor | None = None,
        accumulate: bool = False,
        adapted: Batch | None = None,
    ) -> None:
        pieces = self._weights.split(math.ceil(_WIDENED_WEIGHTS / x.shape[1]))  # type: ignore[no-untyped-call]
        y = torch.cat([x @ piece.float().T for piece in pieces], dim=1)
        if adapted is not None and adapted.adapter_slots is not None:
            for index, slot in enumerate(adapted.adapter_slots.tolist()):
                rows = slice(*adapted.row_starts[index : index + 2])
                for first, down, up in self._updates.get(slot, ()):
                    y[rows, first : first + len(up)] += x[rows] @ down.T @ up.T
        if bias is not None:
            y += bias
        deliver(self._activated(y), out, accumulate)

    def _activated(self, y: Tensor) -> Tensor:
        activation = self._shape.activation
        if isinstance(activation, Clamp):
            (gate, up), (limit, alpha) = y.chunk(2, dim=1), activation
            gate = gate.clamp(max=limit)
            return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
        if self._shape.gated:
            gate, up = y.chunk(2, dim=1)
            return ACTIVATIONS[activation](gate) * up
        return ACTIVATIONS[activation](y)


def _tensor(weights: HostArray) -> Tensor:
    return torch.from_numpy(weights.astype(np.float32))


class ReferenceHeadMatrices:
    def __init__(self, shape: MatrixShape, matrices: Sequence[ReferenceMatrix]) -> None:
        self._shape, self.matrices = shape, matrices

    def linear(self, x: Tensor, out: Tensor, *, adapted: Batch | None = None) -> None:
        outputs, inputs = self._shape[:2]
        heads = (tensor.chunk(len(self.matrices), dim=1) for tensor in (x, out))
        for matrix, head, result in zip(self.matrices, *heads, strict=True):
            matrix.linear(head[:, :inputs], result[:, :outputs], adapted=adapted)
            result[:, outputs:] = head[:, inputs:]


class ReferenceExperts:
    def __init__(
        self,
        shape: ExpertsShape,
        gate_and_up: Sequence[ReferenceMatrix],
        down: Sequence[ReferenceMatrix],
    ) -> None:
        self._shape, self.gate_and_up, self.down = shape, gate_and_up, down

    def mix(
        self,
        x: Tensor,
        router_logits: Tensor,
        out: Tensor,
        *,
        routing: Routing[Tensor] | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        accumulate: bool = True,
    ) -> None:
        def own(bias: Tensor | None, expert: int) -> Tensor | None:
            return None if bias is None else bias.view(shape.count, -1)[expert]

        shape = self._shape
        chosen, weights = _route(router_logits, shape, routing or Routing())
        mixed = torch.zeros_like(out)
        for expert, (gate_and_up, down) in enumerate(zip(self.gate_and_up, self.down, strict=True)):
            rows, places = torch.where(chosen == expert)
            inner, y = torch.empty(len(rows), shape.inner), torch.empty(len(rows), shape.hidden)
            gate_and_up.linear(x[rows], inner, bias=own(up_bias, expert))
            down.linear(inner, y, bias=own(down_bias, expert))
            mixed[rows] += y * weights[rows, places, None]
        deliver(mixed, out, accumulate)


def _route(logits: Tensor, shape: ExpertsShape, routing: Routing[Tensor]) -> tuple[Tensor, Tensor]:
    """Each row's chosen experts, and their weights."""

    def ranked(values: Tensor) -> Tensor:
        return values.argsort(dim=1, descending=True, stable=True)

    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=1)
    merits = scores.clone() if routing.bias is None else scores + routing.bias
    if routing.chosen_groups < routing.groups:
        groups = merits.view(len(merits), routing.groups, -1)
        passed_over = ranked(groups.topk(2).values.sum(dim=2))[:, routing.chosen_groups :]
        groups[torch.arange(len(merits))[:, None], passed_over] = -math.inf
    elif routing.bias is None:
        merits = logits  # which rounding has not made equal
    chosen = ranked(merits)[:, : shape.chosen]
    weights = scores.gather(1, chosen)
    if shape.normalize:
        weights /= weights.sum(dim=1, keepdim=True) + routing.epsilon
    if routing.expert_scales is not None:
        weights *= routing.expert_scales[chosen]
    return chosen, weights * routing.scale
