"""Checking drafts: while a draft is what was sampled, the row after it is sound, and is sampled.

A GPU samples all of a draft's rows at once, sound or not. But a rule that reads a sequence's tokens
is shown only true ones, so such a draft takes a *round* of sampling for each guess that comes true.
So does every draft on a CPU, where a row costs more than a round.
"""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from engine_core.backends.interface import Backend
from engine_core.runner.heads.picks import Picks
from engine_core.runner.sampler import Samplers
from engine_core.scheduling.plan import Chunk, ChunkResult


@dataclass(slots=True)
class Check:
    guesses: list[int]
    start: int  # the position of the first guess
    first_row: int  # of the logits: the one that follows the first guess
    chunk: Chunk
    result: ChunkResult  # it starts with the token that the first guess stands for

    @property
    def holds(self) -> bool:
        """Whether the latest token was guessed, so that there is a sound row to sample."""
        made = self.result.token_ids
        return 0 < len(made) <= len(self.guesses) and made[-1] == self.guesses[len(made) - 1]

    def take(self, sampled: list[ChunkResult]) -> bool:
        """The samples of its next rows. Return whether it goes on."""
        for following in sampled:
            # After a failure the tokens so far stand, and the next step meets it if it is real.
            if following.failure or not self.holds:
                return False
            self.result.token_ids += following.token_ids
            if self.result.logprobs and following.logprobs:
                self.result.logprobs += following.logprobs
        return self.holds


class Verifier:
    def __init__(self, backend: Backend[Any], samplers: Samplers, picks: type[Picks]) -> None:
        self._backend, self._samplers, self._picks = backend, samplers, picks
        self._samples_ahead = backend.asynchronous and picks.on_device

    def needs_rounds(self, chunk: Chunk) -> bool:
        return not self._samples_ahead or self._samplers[chunk.key].reads_tokens

    def pick(self, logits: Any, chunks: list[Chunk], positions: dict[int, int]) -> Picks:
        return self._picks(self._backend, self._samplers, logits, chunks, positions)

    def run_rounds(self, logits: Any, checks: list[Check]) -> None:
        """Extends each one's result."""
        holding = [each for each in checks if each.holds]
        for each in holding:
            if self._samplers[each.chunk.key].reads_tokens:
                each.chunk = replace(each.chunk, token_ids=each.chunk.token_ids.copy())
        # Where a round costs no wait, gathering the rows of several would cost more than it saves.
        for live in [holding] if self._backend.asynchronous else [[each] for each in holding]:
            while live:
                pairs = zip(live, self._round(logits, live), strict=True)
                live[:] = [each for each, sampled in pairs if each.take([sampled])]

    def _round(self, logits: Any, checks: list[Check]) -> list[ChunkResult]:
        rows, positions = [], {}
        for index, each in enumerate(checks):
            made = each.result.token_ids
            rows.append(each.first_row + len(made) - 1)
            positions[index] = each.start + len(made)
            if self._samplers[each.chunk.key].reads_tokens:
                each.chunk.token_ids.append(made[-1])
        if len(rows) == 1:
            chosen = logits[rows[0] : rows[0] + 1]
        else:
            chosen = self._backend.empty(len(rows), logits.shape[1])
            self._backend.take_rows(logits, rows, chosen)
        return self.pick(chosen, [each.chunk for each in checks], positions).wait()
