"""Writes a checkpoint of a real model's shapes with random bfloat16 weights, to time engines on.

transformers names and saves the tensors, so any engine that reads the real model reads this one.
It holds the language model alone: no vision tower, and no layers for multi-token prediction.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from engine_core.models.checkpoint import Checkpoint
from engine_core.proto.errors import ConfigError, EngineError
from scripts.harness import SMOLLM2_135M, new_parser, positive

_VALUES_AT_ONCE = 1 << 18


def read_config(path: Path, layers: int | None) -> Any:
    """That of the language model, with only its first `layers`."""
    raw = json.loads(path.read_bytes())
    if text := raw.get("text_config"):
        raw = text | {key: raw[key] for key in ["tie_word_embeddings"] if key in raw}
    if layers:
        if layers > (whole := raw["num_hidden_layers"]):
            raise ConfigError(f"--layers is {layers}, but the model has only {whole}.")
        raw["num_hidden_layers"] = layers
        raw |= {key: raw[key][:layers] for key in raw if key.endswith("layer_types") and raw[key]}
    if "mtp_num_hidden_layers" in raw:
        raw["mtp_num_hidden_layers"] = 0
    return AutoConfig.for_model(**raw)


def fill_normal(weights: torch.Tensor, deviation: float, random: np.random.Generator) -> None:
    """It picks from a table, which is several times faster than drawing each value."""
    table = torch.from_numpy(random.normal(0, deviation, 1 << 16)).bfloat16()
    bits, out = table.view(torch.int16).numpy(), weights.view(torch.int16).numpy().reshape(-1)
    for first in range(0, len(out), _VALUES_AT_ONCE):
        run = out[first : first + _VALUES_AT_ONCE]
        run[:] = bits.take(random.integers(1 << 16, size=len(run), dtype=np.uint16))


@torch.no_grad()
def random_model(config: Any, seed: int) -> Any:
    """A matrix keeps the size of its input, and a vector is near its value before training."""
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.to_empty(device="cpu").tie_weights()
    for values in (*model.parameters(), *model.buffers()):
        if values.ndim < 2:
            values.zero_()
    for module in model.modules():
        if all(values.ndim < 2 for values in module.parameters(recurse=False)):
            model._init_weights(module)
    for name, values in model.named_parameters():
        if values.ndim > 1:
            fill_normal(values.data, values.shape[-1] ** -0.5, random)
        elif name.endswith("A_log"):  # some heads forget at once, and some hardly at all
            values.uniform_(-6, 1)
        else:
            values += 0.1 * torch.randn_like(values)
    return model


def padded_tokenizer(source: Checkpoint, vocab_size: int) -> dict[str, Any]:
    """llama.cpp converts only a tokenizer that it knows by how it splits a text. So this is a real
    one, with more words that no text is split into."""
    tokenizer = source.read_json("tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    if (size := max(vocabulary.values()) + 1) > vocab_size:
        raise ConfigError(
            f"The tokenizer has {size} tokens, and the model only {vocab_size}. "
            "Name a smaller one with --tokenizer."
        )
    vocabulary |= {f"word{token}": token for token in range(size, vocab_size)}
    return tokenizer


def write(config: Any, source: Checkpoint, folder: Path, seed: int) -> None:
    files = {
        "tokenizer.json": padded_tokenizer(source, config.vocab_size),
        "tokenizer_config.json": source.read_json("tokenizer_config.json"),
    }
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    random_model(config, seed).save_pretrained(folder, max_shard_size="2GB")


def main() -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("config", type=Path, help="the real model's config.json")
    add("folder", type=Path, help="a new folder for the checkpoint")
    add("--layers", type=positive, help="keep only the first so many")
    add("--tokenizer", default=SMOLLM2_135M, help="a model with BPE (default: %(default)s)")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        source = Checkpoint.open(args.tokenizer, None, with_weights=False)
        write(read_config(args.config, args.layers), source, args.folder, args.seed)
    except (EngineError, OSError, ValueError) as error:
        sys.exit(f"random_checkpoint: {error}")


if __name__ == "__main__":
    main()
