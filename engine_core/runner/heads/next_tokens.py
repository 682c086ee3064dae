"""The tokens that one step makes: from its rows to picks on the device, and from those to results.

The logits have a row for each chunk that samples, and then a row after each guess. The rows of
guesses that need rounds come last, and are the only ones that are not sampled at once.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

from engine_core.backends.batch import Batch, picked
from engine_core.runner.drafting.drafts import Drafts
from engine_core.runner.heads.verification import Check, Verifier
from engine_core.scheduling.plan import Chunk, ChunkResult, Plan


class NextTokens:
    """Making this queues their sampling. The step before must have been committed."""

    def __init__(
        self,
        plan: Plan,
        batch: Batch,
        drafts: Drafts,
        logits_of: Callable[[list[int]], Any],
        verifier: Verifier,
    ) -> None:
        self._chunks, self.drafts, self._verifier = plan.chunks, drafts, verifier
        self._sampling, rows = plan.chunks.copy(), batch.row_starts[:-1].tolist()
        self._silent: list[int] = []
        for index, chunk in plan.others():
            rows[index] += chunk.end - chunk.start - 1
            if not chunk.samples:
                self._silent.append(index)
                drafts.pop(index, None)  # only a decode whose sequence has ended has one
        self._guessed: dict[int, int] = {}  # how many rows of each lookahead were run
        guessing = []
        for index, draft in drafts.items():
            self._guessed[index] = len(draft.carried) + len(draft.guesses)
            rows[index] += draft.settle()  # each is now the row of its chunk's last known token
            if draft.guesses:
                guessing.append((drafts.needs_rounds(draft.chunk), index, rows[index]))
        for index in reversed(self._silent):  # they are few, and a pass over all chunks would show
            del self._sampling[index], rows[index]

        self.needs_rounds = False
        self._first_rows: dict[int, int] = {}  # of the logits, after each draft's first guess
        sampling = self._sampling.copy()
        positions: dict[int, int] = {}
        for in_rounds, index, row in sorted(guessing):
            draft, self._first_rows[index] = drafts[index], len(rows)
            if in_rounds:
                self.needs_rounds = True
            else:
                after = range(draft.start + 1, draft.start + 1 + len(draft.guesses))
                positions.update(enumerate(after, len(rows)))
                sampling += [draft.chunk] * len(after)
            rows += range(row + 1, row + 1 + len(draft.guesses))
        self.num_picks = len(sampling)
        self._picks = None
        if sampling:
            self._logits = logits_of(rows)
            self._picks = verifier.pick(self._logits[: self.num_picks], sampling, positions)

    def made(self) -> list[list[int]]:
        """Each chunk's tokens as `picked`, if its guesses all come true. None may need rounds."""
        firsts = map(picked, count())
        made = [[next(firsts)] if chunk.samples else [] for chunk in self._chunks]
        for index in self._first_rows:
            made[index] += self._picks_after_guesses(index)
        return made

    def feed(self, chunks: list[Chunk]) -> list[int]:
        """The first token of each chunk of the next step. If unknown, it is one picked here."""
        picks = {chunk.key: picked(row) for row, chunk in enumerate(self._sampling)}
        return [
            c.token_ids[c.start] if c.start < len(c.token_ids) else picks[c.key] for c in chunks
        ]

    def hand_over(self, following: Drafts) -> None:
        """Have the next step carry the guesses. Those that it has no room for are dropped."""
        if not self._first_rows:
            return
        guessing = {self._chunks[index].key: index for index in self._first_rows}
        for later, chunk in enumerate(following.chunks):
            if chunk.key in guessing and chunk.start == len(chunk.token_ids):
                draft = self.drafts[index := guessing[chunk.key]]
                draft.cut(chunk.lookahead)
                if draft.guesses:
                    following[later].carry(self._picks_after_guesses(index), draft.chances[-1])

    def wait(self) -> list[ChunkResult]:
        sampled, drafts = self._picks.wait() if self._picks else [], self.drafts
        results = sampled[: len(self._sampling)]
        for index in self._silent:
            results.insert(index, ChunkResult([]))
        in_rounds = []
        for index, first in self._first_rows.items():
            draft = drafts[index]
            check = Check(
                drafts.ids(draft.guesses), draft.start, first, draft.chunk, results[index]
            )
            if first >= self.num_picks:
                in_rounds.append(check)
            else:
                check.take(sampled[first : first + len(draft.guesses)])
        if in_rounds:
            self._verifier.run_rounds(self._logits, in_rounds)
        for index, draft in drafts.items():
            results[index].guessed = self._guessed[index]
            drafts.report(draft, results[index].token_ids)
        return results

    def _picks_after_guesses(self, index: int) -> list[int]:
        first = self._first_rows[index]
        return [picked(first + depth) for depth in range(len(self.drafts[index].guesses))]
