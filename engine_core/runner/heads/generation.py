"""Next tokens: logits for only the rows that need them, sampling, and the checking of drafts.

Nothing here waits for the device until results are asked for, unless there are drafts.
"""

import dataclasses
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.interface import Backend
from engine_core.models.interface import Model
from engine_core.proto.messages import EngineCoreRequest
from engine_core.runner.batching import batch_of
from engine_core.runner.drafting.interface import Drafter, Observer
from engine_core.runner.heads.interface import PendingResults
from engine_core.runner.heads.prompt_scores import PromptScores
from engine_core.runner.sampler import Picks, Samplers
from engine_core.scheduling.plan import Chunk, ChunkResult, Plan, SequenceKey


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
        self._drafts = self._drafter.propose(chunks)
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
        sampled = self._sample(plan, batch, hidden)

        def wait() -> list[ChunkResult]:
            results = sampled()
            for index, scores in prompts.items():
                scores.wait_into(results[index])
            if self._observe:
                self._observe(plan.chunks, results, batch, hidden)
            return results

        return wait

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
            for index, draft in drafts.items():
                self._verify(logits[row : row + len(draft)], draft, chunks[index], results[index])
                results[index].guessed = len(draft)
                row += len(draft)
            return results

        return wait

    def _verify(self, logits: Any, draft: list[int], chunk: Chunk, result: ChunkResult) -> None:
        """While the draft is what was sampled, the row after it is sound: sample from that too."""
        ahead = replace(chunk, token_ids=chunk.token_ids.copy())
        for row, guess in enumerate(draft):
            if result.failure or result.token_ids[-1] != guess:
                return
            ahead.token_ids.append(guess)
            [following] = self._pick(logits[row : row + 1], [ahead]).wait()
            if following.failure:
                return  # the tokens so far stand, and the next step meets the error if it is real
            result.token_ids += following.token_ids
            if result.logprobs and following.logprobs:
                result.logprobs += following.logprobs


def _read_rows(plan: Plan, batch: Batch) -> Ints:
    """A chunk that is not scored is read only from its last known token on."""
    read = np.ones(len(batch.token_ids), bool)
    for index, chunk in plan.others():
        if not chunk.scored:
            first = batch.row_starts[index]
            read[first : first + chunk.end - chunk.start - 1] = False
    return np.flatnonzero(read).astype(np.int32)
