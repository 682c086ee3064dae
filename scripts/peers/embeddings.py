"""`LLM.embed` beside sentence-transformers, on the paragraphs of a text file, from text to vectors.

    pip install --target PEER sentence-transformers
    python scripts/bench_embeddings.py wikitext2_test.txt --peer-path PEER

Each runs in its own process on the CPU, and they take turns. The peer is timed at several batch
sizes, and the ratio is to its best. The two must agree on every vector.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from engine_core import LLM
from engine_core.models.checkpoint import Checkpoint

LEAST_COSINE = 0.9999

_peer: Any = None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text to embed on each line")
    parser.add_argument("--peer-path", help="a folder to import sentence_transformers from")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--count", type=int, default=512, help="texts, drawn at random")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-batch-sizes", type=int, nargs="+", default=[8, 32])
    return parser.parse_args()


def load_peer(path: str | None, folder: str) -> None:
    global _peer
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    sys.path += [path] if path else []
    _peer = importlib.import_module("sentence_transformers").SentenceTransformer(
        folder, device="cpu"
    )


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
    args = parse_arguments()
    lines = [line.strip() for line in args.text.read_text("utf-8-sig").splitlines() if line.strip()]
    texts = random.Random(0).sample(lines, min(args.count, len(lines)))
    folder = str(Checkpoint.open(args.model, None, with_weights=True).folder)
    seconds = defaultdict(list)
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer,
        LLM(args.model, device="cpu", enable_prefix_caching=False) as llm,
    ):
        peer.submit(load_peer, args.peer_path, folder).result()
        peer.submit(peer_embed, texts[:32], 32).result()
        embed(llm, texts[:32])
        for _ in range(args.rounds):
            took, ours, lengths = embed(llm, texts)
            seconds["engine-core"].append(took)
            for size in args.peer_batch_sizes:
                took, theirs = peer.submit(peer_embed, texts, size).result()
                seconds[f"sentence-transformers, batch {size}"].append(took)
    if not (cosine := least_cosine(ours, theirs)) >= LEAST_COSINE:
        raise SystemExit(f"The vectors differ: a cosine is {cosine}.")
    speeds = {name: len(texts) / statistics.median(each) for name, each in seconds.items()}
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
