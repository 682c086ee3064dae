"""engine-core beside torch and transformers on this machine: speed, start-up and memory.

    python scripts/bench_transformers.py [speed] [startup] [memory] [--model X]

Ours runs in its own process, through the socket, with speculation off. Runs alternate.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from engine_core import LLM, SamplingParams
from engine_core.models.checkpoint import Checkpoint

TOKENS = 128  # in, and out
GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)

Rows = Iterator[dict[str, Any]]


def random_prompts(count: int, length: int = TOKENS) -> list[list[int]]:
    return [random.choices(range(1000, 30000), k=length) for _ in range(count)]


def seconds(call: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    started = time.perf_counter()
    call(*arguments, **keywords)
    return time.perf_counter() - started


def speed(model: str) -> Rows:
    """Output tokens a second, prompt included. The better of two runs, for both."""
    import torch
    from transformers import AutoModelForCausalLM

    peer: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def peer_generate(prompts: list[list[int]], length: int = TOKENS) -> None:
        ids = torch.tensor(prompts)
        options = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False}
        peer.generate(ids, attention_mask=torch.ones_like(ids), **options)

    with LLM(model, num_speculative_tokens=0) as llm:
        peer_generate(random_prompts(1), 4)
        for streams in (1, 16):
            ours, theirs = [], []
            for _ in range(2):
                prompts = random_prompts(streams)
                ours.append(seconds(llm.generate, prompts, GREEDY, use_tqdm=False))
                theirs.append(seconds(peer_generate, prompts))
            yield {
                "streams": streams,
                "engine_core_tok_s": streams * TOKENS / min(ours),
                "transformers_tok_s": streams * TOKENS / min(theirs),
                "ratio": min(theirs) / min(ours),
            }


def startup(model: str) -> Rows:
    """From starting the command to its first byte of answer. Medians of five."""

    def first_token() -> float:
        command = [str(Path(sys.executable).with_name("engine-core")), "generate", "Hello"]
        started = time.perf_counter()
        with subprocess.Popen([*command, "--model", model], stdout=subprocess.PIPE) as process:
            assert process.stdout and process.stdout.read(1), "it printed nothing"
            waited = time.perf_counter() - started
            process.terminate()
        return waited

    bare = [sys.executable, "-c", "import os, torch; os._exit(0)"]
    runs = [(first_token(), seconds(subprocess.run, bare, check=True)) for _ in range(5)]
    ours, torch = map(statistics.median, zip(*runs, strict=True))
    yield {"first_token_s": ours, "import_torch_s": torch, "ratio": ours / torch}


def memory(model: str) -> Rows:
    """The core's peak resident size, on Linux, over loading and a batch with prompt logprobs."""
    checkpoint = Checkpoint.open(model, None, with_weights=True)
    config = checkpoint.read_json("config.json")
    weights = sum(path.stat().st_size for path in checkpoint.folder.glob("*.safetensors"))
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    token_bytes = 2 * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dim
    with LLM(model) as llm:
        params = GREEDY.clone(max_tokens=16, prompt_logprobs=5)
        llm.generate(random_prompts(16), params, use_tqdm=False)
        [core] = psutil.Process().children()
        [peak_kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{core.pid}/status").read_text())
    peak, kv = int(peak_kib) * 1024, 16 * (TOKENS + 16) * token_bytes
    sizes = {"peak": peak, "weights": weights, "kv_in_use": kv, "rest": peak - weights - kv}
    yield {f"{name}_mb": size / 1e6 for name, size in sizes.items()}


def main() -> None:
    parts = {part.__name__: part for part in (startup, memory, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    args = parser.parse_args()
    for name in args.parts or parts:
        for row in parts[name](args.model):
            print(json.dumps({"part": name} | {k: round(v, 2) for k, v in row.items()}), flush=True)


if __name__ == "__main__":
    main()
