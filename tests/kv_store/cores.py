"""Cores that share a store, and what they leave in it."""

import random

from tests.runner.driving import Driver, request


def text(seed, length):
    return random.Random(seed).choices(range(10, 500), k=length)


LONG = request(text(0, 100), max_tokens=4)
"""Its prompt has six whole blocks."""


class StoringDriver(Driver):
    def __init__(self, model, store, **options):
        """A tiny model computes about as fast as it loads, so it is told to load."""
        usual = {"threads": 1, "max_model_len": 160, "kv_store_loads": "always"}
        super().__init__(str(model), kv_store=store and str(store), **usual | options)

    @property
    def stats(self):
        return self.engine.scheduler.stats()

    def together(self, requests):
        answers = super().together(requests)
        self.engine.scheduler.store.flush()
        return answers

    def from_store(self, one=LONG):
        """Its answer with nothing in the pool."""
        self.engine.scheduler.reset_prefix_cache()
        [answer] = self.together([one])
        return answer


def entries(folder):
    """Those of one sequence are in its order."""
    return sorted(folder.glob("kv-*/*.kv"), key=lambda path: -path.lstat().st_mtime_ns)
