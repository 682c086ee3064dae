"""A core's place on the board by which a server's cores divide the processors (`kernels/pool.cpp`).

The board is a file with no name, which each core inherits open. A process owns a slot by locking
it, so the slot is free again however the process ends.
"""

import fcntl
import logging
import mmap
from typing import TYPE_CHECKING

import numpy as np

from engine_core.proto.launch import Board

if TYPE_CHECKING:
    from engine_core.backends.cpu._portable import Kernels

logger = logging.getLogger(__name__)


def join_board(kernels: "Kernels", board: Board) -> None:
    slots = np.frombuffer(mmap.mmap(board.descriptor, 0), np.uint64)
    for slot in range(len(slots)):
        try:
            fcntl.lockf(board.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot * slots.itemsize)
        except (BlockingIOError, PermissionError):
            continue
        return kernels.join_board(slots, slot, board.processors)
    logger.warning("%d cores share the processors already, so this one will not.", len(slots))
