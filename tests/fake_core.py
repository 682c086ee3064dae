"""A real core around a runner with no model. `python -m tests.fake_core ADDRESS [JSON]` runs it.

The runner writes tokens into a `FakeCache`, and derives the next token from a hash of what it
reads back from there. Any wrong sharing or early free changes the output.

Special tokens in a prompt direct it:
    <|say|>text<|say|>   answer with that text and then EOS
    <|pause|>            every step of this request takes `pause_seconds`
    <|hang|>             its step never returns
    <|fail|>             it fails, as with NaN logits, or if it has a grammar, as that might
    <|hang|><|fail|>     its step kills the core
"""

import json
import os
import sys
import threading
import time
import uuid
import zlib
from array import array
from pathlib import Path
from types import SimpleNamespace

from msgspec.structs import replace

from engine_core.core.engine import EngineCore
from engine_core.core.loop import run_core
from engine_core.kv_cache.layout import DENSE, Footprint
from engine_core.models.text_files import read_model_files
from engine_core.proto.config import make_config, resolve_defaults
from engine_core.proto.limits import MAX_N
from engine_core.proto.messages import CoreInfo, Failure, TokenLogprobs
from engine_core.proto.model_files import read_json
from engine_core.proto.multimodal import image_token_id
from engine_core.scheduling.encoder_cache import ImageTerms
from engine_core.scheduling.plan import ChunkResult
from engine_core.scheduling.scheduler import Scheduler
from tests.fake_cache import FakeCache
from tests.tiny_tokenizers import EOS, FAIL, HANG, PAUSE, SAY, SPECIALS, tokenizer_files

VOCAB_SIZE = 512


class FakeRunner:
    def __init__(self, block_size, pause_seconds=0.01, groups=DENSE):
        self.pause_seconds = pause_seconds
        self.cache = FakeCache(groups, block_size)
        self.steps = []  # in flight
        self.picked = {}
        self.encoded = {}  # how many slices each image has had
        self.images = ImageTerms()
        self.would_guess = lambda: True  # asked for each step
        self.would_wait = lambda: False  # for the result of a step with guesses
        self.num_computed = self.num_encoded = self.num_carried = self.num_accepted = 0

    def prepare(self, key, request):
        return None

    def forget(self, key):
        pass

    def submit(self, plan):
        """Like a device, it runs everything in the order given, and feeds itself its last picks."""
        assert all(step.overlaps for step in self.steps)
        self._encode(plan)
        states, ends = [], []
        for chunk in plan.chunks:
            self.num_computed += chunk.end - chunk.start
            values = self._inputs(chunk)
            states.append(self.cache.run(chunk, chunk.start, values))
            ends.append(chunk.start + len(values))
        self.cache.check(plan.chunks)
        digests = [  # now, since the tables may change once the next step is planned
            {at + 1: self.cache.digest(chunk, at + 1, own) for at in (*chunk.scored, end - 1)}
            for chunk, own, end in zip(plan.chunks, states, ends, strict=True)
        ]
        step = SimpleNamespace(chunks=plan.chunks, digests=digests, results=None)
        step.guesses, step.overlaps = self.would_guess(), False
        self.steps.append(step)

    def can_overlap(self):
        [step] = self.steps
        self._sample(step)
        guessed = step.guesses and any(chunk.lookahead for chunk in step.chunks)
        step.overlaps = not (guessed and self.would_wait())
        return step.overlaps

    def result(self):
        step = self.steps.pop(0)
        prompts = [chunk.request.prompt_token_ids for chunk in step.chunks]
        if any(HANG in prompt and FAIL in prompt for prompt in prompts):
            os._exit(70)
        if any(HANG in prompt for prompt in prompts):
            threading.Event().wait()
        if any(PAUSE in prompt for prompt in prompts):
            time.sleep(self.pause_seconds)
        self._sample(step)
        return step.results

    def _sample(self, step):
        if step.results is None:
            step.results = [
                self._answer(chunk, digests, step.guesses)
                for chunk, digests in zip(step.chunks, step.digests, strict=True)
            ]
            self.picked = {
                chunk.key: result for chunk, result in zip(step.chunks, step.results, strict=True)
            }

    def _inputs(self, chunk):
        """A decode carries all that the step in flight made, which is cut to fit its lookahead."""
        if chunk.start < len(chunk.token_ids):
            return [self._input(chunk, position) for position in range(chunk.start, chunk.end)]
        made = self.picked[chunk.key]
        del made.token_ids[1 + chunk.lookahead :], (made.logprobs or [])[1 + chunk.lookahead :]
        self.num_carried += len(made.token_ids[1:])
        return [self._adapted(token_id, chunk.request) for token_id in made.token_ids or [0]]

    def _input(self, chunk, position):
        """What stands for a token's keys and values: it depends on adapters and images too."""
        value, request = chunk.token_ids[position], chunk.request
        for feature in request.mm_features:
            if 0 <= position - feature.offset < feature.length:
                assert self.encoded[feature.digest] == len(self.images.work(feature)) - 1
                assert not self.images.whole or feature.offset + feature.length <= chunk.end
                value = zlib.crc32(feature.digest, position - feature.offset) >> 1
        return self._adapted(value, request)

    def _encode(self, plan):
        for digest in plan.evict:
            del self.encoded[digest]
        for each in plan.encode:
            work, start = self.images.work(each.feature), self.encoded.get(each.feature.digest, 0)
            assert each.cost == work[each.end] - work[start] > 0
            self.encoded[each.feature.digest] = each.end
            self.num_encoded += not start

    def _adapted(self, value, request):
        return zlib.crc32(request.adapter.digest.encode(), value) >> 1 if request.adapter else value

    def _answer(self, chunk, digests, guesses):
        request, result = chunk.request, ChunkResult([])
        params = request.sampling_params
        if chunk.scored:
            top = params.prompt_logprobs
            result.prompt_logprobs = [_scores(digests[at + 1], top) for at in chunk.scored]
        if chunk.samples and FAIL in request.prompt_token_ids:
            result.failure = Failure("failed", "It was told to fail.")
            if params.structured_outputs:
                name = "structured_outputs"
                result.failure = Failure("invalid_request", f"{name} cannot go on.", name)
        elif request.pooling_params and chunk.end == len(request.prompt_token_ids):
            result.pooled = array("f", [digests[chunk.end] % 2**20]).tobytes()
        elif chunk.samples:
            digest = digests[end := max(digests)]
            result.token_ids = [_next_token(request, end, digest)]
            if params.logprobs is not None:
                result.logprobs = [_scores(digest, params.logprobs)]
            room = chunk.end + chunk.lookahead - end
            self._run_ahead(chunk, result, end, right=guesses * digest % (room + 1))
        return result

    def _run_ahead(self, chunk, result, start, right):
        """As if `right` guesses from `start` on came true. Wrong ones soil all the other slots."""
        top = chunk.request.sampling_params.logprobs
        self.num_accepted += right
        for position in range(start, start + right):
            value = self._adapted(result.token_ids[-1], chunk.request)
            digest = self.cache.digest(
                chunk, position + 1, self.cache.run(chunk, position, [value])
            )
            result.token_ids.append(_next_token(chunk.request, position + 1, digest))
            if top is not None:
                result.logprobs.append(_scores(digest, top))
        if wrong := chunk.end + chunk.lookahead - start - right:
            self.cache.run(chunk, start + right, [-1] * wrong)


def _next_token(request, position, digest):
    prompt, params = request.prompt_token_ids, request.sampling_params
    if prompt.count(SAY) >= 2:
        opening, closing = [at for at, token in enumerate(prompt) if token == SAY][-2:]
        at = opening + 1 + position - len(prompt)
        return prompt[at] if at < closing else EOS
    noise = hash((params.seed, request.child_index)) if params.temperature else 0
    return len(SPECIALS) + (digest + noise) % (VOCAB_SIZE - len(SPECIALS))


def _scores(digest, top):
    ids = [(digest + step) % VOCAB_SIZE for step in range(top)]
    return TokenLogprobs(-30 - digest % 1000 / 1000, 99, ids, [-1.0 - rank for rank in range(top)])


def fake_scheduler(
    config, num_blocks, block_size, max_lookahead=0, groups=DENSE, overshoot=0, **terms
):
    """A chunk may pass the budget by `overshoot`, to end an image."""
    config = resolve_defaults(replace(config, num_speculative_tokens=max_lookahead), gpu=False)
    footprint = Footprint(groups, block_size, config.max_num_batched_tokens + overshoot)
    return Scheduler(
        config,
        num_pages=num_blocks,
        footprint=footprint,
        max_model_len=footprint.longest(num_blocks, config.max_model_len or 4096),
        eos_token_ids=frozenset({EOS}),
        **terms,
    )


def fake_engine(config, pause_seconds=0.01, num_blocks=8192, block_size=16, chats=True):
    """If `config.model` is a folder, its files replace the usual ones, and may offer images."""
    folder = Path(config.model)
    usual = tokenizer_files() if chats else tokenizer_files(chat_template=None)
    files = read_model_files(folder) if folder.is_dir() else usual
    info = CoreInfo(
        boot_id=uuid.uuid4().hex,
        model=config.model,
        fingerprint={"backend": "fake"},
        supported_tasks=("generate",),
        vocab_size=VOCAB_SIZE,
        eos_token_ids=(EOS,),
        max_model_len=config.max_model_len or 4096,
        max_logprobs=config.max_logprobs,
        max_num_seqs=resolve_defaults(config, gpu=False).max_num_seqs,
        block_size=block_size,
        num_blocks=num_blocks,
        enable_prefix_caching=config.enable_prefix_caching,
        max_backlog_bytes=config.max_client_backlog_bytes,
        image_token_id=image_token_id(read_json(files, "config.json")),
        max_n=MAX_N,
    )
    return EngineCore(
        info,
        fake_scheduler(config, num_blocks, block_size),
        FakeRunner(block_size, pause_seconds),
        files,
    )


if __name__ == "__main__":
    options = {"model": "fake"} | json.loads(sys.argv[2] if len(sys.argv) > 2 else "{}")
    pause = options.pop("pause_seconds", 0.01)
    num_blocks = options.pop("num_blocks", 8192)
    chats = options.pop("chats", True)
    run_core(
        make_config(**options),
        sys.argv[1],
        lambda config: fake_engine(config, pause, num_blocks, chats=chats),
        lambda address: print(f"Listening on {address}", flush=True),
    )
