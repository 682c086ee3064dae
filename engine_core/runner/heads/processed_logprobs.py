"""Logprobs under the distribution that a token was drawn from, which a trainer needs.

They are worked out on the host, a row at a time, by the definition in `Draw`.
"""

import numpy as np

from engine_core.backends import elementary
from engine_core.backends.batch import Draw, Floats, apply_edit
from engine_core.proto.messages import TokenLogprobs


def changes_logprobs(draw: Draw) -> bool:
    """A greedy draw has no distribution of its own, so only its edits count."""
    reshapes = (draw.temperature, draw.top_k, draw.top_p, draw.min_p) != (1, 0, 1, 0)
    return bool(draw.edits or (draw.temperature and reshapes))


def processed_logprobs(logits: Floats, draw: Draw, token_id: int, top: int) -> TokenLogprobs:
    """It edits `logits` in place."""
    with np.errstate(all="ignore"):
        for edit in draw.edits:
            apply_edit(edit, logits)
    scaled = (logits.astype(np.float64) - logits[logits.argmax()]) / (draw.temperature or 1)
    filters = draw.temperature and (draw.top_k or draw.top_p < 1 or draw.min_p)
    order = _likeliest(logits, (max(draw.top_k, top) if draw.top_k else None) if filters else top)
    if filters:
        weights = elementary.exp(scaled[order[: draw.top_k or None]])
        reached = weights[weights >= draw.min_p].cumsum()
        kept = len(reached)
        if draw.top_p < 1:
            kept = 1 + int(reached.searchsorted(draw.top_p * reached[-1]))
        dropped = np.ones(len(logits), bool)
        dropped[order[:kept]] = False
        dropped[token_id] = False  # the kernels round differently, and may have kept one more
        scaled[dropped] = -np.inf
    odds = elementary.exp(scaled[scaled != -np.inf])
    logprobs = (scaled - elementary.log(elementary.total(odds))).astype(np.float32)
    rank = 1 + int((logits > logits[token_id]).sum())
    tops = order[:top]
    return TokenLogprobs(float(logprobs[token_id]), rank, tops.tolist(), logprobs[tops].tolist())


def _likeliest(logits: Floats, count: int | None) -> np.ndarray[tuple[int, ...], np.dtype[np.intp]]:
    """In order, with the lowest id first among equals. None is all of them."""
    if count is None:
        return np.argsort(-logits, kind="stable")
    floor = np.partition(logits, -count)[-count] if count else np.inf
    candidates = np.flatnonzero(logits >= floor)
    return candidates[np.argsort(-logits[candidates], kind="stable")][:count]
