"""Generation: each pass has its drafts' rows too, and logits only for the rows that need them.

Nothing here waits for the device until results are asked for.
"""

import dataclasses
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.interface import Backend
from engine_core.models.interface import Model
from engine_core.proto.messages import EngineCoreRequest
from engine_core.runner.batching import batch_of
from engine_core.runner.drafting.drafts import Draft, Drafts
from engine_core.runner.drafting.interface import Drafter, Observer
from engine_core.runner.drafting.pricing import is_worth_a_wait
from engine_core.runner.heads.interface import PendingResults
from engine_core.runner.heads.next_tokens import NextTokens
from engine_core.runner.heads.picks import Picks
from engine_core.runner.heads.prompt_scores import PromptScores
from engine_core.runner.heads.verification import Verifier
from engine_core.runner.sampler import Samplers
from engine_core.scheduling.plan import MAX_SPECULATING, Chunk, ChunkResult, Plan, SequenceKey


class GenerationHead:
    def __init__(
        self,
        model: Model[Any],
        backend: Backend[Any],
        samplers: Samplers,
        picks: type[Picks],
        drafter: Drafter,
        observe: Observer | None,
        most_guesses: int,
    ) -> None:
        self._model = model
        self._backend = backend
        self._samplers = samplers
        self._drafter = drafter
        self._observe = observe
        self._most_guesses = most_guesses
        self._verifier = Verifier(backend, samplers, picks)
        self._drafts: Drafts | None = None  # of the pass that has been laid out, until it is read
        self._pending: NextTokens | None = None  # the latest, until they are on the host

    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> Future[Any] | None:
        return self._samplers.prepare(key, request)

    def forget(self, key: SequenceKey) -> None:
        self._samplers.forget(key)
        self._drafter.forget(key)

    def lay_out(self, plan: Plan) -> Batch:
        drafts = self._drafts = self._open_drafts(plan.chunks)
        self._drafter.propose(drafts)
        drafts.drop_idle()
        rests = {index: c.token_ids[c.start + 1 : c.end] for index, c in plan.others()}
        ahead = {index: [*each.carried, *each.guesses] for index, each in drafts.items()}
        batch = batch_of(plan.chunks, drafts.firsts, rests | ahead, [c.start for c in plan.chunks])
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
        logits_of, observe = partial(self._model.logits, hidden), self._observe
        assert self._drafts is not None
        tokens = NextTokens(plan, batch, self._drafts, logits_of, self._verifier)
        self._drafts, self._pending = None, tokens
        # Now, since the next pass may start before the results come. With rounds it will not.
        if observe and not tokens.needs_rounds:
            observe(plan.chunks, tokens.made(), batch, hidden)

        def wait() -> list[ChunkResult]:
            results = tokens.wait()
            if self._pending is tokens:
                self._pending = None
            for index, scores in prompts.items():
                scores.wait_into(results[index])
            if observe and tokens.needs_rounds:
                observe(plan.chunks, [each.token_ids for each in results], batch, hidden)
            return results

        return wait

    def can_overlap(self) -> bool:
        tokens = self._pending
        assert tokens
        return not (tokens.needs_rounds or is_worth_a_wait(tokens.drafts, self._drafter.cost))

    def _open_drafts(self, chunks: list[Chunk]) -> Drafts:
        """With the tokens that come from the step in flight, and no guesses yet."""
        pending = self._pending
        firsts = pending.feed(chunks) if pending else [c.token_ids[c.start] for c in chunks]
        num_picks = pending.num_picks if pending else 0
        drafts = Drafts(self._backend, self._verifier.needs_rounds, chunks, firsts, num_picks)
        if len(chunks) > MAX_SPECULATING:  # none has lookahead, and a pass over them would show
            chunks = []
        for index, chunk in enumerate(chunks):
            if chunk.lookahead:
                drafts[index] = Draft(chunk, min(chunk.lookahead, self._most_guesses), chunk.end)
        if pending:
            pending.hand_over(drafts)
        return drafts


def _read_rows(plan: Plan, batch: Batch) -> Ints:
    """A chunk that is not scored is read only from its last known token on."""
    read = np.ones(len(batch.token_ids), bool)
    for index, chunk in plan.others():
        if not chunk.scored:
            first = batch.row_starts[index]
            read[first : first + chunk.end - chunk.start - 1] = False
    return np.flatnonzero(read).astype(np.int32)
