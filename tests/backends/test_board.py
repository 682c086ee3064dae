"""Pools in one process stand for cores here, and slots that the test writes for busy neighbours."""

import os
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pytest

from engine_core.backends.cpu.backend import CpuBackend
from engine_core.proto.launch import Board

FOR_EVER, LONG_AGO = 2**47, 1


def claim(threads, until=FOR_EVER):
    return until << 16 | threads


def on_board(slots, own, threads, processors):
    backend = CpuBackend(threads, "float16")
    backend._kernels.join_board(slots, own, processors)
    return backend


def normed(backend, rows=64):
    x = np.random.default_rng(0).standard_normal((rows, 256), np.float32)
    backend.rms_norm(x, np.ones(256, np.float32), 1e-5, out := np.full_like(x, np.nan))
    return out


@pytest.mark.parametrize(
    ("threads", "others", "allowed"),
    [
        (4, [], 4),
        (6, [], 6),  # --threads may exceed the processors
        (4, [claim(4, LONG_AGO)], 4),  # that one is idle, frozen or dead
        (4, [claim(4)], 2),
        (2, [claim(2)], 2),  # data-parallel cores fit side by side
        (2, [claim(2), claim(4)], 1),
        (4, [claim(4)] * 7, 1),
    ],
)
def test_busy_pools_divide_the_processors_in_proportion(threads, others, allowed):
    backend = on_board(np.array([0, *others], np.uint64), 0, threads, processors=4)
    assert np.array_equal(normed(backend), normed(CpuBackend(1, "float16")))
    assert backend._kernels.allowed_threads() == allowed


def test_no_processor_is_left_out_when_they_do_not_divide_evenly():
    shares = []
    for own in range(3):
        normed(backend := on_board(np.array([claim(8)] * 3, np.uint64), own, 8, processors=8))
        shares.append(backend._kernels.allowed_threads())
    assert sorted(shares) == [2, 3, 3]


def test_a_share_that_changes_in_mid_job_loses_no_task():
    slots, done = np.zeros(2, np.uint64), threading.Event()
    backend, expected = on_board(slots, 0, 4, 4), normed(CpuBackend(1, "float16"), 2000)

    def come_and_go():
        while not done.wait(0.0001):
            slots[1] = 0 if slots[1] else claim(60)

    (neighbour := threading.Thread(target=come_and_go)).start()
    try:
        assert all(np.array_equal(normed(backend, 2000), expected) for _ in range(10))
    finally:
        done.set()
        neighbour.join()


def test_a_slot_is_taken_while_its_process_lives_and_free_once_it_is_killed():
    def slots_after_a_job():
        (backend := CpuBackend(3, "float16")).share_processors(Board(file.fileno(), 4))
        normed(backend)
        return (np.frombuffer(os.pread(file.fileno(), 16, 0), np.uint64) & 0xFFFF).tolist()

    with tempfile.TemporaryFile() as file:
        file.truncate(16)
        script = f"import fcntl; fcntl.lockf({file.fileno()}, fcntl.LOCK_EX, 1); print(); input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [file.fileno()]}
        with subprocess.Popen([sys.executable, "-u", "-c", script], **pipes) as other:
            other.stdout.readline()
            assert slots_after_a_job() == [0, 3]
            other.kill()
        assert slots_after_a_job() == [3, 3]
