"""Checking drafts: while a draft is what was sampled, the row after it is sound, and is sampled.

On a GPU all sequences go on together, in rounds, since each round waits for the device once.
"""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from engine_core.backends.interface import Backend
from engine_core.runner.sampler import Picks, Samplers
from engine_core.scheduling.plan import Chunk, ChunkResult


@dataclass(slots=True)
class Draft:
    guesses: list[int]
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
        # A GPU samples rows side by side, so a row that proves unsound costs less than a round.
        self._samples_ahead = backend.asynchronous and picks.on_device

    def verify(self, logits: Any, drafts: list[Draft]) -> None:
        """Extends each draft's result."""
        live = [each for each in drafts if each.holds]
        for each in live:
            if self._reads_tokens(each):
                each.chunk = replace(each.chunk, token_ids=each.chunk.token_ids.copy())
        # Where a round costs no wait, gathering the rows of several would cost more than it saves.
        for together in [live] if self._backend.asynchronous else [[each] for each in live]:
            self._run_rounds(logits, together)

    def _run_rounds(self, logits: Any, live: list[Draft]) -> None:
        while live:
            runs = list(map(self._next_run, live))
            sampled = iter(self._sample(logits, live, runs))
            pairs = zip(live, runs, strict=True)
            live = [each for each, run in pairs if each.take([next(sampled) for _ in run])]

    def _reads_tokens(self, draft: Draft) -> bool:
        return self._samplers[draft.chunk.key].reads_tokens

    def _next_run(self, draft: Draft) -> range:
        """The guesses whose rows this round samples. A processor is shown only true tokens."""
        first = len(draft.result.token_ids) - 1
        if self._reads_tokens(draft):
            draft.chunk.token_ids.append(draft.guesses[first])
        elif self._samples_ahead:
            return range(first, len(draft.guesses))
        return range(first, first + 1)

    def _sample(self, logits: Any, drafts: list[Draft], runs: list[range]) -> list[ChunkResult]:
        rows, chunks, positions = [], [], []
        for draft, run in zip(drafts, runs, strict=True):
            rows += [draft.first_row + guess for guess in run]
            positions += [draft.chunk.end + guess + 1 for guess in run]
            chunks += [draft.chunk] * len(run)
        if rows[-1] - rows[0] < len(rows):
            chosen = logits[rows[0] : rows[-1] + 1]
        else:
            chosen = self._backend.empty(len(rows), logits.shape[1])
            self._backend.take_rows(logits, rows, chosen)
        return self._picks(self._backend, self._samplers, chosen, chunks, positions).wait()
