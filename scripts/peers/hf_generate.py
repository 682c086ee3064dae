"""engine-core beside torch and transformers on this machine: speed, start-up and memory.

    python -m scripts.peers.hf_generate [speed] [startup] [memory] [--model X]

The core runs in its own process, behind its socket, with speculation off. The sides take turns.
"""

import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from engine_core import LLM
from engine_core.models.checkpoint import Checkpoint
from scripts.harness import (
    COMMAND,
    SMOLLM2_360M,
    choose_parts,
    greedy,
    kv_bytes_per_token,
    random_prompt,
)
from scripts.rounds import alternate, seconds

TOKENS = 128  # of each prompt, and of each answer

Rows = Iterator[dict[str, Any]]


def speed(model: str) -> Rows:
    """Output tokens a second, prompt included. Each side's best of two rounds."""
    import torch
    from transformers import AutoModelForCausalLM

    peer: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def peer_generate(prompts: list[list[int]], length: int = TOKENS) -> None:
        ids = torch.tensor(prompts)
        options = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False}
        peer.generate(ids, attention_mask=torch.ones_like(ids), **options)

    def measure(streams: int, side: str, _: int) -> float:
        prompts = [random_prompt(TOKENS) for _ in range(streams)]
        if side == "peer":
            return seconds(peer_generate, prompts)
        return seconds(llm.generate, prompts, greedy(TOKENS), use_tqdm=False)

    with LLM(model, num_speculative_tokens=0) as llm:
        peer_generate([random_prompt(TOKENS)], 4)
        for streams in (1, 16):
            ours, theirs = alternate(("ours", "peer"), 2, partial(measure, streams)).values()
            yield {
                "streams": streams,
                "engine_core_tok_s": streams * TOKENS / min(ours),
                "transformers_tok_s": streams * TOKENS / min(theirs),
                "ratio": min(theirs) / min(ours),
            }


def startup(model: str) -> Rows:
    """From starting the command to its first byte of answer. Medians of five."""

    def first_token() -> float:
        command, started = [COMMAND, "generate", "Hello", "--model", model], time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout and process.stdout.read(1), "it printed nothing"
            waited = time.perf_counter() - started
            process.terminate()
        return waited

    bare = [sys.executable, "-c", "import os, torch; os._exit(0)"]
    sides: list[Callable[[], float]] = [first_token, lambda: seconds(subprocess.check_call, bare)]
    ours, torch = map(statistics.median, alternate(sides, 5, lambda run, _: run()).values())
    yield {"first_token_s": ours, "import_torch_s": torch, "ratio": ours / torch}


def memory(model: str) -> Rows:
    """The core's peak resident size, on Linux, over loading and a batch with prompt logprobs."""
    checkpoint = Checkpoint.open(model, None, with_weights=True)
    weights = sum(path.stat().st_size for path in checkpoint.folder.glob("*.safetensors"))
    with LLM(model) as llm:
        params = greedy(16).clone(prompt_logprobs=5)
        llm.generate([random_prompt(TOKENS) for _ in range(16)], params, use_tqdm=False)
        [core] = llm.get_cores()
        [peak_kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{core.pid}/status").read_text())
    peak, kv = int(peak_kib) * 1024, 16 * (TOKENS + 16) * kv_bytes_per_token(checkpoint)
    sizes = {"peak": peak, "weights": weights, "kv_in_use": kv, "rest": peak - weights - kv}
    yield {f"{name}_mb": size / 1e6 for name, size in sizes.items()}


def main() -> None:
    parts, model = choose_parts(__doc__, SMOLLM2_360M, startup, memory, speed)
    for part in parts:
        for row in part(model):
            rounded = {name: round(value, 2) for name, value in row.items()}
            print(json.dumps({"part": part.__name__} | rounded), flush=True)


if __name__ == "__main__":
    main()
