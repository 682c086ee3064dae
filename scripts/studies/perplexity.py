"""Measures a model's perplexity on a text, to show what quantization costs, and prints JSON.

The method is that of llama.cpp's llama-perplexity, so that the figures can be compared: the text
is cut into windows, and the second half of each window is scored, except that half's first token.
"""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from tqdm import tqdm

from engine_core.backends.batch import Batch, StateMoves
from engine_core.backends.interface import Backend
from engine_core.backends.select import create_backend
from engine_core.kv_cache.layout import num_tables, plan_layout
from engine_core.models.catalog import open_model
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.interface import Model
from engine_core.models.pool import new_places
from engine_core.proto.config import EngineConfig, make_config
from engine_core.proto.errors import EngineError
from scripts.harness import new_parser, positive


def measure(config: EngineConfig, text: str, window: int, most_windows: int | None) -> list[float]:
    """The mean negative logprob of each window."""
    checkpoint = Checkpoint.open(config.model, config.revision, with_weights=True)
    tokenizer = Tokenizer.from_buffer(checkpoint.text_files()["tokenizer.json"])
    tokenizer.encode_special_tokens = True  # a text's own "<unk>" is only text
    token_ids = np.array(tokenizer.encode(text).ids, np.int32)
    leading = tokenizer.encode("").ids[:1]  # the BOS token, if the model uses one
    backend = create_backend(config)
    decoder = open_model(checkpoint, config, backend).load(backend)
    empty = _reserve(backend, decoder, window)

    losses = []
    windows = token_ids[: len(token_ids) // window * window].reshape(-1, window)
    for tokens in tqdm(windows[:most_windows], unit="window", disable=None):
        tokens[: len(leading)] = leading
        hidden = decoder.forward(replace(empty, token_ids=tokens))
        logits = decoder.logits(hidden, range(window // 2, window - 1))
        scores = backend.score(logits, tokens[window // 2 + 1 :].tolist(), top=0)()
        losses.append(-float(scores.logprobs.mean(dtype=np.float64)))
    return losses


def _reserve(backend: Backend[Any], decoder: Model[Any], window: int) -> Batch:
    """Makes a pool for one window, and gives a batch that fills it from an empty state."""
    layout = plan_layout(decoder.caches, backend.block_size, window)
    blocks = math.ceil(window / backend.block_size)
    of_tables = num_tables(layout.groups) * blocks
    of_state = sum(group.pages for group in layout.groups if group.kind == "state")
    decoder.reserve(new_places(backend, decoder.caches, layout, of_tables + of_state), window)
    pages, nowhere = np.arange(of_tables + of_state, dtype=np.int32), np.full(window, -1, np.int32)
    return Batch(
        token_ids=np.zeros(window, np.int32),
        positions=np.arange(window, dtype=np.int32),
        row_starts=np.array([0, window], np.int32),
        block_ids=pages[:of_tables],
        block_starts=np.arange(0, of_tables, blocks, dtype=np.int32),
        states=StateMoves(pages[None, of_tables:], nowhere[:1], nowhere) if of_state else None,
    )


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--window", type=int, default=512, help="tokens in a window")
    parser.add_argument("--windows", type=positive, help="stop after this many")
    parser.add_argument("--threads", type=positive)
    arguments = parser.parse_args()
    if arguments.window < 4:
        parser.error("--window must be at least 4")
    try:
        config = make_config(
            model=arguments.model, quantization=arguments.quantization, threads=arguments.threads
        )
        text = arguments.text.read_text(encoding="utf-8-sig")
        losses = measure(config, text, arguments.window, arguments.windows)
    except (EngineError, OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
    if not losses:
        parser.error(f"there is no whole window of {arguments.window} tokens to score")
    result = {"model": config.model, "quantization": config.quantization, "windows": len(losses)}
    print(json.dumps(result | {"perplexity": round(math.exp(np.mean(losses)), 4)}))


if __name__ == "__main__":
    main()
