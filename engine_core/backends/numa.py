"""Keeps each of a launcher's cores on NUMA nodes of its own.

Linux takes a page from the node of the thread that first touches it, so only the affinity is set.
The files are those of the kernel's Documentation/ABI/stable/sysfs-devices-node. Where they are
missing or cannot be read, the machine counts as one node.
"""

import logging
import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from engine_core.backends.host import ROOT, memory_limit, physical_cores, usable_cores
from engine_core.proto.config import EngineConfig

logger = logging.getLogger(__name__)

SLIVER = 8
"""A core gives up a node that would hold under one in this many of its threads."""


class Node(NamedTuple):
    number: int
    cpus: frozenset[int]  # those that this thread's affinity allows, which a cpuset bounds
    memory: int  # bytes


def bind_core(config: EngineConfig, seat: int, shares: int, root: Path = ROOT) -> EngineConfig:
    """Confines this thread, and all that it starts, to the nodes of one in `shares` cores.

    The physical cores are laid out node after node and cut into equal runs. A core takes the nodes
    that its run touches. The options then name its threads, which could no longer be counted.
    """
    nodes = [node for node in read_nodes(root) if node.cpus]
    if config.device != "cpu" or shares < 2 or len(nodes) < 2:
        return config
    line = [node for node in nodes for _ in range(physical_cores(node.cpus, root))]
    start = seat * len(line) // shares
    run = Counter(line[start : max(start + 1, (seat + 1) * len(line) // shares)])
    own = {node: n for node, n in run.items() if n * SLIVER >= run.total()} or run
    cpus = frozenset[int]().union(*(node.cpus for node in own))
    threads = config.threads or max(1, min(sum(own.values()), usable_cores(root) // shares))
    if len(own) == len(nodes) or threads > physical_cores(cpus, root):
        return config
    numbers = ", ".join(str(node.number) for node in own)
    try:
        os.sched_setaffinity(0, cpus)
    except OSError as error:
        logger.warning("This core cannot be kept on NUMA node %s: %s.", numbers, error.strerror)
        return config
    logger.info("This core runs on NUMA node %s.", numbers)
    return replace(config, threads=threads)


def nodes_for_copy(size: int, room: int, root: Path = ROOT) -> tuple[int, ...]:
    """The nodes that this thread is confined to, if they can afford their own copy of a file.

    All processes share a mapped file's pages, which lie on the node of the first to touch them. The
    copies for all nodes must fit in `room` bytes of disk, and leave half of the memory free.
    """
    nodes = read_nodes(root)
    own = [node for node in nodes if node.cpus]
    if not own or len(own) == len(nodes):
        return ()
    everywhere = size * len(nodes) / len(own)
    fits = 2 * size <= sum(node.memory for node in own) and 2 * everywhere <= memory_limit(root)
    return tuple(node.number for node in own) if fits and everywhere <= room else ()


def read_nodes(root: Path = ROOT) -> list[Node]:
    """Those that have processors, in order."""
    nodes = []
    try:
        for folder in (root / "sys/devices/system/node").glob("node[0-9]*"):
            if cpus := _parse_list((folder / "cpulist").read_text()):
                total = re.search(r"MemTotal: *(\d+) kB", (folder / "meminfo").read_text())
                memory = 1024 * int(total[1]) if total else 0
                nodes.append(Node(int(folder.name[4:]), cpus & os.sched_getaffinity(0), memory))
    except (OSError, ValueError):
        return []
    return sorted(nodes)


def _parse_list(text: str) -> frozenset[int]:
    """Such as `0-3,8,10-11`."""
    spans = (part.split("-") for part in text.strip().split(",") if part)
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
