"""Measures a model's perplexity on a text, to show what quantization costs, and prints JSON.

The method is that of llama.cpp's llama-perplexity, so that the figures can be compared: the text
is cut into windows, and the second half of each window is scored, except that half's first token.
"""

import json
import math
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tqdm import tqdm

from engine_core.backends.batch import Batch
from engine_core.backends.select import create_backend
from engine_core.models.catalog import open_model
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.pool import plain_places
from engine_core.proto.config import EngineConfig, make_config
from engine_core.proto.errors import EngineError
from scripts.harness import new_parser


def measure(config: EngineConfig, text: str, window: int, most_windows: int | None) -> list[float]:
    """The mean negative logprob of each window."""
    checkpoint = Checkpoint.open(config.model, config.revision, with_weights=True)
    tokenizer = Tokenizer.from_buffer(checkpoint.text_files()["tokenizer.json"])
    token_ids = np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
    leading = tokenizer.encode("").ids[:1]  # the BOS token, if the model uses one
    backend = create_backend(config)
    decoder = open_model(checkpoint, config).load(backend)
    blocks = math.ceil(window / backend.block_size)
    decoder.reserve(plain_places(backend, decoder.caches, blocks), window)

    losses = []
    windows = token_ids[: len(token_ids) // window * window].reshape(-1, window)
    for tokens in tqdm(windows[:most_windows], unit="window", disable=None):
        tokens[: len(leading)] = leading
        batch = Batch(
            token_ids=tokens,
            positions=np.arange(window, dtype=np.int32),
            row_starts=np.array([0, window], np.int32),
            block_ids=np.arange(blocks, dtype=np.int32),
            block_starts=np.zeros(1, np.int32),
        )
        logits = decoder.logits(decoder.forward(batch), range(window // 2, window - 1))
        scores = backend.score(logits, tokens[window // 2 + 1 :].tolist(), top=0)()
        losses.append(-float(scores.logprobs.mean(dtype=np.float64)))
    return losses


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--window", type=int, default=512, help="tokens in a window")
    parser.add_argument("--windows", type=int, help="stop after this many")
    arguments = parser.parse_args()
    if arguments.window < 4:
        parser.error("--window must be at least 4")
    try:
        config = make_config(model=arguments.model, quantization=arguments.quantization)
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
