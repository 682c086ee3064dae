"""One stream's speed in each weight format, as a share of the memory's bandwidth at that moment.

On a shared machine the bandwidth moves by a third within seconds. So a core of each format stays
loaded, and they take short turns with a loop that only reads. It prints a line of JSON a format.
"""

import contextlib
import json
import statistics
from functools import partial

from engine_core import LLM
from engine_core.backends.cpu.instruction_sets import runnable_instruction_sets
from engine_core.backends.host import usable_cores
from engine_core.tools.bench.workloads import WORKLOADS
from scripts.bench.machine_limits import build_loops, rates, reading
from scripts.harness import SMOLLM2_360M, greedy, new_parser, positive, random_prompt
from scripts.peers.comparison import WEIGHTS
from scripts.peers.race import read_shape
from scripts.peers.roofline import Machine, speed_limits
from scripts.rounds import alternate, median_ratio, seconds

FORMATS = ["16-bit", "default", "int8", "int4"]
READING = "reading"
DECODE = WORKLOADS["decode"]


def writing_speed(llm: LLM, length: int) -> float:
    """A first request puts the prompt in the prefix cache, but for its last token."""
    prompt = random_prompt(DECODE.requests[0].prompt_len + 1)
    llm.generate(prompt, greedy(1), use_tqdm=False)
    return length / seconds(llm.generate, prompt, greedy(length), use_tqdm=False)


def main() -> None:
    parser = new_parser(__doc__, SMOLLM2_360M)
    parser.add_argument("--weights", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--rounds", type=positive, default=9, help="(default: %(default)s)")
    parser.add_argument("--tokens", type=positive, default=64, help="in a turn")
    args = parser.parse_args()
    shape, threads = read_shape(args.model), usable_cores()
    reads = reading(build_loops(runnable_instruction_sets()[0]), threads, 1024)

    def measure(side: str, _: int) -> float:
        if side == READING:
            return max(statistics.harmonic_mean(rates(threads, read)) for read in reads) / 1e9
        return writing_speed(cores[side], args.tokens)

    with contextlib.ExitStack() as stack:
        launch = partial(LLM, args.model, num_speculative_tokens=0)
        cores = {w: stack.enter_context(launch(**WEIGHTS[w].options)) for w in args.weights}
        results = alternate([*cores, READING], args.rounds, measure)

    unit = Machine(instruction_set="", threads=threads, read_gb_per_s=1, fma_gflop_per_s=1e9)
    for name in cores:
        per_gb = speed_limits(DECODE, shape, WEIGHTS[name].bits, unit)["tok_s"] or 0
        share, shares = median_ratio(results[name], [per_gb * each for each in results[READING]])
        ratio, ratios = median_ratio(results[name], results[args.weights[0]])
        figures = {
            "tok_s": [statistics.median(results[name])],
            "read_gb_per_s": [statistics.median(results[READING])],
            "share_of_bandwidth": [share, min(shares), max(shares)],
            f"over_{args.weights[0]}": [ratio, min(ratios), max(ratios)],
        }
        shown = {key: _median_and_range(*values) for key, values in figures.items()}
        print(json.dumps({"weights": name} | shown))


def _median_and_range(median: float, *extremes: float) -> str:
    return f"{median:.3g}" + (" ({:.3g} to {:.3g})".format(*extremes) if extremes else "")


if __name__ == "__main__":
    main()
