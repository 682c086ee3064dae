"""What a backend is handed for one step, and what it hands back: plain data on the host."""

import struct
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import xxhash
from msgspec import Struct
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


class StateMoves(NamedTuple):
    """Where each sequence's recurrent state comes from, and where it goes. A slot holds one state.

    A sequence may write the slot that it reads, but none that another sequence reads.
    """

    pages: Ints  # [slots, pages of a slot]
    reads: Ints  # [sequences]: the slot to start from, or -1 for zeros
    writes: Ints  # [rows]: the slot that gets the state after that row, or -1


@dataclass(slots=True, frozen=True)
class Batch:
    """The tokens of several sequences, end to end. Each token is one row of the forward pass.

    A sequence may read blocks that an earlier sequence of the same batch fills, so a layer stores
    the keys and values of every row before it attends for any.
    """

    token_ids: Ints  # [rows], each an id or `picked`
    positions: Ints  # [rows], consecutive within a sequence
    row_starts: Ints  # [sequences + 1]: sequence i owns rows row_starts[i] to row_starts[i + 1]
    block_ids: Ints  # every block table, end to end. Before a window, any page may be named.
    block_starts: Ints  # [tables * sequences]: where each begins, every sequence's table 0 first
    adapter_slots: Ints | None = None  # [sequences], -1 for none
    rope_positions: Ints | None = None  # [rows, 3] for Rotation.axes; by default, `positions`
    # The only rows whose hidden states will be read, which end each sequence. By default, all.
    read_rows: Ints | None = None
    states: StateMoves | None = None  # for a model that has state
    # [rows]: the last position that each sees, if Attention.sees_ahead. It is the row's own or a
    # later one of its sequence in this batch, and never less than the row before's.
    last_seen: Ints | None = None

    def table_starts(self, table: int) -> Ints:
        """[sequences]: the part of `block_starts` for one table."""
        sequences = len(self.row_starts) - 1
        return self.block_starts[table * sequences : (table + 1) * sequences]

    def tails(self, rows: Ints) -> "Batch":
        """The same sequences with only some rows, which end each of them, and without states."""
        rope, seen = self.rope_positions, self.last_seen
        return replace(
            self,
            token_ids=self.token_ids[rows],
            positions=self.positions[rows],
            row_starts=rows.searchsorted(self.row_starts).astype(np.int32),
            rope_positions=None if rope is None else rope[rows],
            last_seen=None if seen is None else seen[rows],
            read_rows=None,
            states=None,
        )

    def for_head(self, rows: Sequence[int]) -> "Batch":
        """Any of the rows, each as a sequence of its own that keeps only its adapter."""
        slots, zeros = self.adapter_slots, np.zeros(len(rows), np.int32)
        if slots is not None:
            slots = slots[self.row_starts.searchsorted(rows, side="right") - 1]
        return Batch(zeros, zeros, np.arange(len(rows) + 1, dtype=np.int32), zeros, zeros, slots)


def build_batch(
    firsts: list[int], rests: dict[int, list[int]], starts: list[int], tables: list["array[int]"]
) -> Batch:
    """For each sequence: its first token, any that follow, and the first's position.

    `tables` are in the order of `Batch.block_starts`.
    """
    # Hundreds of sequences may have one token each, so the loop visits only those with more.
    token_ids, positions, lengths = firsts.copy(), starts.copy(), [1] * len(firsts)
    for index, rest in sorted(rests.items(), reverse=True):
        after, position = slice(index + 1, index + 1), starts[index] + 1
        token_ids[after], positions[after] = rest, range(position, position + len(rest))
        lengths[index] += len(rest)
    return Batch(
        token_ids=_ints(token_ids),
        positions=_ints(positions),
        row_starts=_starts(lengths) if rests else np.arange(len(firsts) + 1, dtype=np.int32),
        block_ids=np.frombuffer(bytearray().join(tables), np.int32),
        block_starts=_starts(map(len, tables[:-1])) if tables else _ints(()),
    )


def _starts(lengths: Iterable[int]) -> Ints:
    return _ints(accumulate(lengths, initial=0))


def _ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int32)


class Add(NamedTuple):
    """Add `amounts` to the logits of distinct tokens. Minus infinity bans a token."""

    token_ids: Ints
    amounts: Floats


class Shrink(NamedTuple):
    """For distinct tokens, divide a positive logit by `factor` and multiply a negative one."""

    token_ids: Ints
    factor: float


class Allow(NamedTuple):
    """Ban every token whose bit is clear. Token t is bit t % 32 of word t // 32."""

    bitmask: Ints


LogitEdit = Add | Shrink | Allow


class Draw(Struct, frozen=True, gc=False):
    """How to pick one token from one row of logits.

    The edits apply in order, then temperature, min_p, top_k and top_p. The token is the argmax of
    what is left plus Gumbel noise, a function of (seed, child, position, token id) alone.
    """

    seed: int  # 0 to 2**64 - 1
    child: int
    position: int
    temperature: float  # 0 takes the argmax, the lowest id among equals
    top_k: int  # 0 for no limit
    top_p: float
    min_p: float
    edits: tuple[LogitEdit, ...] = ()


class Scores(NamedTuple):
    """For each row, one chosen token and the likeliest ones, under the unedited logits."""

    logprobs: Floats  # [rows], of the chosen token
    ranks: Ints  # [rows]: 1 plus the number of tokens that are likelier
    top_token_ids: Ints  # [rows, top], likeliest first, the lowest id among equals
    top_logprobs: Floats  # [rows, top]


NO_TOKEN = -1
"""What sampling gives for a row that holds NaN or plus infinity, or has no token left."""


def picked(row: int) -> int:
    """Stands for the token that the latest `sample` picked for a row, or 0 if it picked none. The
    rows that it was told to keep come first.

    With it a step can start before the host has seen the tokens of the one before.
    """
    return -1 - row


def resolve_picked(token_ids: Ints, picks: Ints) -> Ints:
    """Replaces each `picked` id by its token, for a backend whose picks are on the host."""
    lowest = token_ids.min(initial=0)
    if lowest == 0:
        return token_ids
    if lowest < -len(picks):
        raise ValueError(f"The token id {lowest} stands for a row that was not sampled.")
    resolved, waiting = token_ids.copy(), token_ids < 0
    resolved[waiting] = picks[-1 - token_ids[waiting]].clip(0)
    return resolved


def apply_edit(edit: LogitEdit, logits: Floats) -> None:
    """In place, to one row on the host."""
    match edit:
        case Add(token_ids, amounts):
            logits[token_ids] += amounts
        case Shrink(token_ids, factor):
            old = logits[token_ids]
            logits[token_ids] = np.where(old > 0, old / factor, old * factor)
        case Allow(bitmask):
            allowed = np.unpackbits(bitmask.view(np.uint8), count=len(logits), bitorder="little")
            np.putmask(logits, allowed == 0, -np.inf)


_KEY_FIELDS = struct.Struct("<QQQ")


def noise_key(draw: Draw) -> int:
    """The 64 bits that select one draw's noise, which `noise.py` defines."""
    return xxhash.xxh3_64_intdigest(_KEY_FIELDS.pack(draw.seed, draw.child, draw.position))
