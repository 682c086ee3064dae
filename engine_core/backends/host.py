"""The processors and memory that this process may use, within its affinity and its cgroups."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores, since two threads on one core share the units that the kernels saturate."""
    if hasattr(os, "sched_getaffinity"):
        count = physical_cores(os.sched_getaffinity(0), root)
    else:
        count = psutil.cpu_count(logical=False) or 1
    for group in _cgroups(root, "cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit():
            count = min(count, math.ceil(int(quota) / int(period)))
    return count


def physical_cores(cpus: Iterable[int], root: Path = ROOT) -> int:
    folder = root / "sys/devices/system/cpu"
    return len({_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def processor_name(root: Path = ROOT) -> str:
    """Its model, as Linux describes the first processor. Elsewhere, only the architecture."""
    first = _read(root / "proc/cpuinfo").partition("\n\n")[0]
    lines = (line.partition(":") for line in first.splitlines())
    fields = {name.strip(): value.strip() for name, _, value in lines}
    parts = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    return " ".join([os.uname().machine, *(fields[name] for name in parts if name in fields)])


def memory_limit(root: Path = ROOT) -> float:
    """That of the tightest cgroup, or infinity."""
    limits = map(_memory_limit, _cgroups(root, "memory"))
    return min((int(limit) for limit in limits if limit.isdigit()), default=math.inf)


def free_memory(root: Path = ROOT) -> int:
    free: int = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        limit = _memory_limit(group)
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            # Cached files count as used, the checkpoint among them, but give way when pressed.
            stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            cached = sum(
                int(stats.get(f"total_{kind}", stats.get(kind, 0)))
                for kind in ("active_file", "inactive_file")
            )
            free = min(free, int(limit) - int(used) + cached)
    return max(free, 0)


def _memory_limit(group: Path) -> str:
    return _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in version 1 or 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
