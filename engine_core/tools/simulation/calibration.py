"""Measures a running core's speed and sizes, as a `CoreProfile`.

An idle core has timed only its warm-up. So this first gives it steps of many shapes, in rounds that
double in size for as long as the time allows, and then asks what they took.
"""

import random
import time
from itertools import count

import msgspec

from engine_core.client.core_client import CoreClient
from engine_core.kv_cache.layout import DENSE, CacheGroup
from engine_core.proto import wire
from engine_core.proto.messages import CoreInfo, EngineCoreRequest
from engine_core.proto.sampling_params import RequestOutputKind, SamplingParams
from engine_core.tools.bench.prompts import ordinary_ids
from engine_core.tools.simulation.fitting import fit_costs
from engine_core.tools.simulation.profile import MAX_CONTEXT, CoreProfile
from engine_core.tools.simulation.traffic import Shape

FIRST_PROMPT, LAST_PROMPT, SHORT_PROMPT = 128, 32_768, 16
LONGEST_OUTPUT = 48
PROMPT_TOKENS_A_STREAM = 32

GROWTH = 2.2
"""About how much longer a round takes when it doubles."""


def measure_profile(client: CoreClient, seconds: float) -> CoreProfile:
    """The first round always runs, even if it takes longer than `seconds`."""
    info, handles = client.info, count()
    stop, longest = time.monotonic() + seconds, FIRST_PROMPT
    while True:
        started = time.monotonic()
        _run(client, {next(handles): shape for shape in _round(info, longest)})
        now = time.monotonic()
        if now + GROWTH * (now - started) < stop:
            longest = min(2 * longest, LAST_PROMPT)
        elif now + (now - started) > stop:
            break
    reply = client.ask("get_step_time_model")
    sizes = {
        "max_num_seqs": info.max_num_seqs,
        "max_num_batched_tokens": info.max_num_batched_tokens,
        "max_model_len": min(info.max_model_len, MAX_CONTEXT),
        "kv_cache_tokens": info.num_blocks * info.block_size,
        "block_size": info.block_size,
        "enable_prefix_caching": info.enable_prefix_caching,
    }
    groups = [CacheGroup(*each) for each in reply.get("cache_groups", DENSE)]
    for kind in ("full", "window", "state"):
        sizes[f"{kind}_pages"] = sum(group.pages for group in groups if group.kind == kind)
    if window := max(group.window for group in groups):
        sizes["sliding_window"] = window
    return msgspec.convert(sizes | fit_costs(reply["steps"]), CoreProfile)


def _round(info: CoreInfo, longest: int) -> list[Shape]:
    """Two long prompts and many short ones. Their answers end one by one, the long ones' in the
    middle, so that the size of a batch and its context do not rise and fall together."""
    output = min(LONGEST_OUTPUT, info.max_model_len // 2)
    longest = min(longest, info.max_model_len - output)
    long = [Shape(longest, -(-2 * output // 3)), Shape(-(-longest // 4), -(-output // 3))]
    streams = min(info.max_num_seqs, max(1, longest // PROMPT_TOKENS_A_STREAM))
    # Most end early, so that each power of two of the batch's size gets about as many steps.
    lengths = (output / (1 + index) ** 0.6 for index in range(streams))
    return long + [Shape(min(SHORT_PROMPT, longest), max(1, int(each))) for each in lengths]


def _run(client: CoreClient, shapes: dict[int, Shape]) -> None:
    token_ids = ordinary_ids(client.info.vocab_size) or [0]
    for handle, shape in shapes.items():
        params = SamplingParams(
            temperature=100,  # text that never repeats gives speculation nothing to guess
            seed=handle,
            max_tokens=shape.output_len,
            ignore_eos=True,
            output_kind=RequestOutputKind.DELTA,
        )
        prompt = random.choices(token_ids, k=shape.prompt_len)
        client.add(handle, EngineCoreRequest("calibration", prompt, params))
    unfinished = len(shapes)
    while unfinished:
        for _, message in client.poll(block=True):
            for output in message.outputs:
                if output.failure:
                    raise wire.to_error(output.failure)
                unfinished -= output.finish_reason is not None
