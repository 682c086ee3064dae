"""Placement on made-up machines, whose files are laid out as Linux's are."""

import errno
import os
from unittest.mock import Mock

import pytest

from engine_core.backends.numa import bind_core, nodes_for_copy
from engine_core.proto.config import make_config

GIB = 2**30


class Machine:
    def __init__(self, root, monkeypatch):
        self.root, self.allowed = root, set()
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: self.allowed, raising=False)
        monkeypatch.setattr(os, "sched_setaffinity", self._confine, raising=False)

    def _confine(self, pid, cpus):
        assert pid == 0 and cpus <= self.allowed
        self.allowed = set(cpus)

    def write(self, name, content):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(f"{content}\n")

    def node(self, number, cpulist):
        folder = f"sys/devices/system/node/node{number}"
        self.write(f"{folder}/cpulist", cpulist)
        self.write(f"{folder}/meminfo", f"Node {number} MemTotal:       {64 * 2**20} kB")

    def nodes(self, *sizes):
        for number, size in enumerate(sizes):
            first = sum(sizes[:number])
            self.node(number, f"{first}-{first + size - 1}")
        self.allowed = set(range(sum(sizes)))

    def place(self, shares, **options):
        """Each core's processors and threads. Each starts from its launcher's affinity."""
        config, launchers, found = make_config(model="m", device="cpu", **options), self.allowed, []
        for seat in range(shares):
            threads = bind_core(config, seat, shares, self.root).threads
            found.append((self.allowed, threads))
            self.allowed = launchers
        return found


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def cpus(first, end):
    return set(range(first, end))


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((32, 32), [(0, 64, None)]),
        ((64,), [(0, 64, None)] * 2),
        ((32, 32), [(0, 32, 32), (32, 64, 32)]),
        ((32, 32), [(0, 32, 16)] * 2 + [(32, 64, 16)] * 2),
        ((8, 8, 8, 8), [(0, 16, 16), (16, 32, 16)]),
        ((30, 30), [(0, 30, 20), (0, 60, None), (30, 60, 20)]),
        ((8, 8, 8), [(0, 16, 12), (8, 24, 12)]),
        ((30, 32), [(0, 30, 30), (30, 62, 31)]),
        ((60, 2), [(0, 62, None)]),
        ((1, 1), [(0, 1, 1), (0, 1, 1), (1, 2, 1)]),
        ((1,) * 12, [(number, number + 1, 1) for number in range(12)]),
    ],
)
def test_cores_take_the_nodes_under_their_share_of_the_processors(machine, sizes, expected):
    machine.nodes(*sizes)
    assert machine.place(len(expected)) == [(cpus(a, b), threads) for a, b, threads in expected]


def test_hyperthreads_stay_with_their_core_and_a_node_of_memory_alone_gets_none(machine):
    machine.node(0, "0-3,8-11"), machine.node(1, ""), machine.node(4, "4-7,12-15")
    for cpu in range(16):
        name = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        machine.write(name, f"{cpu % 8},{cpu % 8 + 8}")
    machine.allowed = cpus(0, 16)
    assert machine.place(2) == [(cpus(0, 4) | cpus(8, 12), 4), (cpus(4, 8) | cpus(12, 16), 4)]


def test_cores_keep_within_the_affinity_and_the_quota(machine):
    machine.nodes(8, 8, 8)
    machine.allowed = cpus(12, 20)
    assert machine.place(2) == [(cpus(12, 16), 4), (cpus(16, 20), 4)]
    machine.write("proc/self/cgroup", "0::/")
    machine.write("sys/fs/cgroup/cpu.max", "600000 100000")
    assert machine.place(2) == [(cpus(12, 16), 3), (cpus(16, 20), 3)]


def test_threads_that_are_asked_for_are_never_crowded_onto_a_node(machine):
    machine.nodes(8, 8)
    assert machine.place(2, threads=3) == [(cpus(0, 8), 3), (cpus(8, 16), 3)]
    assert machine.place(2, threads=9) == [(cpus(0, 16), 9)] * 2


def test_a_core_that_cannot_be_placed_runs_anywhere(machine, monkeypatch, caplog):
    machine.allowed, anywhere = cpus(0, 16), [(cpus(0, 16), None)] * 2
    assert machine.place(2) == anywhere  # with no files
    machine.nodes(8, 8)
    on_gpu = make_config(model="m", device="cuda:0")
    assert bind_core(on_gpu, 0, 2, machine.root) == on_gpu and machine.allowed == cpus(0, 16)
    monkeypatch.setattr(os, "sched_setaffinity", Mock(side_effect=OSError(errno.EPERM, "Denied")))
    assert machine.place(2) == anywhere and "NUMA node 1: Denied" in caplog.text
    machine.node(1, "8-")
    assert machine.place(2) == anywhere


def test_a_confined_core_has_its_own_copy_of_a_file_if_all_nodes_could(machine):
    def copy(gib, room=1000):
        return nodes_for_copy(gib * GIB, room * GIB, machine.root)

    machine.nodes(8, 8, 8, 8)
    assert copy(1) == ()
    machine.allowed = cpus(16, 32)
    assert (copy(64), copy(65)) == ((2, 3), ())
    assert (copy(10, room=20), copy(10, room=19)) == ((2, 3), ())
    machine.write("proc/self/cgroup", "0::/")
    machine.write("sys/fs/cgroup/memory.max", 40 * GIB)
    assert (copy(10), copy(11)) == ((2, 3), ())
