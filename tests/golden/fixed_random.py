"""Random numbers that no library's version and no processor can change."""

import hashlib
import math

import numpy as np


class FixedRandom:
    """As much of numpy's Generator as the tiny models use. Its source is SHAKE-128."""

    def __init__(self, seed):
        self._seed, self._calls = seed, 0

    def integers(self, low, high=None, size=(), dtype=np.int64):
        low, high = (0, low) if high is None else (low, high)
        return (low + (self._words(size) * (high - low) >> 24)).astype(dtype)

    def uniform(self, low, high, size):
        return low + self._words(size) / 2**24 * (high - low)

    def normal(self, mean, deviation, size):
        """Roughly. The deviation is rounded, since its last bit may have come from `pow`."""
        sums = sum(self.uniform(-1, 1, size) for _ in range(3))
        return mean + sums * float(np.float32(deviation))

    def standard_normal(self, size, dtype):
        return self.normal(0, 1, size).astype(dtype)

    def choice(self, values, size):
        return np.asarray(values)[self.integers(0, len(values), size)]

    def permutation(self, values):
        values = np.arange(values) if isinstance(values, int) else values
        return values[self._words(len(values)).argsort(kind="stable")]

    def _words(self, size):
        """Of 24 bits."""
        shape = size if isinstance(size, tuple) else (size,)
        self._calls += 1
        source = hashlib.shake_128(f"{self._seed} {self._calls}".encode())
        words = np.frombuffer(source.digest(4 * math.prod(shape)), "<u4") >> 8
        return words.astype(np.int64).reshape(shape)
