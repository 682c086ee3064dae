"""One step while it is being planned: its chunks, and what is left of its tokens and its time.

Keys and values are published when they are planned, not when they are computed, so that requests
that arrive together share a prefix. That is sound because a planned chunk always runs, in order.
"""

import math

from engine_core.kv_cache.manager import KVCacheManager
from engine_core.proto.multimodal import MultiModalFeature
from engine_core.scheduling.encoder_cache import EncoderCache
from engine_core.scheduling.plan import MAX_SPECULATING, Chunk, Encode, Plan
from engine_core.scheduling.sequence import Sequence
from engine_core.scheduling.step_time import StepLoad, StepTimeModel, load_of


class Step:
    def __init__(
        self,
        kv_cache: KVCacheManager,
        encoder_cache: EncoderCache,
        model: StepTimeModel,
        *,
        now: float,
        seconds: float,
        tokens: int,
        encoder_tokens: float,
    ) -> None:
        self.tokens = tokens
        self._seconds = seconds - model.fixed
        self._encoder_tokens = encoder_tokens
        self._kv_cache, self._encoder_cache, self._model = kv_cache, encoder_cache, model
        self._now = now
        self._decoded_context = 0
        self._decodes: list[Sequence] = []
        self._prompts: list[Sequence] = []
        self._decode_chunks: list[Chunk] = []
        self._prefill_chunks: list[Chunk] = []
        self._encodes: list[Encode] = []
        self.encoded = 0.0  # their cost

    def decode(self, sequences: list[Sequence]) -> None:
        """Give each its next token, whatever that costs."""
        add, block_size, now = self._decode_chunks.append, self._kv_cache.block_size, self._now
        context = 0
        for each in sequences:  # a few hundred of them, so this loop is kept lean
            start, table, known = each.num_computed, each.table, each.token_ids
            end = each.num_computed = start + 1
            each.last_token_at = now
            context += end
            if end // block_size > table.num_published:
                self._kv_cache.publish(table, known, min(end, len(known)))
            add(Chunk(each.key, each.request, known, table.rows, start, end, True))
        self.tokens -= len(sequences)
        self._seconds -= self._model.decoding(len(sequences), context)
        self._decoded_context += context
        self._decodes += sequences

    def decode_while_room(self, sequences: list[Sequence]) -> None:
        count, seconds = 0, self._seconds
        for each in sequences[: self.tokens]:
            seconds -= self._model.decoding(1, each.num_computed + 1)
            if seconds < 0 and (count or self._decodes or self._reads):
                break
            count += 1
        self.decode(sequences[:count])

    def reach(self, sequence: Sequence, most: int) -> int:
        """How many of a prompt's tokens there is time for. A step's first prompt gets one."""
        start, model = sequence.num_computed, self._model_for(sequence)
        end = model.reach(start, min(sequence.num_tokens, start + most), self._seconds)
        return max(end - start, 0 if self._reads else 1)

    def read(self, sequence: Sequence, count: int) -> int:
        """Read that much of a prompt, or as far as an image that is still being encoded. Return
        the tokens read, plus the cost of what was encoded."""
        table, known, start = sequence.table, sequence.token_ids, sequence.num_computed
        before = self.encoded
        end = self._see_images(sequence, start, start + count)
        encoded = math.ceil(self.encoded - before)
        if end == start:
            return encoded
        self.tokens = max(self.tokens - (end - start), 0)
        self._seconds -= self._model_for(sequence).reading(start, end)
        self._kv_cache.publish(table, known, end)
        samples = end == len(known) < sequence.max_len
        sequence.num_computed, sequence.is_decoding = end, samples
        sequence.last_token_at = self._now
        chunk = Chunk(sequence.key, sequence.request, known, table.rows, start, end, samples)
        if unscored := sequence.unscored:
            chunk.scored = range(max(unscored.start, start), min(unscored.stop, end))
        self._prompts.append(sequence)
        self._prefill_chunks.append(chunk)
        return end - start + encoded

    def grant_lookahead(self, most: int, *, overlaps: bool) -> None:
        """As far as the step and the pool allow. Nobody is preempted for a guess.

        A step that overlaps another needs room for that one's guesses too, and leaves half of the
        pool's room to the step that will overlap it.
        """
        share = self._guess_share(2 * most if overlaps else most)
        if share and overlaps:
            share = self._kv_cache.guess_room(2 * share, len(self._decodes)) // 2
        if not share:
            return
        for sequence, chunk in zip(self._decodes, self._decode_chunks, strict=True):
            wanted = min(share, sequence.max_len - chunk.end - 1)
            if self._kv_cache.grow(sequence.table, chunk.start, chunk.end + wanted):
                chunk.lookahead = wanted

    def load(self) -> StepLoad:
        count, context = len(self._decodes), self._decoded_context
        tokens, samples, pairs, keys = load_of(self._prefill_chunks)
        return StepLoad(tokens + count, samples + count, pairs + context, keys + context)

    def sequences(self) -> list[Sequence]:
        """The owner of each of the plan's chunks."""
        return self._decodes + self._prompts

    def plan(self) -> Plan:
        chunks = self._decode_chunks + self._prefill_chunks
        evict = self._encoder_cache.close_step() if chunks or self._encodes else []
        return Plan(chunks, self._encodes, evict, len(self._decodes))

    @property
    def _reads(self) -> bool:
        """Whether some prompt gets on in this step."""
        return bool(self._prefill_chunks or self._encodes)

    def _guess_share(self, most: int) -> int:
        """Each decode's share of what is left of the step."""
        sharers = len(self._decodes) + len(self._prefill_chunks)
        if not self._decodes or sharers > MAX_SPECULATING:
            return 0
        share = min(most, self.tokens // sharers)
        round_seconds = self._model.decoding(len(self._decodes), self._decoded_context)
        if share and share * round_seconds > self._seconds:
            share = int(self._seconds / round_seconds) if self._seconds > 0 else 0
        return share

    def _model_for(self, prompt: Sequence) -> StepTimeModel:
        return self._model.scoring() if prompt.unscored else self._model

    def _see_images(self, sequence: Sequence, start: int, end: int) -> int:
        """Have the images between `start` and `end` encoded, and return where the chunk ends."""
        cache, model = self._encoder_cache, self._model_for(sequence)
        for feature in sequence.request.mm_features:
            first, after = max(start, feature.offset), feature.offset + feature.length
            if first >= end:
                break
            if after <= start:
                continue
            must_read = first == start and not self._reads
            if feature not in cache:
                self._encode(sequence, feature, self._seconds - model.reading(start, first))
                if feature not in cache:
                    return first
                # Some of it is read at once, or a small cache could lose it again and again.
                end, must_read = max(model.reach(start, end, self._seconds), first + 1), True
            if cache.terms.whole and end < after:
                if not must_read:
                    return first
                end = after
            cache.need(feature)
        return end

    def _encode(self, sequence: Sequence, feature: MultiModalFeature, seconds: float) -> None:
        """As many slices as there is room for. A step's first prompt gets one."""
        cost, each = self._encoder_tokens - self.encoded, self._model.encoding(1)
        cost = min(cost, seconds / each) if each else cost
        if encode := self._encoder_cache.advance(feature, sequence.key, cost, not self._reads):
            self._encodes.append(encode)
            self.encoded += encode.cost
            self._seconds -= self._model.encoding(encode.cost)
