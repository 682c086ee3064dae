"""Times the starts of `engine-core serve` and of llama.cpp's llama-server, and prints a table.

A server is ready once it lists its model. It is then asked for a chat's first token. Both times
count from the start of its process. A round that does not count brings the files into memory.
"""

import argparse
import contextlib
import http.client
import os
import shlex
import statistics
import sys
import time
from typing import NamedTuple

import msgspec

from engine_core.backends.host import usable_cores
from engine_core.proto.errors import EngineError
from engine_core.tools.bench.target import BenchError
from scripts.harness import COMMAND, SMOLLM2_360M, new_parser, positive
from scripts.peers.comparison import OURS
from scripts.peers.servers import HOST, serving, unwind_on_signals
from scripts.rounds import alternate, median_ratio

PEER = "llama.cpp"
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


class Start(NamedTuple):
    """In seconds."""

    ready: float
    first_token: float


def time_start(command: list[str]) -> Start:
    started = time.perf_counter()
    with serving(command) as port:
        ready = time.perf_counter() - started
        with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=60)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/chat/completions", msgspec.json.encode(CHAT), headers)
            response = connection.getresponse()
            body = response.read()
        if response.status != 200:
            raise BenchError(f"The first chat got status {response.status}: {body[:200]!r}.")
        return Start(ready, time.perf_counter() - started)


def race(args: argparse.Namespace) -> dict[str, list[Start]]:
    commands = {
        OURS: [COMMAND, "serve", "--model", args.model],
        PEER: [args.llama_server, "-m", args.gguf, "--offline", *args.llama_flags],
    }

    def measure(side: str, _: int) -> Start:
        return time_start([*commands[side], "--threads", str(args.threads)])

    alternate(commands, 1, measure)
    return alternate(commands, args.rounds, measure)


def to_markdown(starts: dict[str, list[Start]]) -> str:
    lines = [f"| Seconds until | {OURS} | {PEER} | Ratio | Its range |", "|---|--:|--:|--:|--:|"]
    for index, title in enumerate(("Ready", "The first token")):
        ours, theirs = ([start[index] for start in starts[side]] for side in (OURS, PEER))
        ratio, ratios = median_ratio(ours, theirs)
        medians = f"{statistics.median(ours):.2f} | {statistics.median(theirs):.2f}"
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        lines.append(f"| {title} | {medians} | {ratio:.2f} | {spread} |")
    return "\n".join(lines)


def main() -> None:
    parser = new_parser(__doc__, SMOLLM2_360M)
    add = parser.add_argument
    add("--gguf", required=True, type=os.path.expanduser, help="the same model, for llama.cpp")
    add("--llama-server", default="llama-server", type=os.path.expanduser, metavar="PATH")
    add("--llama-flags", default="", type=shlex.split, help="(default: none)")
    add("--rounds", type=positive, default=5, help="(default: %(default)s)")
    add("--threads", type=positive, default=usable_cores(), help="for both (default: %(default)s)")
    args = parser.parse_args()
    unwind_on_signals()
    try:
        print(to_markdown(race(args)))
    except (EngineError, OSError) as error:
        sys.exit(f"startup: {error}")


if __name__ == "__main__":
    main()
