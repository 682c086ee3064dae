"""Races `engine-core serve` against vLLM or OpenVINO GenAI, and prints a line of JSON a workload.

In a round each engine starts afresh and runs all the workloads, and they take turns to go first.
docs/bench.md says how to set the peers up.
"""

import argparse
import asyncio
import importlib
import itertools
import json
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import uvloop

from engine_core.backends.host import usable_cores
from engine_core.proto.errors import EngineError
from engine_core.tools.bench.driver import Report, measure
from engine_core.tools.bench.http_target import HttpTarget
from engine_core.tools.bench.prompts import ordinary_ids
from engine_core.tools.bench.summary import LatencyLimits
from engine_core.tools.bench.target import Answer, Deadlines, Description, Prompt, Target
from engine_core.tools.bench.timing import Chunk
from engine_core.tools.bench.workloads import DEFAULT_NAMES, WORKLOADS
from scripts.harness import SMOLLM2_360M, new_parser, positive
from scripts.peers.comparison import WEIGHTS
from scripts.peers.llama_server import HOST, our_command, read_shape, serving, unwind_on_signals
from scripts.rounds import alternate, median_ratio

RATED = [name for name, workload in WORKLOADS.items() if workload.streams]
KV_GIB = 4

# Left alone, both peers report usage, and vLLM listens on an address that others can reach.
QUIET = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
}


class OpenVinoTarget:
    """OpenVINO runs in this process, so unlike engine-core it pays for no HTTP."""

    def __init__(self, folder: str, vocab_size: int) -> None:
        self._tensor = importlib.import_module("openvino").Tensor
        self._library: Any = importlib.import_module("openvino_genai")
        config = self._library.SchedulerConfig()
        config.enable_prefix_caching, config.cache_size = True, KV_GIB
        self._pipeline = self._library.ContinuousBatchingPipeline(folder, config, "CPU")
        self._description = Description(folder, None, ordinary_ids(vocab_size))
        self._ids, self._thread = itertools.count(), ThreadPoolExecutor(1)
        self._step: asyncio.Future[None] | None = None

    async def describe(self) -> Description:
        return self._description

    async def complete(
        self, prompt: Prompt, output_len: int, deadlines: Deadlines, *, with_content: bool = False
    ) -> Answer:
        config = self._library.GenerationConfig(max_new_tokens=output_len, ignore_eos=True)
        ids = self._tensor(np.array([prompt], np.int64))
        handle = self._pipeline.add_request(next(self._ids), ids, config)
        chunks = []
        content: list[int] = []
        while len(content) < output_len:
            if self._step is None or self._step.done():
                self._step = asyncio.wrap_future(self._thread.submit(self._pipeline.step))
            await self._step
            while handle.can_read():
                content += [each for out in handle.read().values() for each in out.generated_ids]
                chunks.append(Chunk(time.perf_counter(), len(content)))
        return Answer(chunks, len(content), content)


def vllm_command(args: argparse.Namespace) -> list[str]:
    """In float32, as bfloat16 is far slower without AVX-512. By default vLLM leaves a CPU idle."""
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    command = ["env", f"VLLM_CPU_OMP_THREADS_BIND={cpus}", f"VLLM_CPU_KVCACHE_SPACE={KV_GIB}"]
    command += [f"LD_PRELOAD={args.vllm_preload}", args.vllm]
    command += ["-m", "vllm.entrypoints.openai.api_server"]  # vllm-cpu's own command does not start
    context = max(4096, *(WORKLOADS[name].context_len for name in args.workloads))
    return [*command, "--model", args.model, "--dtype", "float32", "--max-model-len", str(context)]


async def run_side(args: argparse.Namespace, side: str, vocab_size: int) -> Report:
    async def run(target: Target) -> Report:
        return await measure(target, [WORKLOADS[name] for name in args.workloads], LatencyLimits())

    if side == "peer" and args.openvino:
        return await run(OpenVinoTarget(args.openvino, vocab_size))
    with serving(vllm_command(args) if side == "peer" else our_command(args, args.weights)) as port:
        async with HttpTarget(f"http://{HOST}:{port}", vocab_size=vocab_size) as target:
            return await run(target)


def race(args: argparse.Namespace) -> None:
    vocab_size = read_shape(args.model).vocab_size
    reports = alternate(
        ("ours", "peer"), args.rounds, lambda side, _: uvloop.run(run_side(args, side, vocab_size))
    )
    for index, name in enumerate(args.workloads):
        rates = {
            side: [report.results[index].figures["tok_s"] or 0 for report in each]
            for side, each in reports.items()
        }
        ratio, ratios = median_ratio(rates["ours"], rates["peer"])
        medians = {side: round(statistics.median(each), 1) for side, each in rates.items()}
        rounded = {"ratio": round(ratio, 2), "in_each_round": [round(each, 2) for each in ratios]}
        print(json.dumps({"workload": name} | medians | rounded))


def main() -> None:
    parser = new_parser(__doc__, SMOLLM2_360M)
    peer = parser.add_mutually_exclusive_group(required=True)
    peer.add_argument("--vllm", metavar="PYTHON", help="an interpreter that has vLLM")
    peer.add_argument("--openvino", metavar="FOLDER", help="the model, exported for OpenVINO")
    add = parser.add_argument
    add("--vllm-preload", default="", metavar="LIBRARIES", help="LD_PRELOAD for vLLM alone")
    formats = [name for name, weights in WEIGHTS.items() if not weights.same_file]
    add("--weights", choices=formats, default="16-bit", help="ours (default: %(default)s)")
    add(
        "--workloads",
        nargs="+",
        choices=RATED,
        default=[name for name in RATED if name in DEFAULT_NAMES],
    )
    add("--rounds", type=positive, default=3, help="(default: %(default)s)")
    parser.set_defaults(threads=usable_cores())
    args = parser.parse_args()
    os.environ.update(QUIET)
    unwind_on_signals()
    try:
        race(args)
    except (EngineError, OSError, ModuleNotFoundError) as error:
        sys.exit(f"vllm_openvino: {error}")


if __name__ == "__main__":
    main()
