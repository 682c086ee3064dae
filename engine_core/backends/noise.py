"""The sampling noise, which every backend must reproduce. It has no state: it is a hash."""

import numpy as np
from numpy.typing import NDArray


def gumbel_noise(key: int, vocab_size: int) -> NDArray[np.float64]:
    """One value for each token id, from a draw's `noise_key`. Kernels compute it in float32."""
    high, low = divmod(key, 2**32)
    token_ids = np.arange(vocab_size, dtype=np.uint32)
    hashes = _scramble(_scramble(token_ids ^ np.uint32(low)) + np.uint32(high))
    uniform = np.minimum(((hashes >> 1) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    noise: NDArray[np.float64] = -np.log(-np.log1p(-uniform))
    return noise


def _scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finalizer."""
    x = (x ^ x >> np.uint32(16)) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> np.uint32(13)) * np.uint32(0xC2B2AE35)
    return x ^ x >> np.uint32(16)
