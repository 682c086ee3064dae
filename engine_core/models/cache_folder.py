"""A private folder of bounded size, which any number of processes use at once.

Each entry is a folder with a lock. A file appears in it whole or not at all, and is never changed
afterwards, so removing an entry does no harm to a process that has its files open.
"""

import errno
import fcntl
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader, BufferedWriter
from pathlib import Path

logger = logging.getLogger(__name__)

_ENTRY = re.compile(r"(weights|digest|names)-[0-9a-f]{32}")  # nothing else is ever removed
_LOCK = "lock"
_SMALLEST_ENTRY = 8192  # bytes of a disk
_POLL_SECONDS = 0.02


class CacheFolder:
    def __init__(self, path: Path, limit: int, patience: float) -> None:
        """It waits `patience` seconds for another process, which may be frozen."""
        self.path, self.limit, self._patience = path, limit, patience

    def create(self, size: int) -> None:
        """Raises OSError if it could never hold an entry of that size."""
        if size > self.limit:
            message = f"they take {size:,} bytes, and weight_cache_bytes is {self.limit:,}"
            raise OSError(errno.EFBIG, message)
        if not self.path.is_absolute():
            raise OSError(errno.ENOENT, "the user has no home folder")
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextmanager
    def entry(self, name: str) -> Iterator[Path]:
        """Locks it and marks it as used. On a read-only disk it does neither."""
        entry = self.path / name
        with ExitStack() as held:
            with suppress(OSError):
                entry.mkdir(mode=0o700, exist_ok=True)
                held.enter_context(_locked(entry, self._patience))
                os.utime(entry)
            yield entry

    def wait_for_others(self) -> None:
        """Until the entries that are being made are done."""
        with suppress(OSError):
            for entry in self._entries():
                with suppress(OSError), _locked(entry, self._patience):
                    pass

    def make_room(self, entry: Path, size: int) -> None:
        """Empties the caller's entry, and removes the least recently used until `size` fits."""
        for path in entry.iterdir():
            if path.name != _LOCK:
                path.unlink(missing_ok=True)
        others = []
        for other in self._entries():
            with suppress(OSError):  # another process has just removed it
                own = sum(path.stat().st_size for path in other.iterdir())
                others.append((other.stat().st_mtime_ns, other, max(own, _SMALLEST_ENTRY)))
        others = sorted(each for each in others if each[1] != entry)
        # Other programs need the disk too, so the cache takes half of what it could.
        used = sum(own for _, _, own in others)
        room = min(self.limit, (shutil.disk_usage(self.path).free + used) // 2)
        for _, other, own in others if size <= room else ():
            if used + size <= room:
                break
            with suppress(OSError), _locked(other, 0):
                shutil.rmtree(other)
                used -= own
        if used + size > room:
            message = f"they take {size:,} bytes, and it has room for {max(room - used, 0):,}"
            raise OSError(errno.ENOSPC, message)

    def _entries(self) -> list[Path]:
        return [path for path in self.path.iterdir() if _ENTRY.fullmatch(path.name)]


@contextmanager
def writing(path: Path) -> Iterator[BufferedWriter]:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


@contextmanager
def reading(path: Path) -> Iterator[BufferedReader]:
    """Whoever can write a file here chooses the model's answers, so it must be the user's own."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_uid not in (os.geteuid(), 0):
            raise OSError(errno.EACCES, f"{path.name} belongs to another user")
        yield file


@contextmanager
def _locked(entry: Path, patience: float) -> Iterator[None]:
    """The system frees the lock of a process that dies."""
    descriptor = os.open(entry / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        deadline, told = time.monotonic() + patience, False
        while not _try_to_lock(descriptor):
            if time.monotonic() >= deadline:
                raise TimeoutError
            if not told:
                logger.info("Waiting for another core, which is using %s.", entry)
            told = True
            time.sleep(_POLL_SECONDS)
        yield
    finally:
        os.close(descriptor)


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
