"""One rule: spend a token budget bringing each sequence's computed count up to its known count.

A decode is one token behind, a new prompt is all behind, and a preempted sequence is behind
again. Chunked prefill, prefix hits and recomputation are all cases of that. What is left of the
budget lets decodes run ahead on guesses.

Blocks are published when they are planned, not when they are computed, so that requests that
arrive together share a prefix. That is sound because a planned chunk always runs: a sequence is
preempted only before it is planned.
"""

from bisect import insort
from collections import defaultdict
from operator import attrgetter

from msgspec.structs import replace

from engine_core.kv_cache.manager import KVCacheManager
from engine_core.proto.messages import (
    EngineCoreOutput,
    EngineCoreRequest,
    PrefillReport,
    SchedulerStats,
)
from engine_core.scheduling.plan import Chunk, ChunkResult, Plan, SequenceKey
from engine_core.scheduling.policies import SchedulingPolicy
from engine_core.scheduling.sequence import Sequence
from engine_core.scheduling.waiting import WaitingQueue

OutputsByClient = defaultdict[bytes, list[EngineCoreOutput]]

MAX_SPECULATING = 32
"""In a step with more sequences, a guess would cost as much as the token that it might save."""


class Scheduler:
    def __init__(
        self,
        policy: SchedulingPolicy,
        kv_cache: KVCacheManager,
        *,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        max_model_len: int,
        eos_token_ids: frozenset[int],
        max_lookahead: int = 0,
    ) -> None:
        self.kv_cache = kv_cache
        self.sequences: dict[SequenceKey, Sequence] = {}
        self._policy = policy
        self._seats = max_num_seqs  # at most the budget, so that every decode gets its token
        self._token_budget = max_num_batched_tokens
        self._max_model_len = max_model_len
        self._eos_token_ids = eos_token_ids
        self._max_lookahead = max_lookahead
        self._waiting = WaitingQueue()
        self._running: list[Sequence] = []  # by priority, then by admission; the last goes first
        self._totals = SchedulerStats()

    @property
    def has_work(self) -> bool:
        return bool(self.sequences)

    def stats(self) -> SchedulerStats:
        unread = sum(s.num_tokens - s.num_computed for s in self._running if not s.is_decoding)
        return replace(
            self._totals,
            num_running_reqs=len(self._running),
            num_waiting_reqs=len(self._waiting),
            kv_cache_usage=self.kv_cache.usage,
            num_pending_tokens=self._waiting.num_tokens + unread,
        )

    def add(self, key: SequenceKey, request: EngineCoreRequest, now: float) -> None:
        table = self.kv_cache.new_table(request.cache_salt)
        self.sequences[key] = Sequence(
            key, request, table, now, self._max_model_len, self._eos_token_ids
        )
        self._waiting.push_back(self.sequences[key])

    def abort(self, key: SequenceKey) -> None:
        if key in self.sequences:
            self._end(self.sequences[key])

    def schedule(self, now: float) -> Plan:
        active = [sequence for sequence in self._running if sequence.is_decoding]
        budget = self._policy.prefill_slice_budget(now, active, self._token_budget - len(active))
        preemptions, block_size = self._totals.num_preemptions, self.kv_cache.block_size
        chunks: list[Chunk] = []

        for sequence in self._running:  # preemption shortens the list from its end
            if sequence.is_decoding:
                # Only a token that opens a block can lack room.
                if sequence.num_computed % block_size or self._make_room(sequence):
                    chunks.append(self._plan(sequence, 1))
            elif budget:
                chunks.append(self._plan(sequence, budget))
                budget -= chunks[-1].end - chunks[-1].start

        # After a preemption, a newcomer would take the blocks that were just freed.
        calm = self._totals.num_preemptions == preemptions
        if budget and calm and self._waiting and self._policy.should_prefill(now, active):
            chunks += self._admit(budget, now)
        if self._max_lookahead and 0 < len(chunks) <= MAX_SPECULATING:
            self._grant_lookahead(chunks)
        return Plan(chunks)

    def commit(self, plan: Plan, results: list[ChunkResult], now: float) -> OutputsByClient:
        """Apply a step's results.

        `now` is when the step started. Stamped with its end, a token would never seem to wait.
        """
        outputs: OutputsByClient = defaultdict(list)
        for chunk, result in zip(plan.chunks, results, strict=True):
            sequence = self.sequences.get(chunk.key)
            if sequence is None or sequence.request is not chunk.request:
                continue  # aborted while the step ran
            if result.prompt_logprobs and sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += result.prompt_logprobs
            if result.failure:
                output = sequence.extend([], None)
                output.finish_reason, output.failure = "error", result.failure
            elif chunk.end == len(sequence.token_ids):
                output = sequence.extend(result.token_ids, result.logprobs)
                sequence.is_decoding, sequence.last_token_at = True, now
                self._totals.num_generation_tokens += len(output.new_token_ids)
            else:
                continue
            outputs[chunk.key[0]].append(output)
            if output.finish_reason:
                broken = result.failure is not None and result.failure.kind == "failed"
                self._end(sequence, spoiled=broken)
        return outputs

    def _admit(self, budget: int, now: float) -> list[Chunk]:
        selected = self._policy.select_prefills(self._waiting, self._seats - len(self._running))
        chunks: list[Chunk] = []
        for sequence in selected:
            # Stop at the first that does not fit, or small ones could overtake it for ever.
            if not budget or not self._start(sequence, now):
                break
            chunks.append(self._plan(sequence, budget))
            budget -= chunks[-1].end - chunks[-1].start
        self._waiting.move_to_front(selected[len(chunks) :])
        return chunks

    def _start(self, sequence: Sequence, now: float) -> bool:
        cached = self.kv_cache.claim(sequence.table, sequence.token_ids, sequence.max_cached)
        if cached is None:
            return False
        sequence.num_computed = cached
        if sequence.report is None:
            sequence.report = PrefillReport(
                min(cached, sequence.num_prompt_tokens),
                now - sequence.arrived_at,
                sequence.prompt_logprobs,
            )
            self._totals.prefix_cache_queries += sequence.num_tokens
            self._totals.prefix_cache_hits += cached
        self._waiting.remove(sequence)
        insort(self._running, sequence, key=attrgetter("priority"))
        return True

    def _plan(self, sequence: Sequence, budget: int) -> Chunk:
        table, token_ids, start = sequence.table, sequence.token_ids, sequence.num_computed
        known = len(token_ids)
        end = sequence.num_computed = known if known - start <= budget else start + budget
        if end // self.kv_cache.block_size > table.num_published:
            self.kv_cache.publish(table, token_ids, end)
        samples = end == known < sequence.max_len
        chunk = Chunk(
            sequence.key, sequence.request, token_ids, table.block_ids, start, end, samples
        )
        if sequence.prompt_logprobs is not None:
            chunk.scored = range(sequence.unscored.start, min(sequence.unscored.stop, end))
        return chunk

    def _grant_lookahead(self, chunks: list[Chunk]) -> None:
        """Share out what is left of the budget and the pool. Nobody is preempted for a guess."""
        spare = self._token_budget - sum(chunk.end - chunk.start for chunk in chunks)
        share = min(self._max_lookahead, spare // len(chunks))
        for chunk in chunks:
            sequence = self.sequences[chunk.key]
            wanted = min(share, sequence.max_len - chunk.end - 1)
            if sequence.is_decoding and self.kv_cache.grow(sequence.table, chunk.end + wanted):
                chunk.lookahead = wanted

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt the least important until the sequence fits. False if it had to go itself."""
        while not self.kv_cache.grow(sequence.table, sequence.num_tokens):
            victim = self._running.pop()
            self.kv_cache.release(victim.table)
            victim.is_decoding = False
            self._waiting.move_to_front([victim])
            self._totals.num_preemptions += 1
            if victim is sequence:
                return False
        return True

    def _end(self, sequence: Sequence, *, spoiled: bool = False) -> None:
        if sequence in self._waiting:
            self._waiting.remove(sequence)
        else:
            self._running.remove(sequence)
        self.kv_cache.release(sequence.table, spoiled=spoiled)
        del self.sequences[sequence.key]
