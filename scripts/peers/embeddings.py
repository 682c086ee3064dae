"""`LLM.embed` beside sentence-transformers, on the paragraphs of a text file, from text to vectors.

    python -m scripts.peers.embeddings wikitext2_test.txt

Each engine runs in its own process on the CPU, and they take turns. sentence-transformers is timed
at several batch sizes, and the ratio is to its best. The two must agree on every vector.
"""

import importlib
import json
import multiprocessing
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from engine_core import LLM
from engine_core.models.checkpoint import Checkpoint
from scripts.harness import new_parser, positive
from scripts.rounds import alternate

LEAST_COSINE = 0.9999

_peer: Any = None


def load_peer(folder: str) -> None:
    global _peer
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    library = importlib.import_module("sentence_transformers")
    _peer = library.SentenceTransformer(folder, device="cpu")


def peer_embed(texts: list[str], batch_size: int) -> tuple[float, Any]:
    started = time.perf_counter()
    vectors = _peer.encode(texts, batch_size=batch_size, show_progress_bar=False)
    return time.perf_counter() - started, vectors


def embed(llm: LLM, texts: list[str]) -> tuple[float, Any, list[int]]:
    started = time.perf_counter()
    outputs = llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)  # as the peer cuts
    seconds = time.perf_counter() - started
    vectors = np.array([output.outputs.embedding for output in outputs])
    return seconds, vectors, [len(output.prompt_token_ids) for output in outputs]


def least_cosine(ours: Any, theirs: Any) -> float:
    norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return float(((ours * theirs).sum(axis=1) / norms).min())


def main() -> None:
    parser = new_parser(__doc__, "sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("text", type=Path, help="a text to embed on each line")
    parser.add_argument("--count", type=positive, default=512, help="texts, drawn at random")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--peer-batch-sizes", type=positive, nargs="+", default=[8, 32])
    args = parser.parse_args()
    lines = [line.strip() for line in args.text.read_text("utf-8-sig").splitlines() if line.strip()]
    texts = random.Random(0).sample(lines, min(args.count, len(lines)))
    folder = str(Checkpoint.open(args.model, None, with_weights=True).folder)
    sides = {"engine-core": 0}  # with the peer's batch sizes
    sides |= {f"sentence-transformers, batch {size}": size for size in args.peer_batch_sizes}
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer,
        LLM(args.model, device="cpu", enable_prefix_caching=False) as llm,
    ):
        peer.submit(load_peer, folder).result()
        peer.submit(peer_embed, texts[:32], 32).result()
        embed(llm, texts[:32])

        def measure(side: str, _: int) -> tuple[Any, ...]:
            size = sides[side]
            return peer.submit(peer_embed, texts, size).result() if size else embed(llm, texts)

        runs = alternate(sides, args.rounds, measure)
    (_, ours, lengths), *_, (_, theirs) = (each[-1] for each in runs.values())
    if not (cosine := least_cosine(ours, theirs)) >= LEAST_COSINE:
        raise SystemExit(f"The vectors differ: a cosine is {cosine}.")
    speeds = {side: len(texts) / statistics.median(run[0] for run in runs[side]) for side in sides}
    own, *peers = speeds.values()
    tokens = {"least": min(lengths), "median": statistics.median(lengths), "most": max(lengths)}
    report = {
        "texts": len(texts),
        "tokens": tokens,
        "texts_per_second": {name: round(speed, 1) for name, speed in speeds.items()},
        "ratio": round(own / max(peers), 3),
        "least_cosine": round(cosine, 7),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
