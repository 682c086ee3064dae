"""Times the CPU's attention alone, on one thread, and prints a line of JSON for each case.

`prompt` attends over a whole prompt in steps of 512 tokens. `deep` decodes one token of one
stream, and `prefix` one token each of 8 streams, which share 1,024 tokens and have 48 of their own.
`share_of_peak` counts only the multiply-adds of the keys and values that a query sees. Each figure
is the best of several rounds, in the thread's own time. It needs a C++ compiler.
"""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.cpu.instruction_sets import runnable_instruction_sets
from engine_core.backends.interface import Attention
from engine_core.backends.select import KV_CACHE_DTYPES
from scripts.bench.machine_limits import build_loops
from scripts.harness import new_parser, positive

STEP_TOKENS = 512
DECODED_BYTES = 2**27  # of as many layers as it takes to outsize the processor's caches


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


class Case(NamedTuple):
    name: str
    tokens: int
    streams: int = 1
    shared: int = 0


SHAPES = {
    "SmolLM2-360M": Shape(15, 5, 64),
    "SmolLM2-1.7B": Shape(32, 32, 64),
    "Llama-8B": Shape(32, 8, 128),
}


def batch_of(tables: list[Ints], first: int, end: int) -> Batch:
    streams = np.arange(len(tables) + 1, dtype=np.int32)
    positions = np.tile(np.arange(first, end, dtype=np.int32), len(tables))
    return Batch(
        token_ids=np.zeros_like(positions),
        positions=positions,
        row_starts=streams * (end - first),
        block_ids=np.concatenate(tables),
        block_starts=streams[:-1] * len(tables[0]),
    )


def prepare(backend: CpuBackend, shape: Shape, case: Case) -> list[tuple[Callable[[], None], int]]:
    """The calls of one round, each with the number of pairs of a token and a token that it sees."""
    heads, kv_heads, dim = shape
    each, shared = -(-case.tokens // backend.block_size), case.shared // backend.block_size
    own = np.arange(shared, shared + case.streams * (each - shared), dtype=np.int32)
    tables = [np.r_[np.arange(shared, dtype=np.int32), ids] for ids in np.split(own, case.streams)]
    blocks, steps = shared + len(own), range(0, case.tokens, STEP_TOKENS)
    spans = [(first, min(first + STEP_TOKENS, case.tokens)) for first in steps]
    qkv = backend.empty(STEP_TOKENS, (heads + 2 * kv_heads) * dim)
    np.random.default_rng(0).standard_normal(dtype=np.float32, out=qkv)
    out, decodes = backend.empty(STEP_TOKENS, heads * dim), case.name != "prompt"
    calls: list[tuple[Callable[[], None], int]] = []
    for _ in range(1 + decodes * DECODED_BYTES // (blocks * backend.kv_block_bytes(kv_heads, dim))):
        cache = backend.new_kv_cache(blocks, kv_heads, dim)
        for first, end in spans:
            for table in tables if end > case.shared else tables[:1]:
                cache.rope_and_store(batch_of([table], first, end), qkv, None)
        for first, end in [(case.tokens - 1, case.tokens)] if decodes else spans:
            batch = batch_of(tables, first, end)
            call = partial(cache.attend, batch, qkv, Attention(dim**-0.5), out)
            calls.append((call, int((batch.positions + 1).sum())))
    return calls


def seconds(call: Callable[[], object]) -> float:
    start = time.thread_time()
    call()
    return time.thread_time() - start


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--shape", action="append", choices=SHAPES, help="(default: all)")
    parser.add_argument("--case", action="append", choices=["prompt", "deep", "prefix"])
    parser.add_argument("--tokens", type=positive, nargs="+", default=[512, 4000])
    parser.add_argument("--kv-cache-dtype", choices=KV_CACHE_DTYPES["cpu"], default="float16")
    parser.add_argument("--rounds", type=positive, default=5)
    args = parser.parse_args()
    cases = [Case("prompt", tokens) for tokens in args.tokens]
    cases += [Case("deep", max(args.tokens)), Case("prefix", 1024 + 48, 8, 1024)]
    backend, loops = CpuBackend(1, args.kv_cache_dtype), build_loops(runnable_instruction_sets()[0])
    values = np.full(16, 0.5, np.float32)
    multiply_add = partial(loops.multiply_add, 1_000_000, values.ctypes.data)
    operations = multiply_add()
    for name in args.shape or SHAPES:
        for case in (case for case in cases if not args.case or case.name in args.case):
            calls, pairs = zip(*prepare(backend, SHAPES[name], case), strict=True)
            rounds = [list(map(seconds, (multiply_add, *calls))) for _ in range(args.rounds)]
            yardstick, *best = np.min(rounds, axis=0)
            rate = 4 * SHAPES[name].heads * SHAPES[name].head_dim * sum(pairs) / sum(best)
            layers = 1 if case.name == "prompt" else len(best)
            figures = {
                "ms_a_layer": round(1e3 * sum(best) / layers, 3),
                "share_of_peak": round(rate * yardstick / operations, 3),
            }
            print(json.dumps({"shape": name, "case": case.name, "tokens": case.tokens} | figures))


if __name__ == "__main__":
    main()
