"""What LoRA costs: a batch in which every request has one of four adapters, against one with none.

    python -m scripts.bench.adapters [--model X] [--rank 16] [--modules q_proj v_proj]

The adapters are random, in PEFT's format, and by default change every linear layer of the blocks.
Two cores take turns on the same prompts: one with the adapters, and one without enable_lora.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from engine_core import LLM, LoRARequest
from engine_core.backends.interface import DTYPES
from engine_core.models.checkpoint import Checkpoint
from scripts.harness import SMOLLM2_360M, greedy, new_parser, positive, random_prompt
from scripts.rounds import alternate, median_ratio

MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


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
    parser = new_parser(__doc__, SMOLLM2_360M)
    parser.add_argument("--adapters", type=positive, default=4)
    parser.add_argument("--rank", type=positive, default=16)
    parser.add_argument("--modules", nargs="+", choices=MODULES, default=MODULES)
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="as PEFT saves them")
    parser.add_argument("--streams", type=positive, default=16)
    parser.add_argument("--tokens", type=positive, default=128, help="of each prompt, and answer")
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args()
    options: dict[str, Any] = {"num_speculative_tokens": 0, "enable_prefix_caching": False}
    streams = range(args.streams)
    prompts = [[random_prompt(args.tokens) for _ in streams] for _ in range(args.rounds)]
    outputs = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(args.model, **options) as plain,
        LLM(args.model, enable_lora=True, max_loras=args.adapters, **options) as adapted,
    ):
        adapters = [write_adapter(Path(folder, f"a{i}"), i, args) for i in range(args.adapters)]
        chosen = [adapters[stream % args.adapters] for stream in streams]
        sides = {"none": (plain, None), "adapters": (adapted, chosen)}
        for llm, loras in sides.values():  # the first use reads and installs the adapters
            llm.generate([[1000]] * args.streams, greedy(2), lora_request=loras, use_tqdm=False)

        def measure(side: str, number: int) -> float:
            (llm, loras), params, started = sides[side], greedy(args.tokens), time.perf_counter()
            made = llm.generate(prompts[number], params, lora_request=loras, use_tqdm=False)
            outputs[side, number] = [each.outputs[0].token_ids for each in made]
            return time.perf_counter() - started

        seconds = alternate(sides, args.rounds, measure)
    if any(outputs["none", n] == outputs["adapters", n] for n in range(args.rounds)):
        raise SystemExit("The adapters changed no token, so they cannot have been used.")
    speeds = {
        name: round(args.streams * args.tokens / statistics.median(each), 1)
        for name, each in seconds.items()
    }
    extra = round(median_ratio(seconds["adapters"], seconds["none"])[0] - 1, 3)
    print(json.dumps(vars(args) | {"output_tokens_per_second": speeds, "extra_time": extra}))


if __name__ == "__main__":
    main()
