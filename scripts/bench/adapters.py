"""What LoRA costs: a batch in which every request has one of four adapters, against one with none.

    python scripts/bench_adapters.py [--model X] [--rank 16] [--modules q_proj v_proj]

The adapters are random, in PEFT's format, and by default change every linear layer of the blocks.
Two cores take turns on the same prompts: one with the adapters, and one without enable_lora.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from engine_core import LLM, LoRARequest, SamplingParams
from engine_core.backends.interface import DTYPES
from engine_core.models.checkpoint import Checkpoint

MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--modules", nargs="+", choices=MODULES, default=MODULES)
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="as PEFT saves them")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help="in, and out")
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def layer_shapes(model: str, modules: list[str]) -> dict[str, list[int]]:
    shapes = {}
    for path in Checkpoint.open(model, None, with_weights=True).folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            for name in list(file.keys()):
                layer = name.removesuffix(".weight")
                if layer.rpartition(".")[2] in modules:
                    shapes[layer] = file.get_slice(name).get_shape()
    return shapes


def write_adapter(folder: Path, seed: int, args: argparse.Namespace) -> LoRARequest:
    generator, tensors = np.random.default_rng(seed), {}
    for layer, (outputs, inputs) in layer_shapes(args.model, args.modules).items():
        for half, shape in (("A", (args.rank, inputs)), ("B", (outputs, args.rank))):
            values = generator.normal(0, 0.02, shape).astype(DTYPES[args.dtype])
            tensors[f"base_model.model.{layer}.lora_{half}.weight"] = values
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": args.rank,
        "lora_alpha": 2 * args.rank,
        "target_modules": args.modules,
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return LoRARequest(folder.name, seed + 1, str(folder))


def main() -> None:
    args = parse_arguments()
    params = SamplingParams(temperature=0, max_tokens=args.tokens, ignore_eos=True)
    options: dict[str, Any] = {"num_speculative_tokens": 0, "enable_prefix_caching": False}
    seconds = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(args.model, **options) as plain,
        LLM(args.model, enable_lora=True, max_loras=args.adapters, **options) as adapted,
    ):
        adapters = [write_adapter(Path(folder, f"a{i}"), i, args) for i in range(args.adapters)]
        chosen = [adapters[stream % args.adapters] for stream in range(args.streams)]
        sides = [("none", plain, None), ("adapters", adapted, chosen)]
        for _, llm, loras in sides:  # the first use reads and installs them
            few = params.clone(max_tokens=2)
            llm.generate([[1000]] * args.streams, few, lora_request=loras, use_tqdm=False)
        for turn in range(args.rounds):
            prompts = [random.choices(range(1000, 30000), k=args.tokens) for _ in chosen]
            made = []
            for name, llm, loras in sides[:: -1 if turn % 2 else 1]:
                started = time.perf_counter()
                outputs = llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
                seconds[name].append(time.perf_counter() - started)
                made.append([output.outputs[0].token_ids for output in outputs])
            if made[0] == made[1]:
                raise SystemExit("The adapters changed no token, so they cannot have been used.")
    ratios = [a / b for a, b in zip(seconds["adapters"], seconds["none"], strict=True)]
    speeds = {
        name: round(args.streams * args.tokens / statistics.median(each), 1)
        for name, each in seconds.items()
    }
    extra = round(statistics.median(ratios) - 1, 3)
    print(json.dumps(vars(args) | {"output_tokens_per_second": speeds, "extra_time": extra}))


if __name__ == "__main__":
    main()
