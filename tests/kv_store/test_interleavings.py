"""The store's threads run at seeded moments between the steps of a crowded scheduler.

The fake cache fails on any page that is read where it does not belong.
"""

import pickle
import random
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from engine_core.kv_cache.pool import BlockPool
from engine_core.kv_store import fetches, loader, saver
from engine_core.kv_store.entries import Roots
from engine_core.kv_store.prefixes import PrefixesInStore
from engine_core.proto.config import make_config
from tests.fake_cache import LAYOUTS
from tests.processes import PATIENCE
from tests.scheduling.bench import Bench


class Threads:
    """Stands in for every executor. Jobs run when they are told to, one thread's in order."""

    def __init__(self, rng):
        self.rng, self.queues = rng, []

    def __call__(self, count, name):
        self.queues.append(queue := Executor(count))
        return queue

    def before(self, action):
        return lambda *arguments: (self.run(self.rng.randrange(3)), action(*arguments))

    def run(self, most):
        while most and (busy := [each for each in self.queues if each]):
            queue, most = self.rng.choice(busy), most - 1
            future, job, arguments = queue.pop(self.rng.randrange(min(queue.threads, len(queue))))
            future.set_result(job(*arguments))


class Executor(list):
    def __init__(self, threads):
        self.threads = threads

    def submit(self, job, *arguments):
        self.append((future := Future(), job, arguments))
        return future


class Copier:
    width, batch_bytes = 96, 400

    def __init__(self, cache, concurrent):
        self._pages, self.concurrent = cache._pages, concurrent

    def read(self, pages):
        def rows():
            pickles = [pickle.dumps(self._pages[page]).ljust(self.width) for page in pages]
            return np.frombuffer(b"".join(pickles), np.uint8).reshape(len(pages), self.width)

        return rows if self.concurrent else rows().copy

    def write(self, pages, rows):
        def finish():
            self._pages.update(zip(pages, map(pickle.loads, rows), strict=True))

        return (finish() or (lambda: None)) if self.concurrent else finish


class Store(dict):
    label = "a dict"

    def has(self, names):
        return [name in self for name in names]

    touch = has

    def get(self, names, size):
        return [dict.get(self, name) for name in names]

    def put(self, entries):
        self.update((each.name, each.header + each.content.tobytes()) for each in entries)

    def delete(self, names):
        for name in names:
            self.pop(name, None)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("concurrent", [False, True], ids=["staged", "concurrent"])
def test_no_order_of_events_changes_an_answer_or_loses_a_block(
    layout, concurrent, monkeypatch, caplog
):
    monkeypatch.setattr(fetches, "LONGEST_GRACE_SECONDS", 0)
    rng, groups, store = random.Random(0), LAYOUTS[layout], Store()
    stems = [rng.choices(range(50, 90), k=40) for _ in range(3)]
    prompts = [[*rng.choice(stems)[: rng.randint(5, 40)], 100 + n] for n in range(12)]
    solo = Bench(2000, groups=groups, enable_prefix_caching=False)
    for number, prompt in enumerate(prompts):
        solo.add(number, prompt, max_tokens=12, logprobs=1)
    solo.run()
    hits = 0
    for life in range(6):
        threads = Threads(rng)
        monkeypatch.setattr(loader, "ThreadPoolExecutor", threads)
        monkeypatch.setattr(saver, "ThreadPoolExecutor", threads)
        options = {"max_num_batched_tokens": 9, "async_scheduling": life % 3 == 1}
        options["scheduling_policy"] = ("fifo", "deadline")[life % 2]
        pages = Bench(groups=groups, **options).scheduler.kv_cache.footprint.pages(54)
        bench = Bench(pages + 7 * life, lookahead=2, groups=groups, **options)
        scheduler, copier = bench.scheduler, Copier(bench.runner.cache, concurrent)
        config = make_config(model="fake", kv_store_loads="always")
        scheduler.store = PrefixesInStore(
            config,
            store,
            scheduler.kv_cache,
            scheduler.step_times,
            lambda copier=copier: copier,
            lambda: Roots(b"text", b"images"),
        )
        bench.runner.submit = threads.before(bench.runner.submit)
        asked, aborted = [], set()
        for _ in range(20_000):
            if len(asked) < 20 and rng.random() < 0.15:
                asked.append(rng.randrange(len(prompts)))
                bench.add(len(asked) - 1, prompts[asked[-1]], max_tokens=12, logprobs=1)
            if (chance := rng.random()) < 0.02 and scheduler.sequences:
                aborted.add(victim := rng.choice(list(scheduler.sequences))[1])
                bench.abort(victim)
            elif chance < 0.03:
                scheduler.reset_prefix_cache()
            elif chance < 0.06 and store:
                name = rng.choice(list(store))
                store[name] = store[name][:-1]
            scheduler.store.advance()
            bench.step(during=lambda threads=threads: threads.run(rng.randrange(3)))
            threads.run(rng.randrange(4))
            if len(asked) == 20 and not (scheduler.has_work or bench.in_flight):
                break
        for handle in set(range(20)) - aborted:
            assert bench.everything(handle) == solo.everything(asked[handle])
        assert scheduler.stats().kv_cache_usage == 0
        hits += scheduler.stats().external_prefix_cache_hits
    assert hits > 100 and "cannot be" not in caplog.text


def test_a_block_that_is_evicted_and_planned_again_while_it_is_copied_is_not_saved():
    def read(pages):
        pool.release(block)
        pool.publish(pool.take(), b"key")  # its step has not run yet
        return lambda: np.zeros((1, 8), np.uint8)

    pool, store, done = BlockPool(1), Store(), threading.Event()
    pool.publish(block := pool.take(), b"key")
    copier = SimpleNamespace(width=8, batch_bytes=8, concurrent=True, read=read)
    save = saver.Save(bytes(32), 0, b"key", block, pool.takes[block], [block])
    saver.Saver(store, pool, lambda: copier, done).offer([save])
    assert done.wait(PATIENCE) and pool.lookup(b"key") == block and not store
