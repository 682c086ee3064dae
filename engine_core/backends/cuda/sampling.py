"""Picking and scoring tokens. One program takes one row, so rows cannot affect each other.

Tokens are ranked by logit, then by lowest id, and every filter keeps those before some cut in that
ranking. So nothing is sorted: top-k finds its cut by bisection, and top-p takes the Gumbel-max of
what is left and, if too much mass outranks it, cuts there and takes the next.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.batch import NO_TOKEN, Draw, Ints, Scores, noise_key
from engine_core.backends.cuda.device import power_of_two, uploaded
from engine_core.backends.cuda.edits import edited
from engine_core.backends.cuda.language import INFINITY, Kernel, resolved
from engine_core.backends.cuda.staging import Staging

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_NO_ID = tl.constexpr(2**31 - 1)
_LOWEST_LEVEL = tl.constexpr(-0x7F7FFFFF)  # of a finite logit

_DRAW = np.dtype(
    [("key", "<u8"), ("top_k", "<i4"), ("coldness", "<f4"), ("top_p", "<f4"), ("floor", "<f4")]
)
_DRAW_FIELDS = tl.constexpr(_DRAW.itemsize // 4)


def sample(
    staging: Staging, logits: Tensor, draws: Sequence[Draw], keep: int
) -> Callable[[], list[int]]:
    device, picks = staging.device, staging.picks(keep + len(draws))
    if any(draw.edits for draw in draws):
        logits = edited(device, logits, draws)
    table = uploaded(device, _draw_table(draws, logits.shape[1]))
    constants = {"ID_BITS": logits.shape[1].bit_length(), **_row_constants(logits)}
    _sample(device, (len(draws),), logits, table, picks, keep, **constants)
    wait = device.download(picks[keep : keep + len(draws)])
    return lambda: wait().tolist()


def score(
    staging: Staging, logits: Tensor, token_ids: Sequence[int], top: int
) -> Callable[[], Scores]:
    device, rows = staging.device, len(token_ids)
    chosen = uploaded(device, np.asarray(token_ids, np.int32))
    results = device.allocate((rows, 1 + top, 2), torch.int32)
    _score(device, (rows,), logits, chosen, staging.picks(), results, top, **_row_constants(logits))
    wait = device.download(results)

    def scores() -> Scores:
        values = wait()
        logprobs, numbers = values[..., 0].view(np.float32), values[..., 1]
        return Scores(logprobs[:, 0], numbers[:, 0], numbers[:, 1:], logprobs[:, 1:])

    return scores


def _row_constants(logits: Tensor) -> dict[str, int]:
    piece = min(power_of_two(logits.shape[1]), 4096)
    warps = max(piece // 256, 1)
    return {
        "VOCAB": logits.shape[1],
        "STRIDE": logits.stride(0),
        "PIECE": piece,
        "num_warps": warps,
    }


def _draw_table(draws: Sequence[Draw], vocab_size: int) -> Ints:
    """A coldness is the inverse of a temperature, and 0 stands for the argmax."""
    fields = [
        (
            noise_key(draw),
            draw.top_k if draw.top_k < vocab_size else 0,
            min(max(1 / draw.temperature, 1e-30), 1e30),
            draw.top_p,
            math.log(draw.min_p) if draw.min_p else -math.inf,
        )
        if draw.temperature and draw.top_k != 1
        else (0, 0, 0, 0, 0)
        for draw in draws
    ]
    return np.array(fields, _DRAW).view(np.int32)


@triton.jit
def _piece(
    logits: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr, PIECE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    ids = first + tl.arange(0, PIECE)
    return tl.load(logits + ids, mask=ids < VOCAB, other=-INFINITY).to(tl.float32), ids


@triton.jit
def _before(x: tl.tensor, ids: tl.tensor, cut: tl.tensor, cut_id: tl.tensor) -> tl.tensor:
    return (x > cut) | ((x == cut) & (ids < cut_id))


@triton.jit
def _leader(best: tl.tensor, best_ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    highest = tl.max(best)
    return highest, tl.min(tl.where(best == highest, best_ids, _NO_ID))


@triton.jit
def _next_ranked(
    logits: tl.tensor, last: tl.tensor, last_id: tl.tensor, VOCAB: tl.constexpr, PIECE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logit and id of the token that is ranked next after one. NaN counts as infinity."""
    best, best_ids = tl.full((PIECE,), -INFINITY, tl.float32), tl.full((PIECE,), _NO_ID, tl.int32)
    for first in tl.range(0, VOCAB, PIECE, num_stages=3):
        x, ids = _piece(logits, first, VOCAB, PIECE)
        x = tl.where(x == x, x, INFINITY)
        better = _before(x, ids, best, best_ids) & _before(last, last_id, x, ids)
        best, best_ids = tl.where(better, x, best), tl.where(better, ids, best_ids)
    return _leader(best, best_ids)


@triton.jit
def _peak(
    logits: tl.tensor, VOCAB: tl.constexpr, PIECE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    top, none = tl.full((), INFINITY, tl.float32), tl.full((), -1, tl.int32)
    return _next_ranked(logits, top, none, VOCAB, PIECE)


@triton.jit
def _cut_at(place: tl.tensor, ID_BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Numbers the cuts in order: a level, and then an id counted down."""
    level = (place >> ID_BITS).to(tl.int32)
    size = tl.abs(level).to(tl.float32, bitcast=True)
    return tl.where(level < 0, -size, size), (~place & (1 << ID_BITS) - 1).to(tl.int32)


@triton.jit
def _level(x: tl.tensor) -> tl.tensor:
    """A logit's bits with their sign, which are in the order of the logits."""
    size = tl.abs(x).to(tl.int32, bitcast=True)
    return tl.where(x < 0, -size, size)


@triton.jit
def _top_k_bound(
    logits: tl.tensor, top_k: tl.tensor, VOCAB: tl.constexpr, PIECE: tl.constexpr
) -> tl.tensor:
    """A level that k tokens reach, and seldom more, for one pass over the row.

    It is searched for among the highest logits at each place in a piece, which fit in registers.
    """
    leaders = tl.full((PIECE,), -INFINITY, tl.float32)
    for first in tl.range(0, VOCAB, PIECE, num_stages=3):
        leaders = tl.maximum(leaders, _piece(logits, first, VOCAB, PIECE)[0])
    levels = _level(leaders)
    low, high = tl.full((), _LOWEST_LEVEL, tl.int64), tl.max(levels).to(tl.int64) + 1
    while high - low > 1:
        middle = (low + high) >> 1
        count = tl.sum((levels >= middle.to(tl.int32)).to(tl.int32))
        low, high = tl.where(count >= top_k, middle, low), tl.where(count <= top_k, middle, high)
    return low


@triton.jit
def _top_k_cut(
    logits: tl.tensor, top_k: tl.tensor, peak: tl.tensor,
    VOCAB: tl.constexpr, PIECE: tl.constexpr, ID_BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    high = (_level(peak).to(tl.int64) + 1) << ID_BITS  # keeps too few
    low = _top_k_bound(logits, top_k, VOCAB, PIECE) << ID_BITS  # keeps k, or all that are finite
    middle = low
    while high - low > 1:
        cut, cut_id = _cut_at(middle, ID_BITS)
        counts = tl.full((PIECE,), 0, tl.int32)
        for first in tl.range(0, VOCAB, PIECE, num_stages=3):
            x, ids = _piece(logits, first, VOCAB, PIECE)
            counts += _before(x, ids, cut, cut_id).to(tl.int32)
        count = tl.sum(counts)
        low, high = tl.where(count >= top_k, middle, low), tl.where(count <= top_k, middle, high)
        middle = (low + high) >> 1
    return _cut_at(low, ID_BITS)


@triton.jit
def _scrambled(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _gumbel(low_key: tl.tensor, high_key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """The noise that noise.py defines."""
    hashes = _scrambled(_scrambled(ids.to(tl.uint32) ^ low_key) + high_key)
    u = tl.minimum(((hashes >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Unlikely tokens win by a tiny u, whose digits 1 - u would lose.
    series = u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25)))
    return -tl.log(tl.where(u < 2.0**-5, series, -tl.log(1 - u)))


@triton.jit
def _race(
    logits: tl.tensor, draw: tl.tensor, peak: tl.tensor, cut: tl.tensor, cut_id: tl.tensor,
    VOCAB: tl.constexpr, PIECE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The Gumbel-max of the tokens before a cut."""
    low_key, high_key = tl.load(draw).to(tl.uint32), tl.load(draw + 1).to(tl.uint32)
    coldness, floor = _float(draw + 3), _float(draw + 5)
    best, best_ids = tl.full((PIECE,), -INFINITY, tl.float32), tl.full((PIECE,), 0, tl.int32)
    for first in tl.range(0, VOCAB, PIECE, num_stages=3):
        x, ids = _piece(logits, first, VOCAB, PIECE)
        scaled = (x - peak) * coldness
        noisy = scaled + _gumbel(low_key, high_key, ids)
        better = _before(x, ids, cut, cut_id) & (scaled >= floor) & (noisy > best)
        best, best_ids = tl.where(better, noisy, best), tl.where(better, ids, best_ids)
    return _leader(best, best_ids)[1]


@triton.jit
def _mass(
    logits: tl.tensor, draw: tl.tensor, peak: tl.tensor, cut: tl.tensor, cut_id: tl.tensor,
    VOCAB: tl.constexpr, PIECE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weight of the tokens before a cut, where the likeliest weighs 1."""
    coldness, floor = _float(draw + 3), _float(draw + 5)
    masses = tl.full((PIECE,), 0, tl.float32)
    for first in tl.range(0, VOCAB, PIECE, num_stages=3):
        x, ids = _piece(logits, first, VOCAB, PIECE)
        scaled = (x - peak) * coldness
        masses += tl.where(_before(x, ids, cut, cut_id) & (scaled >= floor), tl.exp(scaled), 0)
    return tl.sum(masses)


@triton.jit
def _float(place: tl.tensor) -> tl.tensor:
    return tl.load(place).to(tl.float32, bitcast=True)


@Kernel
def _sample(
    logits: tl.tensor, draws: tl.tensor, picks: tl.tensor, keep: int,
    VOCAB: tl.constexpr, STRIDE: tl.constexpr, PIECE: tl.constexpr, ID_BITS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    logits += row.to(tl.int64) * STRIDE
    draw = draws + row * _DRAW_FIELDS
    peak, winner = _peak(logits, VOCAB, PIECE)
    if tl.abs(peak) == INFINITY:
        winner = tl.full((), _NO_TOKEN, tl.int32)
    elif _float(draw + 3) > 0:
        top_k, top_p = tl.load(draw + 2), _float(draw + 4)
        cut, cut_id = tl.full((), -INFINITY, tl.float32), tl.full((), 0, tl.int32)
        if top_k > 0:
            cut, cut_id = _top_k_cut(logits, top_k, peak, VOCAB, PIECE, ID_BITS)
        budget = top_p
        if top_p < 1:
            budget *= _mass(logits, draw, peak, cut, cut_id, VOCAB, PIECE)
        racing = tl.full((), True, tl.int1)
        while racing:
            winner = _race(logits, draw, peak, cut, cut_id, VOCAB, PIECE)
            racing = top_p < 1
            if racing:
                cut, cut_id = tl.load(logits + winner).to(tl.float32), winner
                ahead = _mass(logits, draw, peak, cut, cut_id, VOCAB, PIECE)
                racing = (ahead >= budget) & (ahead > 0)
    tl.store(picks + keep + row, winner)


@Kernel
def _score(
    logits: tl.tensor, token_ids: tl.tensor, picks: tl.tensor, results: tl.tensor, top: int,
    VOCAB: tl.constexpr, STRIDE: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    """A row's results are its token's logprob and rank, then the likeliest's logprobs and ids."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * STRIDE
    results += row * 2 * (1 + top)
    chosen = tl.load(logits + resolved(tl.load(token_ids + row), picks)).to(tl.float32)
    peak, token_id = _peak(logits, VOCAB, PIECE)
    masses, likelier = tl.full((PIECE,), 0, tl.float32), tl.full((PIECE,), 0, tl.int32)
    for first in tl.range(0, VOCAB, PIECE, num_stages=3):
        x = _piece(logits, first, VOCAB, PIECE)[0]
        masses += tl.exp(x - peak)
        likelier += (x > chosen).to(tl.int32)
    log_mass = tl.log(tl.sum(masses))  # NaN for a broken row
    tl.store(results, (chosen - peak - log_mass).to(tl.int32, bitcast=True))
    tl.store(results + 1, 1 + tl.sum(likelier))
    logit = peak
    for rank in range(1, top + 1):
        if rank > 1:
            logit, token_id = _next_ranked(logits, logit, token_id, VOCAB, PIECE)
        tl.store(results + 2 * rank, (logit - peak - log_mass).to(tl.int32, bitcast=True))
        tl.store(results + 2 * rank + 1, token_id)
