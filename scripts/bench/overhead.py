"""What a step costs outside the model: reading messages, scheduling, batching and sending.

    python -m scripts.bench.overhead

This process is the core, with the real socket and a client in another process. Time spent in the
model and in sampling is taken off each step, and the Python around sampling is shown apart.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from engine_core import LLM, SamplingParams
from engine_core.backends.cpu.backend import CpuBackend
from engine_core.core.assembly import assemble_engine
from engine_core.core.listener import Listener
from engine_core.core.sessions import Sessions
from engine_core.models.decoder import Decoder
from engine_core.proto.config import make_config
from engine_core.runner.heads.picks import Picks
from scripts.harness import SMOLLM2_135M, new_parser

TOKENS = 128  # of each prompt, and steps that are timed
SMALL_MODEL = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}

spent: Counter[str] = Counter()


def time_as(name: str, owner: type, method_name: str) -> None:
    method = getattr(owner, method_name)

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        started = time.perf_counter_ns()
        result = method(*arguments, **keywords)
        spent[name] += time.perf_counter_ns() - started
        return result

    setattr(owner, method_name, wrapper)


def client(address: str, count: int) -> None:
    prompts = [random.choices(range(10, 500), k=TOKENS) for _ in range(count)]
    with LLM.connect(address) as llm:
        params = SamplingParams(max_tokens=None, ignore_eos=True)
        llm.generate(prompts, params, use_tqdm=False)


def measure(folder: str, running: int, waiting: int, **options: Any) -> dict[str, float]:
    """Medians over the steps in which `running` requests decode and `waiting` wait."""
    engine = assemble_engine(make_config(max_num_seqs=running, **options))
    steps: list[Counter[str]] = []
    with contextlib.closing(Listener(f"ipc://{folder}/core.sock")) as listener:
        sessions = Sessions(engine, listener.send)
        as_client = ["--client", listener.address, str(running + waiting)]
        peer = subprocess.Popen([sys.executable, "-m", __spec__.name, *as_client])
        while len(engine.scheduler.sequences) < running + waiting:
            listener.socket.poll()
            while frames := listener.receive():
                sessions.receive(frames[0], frames[1:])
        while len(steps) < TOKENS:
            decoding = sum(each.is_decoding for each in engine.scheduler.sequences.values())
            spent.clear()
            started = time.perf_counter_ns()
            while frames := listener.receive():
                sessions.receive(frames[0], frames[1:])
            sessions.step()
            spent["step"] = time.perf_counter_ns() - started
            if decoding == running:
                steps.append(spent.copy())
        peer.kill()
        peer.wait()
    columns = {
        "step_ms": [step["step"] for step in steps],
        "scheduling_batching_messaging_ms": [s["step"] - s["model"] - s["sampling"] for s in steps],
        "sampling_python_ms": [step["sampling"] - step["sampling kernel"] for step in steps],
    }
    medians = {name: round(statistics.median(each) / 1e6, 3) for name, each in columns.items()}
    return {"running": running, "waiting": waiting} | medians


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--client", nargs=2, help=argparse.SUPPRESS)  # how it starts its own
    if arguments := parser.parse_args().client:
        return client(arguments[0], int(arguments[1]))
    time_as("model", Decoder, "forward")
    time_as("model", Decoder, "logits")
    time_as("sampling", Picks, "__init__")
    time_as("sampling", Picks, "wait")
    time_as("sampling kernel", CpuBackend, "sample")
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(folder, 1, 0, model=SMOLLM2_135M)
        print(json.dumps({"model": SMOLLM2_135M} | figures), flush=True)
        # The work outside the model does not depend on the model, so a small one saves minutes.
        Path(folder, "config.json").write_text(json.dumps(SMALL_MODEL))
        small = {"model": folder, "load_format": "dummy", "threads": 1}
        for waiting in (10, 10_000) * 3:
            figures = measure(folder, 256, waiting, **small)
            print(json.dumps({"model": "small"} | figures), flush=True)


if __name__ == "__main__":
    main()
