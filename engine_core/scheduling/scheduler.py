"""One rule: spend a step bringing each sequence's computed count up to its known count.

A decode is one token behind, a new prompt is all behind, and a preempted sequence is behind
again. Chunked prefill, prefix hits and recomputation are all cases of that. What is left of the
step lets decodes run ahead on guesses.

A step may be planned before the one before it is committed. A result whose sequence has since
ended or been preempted is dropped. A decode in such a step starts as if no guess in flight will
come true, so nothing that is planned is ever taken back. Its lookahead covers those that do.
"""

import math
from collections import defaultdict, deque

from msgspec.structs import replace

from engine_core.kv_cache.layout import Footprint
from engine_core.kv_cache.manager import KVCacheManager
from engine_core.proto.config import ResolvedConfig
from engine_core.proto.messages import (
    EngineCoreOutput,
    EngineCoreRequest,
    Failure,
    PrefillReport,
    SchedulerStats,
)
from engine_core.scheduling.encoder_cache import EncoderCache, ImageTerms
from engine_core.scheduling.plan import ChunkResult, Plan, SequenceKey
from engine_core.scheduling.policies import Forecast
from engine_core.scheduling.queues import RunningList, WaitingQueue
from engine_core.scheduling.select import create_policy
from engine_core.scheduling.sequence import Sequence, Terms
from engine_core.scheduling.step import Step
from engine_core.scheduling.step_time import StepTimes, Timekeeper
from engine_core.scheduling.stored_prefixes import Readiness, StoredPrefixes

OutputsByClient = defaultdict[bytes, list[EngineCoreOutput]]

REFRESHED_IN_A_STEP = 8
"""Of the waiting, how many have their share of the prefix cache looked up again."""


class Scheduler:
    def __init__(
        self,
        config: ResolvedConfig,
        *,
        num_pages: int,
        footprint: Footprint,
        max_model_len: int,
        eos_token_ids: frozenset[int],
        whole_prompts: bool = False,
        images: ImageTerms | None = None,
    ) -> None:
        """With `whole_prompts` a token sees those after it, so nothing is chunked or cached."""
        caching = config.enable_prefix_caching and not whole_prompts
        self.kv_cache = KVCacheManager(num_pages, footprint, caching)
        self.store = StoredPrefixes()
        self._encoder_cache = EncoderCache(config.encoder_cache_tokens, images or ImageTerms())
        self.step_times = StepTimes()
        self.sequences: dict[SequenceKey, Sequence] = {}
        self.token_budget = max(config.max_num_batched_tokens, whole_prompts * max_model_len)
        # A whole prompt cannot stop at an image that must wait.
        self._encoder_budget = math.inf if whole_prompts else config.max_num_encoder_tokens
        self.steps_in_flight = 2 if config.async_scheduling else 1
        self._max_lookahead = config.num_speculative_tokens
        # Every decode can have a token. Routers are told this number, and states may make it small.
        self.seats = min(
            config.max_num_seqs, self.token_budget, footprint.most_sequences(num_pages)
        )
        self._max_loras, self._whole_prompts = config.max_loras, whole_prompts
        self._policy = create_policy(config)
        deadlines = config.tbt_deadline_ms, config.ttft_deadline_ms
        self._terms = Terms(max_model_len, eos_token_ids, *deadlines)
        self._timekeeper = Timekeeper(self.step_times)
        self._waiting = WaitingQueue()
        self._running = RunningList()
        self._newest: Sequence | None = None
        self._in_flight: deque[list[Sequence]] = deque()  # the owners of each step's chunks
        self._totals = SchedulerStats()

    @property
    def has_work(self) -> bool:
        return bool(self.sequences)

    def stats(self) -> SchedulerStats:
        self.store.count(self._totals)
        return replace(
            self._totals,
            num_running_reqs=len(self._running),
            num_waiting_reqs=len(self._waiting),
            kv_cache_usage=self.kv_cache.usage,
            num_pending_tokens=self._waiting.num_tokens + self._running.num_unread(),
            running_adapters=tuple(self._running.adapters),
            waiting_adapters=tuple(self._waiting.adapters),
        )

    def add(self, key: SequenceKey, request: EngineCoreRequest, now: float) -> None:
        table = self.kv_cache.new_table(request)
        sequence = self.sequences[key] = Sequence(key, request, table, now, self._terms)
        if (sibling := self._newest) and sibling.token_ids is sequence.token_ids:
            table.share_keys(sibling.table)
            sequence.num_computed = sibling.num_computed
        sequence.num_computed, self._newest = self._num_cached(sequence), sequence
        self._waiting.push_back(sequence)
        self.store.arrived(sequence)

    def abort(self, key: SequenceKey) -> None:
        if key in self.sequences:
            self._end(self.sequences[key])

    def reset_prefix_cache(self) -> None:
        """The pool's. What the block store has stays there."""
        self.store.reset()
        self.kv_cache.reset_prefix_cache()

    def reset_encoder_cache(self) -> None:
        self._encoder_cache.reset()

    def forget_computed(self) -> None:
        """Empty the caches, and have every sequence start afresh. No step may be in flight."""
        self.reset_prefix_cache()
        self._encoder_cache.reset()
        while self._running:
            self._preempt_last()
        for sequence in self._waiting:
            if sequence.prompt_logprobs and not sequence.reported:
                sequence.prompt_logprobs.clear()

    def schedule(self, now: float) -> Plan:
        """Only a plan that `is_step` is run and committed."""
        start, preemptions = self._timekeeper.next_start(now), self._totals.num_preemptions
        active, started = self._ready()
        # After a preemption, a newcomer would take the blocks that were just freed.
        calm = self._totals.num_preemptions == preemptions
        admits = calm and self._waiting and self._policy.should_prefill(start, active)
        seats = self.seats - len(self._running) if admits else 0
        full_chunk = self.token_budget - len(active) if started or seats else 0
        forecast = self._forecast(active, full_chunk)

        pace = self._policy.pace(start, active, forecast)
        budget = self._policy.prefill_slice_budget(
            start, active, self.token_budget - len(pace.first)
        )
        step = Step(
            self.kv_cache,
            self._encoder_cache,
            forecast.model,
            now=start,
            seconds=pace.seconds,
            tokens=self.token_budget,
            encoder_tokens=self._encoder_budget,
        )
        step.decode(pace.first)
        if full_chunk and budget:
            self._read_prompts(step, budget, started, seats, start, forecast)
        if pace.later:
            step.decode_while_room(pace.later)
        if self._max_lookahead:
            step.grant_lookahead(self._max_lookahead, overlaps=bool(self._in_flight))
        plan = step.plan()
        if plan.is_step:
            self._timekeeper.planned(step.load(), step.encoded, now)
            self._in_flight.append(step.sequences())
            self.kv_cache.begin_step(self._in_flight[-1], plan.chunks)
        return plan

    def commit(self, plan: Plan, results: list[ChunkResult], now: float) -> OutputsByClient:
        """Apply the results of the oldest step in flight, which ended at `now`."""
        outputs: OutputsByClient = defaultdict(list)
        owners, default_gap = self._in_flight.popleft(), self._timekeeper.default_gap
        made = guessed = met = missed = 0
        finished = []
        for sequence, chunk, result in zip(owners, plan.chunks, results, strict=True):
            if sequence.table.rows is not chunk.tables:
                continue  # it gave up its blocks while the step ran
            if result.failure:
                outputs[sequence.client].append(self._fail(sequence, result.failure))
                continue
            if sequence.reported and chunk.samples:
                output = sequence.extend(result)
                if sequence.streams:
                    if now - sequence.last_output_at > (sequence.allowed_gap or default_gap):
                        missed += 1
                    else:
                        met += 1
                    sequence.last_output_at = now
            elif sequence.take_prompt_chunk(chunk, result):
                self._count_first_token(sequence, now)
                output = sequence.first_output(result, now)
            else:
                continue
            if chunk.lookahead:
                guessed += result.guessed
                sequence.num_computed += len(output.new_token_ids) - 1  # true guesses count too
            made += len(output.new_token_ids)
            outputs[sequence.client].append(output)
            if output.finish_reason:
                finished.append(sequence)
        self.kv_cache.end_step(owners, plan.chunks)
        self.store.committed(owners, plan.chunks)
        for sequence in finished:
            self._end(sequence)
        self._totals.num_generation_tokens += made
        self._totals.tbt_deadlines_met += met
        self._totals.tbt_deadlines_missed += missed
        self._timekeeper.ended(plan, guessed, now)
        return outputs

    def _ready(self) -> tuple[list[Sequence], list[Sequence]]:
        """The running sequences that have room for a step: the decodes, and the prefills."""
        active, started, block_size = [], [], self.kv_cache.block_size
        for each in self._running:  # preemption shortens the list from its end
            if not each.is_decoding:
                if each.num_unread and self._make_room(each, each.num_tokens):
                    started.append(each)
            # The token in flight may be its last. Only a token that opens a block can lack room.
            elif each.num_computed + 1 < each.max_len and (
                each.num_computed % block_size or self._make_room(each, each.num_computed + 1)
            ):
                active.append(each)
        return active, started

    def _forecast(self, active: list[Sequence], full_chunk: int) -> Forecast:
        return Forecast(
            model=self.step_times.model,
            margin=self.step_times.margin,
            decode_step=self._timekeeper.decode_step(active),
            default_gap=self._timekeeper.default_gap,
            full_chunk=full_chunk,
            num_decoding=len(active),
            pool_usage=self.kv_cache.usage,
            free_tokens=self.kv_cache.pool.num_free * self.kv_cache.block_size,
            footprint=self.kv_cache.footprint.prompt,
        )

    def _read_prompts(
        self,
        step: Step,
        budget: int,
        started: list[Sequence],
        seats: int,
        now: float,
        forecast: Forecast,
    ) -> None:
        self._waiting.refresh(REFRESHED_IN_A_STEP, self._num_cached)
        front = self._waiting.front_among(started)
        line = self._policy.line_up(now, started, self._waiting, seats, forecast)
        for each in line:
            is_new = each in self._waiting
            if budget <= 0 or not step.reach(each, budget):
                break
            if not is_new:
                each.num_computed = self.kv_cache.catch_up(
                    each.table, each.token_ids, each.num_computed, each.max_cached
                )
            elif self.kv_cache.should_wait(each.table, each.token_ids, each.max_cached):
                continue
            else:
                readiness = self._admit(each, budget, now) if seats else Readiness.NO_ROOM
                # One that is loading keeps its seat. None goes past one that does not fit, or small
                # ones could overtake it for ever.
                seats = 0 if readiness is Readiness.NO_ROOM else seats - 1
                if readiness is not Readiness.READY:
                    continue
            count = step.read(each, step.reach(each, budget))
            budget -= count
            if each is front:
                front.read_in_front += count
            else:
                front.overtaken_by += count
        if self._policy.requeues_deferred:
            self._waiting.move_to_front([each for each in line if each in self._waiting])

    def _admit(self, sequence: Sequence, budget: int, now: float) -> Readiness:
        """Start it, if it is ready."""
        if (self._whole_prompts and sequence.num_tokens > budget) or not self._has_slot(sequence):
            return Readiness.NO_ROOM
        if (readiness := self.store.prepare(sequence)) is not Readiness.READY:
            return readiness
        cached = self.kv_cache.claim(sequence.table, sequence.token_ids, sequence.max_cached)
        if cached is None:
            return Readiness.NO_ROOM
        self._waiting.remove(sequence)
        self._running.add(sequence)
        sequence.num_computed = cached
        if sequence.report is None:
            hits, queued = min(cached, sequence.num_prompt_tokens), now - sequence.arrived_at
            sequence.start(PrefillReport(hits, queued, sequence.prompt_logprobs))
            self._totals.prefix_cache_queries += sequence.num_tokens
            self._totals.prefix_cache_hits += cached
        self.store.admitted(sequence)
        return Readiness.READY

    def _has_slot(self, sequence: Sequence) -> bool:
        """Whether its adapter can join those that are running."""
        if sequence.adapter is None:
            return True
        return len({*self._running.adapters, sequence.adapter}) <= self._max_loras

    def _num_cached(self, sequence: Sequence) -> int:
        in_pool = self.kv_cache.estimate(
            sequence.table, sequence.token_ids, sequence.max_cached, sequence.num_computed
        )
        return max(in_pool, self.store.expected(sequence))

    def _make_room(self, sequence: Sequence, end: int) -> bool:
        """Preempt the least important until its next chunk towards `end` fits, or return False."""
        while not self.kv_cache.grow(sequence.table, sequence.num_computed, end):
            if self.store.give_way():
                continue
            running = sequence.awaits_token if sequence.is_decoding else self._in_flight
            if self._running.last is sequence and running:
                return False  # going now, it would lose that step's work each time it came back
            self._totals.num_preemptions += 1
            if self._preempt_last() is sequence:
                return False
        return True

    def _preempt_last(self) -> Sequence:
        self._running.remove(victim := self._running.last)
        self.kv_cache.release(victim.table)
        self.store.released(victim)
        victim.is_decoding, victim.num_computed = False, self._num_cached(victim)
        self._waiting.move_to_front([victim])
        return victim

    def _count_first_token(self, sequence: Sequence, now: float) -> None:
        if now > sequence.first_token_due:
            self._totals.ttft_deadlines_missed += 1
        elif sequence.first_token_due < math.inf:
            self._totals.ttft_deadlines_met += 1

    def _fail(self, sequence: Sequence, failure: Failure) -> EngineCoreOutput:
        output = EngineCoreOutput(sequence.handle, sequence.num_made, [], None, "error")
        output.failure, output.prefill = failure, None if sequence.reported else sequence.report
        if broken := failure.kind == "failed":
            self._encoder_cache.drop(each.digest for each in sequence.request.mm_features)
        self._end(sequence, spoiled=broken)
        return output

    def _end(self, sequence: Sequence, *, spoiled: bool = False) -> None:
        if sequence in self._waiting:
            self._waiting.remove(sequence)
        else:
            self._running.remove(sequence)
        self.kv_cache.release(sequence.table, spoiled=spoiled)
        self.store.released(sequence, spoiled=spoiled)
        if sequence.request.mm_features:
            self._encoder_cache.abandon(sequence.key)
        del self.sequences[sequence.key]
        if sequence is self._newest:
            self._newest = None
