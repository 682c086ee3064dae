"""Picking a token from a row of logits."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from engine_core.backends.batch import (
    NO_TOKEN,
    Add,
    Allow,
    Draw,
    Ints,
    Shrink,
    noise_key,
    resolve_picked,
)
from engine_core.backends.noise import gumbel_noise


@dataclass
class Picks:
    """What the latest `sample` picked."""

    token_ids: Ints = field(default_factory=lambda: np.empty(0, np.int32))

    def resolve(self, token_ids: Ints) -> Tensor:
        return torch.tensor(resolve_picked(token_ids, self.token_ids), dtype=torch.int64)


def edited(logits: Tensor, draw: Draw) -> Tensor:
    logits = logits.clone()
    for edit in draw.edits:
        match edit:
            case Add(token_ids, amounts):
                logits[torch.tensor(token_ids)] += torch.tensor(amounts)
            case Shrink(token_ids, factor):
                old = logits[torch.tensor(token_ids)]
                logits[torch.tensor(token_ids)] = torch.where(old > 0, old / factor, old * factor)
            case Allow(bitmask):
                ids = torch.arange(len(logits))
                logits[(torch.tensor(bitmask)[ids // 32] >> ids % 32) & 1 == 0] = -math.inf
    return logits


def pick(logits: Tensor, draw: Draw) -> int:
    if not logits.max().isfinite():
        return NO_TOKEN
    if draw.temperature == 0:
        return int(logits.argmax())
    ranked, token_ids = logits.double().sort(descending=True, stable=True)
    scaled = (ranked - ranked[0]) / draw.temperature
    scaled = scaled[scaled.exp() >= draw.min_p][: draw.top_k or None]
    if draw.top_p < 1:
        reached = scaled.softmax(dim=0).cumsum(dim=0)
        scaled = scaled[: 1 + int((reached < draw.top_p).sum())]
    noise = torch.from_numpy(gumbel_noise(noise_key(draw), len(logits)))
    return int(token_ids[(scaled + noise[token_ids[: len(scaled)]]).argmax()])
