"""Next tokens: logits for only the rows that need them, sampling, and the checking of drafts.

Nothing here waits for the device until results are asked for, unless a model makes drafts.
"""

import dataclasses
from concurrent.futures import Future
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from engine_core.backends.batch import Batch, Ints, picked
from engine_core.backends.interface import Backend
from engine_core.models.interface import Model
from engine_core.proto.messages import EngineCoreRequest
from engine_core.runner.batching import batch_of
from engine_core.runner.drafting.interface import Drafter, Observer
from engine_core.runner.heads.interface import PendingResults
from engine_core.runner.heads.prompt_scores import PromptScores
from engine_core.runner.heads.verification import Draft, Verifier
from engine_core.runner.sampler import Picks, Samplers
from engine_core.scheduling.plan import ChunkResult, Plan, SequenceKey


class GenerationHead:
    def __init__(
        self,
        model: Model[Any],
        backend: Backend[Any],
        samplers: Samplers,
        drafter: Drafter,
        picks: type[Picks] = Picks,
        observe: Observer | None = None,
    ) -> None:
        self._model = model
        self._backend = backend
        self._samplers = samplers
        self._drafter = drafter
        self._observe = observe
        self._pick = partial(picks, backend, samplers)
        self._verifier = Verifier(backend, samplers, picks)
        self._drafts: dict[int, list[int]] = {}  # those of the pass that was laid out last
        self._pending: Picks | None = None  # the latest, until its tokens are on the host

    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> Future[Any] | None:
        return self._samplers.prepare(key, request)

    def forget(self, key: SequenceKey) -> None:
        self._samplers.forget(key)
        self._drafter.forget(key)

    def lay_out(self, plan: Plan) -> Batch:
        chunks, pending = plan.chunks, self._pending
        firsts = pending.feed(chunks) if pending else [c.token_ids[c.start] for c in chunks]
        self._drafts = self._drafter.propose(chunks, firsts)
        rests = {index: c.token_ids[c.start + 1 : c.end] for index, c in plan.others()}
        batch = batch_of(chunks, firsts, rests | self._drafts, [c.start for c in chunks])
        if self._observe or not rests:
            return batch
        return dataclasses.replace(batch, read_rows=_read_rows(plan, batch))

    def read(self, plan: Plan, batch: Batch, hidden: Any) -> PendingResults:
        # Prompts come first, so that the logits of drafts are still there to be checked.
        prompts = {
            index: PromptScores(self._model, self._backend, hidden, int(batch.row_starts[index]), c)
            for index, c in plan.others()
            if c.scored
        }
        sampled, guessed, observe = self._sample(plan, batch, hidden), self._drafts, self._observe
        if observe and not guessed:  # now, since the next pass may start before the results come
            picks = map(picked, count())
            made = [[next(picks)] if chunk.samples else [] for chunk in plan.chunks]
            observe(plan.chunks, made, batch, hidden)

        def wait() -> list[ChunkResult]:
            results = sampled()
            for index, scores in prompts.items():
                scores.wait_into(results[index])
            if observe and guessed:
                observe(plan.chunks, [each.token_ids for each in results], batch, hidden)
            return results

        return wait

    def can_overlap(self, plan: Plan) -> bool:
        """Guesses decide where their sequences go on from, and new ones need every token known."""
        if self._drafts:
            return False
        return not (plan.guess_room and self._drafter.is_worth_a_wait(plan.chunks, plan.guess_room))

    def _sample(self, plan: Plan, batch: Batch, hidden: Any) -> PendingResults:
        chunks, silent = plan.chunks, [index for index, c in plan.others() if not c.samples]
        if len(silent) == len(chunks):
            return lambda: [ChunkResult([]) for _ in chunks]
        # The row of each last known token, and then the rows of each draft.
        drafts = {index: draft for index, draft in self._drafts.items() if chunks[index].samples}
        sampling, rows = chunks.copy(), batch.row_starts[:-1].tolist()
        for index, chunk in plan.others():
            rows[index] += chunk.end - chunk.start - 1
        draft_rows: list[int] = []
        for index, draft in drafts.items():
            draft_rows += range(rows[index] + 1, rows[index] + 1 + len(draft))
        for index in reversed(silent):  # they are few, and a pass over all chunks would show
            del sampling[index], rows[index]
        logits = self._model.logits(hidden, rows + draft_rows)
        picks = self._pending = self._pick(logits[: len(rows)], sampling)

        def wait() -> list[ChunkResult]:
            results, row = picks.wait(), len(rows)
            if self._pending is picks:
                self._pending = None
            for index in silent:
                results.insert(index, ChunkResult([]))
            checked = []
            for index, draft in drafts.items():
                checked.append(Draft(draft, row, chunks[index], results[index]))
                results[index].guessed = len(draft)
                row += len(draft)
            if checked:
                self._verifier.verify(logits, checked)
            return results

        return wait


def _read_rows(plan: Plan, batch: Batch) -> Ints:
    """A chunk that is not scored is read only from its last known token on."""
    read = np.ones(len(batch.token_ids), bool)
    for index, chunk in plan.others():
        if not chunk.scored:
            first = batch.row_starts[index]
            read[first : first + chunk.end - chunk.start - 1] = False
    return np.flatnonzero(read).astype(np.int32)
