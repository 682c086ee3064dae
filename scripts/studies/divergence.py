"""Measures how far rounded copies of a model are from the original. It prints a line of JSON
for each text and copy.

The original runs in float32, with its KV cache too. The copy `default` has the default options.
`bfloat16-inputs` differs from the original only in that the inputs of its linear layers are
rounded to bfloat16, which is the least that a GPU rounds. `int8-cache` has the default options
but for `--kv-cache-dtype int8`.

Each text is cut into windows, and their second halves are scored, as llama-perplexity does.
`kl` is the mean KL divergence of a copy's next token from the original's, in nats.
`log_perplexity_rise` is the mean fall in the true token's logprob. Each has a standard error,
taken over windows. All the models are in memory at once.
"""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tqdm import tqdm

from engine_core.backends.batch import Batch, Floats, Ints
from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.cpu.matrices import CpuMatrix
from engine_core.backends.host import usable_cores
from engine_core.backends.interface import DTYPES, Format, MatrixShape
from engine_core.models.catalog import open_model
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.pool import plain_places
from engine_core.proto.config import make_config
from engine_core.proto.errors import ConfigError, EngineError
from scripts.harness import new_parser, positive

QUANTIZATIONS = ("int8", "int4")


Logprobs = Callable[[Ints], Floats]


class RoundingBackend(CpuBackend):
    """Its linear layers can round their inputs, so that one set of weights serves both ways."""

    recorded_rows = range(0)
    input_type = "float32"

    def new_matrix(self, shape: MatrixShape, format: Format) -> CpuMatrix:
        matrix = RoundingMatrix(self._launcher, self._memory, shape, format)
        matrix.backend = self
        return matrix


class RoundingMatrix(CpuMatrix):
    backend: RoundingBackend

    def linear(self, x: Floats, out: Floats, **options: Any) -> None:
        rounded = x.astype(DTYPES[self.backend.input_type], copy=False)
        super().linear(rounded.astype(np.float32, copy=False), out, **options)


class Scorer:
    def __init__(
        self, model: str, window: int, threads: int, kv_cache_dtype: str = "float16", **options: Any
    ) -> None:
        config = make_config(model=model, kv_cache_dtype=kv_cache_dtype, **options)
        self.checkpoint = Checkpoint.open(config.model, config.revision, with_weights=True)
        self._backend = backend = RoundingBackend(threads, kv_cache_dtype)
        self.description = open_model(self.checkpoint, config, backend)
        self._decoder = self.description.load(backend)
        self._blocks = math.ceil(window / backend.block_size)
        self._decoder.reserve(plain_places(backend, self._decoder.caches, self._blocks), window)

    def logprobs(self, tokens: Ints, input_type: str = "float32") -> Floats:
        """Of every token that could follow each place in the second half, except the last."""
        window, self._backend.input_type = len(tokens), input_type
        batch = Batch(
            token_ids=tokens,
            positions=np.arange(window, dtype=np.int32),
            row_starts=np.array([0, window], np.int32),
            block_ids=np.arange(self._blocks, dtype=np.int32),
            block_starts=np.zeros(1, np.int32),
        )
        hidden = self._decoder.forward(batch)
        logits = self._backend.read(self._decoder.logits(hidden, range(window // 2, window - 1)))
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return logits


def open_copy(name: str, original: Scorer, model: str, window: int, threads: int) -> Logprobs:
    if name == "bfloat16-inputs":
        if original.description.routed_weights:
            raise ConfigError("bfloat16-inputs cannot round the inputs of experts.")
        return partial(original.logprobs, input_type="bfloat16")
    if name == "int8-cache":
        return Scorer(model, window, threads, "int8").logprobs
    if name in QUANTIZATIONS:
        return Scorer(model, window, threads, quantization=name).logprobs
    return Scorer(model if name == "default" else name, window, threads).logprobs


def cut(checkpoint: Checkpoint, text: str, window: int) -> Ints:
    tokenizer = Tokenizer.from_buffer(checkpoint.text_files()["tokenizer.json"])
    token_ids = np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
    windows = token_ids[: len(token_ids) // window * window].reshape(-1, window)
    leading = tokenizer.encode("").ids[:1]  # the BOS token, if the model uses one
    windows[:, : len(leading)] = leading
    return windows


def compare(original: Scorer, copies: list[Logprobs], tokens: Ints) -> NDArray[np.float64]:
    """For each copy: the divergence, the original's loss, the copy's, and how often they agree."""
    exact, following = original.logprobs(tokens), tokens[len(tokens) // 2 + 1 :]
    chances, true = np.exp(exact), (np.arange(len(following)), following)
    figures = []
    for copy in copies:
        own = copy(tokens)
        # The second term is 0, but for the rounding of each row's total, which it cancels.
        divergence = (chances * (exact - own)).sum(axis=1) + (np.exp(own) - chances).sum(axis=1)
        agreement = own.argmax(axis=1) == exact.argmax(axis=1)
        figures.append([divergence, -exact[true], -own[true], agreement])
    return np.asarray(np.mean(figures, axis=2, dtype=np.float64))


def summarize(windows: NDArray[np.float64]) -> dict[str, float]:
    divergence, exact_loss, loss, agreement = windows.T
    figures = {
        "original_perplexity": math.exp(exact_loss.mean()),
        "perplexity": math.exp(loss.mean()),
        "same_top_token": agreement.mean(),
    }
    for name, values in (("kl", divergence), ("log_perplexity_rise", loss - exact_loss)):
        figures[name] = values.mean()
        if len(values) > 1:
            figures[f"{name}_error"] = values.std(ddof=1) / math.sqrt(len(values))
    return {"windows": len(windows)} | {k: float(f"{v:.6g}") for k, v in figures.items()}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("texts", type=Path, nargs="+", help="UTF-8 text files")
    parser.add_argument("--model", required=True, help="the original")
    parser.add_argument(
        "--copy",
        action="append",
        required=True,
        help="default, bfloat16-inputs, int8, int4, int8-cache, or a quantized model such as a "
        "GGUF file; may be repeated",
    )
    parser.add_argument("--window", type=int, default=512, help="tokens in a window")
    parser.add_argument("--windows", type=positive, help="stop after this many of each text")
    parser.add_argument("--threads", type=positive, default=usable_cores())
    args = parser.parse_args()
    if args.window < 4:
        parser.error("--window must be at least 4")
    try:
        texts = [path.read_text(encoding="utf-8-sig") for path in args.texts]
        original = Scorer(args.model, args.window, args.threads, "float32")
        cuts = [cut(original.checkpoint, text, args.window)[: args.windows] for text in texts]
        if not min(map(len, cuts)):
            parser.error(f"each text needs at least {args.window} tokens")
        copies = [open_copy(c, original, args.model, args.window, args.threads) for c in args.copy]
    except (EngineError, OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
    for path, windows in zip(args.texts, cuts, strict=True):
        progress = tqdm(windows, unit="window", disable=None)
        figures = np.stack([compare(original, copies, tokens) for tokens in progress], axis=1)
        for name, own in zip(args.copy, figures, strict=True):
            print(json.dumps({"text": path.name, "copy": name} | summarize(own)), flush=True)


if __name__ == "__main__":
    main()
