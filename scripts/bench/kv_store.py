"""What a block store gives after a restart and after a kill, and what saving to it costs.

    python -m scripts.bench.kv_store [--model X] [--tokens N] [--rounds N] [--folder DIR]

It runs one prompt three times: on two cores without a store, on two cores with an empty one, and on
a new core with that store. Where there are two, the one that streams is killed in mid-answer. Then
a core that saves and one that does not take turns at new prompts. Every core may use all threads.
"""

import asyncio
import contextlib
import json
import logging
import os
import random
import signal
import tempfile
import time
from itertools import pairwise
from typing import Any, NamedTuple

from engine_core import LLM, AsyncLLM, RequestOutputKind
from engine_core.backends.host import usable_cores
from engine_core.client.core_client import CoreClient
from engine_core.proto.config import make_pool_config
from scripts.harness import SMOLLM2_135M, greedy, new_parser, positive, random_prompt
from scripts.rounds import alternate, median_ratio

ANSWER_TOKENS, KILLED_AFTER = 48, 24
ROUND_PROMPT_TOKENS, ROUND_ANSWER_TOKENS = 256, 4
"""Reading a prompt fills blocks fastest, so that is where saving costs most."""


class Stream(NamedTuple):
    first_token: float  # in seconds
    longest_pause: float
    cached_tokens: int
    bits: object


async def stream(model: str, prompt: list[int], cores: int, store: str | None) -> Stream:
    params = greedy(ANSWER_TOKENS).clone(logprobs=1, output_kind=RequestOutputKind.CUMULATIVE)
    options: dict[str, Any] = {"threads": usable_cores(), "kv_store": store}
    async with AsyncLLM(model, data_parallel_size=cores, **options) as llm:
        victim = (await llm.get_cores())[0].pid if cores > 1 else None
        times = [time.perf_counter()]
        async for output in llm.generate(prompt, params, data_parallel_rank=0):
            times.append(time.perf_counter())
            if victim and len(output.outputs[0].token_ids) >= KILLED_AFTER:
                os.kill(victim, signal.SIGKILL)
                victim = None
    first, *pauses = (later - earlier for earlier, later in pairwise(times))
    [answer] = output.outputs
    bits = answer.token_ids, answer.logprobs
    return Stream(first, max(pauses), output.num_cached_tokens, bits)


def saving(model: str, store: str, rounds: int) -> dict[str, Any]:
    """A round's time runs until its blocks are in the store."""
    with contextlib.ExitStack() as stack:
        llms = {each: stack.enter_context(LLM(model, kv_store=each)) for each in (store, None)}
        clients = {}
        for side, llm in llms.items():
            client = CoreClient.connect([llm.get_cores()[0].address], None, make_pool_config())
            clients[side] = stack.enter_context(contextlib.closing(client))
        prompts = [random_prompt(ROUND_PROMPT_TOKENS) for _ in range(rounds + 1)]

        def measure(side: str | None, number: int) -> float:
            started = time.perf_counter()
            llms[side].generate(prompts[number], greedy(ROUND_ANSWER_TOKENS), use_tqdm=False)
            clients[side].ask("flush_kv_store")
            return time.perf_counter() - started

        times = alternate(llms, rounds + 1, measure)
        saved = clients[store].ask("get_stats")["kv_store_saved_bytes"]
    ratio, ratios = median_ratio(times[None][1:], times[store][1:])  # the first round warms up
    return {
        "throughput_lost": round(1 - ratio, 4),
        "by_round": [round(1 - each, 3) for each in ratios],
        "saved_megabytes": round(saved / 1e6),
    }


def report(part: str, **figures: Any) -> None:
    print(json.dumps({"part": part} | figures), flush=True)


def main() -> None:
    parser = new_parser(__doc__, SMOLLM2_135M)
    parser.add_argument("--tokens", type=positive, default=4000, help="(default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=12, help="(default: %(default)s)")
    parser.add_argument("--folder", help="where the store is made (default: the temporary folder)")
    args = parser.parse_args()
    logging.getLogger("engine_core").setLevel(logging.ERROR)
    random.seed(0)
    prompt = random_prompt(args.tokens)
    with tempfile.TemporaryDirectory(dir=args.folder) as store:
        plain, stored, restarted = (
            asyncio.run(stream(args.model, prompt, cores, where))
            for cores, where in ((2, None), (2, store), (1, store))
        )
        report(
            "restart",
            cold_s=round(plain.first_token, 2),
            cold_while_saving_s=round(stored.first_token, 2),
            restarted_s=round(restarted.first_token, 3),
            times_sooner=round(plain.first_token / restarted.first_token, 1),
            cached_tokens=restarted.cached_tokens,
            same_bits=restarted.bits == plain.bits,
        )
        report(
            "kill",
            pause_without_store_s=round(plain.longest_pause, 2),
            pause_with_store_s=round(stored.longest_pause, 3),
            times_shorter=round(plain.longest_pause / stored.longest_pause, 1),
            same_bits=stored.bits == plain.bits,
        )
        report("saving", **saving(args.model, store, args.rounds))


if __name__ == "__main__":
    main()
