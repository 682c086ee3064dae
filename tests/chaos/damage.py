"""Harm to a block store's folder: entries that are spoilt, and writers that die at their work."""

import os
import struct
from contextlib import suppress
from pathlib import Path

import xxhash

from engine_core.kv_store.entries import HEADER_BYTES, VERSION

DAMAGES = ["torn", "truncated", "altered", "swapped", "another version"]

_DYING_WRITER = """
import builtins, os, random, signal, sys

class Dying:
    def __init__(self, file): self.file = file
    def __getattr__(self, name): return getattr(self.file, name)
    def __enter__(self): return self
    def __exit__(self, *exception): self.file.close()
    def write(self, content):
        if len(content := bytes(content)) <= {header}:
            return self.file.write(content)
        self.file.write(content[: random.randrange(1, len(content) // 2)])
        self.file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

def open(path, *arguments, open=builtins.open, **options):
    file = open(path, *arguments, **options)
    is_doomed = str(path).endswith(".part") and os.path.exists(f"{folder}/doomed-{{os.getpid()}}")
    return Dying(file) if is_doomed else file

if "engine_core.core" in sys.orig_argv:
    builtins.open = open
"""


def with_mortal_writers(folder):
    """An environment in which a core that has been doomed gets SIGKILL part of the way through the
    next entry that it writes. A write takes microseconds, so no other process could hit one."""
    script = _DYING_WRITER.format(folder=folder, header=HEADER_BYTES)
    Path(folder, "sitecustomize.py").write_text(script)
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def doom(folder, pid):
    (marker := Path(folder, f"doomed-{pid}")).touch()
    return marker


def half_written(store):
    """The files that have an entry's header, and pages that do not match its checksum."""
    found = set()
    for path in Path(store).glob("*/*.part"):
        with suppress(FileNotFoundError):
            content = path.read_bytes()
            checksum, pages = content[HEADER_BYTES - 16 : HEADER_BYTES], content[HEADER_BYTES:]
            if any(checksum) and xxhash.xxh3_128_digest(pages) != checksum:
                found.add(path)
    return found


def damage(store, kind, rng):
    """Spoils one entry in ten, in place and while cores use them. Returns how many."""
    entries, count = sorted(Path(store).glob("*/*.kv")), 0
    for path in rng.sample(entries, -(-len(entries) // 10)):
        with suppress(FileNotFoundError), open(path, "r+b") as file:  # the store evicts meanwhile
            if len(content := file.read()) > HEADER_BYTES:
                spoilt = _spoil(content, kind, rng.choice(entries).read_bytes(), rng)
                file.seek(0)
                file.write(spoilt)
                file.truncate()
                count += spoilt != content
    return count


def _spoil(content, kind, other, rng):
    at = rng.randrange(HEADER_BYTES, len(content))
    match kind:
        case "torn":  # as a power cut leaves it
            return content[:at].ljust(len(content), b"\0")
        case "truncated":
            return content[: rng.choice([0, rng.randrange(HEADER_BYTES), at])]
        case "altered":
            return content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]
        case "swapped":  # a sound entry, of either model, under another's name
            return other
        case "another version":  # sound in all else, with pages that are laid out otherwise
            pages = content[HEADER_BYTES:][::-1]
            start = content[:4] + struct.pack("<I", VERSION + 1) + content[8 : HEADER_BYTES - 16]
            return start + xxhash.xxh3_128_digest(pages) + pages
