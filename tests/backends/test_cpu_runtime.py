"""What the C++ backend owes beyond its arithmetic: safety, threads and memory."""

import dataclasses
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.interface import (
    Attention,
    ExpertsShape,
    HeadNorm,
    LowRank,
    MatrixShape,
    Rotation,
    Routing,
)
from tests.backends.batches import Chunk, make_batch
from tests.backends.operations import assert_same_bits, linear, pack, upload
from tests.backends.test_attention import Scene


@pytest.fixture
def backend():
    return CpuBackend(3, "float16")


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        ("token_ids", [0, 10], "token id"),
        ("token_ids", [-1, 0], "token id"),
        ("positions", [-1, 0], "negative"),
        ("positions", [0, 2], "consecutive"),
        ("positions", [19, 20], "position is out of range"),
        ("positions", [31, 32], "too short"),
        ("positions", [0], "wrong length"),
        ("row_starts", [0, 3], "span"),
        ("block_ids", [0, 2], "block id"),
        ("block_ids", [-1, 0], "block id"),
        ("block_starts", [-1], "too short"),
        ("adapter_slots", [0, 0], "wrong length"),
        ("last_seen", [16, 17], "last_seen"),
        ("last_seen", [14, 16], "last_seen"),
        ("rope_positions", [[0, 0, 0]], "wrong shape"),
        ("rope_positions", [[0, 0, 0], [0, 20, 0]], "position is out of range"),
        ("rope_positions", [[0, 0, -1], [0, 0, 0]], "position is out of range"),
    ],
)
def test_a_bad_batch_raises_before_it_touches_memory(backend, field, values, message):
    table = backend.new_matrix(MatrixShape(10, 12), "float32")
    cache, qkv, rope = backend.new_kv_cache(2, 1, 4), backend.empty(2, 12), backend.empty(20, 4)

    def forward(batch):
        table.embed(batch, qkv)
        cache.rope_and_store(batch, qkv, Rotation(rope, np.array([1, 2], np.int32)))

    good, replay = make_batch(Chunk([0, 9], 15, [0, 1])), backend.record(forward)
    replay(good)
    with pytest.raises(ValueError, match=message):
        replay(dataclasses.replace(good, **{field: np.array(values, np.int32)}))


def test_arrays_that_do_not_fit_raise(backend):
    matrix, empty = backend.new_matrix(MatrixShape(4, 8), "bfloat16"), backend.empty
    cache, batch = backend.new_kv_cache(1, 1, 4), make_batch(Chunk([0, 0], 0, [0]))
    experts, qkv = backend.new_experts(ExpertsShape(3, 8, 4, 2, True, "silu"), "int8"), empty(2, 12)
    heads = backend.new_head_matrices(2, MatrixShape(4, 8), "float32")
    for mistake in [
        lambda: matrix.embed(batch, empty(1, 8)),
        lambda: matrix.adapt(0, [LowRank(2, np.zeros((1, 8)), np.zeros((3, 1)))]),
        lambda: matrix.adapt(0, [LowRank(0, np.zeros((2, 8)), np.zeros((3, 1)))]),
        lambda: experts.mix(empty(2, 8), empty(2, 4), empty(2, 8)),
        lambda: experts.mix(empty(2, 8), empty(1, 3), empty(2, 8)),
        lambda: experts.mix(empty(2, 7), empty(2, 3), empty(2, 8)),
        lambda: cache.rope_and_store(batch, qkv[:1], None),
        lambda: cache.rope_and_store(batch, qkv, Rotation(empty(2, 6))),
        lambda: cache.rope_and_store(batch, qkv, Rotation(empty(2, 2), np.array([3], np.int32))),
        lambda: cache.rope_and_store(batch, qkv, None, HeadNorm(empty(4), empty(3), 1)),
        lambda: cache.attend(batch, qkv, Attention(1), empty(2, 16)),
        lambda: cache.attend(batch, qkv, Attention(1), empty(2, 4), sinks=empty(2)),
        lambda: cache.attend(batch, qkv, Attention(1), empty(2, 4), position_bias=empty(1, 4)),
        lambda: cache.rope_queries(batch, qkv[:, :6], None),
        lambda: cache.rope_queries(batch, qkv, Rotation(empty(2, 2), query_scales=empty(1))),
        lambda: backend.new_kv_cache(1, 1, 4, latent=5),
        lambda: backend.multiply(qkv, empty(2, 2), qkv),
        lambda: backend.grouped_norm(qkv, empty(4), 1, qkv, groups=2),
        lambda: backend.grouped_norm(qkv, empty(6), 1, qkv, groups=2, gate=empty(2, 6)),
        lambda: heads.linear(empty(2, 18), empty(2, 8)),
        lambda: heads.linear(empty(2, 14), empty(2, 6)),
        lambda: experts.mix(empty(2, 8), empty(2, 3), empty(2, 8), up_bias=empty(8)),
        lambda: experts.mix(empty(2, 8), empty(2, 3), empty(2, 8), routing=Routing(groups=3)),
        lambda: backend.layer_norm(qkv, empty(12), empty(11), 1, qkv),
        lambda: matrix.write(3, np.zeros((2, 8))),
        lambda: matrix.write(0, np.zeros((2, 9))),
        lambda: matrix.linear(empty(2, 7), empty(2, 4)),
        lambda: matrix.linear(empty(2, 8), empty(1, 4)),
        lambda: matrix.linear(empty(2, 16)[:, ::2], empty(2, 4)),
        lambda: matrix.linear(np.zeros((2, 8)), empty(2, 4)),
        lambda: matrix.linear(empty(2, 8), empty(2, 4), bias=empty(3)),
        lambda: backend.score(empty(1, 5), [5], 0),
        lambda: backend.score(empty(1, 5), [0], 6),
    ]:
        with pytest.raises(ValueError):
            mistake()


def test_a_recorded_pass_runs_its_python_once_and_follows_the_batch(backend):
    table, out = pack(backend, np.eye(4, dtype=np.float32), "float32"), backend.empty(1, 4)
    calls = []
    replay = backend.record(lambda batch: calls.append(table.embed(batch, out)))
    for token_id in (2, 0, 3):
        replay(make_batch(Chunk([token_id], 0, [0])))
        assert out.argmax() == token_id
    assert len(calls) == 1


@pytest.mark.parametrize(("threads", "jobs"), [(7, 1500), (64, 100)])
def test_many_short_jobs_from_several_callers_lose_no_task(random, threads, jobs):
    weights = random.standard_normal((threads * 70, 16), np.float32)
    x = random.standard_normal((8, 16))
    alone, backend = CpuBackend(1, "float16"), CpuBackend(threads, "float16")
    expected = linear(alone, pack(alone, weights, "float32"), x, len(weights))
    widths = [len(weights), 64, len(weights) // 3]  # more tasks than threads, and fewer
    matrices = [pack(backend, weights[:width], "float32") for width in widths]

    def check(job):
        width, matrix = widths[job % 3], matrices[job % 3]
        assert_same_bits(linear(backend, matrix, x, width), expected[:, :width])

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(check, range(jobs)))


@pytest.mark.parametrize("window", [None, 100])
def test_attention_with_more_threads_than_heads_keeps_its_bits(random, window):
    scene = Scene(random, (6, 2, 16), [530, 20], window=window)
    steps = [[(0, 0, 526), (1, 0, 19)], [(0, 526, 529)], [(0, 529, 530), (1, 19, 20)]]
    alone = scene.run(CpuBackend(1, "float16"), scene.whole())
    for threads in (7, 64):
        assert_same_bits(scene.run(CpuBackend(threads, "float16"), steps), alone)


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_idle_threads_sleep_and_end_with_the_backend():
    before = thread_ids()
    backend = CpuBackend(4, "float16")
    workers = thread_ids() - before
    assert len(workers) == 3
    x = backend.empty(64, 8)
    backend.rms_norm(x, backend.empty(8), 1.0, x)
    eventually(lambda: all(psutil.Process(id).status() == "sleeping" for id in workers))
    del backend
    eventually(lambda: not workers & thread_ids())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads each thread's counters")
@pytest.mark.parametrize(("threads", "rows", "woken"), [(2, 8, 0), (64, 3, 2), (64, 16, 15)])
def test_rows_wake_only_the_threads_that_they_have_work_for(threads, rows, woken):
    def sleeps():
        """How often each worker has gone to sleep, once all have."""
        eventually(lambda: all(each.status() == "sleeping" for each in workers))
        return np.array([each.num_ctx_switches().voluntary for each in workers])

    before = thread_ids()
    backend = CpuBackend(threads, "float16")
    workers = [psutil.Process(id) for id in thread_ids() - before]
    x, gain = backend.empty(rows, 8), backend.empty(8)
    # A thread's state changes a moment before its counter does, so a reading may be one short.
    first = sleeps()
    for _ in range(4):
        backend.rms_norm(x, gain, 1.0, x)
        last = sleeps()
    assert sum(last - first > 1) == woken


def test_python_runs_while_a_kernel_does():
    backend = CpuBackend(1, "float16")
    matrix = pack(backend, np.ones((512, 512), np.float32), "float32")
    x, out = upload(backend, np.ones((32, 512))), backend.empty(32, 512)

    def forward(batch):
        for _ in range(400):
            matrix.linear(x, out, accumulate=True)

    thread = threading.Thread(target=backend.record(forward), args=[make_batch(Chunk([0], 0, [0]))])
    thread.start()
    seen = set()
    while thread.is_alive():
        seen.add(float(out[0, 0]))
    assert seen - {0, 400 * 512}


def test_the_kv_pool_takes_memory_only_as_it_is_used(backend):
    before = psutil.Process().memory_info().rss
    cache = backend.new_kv_cache(2**30 // backend.kv_block_bytes(2, 64), 2, 64)
    batch = make_batch(Chunk([0], 0, [0]))
    cache.rope_and_store(batch, backend.empty(1, 6 * 64), Rotation(backend.empty(1, 64)))
    assert psutil.Process().memory_info().rss - before < 2**24
