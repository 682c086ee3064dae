"""A block store in a private folder of bounded size, which any number of processes use at once.

An entry is a file, which appears whole or not at all. Its time of modification says when it was
last used. The file `usage` is the writers' lock, and counts the bytes that they have added since
the folder was last measured. Readers take no lock.

Nothing is synced to the disk: what a power cut tears fails its checksum.
"""

import errno
import fcntl
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from engine_core.kv_store.interface import Entry

KEPT_SHARE = 0.9
"""A full folder is cut to this share of its limit, so that it is seldom measured."""

LOCK_SECONDS = 10.0
ABANDONED_SECONDS = 120.0
"""A file that has been half written for this long was left by a core that was killed."""

_OURS = re.compile(r"[0-9a-f]{64}\.(kv|[0-9a-f]{8}\.part)")  # nothing else is ever removed
_DISK_BLOCK = 4096
_COUNT_DIGITS = 20


class FolderStore:
    def __init__(self, path: str, limit: int) -> None:
        self.label = os.path.abspath(os.path.expanduser(path))
        # The folder that was given may be open to others, as a volume or /tmp is.
        self._folder = os.path.join(self.label, f"kv-{os.geteuid()}")
        self._limit = limit
        self._has_measured = False

    def has(self, names: Sequence[bytes]) -> list[bool]:
        return [os.access(self._path(name), os.F_OK, follow_symlinks=False) for name in names]

    def touch(self, used_at: Mapping[bytes, int]) -> list[bool]:
        found = []
        for name, when in used_at.items():
            try:
                os.utime(self._path(name), ns=(when, when), follow_symlinks=False)
                found.append(True)
            except FileNotFoundError:
                found.append(False)
        return found

    def get(self, names: Sequence[bytes], size: int) -> list[bytes | str | None]:
        return [self._read(self._path(name), size + 1) for name in names]

    def put(self, entries: Sequence[Entry]) -> None:
        with self._usage() as usage:
            for entry in entries:
                self._write(entry, usage)

    def delete(self, names: Sequence[bytes]) -> None:
        for path in map(self._path, names):
            with suppress(FileNotFoundError):
                (shutil.rmtree if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)

    def _path(self, name: bytes, suffix: str = "kv") -> str:
        return f"{self._folder}/{name.hex()}.{suffix}"

    def _read(self, path: str, most: int) -> bytes | str | None:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                # Whoever can write an entry chooses the model's answers.
                if os.fstat(descriptor).st_uid != os.geteuid():
                    return "it belongs to another user"
                return os.read(descriptor, most)
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            return None
        except OSError as error:
            return f"it cannot be read: {error.strerror}"

    def _write(self, entry: Entry, usage: int) -> None:
        size = len(entry.header) + entry.content.size
        part = self._path(entry.name, f"{secrets.token_hex(4)}.part")
        try:
            with _locked(usage):
                self._reserve(_on_disk(size), usage)
                file = open(part, "xb", opener=_private)  # noqa: SIM115
                file.truncate(size)  # so that whoever measures the folder counts it
            with file:
                file.write(entry.header)
                file.write(entry.content.data)
            with _locked(usage):  # or it could be missed under both of its names
                os.utime(part, ns=(entry.used_at, entry.used_at))
                os.replace(part, self._path(entry.name))
        except BaseException:
            with suppress(OSError):
                os.unlink(part)
            raise

    @contextmanager
    def _usage(self) -> Iterator[int]:
        """It is opened anew each time, since the folder may have been removed."""
        os.makedirs(self.label, mode=0o700, exist_ok=True)
        with suppress(FileExistsError):
            os.mkdir(self._folder, 0o700)
        status = os.lstat(self._folder)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise OSError(errno.EACCES, f"{self._folder} is not a folder of this user's")
        if status.st_mode & 0o077:
            os.chmod(self._folder, 0o700)
        descriptor = _private(f"{self._folder}/usage", os.O_RDWR | os.O_CREAT)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _reserve(self, size: int, usage: int) -> None:
        """A core that is killed after this leaves the count too high, which does no harm."""
        count = os.pread(usage, _COUNT_DIGITS, 0)
        known = self._has_measured and len(count) == _COUNT_DIGITS and count.isdigit()
        if not known or (used := int(count)) + size > self._room(used):
            used, self._has_measured = self._make_room(size), True
        os.pwrite(usage, b"%0*d" % (_COUNT_DIGITS, used + size), 0)

    def _room(self, used: int) -> int:
        """Other programs need the disk too, so the store takes half of what it could."""
        return min(self._limit, (shutil.disk_usage(self._folder).free + used) // 2)

    def _make_room(self, size: int) -> int:
        """Measures the folder, and returns what is left in it."""
        entries, used, abandoned = [], 0, time.time() - ABANDONED_SECONDS
        with os.scandir(self._folder) as listing:
            for file in (each for each in listing if _OURS.fullmatch(each.name)):
                with suppress(FileNotFoundError):
                    status = file.stat(follow_symlinks=False)
                    if file.name.endswith(".kv"):
                        entries.append((status.st_mtime_ns, file.path, _on_disk(status.st_size)))
                    elif status.st_mtime < abandoned:
                        os.unlink(file.path)
                        continue
                    used += _on_disk(status.st_size)
        room = self._room(used)
        for _, path, own in sorted(entries) if size <= room else ():
            if used + size <= KEPT_SHARE * room:
                break
            with suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(path)
            used -= own
        if used + size > room:
            cause = "kv_store_bytes" if room == self._limit else "its disk"
            message = f"a block takes {size:,} bytes, and {cause} leaves {max(room - used, 0):,}"
            raise OSError(errno.ENOSPC, message)
        return used


def _on_disk(size: int) -> int:
    return size + -size % _DISK_BLOCK


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


@contextmanager
def _locked(descriptor: int) -> Iterator[None]:
    """The system frees the lock of a process that dies, but not of one that is frozen."""
    deadline, pause = time.monotonic() + LOCK_SECONDS, 1e-4
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        if time.monotonic() > deadline:
            raise OSError(errno.EBUSY, f"another core has held its lock for {LOCK_SECONDS:g} s")
        time.sleep(pause := min(2 * pause, 0.02))
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
