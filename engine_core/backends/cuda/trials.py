"""The inputs of the self-check's trials, on any backend."""

from functools import partial
from typing import Any

import numpy as np

from engine_core.backends.batch import Batch, Floats
from engine_core.backends.interface import Backend

_ints = partial(np.array, dtype=np.int32)


def normal(*shape: int, seed: int = 0) -> Floats:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def tensor_of(backend: Backend[Any], values: Floats, dtype: str = "float32") -> Any:
    tensor = backend.empty(*values.shape, at_least=dtype)
    backend.write(tensor, values)
    return tensor


def chunk(token_ids: list[int], first_position: int = 0, blocks: int = 1) -> Batch:
    positions = _ints(range(first_position, first_position + len(token_ids)))
    starts, table = _ints([0, len(token_ids)]), _ints(range(blocks)[::-1])
    return Batch(_ints(token_ids), positions, starts, table, _ints([0]), _ints([0]))
