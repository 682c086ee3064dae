"""What offering 20 tools costs a reply that calls none of them.

    python -m scripts.bench.tools [--model X] [--rounds N] [the core's flags]

The side `tools` is a chat request with the tools. The side `plain` is a completion of the very same
prompt tokens. Both are greedy and must write the same tokens. Every prompt is in the prefix cache
before it is timed, so no figure holds a prefill.
"""

import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import aiohttp

from scripts.bench.agent_tools import agent_tools
from scripts.harness import COMMAND, SMOLLM2_135M, new_parser, positive
from scripts.rounds import alternate, median_ratio

MAX_SLOWDOWN_PERCENT = 3
MAX_ADDED_MS = 50
NUM_NEW_TOOL_SETS = 3  # each needs a whole prefill

SIDES = ("tools", "plain")
TOPICS = (
    *("a hash table", "a compiler", "garbage collection", "a database index"),
    *("virtual memory", "a web server", "public-key encryption", "version control"),
    *("a file system", "binary search", "a neural network", "a load balancer"),
    *("data compression", "a regular expression", "a message queue", "unit testing"),
)

Body = dict[str, Any]


class Question(NamedTuple):
    chat: Body
    token_ids: list[int]


class Reply(NamedTuple):
    token_ids: list[int]
    times: list[float]  # at which each token arrived
    sent_at: float


class Bench:
    """Prompts are tokenized by a second server, so that the timed one has seen nothing of a new
    tool set before its request."""

    def __init__(self, url: str, tokenizer_url: str) -> None:
        self._url, self._tokenizer_url = url, tokenizer_url

    def cached_questions(self, variant: int, count: int) -> list[Question]:
        questions = [asyncio.run(self._question(variant, topic)) for topic in TOPICS[:count]]
        self.ask("plain", questions, 1)
        return questions

    def compare(
        self, questions: list[Question], length: int, rounds: int
    ) -> dict[str, list[list[Reply]]]:
        """Each side's replies in each round."""
        results = alternate(SIDES, rounds, lambda side, _: self.ask(side, questions, length))
        every = [replies for side in SIDES for replies in results[side]]
        if len({str([reply.token_ids for reply in replies]) for replies in every}) > 1:
            sys.exit("The two sides wrote different tokens, so their times cannot be compared.")
        return results

    def ask(self, side: str, questions: list[Question], length: int) -> list[Reply]:
        async def ask_all() -> list[Reply]:
            async with aiohttp.ClientSession(self._url) as session:
                return await asyncio.gather(*(_ask(session, side, q, length) for q in questions))

        return asyncio.run(ask_all())

    async def _question(self, variant: int, topic: str) -> Question:
        text = f"Without using any tool, explain in three paragraphs how {topic} works."
        chat = {"messages": [{"role": "user", "content": text}], "tools": agent_tools(variant)}
        async with aiohttp.ClientSession(self._tokenizer_url) as session:
            response = await _post(session, "/tokenize", chat)
            return Question(chat, (await response.json())["tokens"])


async def _post(session: aiohttp.ClientSession, path: str, body: Body) -> aiohttp.ClientResponse:
    response = await session.post(path, json=body, read_bufsize=2**20)
    if response.status != 200:
        sys.exit(f"{path} answered {response.status}: {await response.text()}")
    return response


async def _ask(session: aiohttp.ClientSession, side: str, question: Question, length: int) -> Reply:
    body: Body
    if side == "tools":
        path, body = "/v1/chat/completions", question.chat | {"tool_choice": "auto"}
    else:
        path, body = "/v1/completions", {"prompt": question.token_ids}
    sampling = {"temperature": 0, "seed": 0, "min_tokens": length, "max_tokens": length}
    reply = Reply([], [], time.perf_counter())
    options = {"stream": True, "return_token_ids": True}
    async for line in (await _post(session, path, body | sampling | options)).content:
        now = time.perf_counter()
        event = json.loads(line.removeprefix(b"data: ")) if line.startswith(b"data: {") else {}
        if "error" in event:
            sys.exit(f"{path} failed: {event['error']['message']}")
        if event.get("prompt_token_ids") not in (None, question.token_ids):
            sys.exit("The chat's prompt is not the one that /tokenize gave.")
        for choice in event.get("choices") or ():
            if choice.get("delta", {}).get("tool_calls"):
                sys.exit("The model called a tool, so its reply is not free text. Try another.")
            token_ids = choice.get("token_ids") or []
            reply.token_ids.extend(token_ids)
            reply.times.extend([now] * len(token_ids))
    if len(reply.token_ids) != length:
        sys.exit(f"{path} was asked for {length} tokens, and gave {len(reply.token_ids)}.")
    return reply


def decode_rate(replies: list[Reply]) -> float:
    """Tokens a second, from when the last stream begins until the first one ends."""
    start, end = max(each.times[0] for each in replies), min(each.times[-1] for each in replies)
    if end <= start:
        sys.exit("One stream ended before another began, so they never decoded together.")
    return sum(start < at <= end for each in replies for at in each.times) / (end - start)


def decode(bench: Bench, questions: list[Question], length: int, rounds: int) -> Body:
    results = bench.compare(questions, length, rounds)
    rates = {side: list(map(decode_rate, results[side])) for side in SIDES}
    ratio, ratios = median_ratio(rates["tools"], rates["plain"])
    return {
        **{f"{side}_tok_s": round(statistics.median(rates[side]), 1) for side in SIDES},
        "ratio": round(ratio, 3),
        "ratios": [round(each, 3) for each in ratios],
        "met": 100 * (1 - ratio) < MAX_SLOWDOWN_PERCENT,
    }


def first_token(bench: Bench, questions: list[Question], rounds: int) -> Body:
    """Each question is asked alone, `rounds` times on each side."""
    waits: dict[str, list[float]] = {side: [] for side in SIDES}
    for question in questions:
        for side, results in bench.compare([question], 1, rounds).items():
            waits[side] += [1000 * (reply.times[0] - reply.sent_at) for [reply] in results]
    added = [tools - plain for tools, plain in zip(*waits.values(), strict=True)]
    return {
        **{f"{side}_ms": round(statistics.median(waits[side]), 1) for side in SIDES},
        "added_ms": round(statistics.median(added), 1),
        "worst_added_ms": round(max(added), 1),
        "met": statistics.median(added) < MAX_ADDED_MS,
    }


@contextlib.contextmanager
def running(*words: str) -> Iterator[str]:
    """Run `engine-core`, and yield the address with which its first line ends."""
    with subprocess.Popen([COMMAND, *words], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if not (line := process.stdout.readline()):
                sys.exit(f"`engine-core {' '.join(words)}` did not start.")
            yield line.split()[-1]
        finally:
            process.terminate()


def measure(bench: Bench, rounds: int) -> Iterator[tuple[str, Body]]:
    first = bench.cached_questions(0, 1)
    size = {"prompt_tokens": len(first[0].token_ids)}
    yield "first_token_first_request", size | first_token(bench, first, 1)
    yield "first_token_known_tools", first_token(bench, first, 4 * rounds)
    yield "decode_1_stream", decode(bench, first, 64, 2 * rounds)
    yield "decode_16_streams", decode(bench, bench.cached_questions(0, 16), 32, rounds)
    new = [bench.cached_questions(1 + variant, 1)[0] for variant in range(NUM_NEW_TOOL_SETS)]
    yield "first_token_new_tools", first_token(bench, new, 1)


def main() -> None:
    parser = new_parser(__doc__, SMOLLM2_135M)
    parser.add_argument("--rounds", type=positive, default=5, help="(default: %(default)s)")
    args, core_flags = parser.parse_known_args()
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        running("--model", args.model, "--address", f"ipc://{folder}/core", *core_flags) as core,
        running("serve", "--port", "0", "--connect", core) as url,
        running("serve", "--port", "0", "--connect", core) as tokenizer_url,
    ):
        for part, figures in measure(Bench(url, tokenizer_url), args.rounds):
            print(json.dumps({"part": part} | figures), flush=True)


if __name__ == "__main__":
    main()
