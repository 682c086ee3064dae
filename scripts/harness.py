"""What a script sets up before it measures: its command line, its model and its requests."""

import argparse
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from engine_core import SamplingParams
from engine_core.models.checkpoint import Checkpoint

COMMAND = str(Path(sys.executable).with_name("engine-core"))
SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"

Part = TypeVar("Part", bound=Callable[..., object])


def new_parser(description: str, model: str | None = None) -> argparse.ArgumentParser:
    """Given a default model, the parser has `--model`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    if model:
        parser.add_argument("--model", default=model, help="(default: %(default)s)")
    return parser


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {value}")
    return value


def choose_parts(description: str, model: str, *parts: Part) -> tuple[list[Part], str]:
    """The functions that the command line names, or else all of them, and the model."""
    by_name, parser = {part.__name__: part for part in parts}, new_parser(description, model)
    parser.add_argument("parts", nargs="*", help=", ".join(by_name))
    args = parser.parse_args()
    if unknown := set(args.parts) - by_name.keys():
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(by_name)}")
    return [by_name[name] for name in args.parts or by_name], args.model


def random_prompt(length: int) -> list[int]:
    return random.choices(range(1000, 30000), k=length)


def greedy(length: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)


def kv_bytes_per_token(checkpoint: Checkpoint) -> int:
    """Of keys and values in float16."""
    config = checkpoint.read_json("config.json")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return int(2 * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dim)
