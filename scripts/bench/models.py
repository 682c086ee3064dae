"""Several models on one server, against the same models on servers of their own.

    python -m scripts.bench.models [alone] [both] [embedding] [--model X]

The shared server has that model, SmolLM2-135M and an embedder. The separate servers run at the same
time, and each takes all of the processors, as it does by default. Speculation is off.
"""

import contextlib
import json
import statistics
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from scripts.harness import COMMAND, SMOLLM2_135M, SMOLLM2_360M, choose_parts, random_prompt
from scripts.rounds import alternate, median_ratio, seconds

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SIDES = "shared", "separate"
ROUNDS = 7
BUSY_SECONDS = 1.5

Figures = dict[str, dict[str, float]]


class Served(NamedTuple):
    model: str
    url: str

    def post(self, path: str, **body: Any) -> None:
        payload = json.dumps(body | {"model": self.model}).encode()
        urllib.request.urlopen(f"{self.url}/v1/{path}", payload).read()

    def decode(self, tokens: int = 24) -> None:
        self.post("completions", prompt=random_prompt(1), max_tokens=tokens, ignore_eos=True)

    def prefill(self, tokens: int = 128) -> None:
        self.post("completions", prompt=random_prompt(tokens), max_tokens=1)

    def embed(self) -> None:
        self.post("embeddings", input="When does the library close on Saturday?")


class Side(NamedTuple):
    main: Served
    second: Served
    embedder: Served


def alone(sides: dict[str, Side]) -> Figures:
    """The speed of one busy model on the shared server, over its speed on its own."""

    def compare(work: Callable[[Served], None]) -> dict[str, float]:
        times = alternate(SIDES, 2 * ROUNDS, lambda side, _: seconds(work, sides[side].main))
        ratio, ratios = median_ratio(times["separate"], times["shared"])
        return {"ratio": ratio, "lowest": min(ratios), "highest": max(ratios)}

    return {"decode": compare(Served.decode), "prefill": compare(Served.prefill)}


def both(sides: dict[str, Side]) -> Figures:
    """Two models decode at once. Each one's speed is given as a share of its speed alone, so
    models that simply took turns would have shares that add up to 1."""

    def rate(served: Served, span: float) -> float:
        began, count = time.perf_counter(), 0
        while (took := time.perf_counter() - began) < span:
            served.decode(8)
            count += 1
        return count / took

    def shares(side: str, _: int) -> list[float]:
        models = sides[side].main, sides[side].second
        solo = [rate(each, BUSY_SECONDS / 3) for each in models]
        with ThreadPoolExecutor(2) as threads:
            rates = threads.map(rate, models, [BUSY_SECONDS] * 2)
            return [own / whole for own, whole in zip(rates, solo, strict=True)]

    return {
        side: {
            "main": statistics.median(main for main, _ in rounds),
            "second": statistics.median(second for _, second in rounds),
            "sum": statistics.median(map(sum, rounds)),
        }
        for side, rounds in alternate(SIDES, ROUNDS - 2, shares).items()
    }


def embedding(sides: dict[str, Side]) -> Figures:
    """Milliseconds for a short embedding, on an idle server and during a long prefill."""

    def latencies(embedder: Served, go_on: Callable[[], bool]) -> list[float]:
        times = []
        while go_on():
            time.sleep(0.05)
            times.append(1000 * seconds(embedder.embed))
        return times

    def measure(side: str, _: int) -> tuple[list[float], list[float]]:
        main, _second, embedder = sides[side]
        idle = latencies(embedder, iter([True] * 5 + [False]).__next__)
        (prefill := threading.Thread(target=main.prefill, args=[512])).start()
        return idle, latencies(embedder, prefill.is_alive)

    figures: Figures = {}
    for side, rounds in alternate(SIDES, 2, measure).items():
        idle, busy = ([time for each in rounds for time in each[at]] for at in (0, 1))
        figures[side] = {
            "idle": statistics.median(idle),
            "in_prefill": statistics.median(busy),
            "in_prefill_worst": max(busy),
        }
    return figures


@contextlib.contextmanager
def serving(models: list[str]) -> Iterator[dict[str, Side]]:
    with contextlib.ExitStack() as stack:
        servers = []
        for own in [models, *([model] for model in models)]:
            command = [COMMAND, "serve", "--port=0", "--num-speculative-tokens=0"]
            command += [f"--model={model}" for model in own]
            server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            servers.append(stack.enter_context(server))
            stack.callback(server.terminate)
        shared, *separate = (each.stdout.readline().split()[-1] for each in servers if each.stdout)
        yield {
            "shared": Side(*(Served(model, shared) for model in models)),
            "separate": Side(*map(Served, models, separate)),
        }


def main() -> None:
    parts, model = choose_parts(__doc__, SMOLLM2_360M, alone, both, embedding)
    with serving([model, SMOLLM2_135M, EMBEDDER]) as sides:
        for side in sides.values():
            side.main.prefill()
            side.second.decode()
            side.embedder.embed()
        for part in parts:
            figures = {
                row: {name: round(value, 3) for name, value in own.items()}
                for row, own in part(sides).items()
            }
            print(json.dumps({part.__name__: figures}), flush=True)


if __name__ == "__main__":
    main()
