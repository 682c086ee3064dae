"""Random prompts. They differ in every run, so no cache hits, unless a workload seeds them."""

import random
from collections.abc import Container, Iterator, Sequence

from engine_core.tools.bench.workloads import Workload

USUAL_VOCAB_SIZE = 32_000
"""Few models have fewer tokens, so this is assumed when a server does not give its size."""


def ordinary_ids(vocab_size: int, special_ids: Container[int] = ()) -> list[int]:
    """Special tokens gather at a vocabulary's two ends. At the usual size or above, this keeps
    1,000 to 29,999."""
    size = min(vocab_size, USUAL_VOCAB_SIZE)
    return [token for token in range(size // 32, size * 15 // 16) if token not in special_ids]


def draw_prompts(workload: Workload, token_ids: Sequence[int]) -> Iterator[list[int]]:
    chance = random.Random(workload.prompt_seed)
    shared = chance.choices(token_ids, k=workload.shared_len)
    for request in workload.requests:
        yield shared + chance.choices(token_ids, k=request.prompt_len - len(shared))
