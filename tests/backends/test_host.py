import os

import pytest

from engine_core.backends.host import free_memory, processor_name, usable_cores


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Makes a file system's root that holds the given files, on a machine with eight processors."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)

    def make(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return make


def test_without_limits_the_machine_is_usable(root):
    files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}
    assert usable_cores(root(files)) == 8
    assert free_memory(root({"sys/fs/cgroup/memory.max": "max"})) > 2**20


def test_the_threads_of_one_core_count_once(root):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    assert usable_cores(root({siblings.format(i): f"{i % 4},{i % 4 + 4}" for i in range(8)})) == 4


def test_the_tightest_ancestor_limits_a_version_2_cgroup(root):
    folder = root(
        {
            "proc/self/cgroup": "0::/pod/container",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
            "sys/fs/cgroup/pod/memory.max": 1000,
            "sys/fs/cgroup/pod/memory.current": 900,
            "sys/fs/cgroup/pod/memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
            "sys/fs/cgroup/pod/container/cpu.max": "600000 100000",
            "sys/fs/cgroup/pod/container/memory.max": 5000,
            "sys/fs/cgroup/pod/container/memory.current": 800,
        }
    )
    assert (usable_cores(folder), free_memory(folder)) == (3, 400)


def test_a_version_1_cgroup_may_be_mounted_at_the_root(root):
    folder = root(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 1000,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 700,
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50",
        }
    )
    assert (usable_cores(folder), free_memory(folder)) == (1, 350)


def test_a_processor_is_named_by_its_model_and_not_by_its_state(root):
    def name(*fields):
        return processor_name(root({"proc/cpuinfo": "\n".join(fields)})).partition(" ")[2]

    x86 = "processor\t: 0", "cpu family\t: 25", "model\t\t: 1", "model name\t: AMD EPYC"
    assert name(*x86, "cpu MHz\t\t: 2445.4", "", "model\t\t: 2") == "AMD EPYC 25 1"
    assert name("BogoMIPS\t: 50.00", "CPU implementer\t: 0x41", "CPU part\t: 0xd0c") == "0x41 0xd0c"
