"""An entry's name and its bytes.

    | "ECKV" | version: u32 | size: u64 | name: 32 bytes | xxh3-128 of the pages | the pages |

A name is a hash of a block's key under a *root*, which covers all else that decides the block's
bytes. So cores that would compute other bytes never ask for each other's entries.
"""

import hashlib
import struct
import sys
from typing import NamedTuple

import numpy as np
import xxhash

from engine_core.backends.pages import Bytes
from engine_core.code_digest import code_digest
from engine_core.kv_cache.table import BlockTable

VERSION = 1

_MAGIC = b"ECKV"
_HEADER = struct.Struct("<4sIQ32s16s")
HEADER_BYTES = _HEADER.size

# The source that computes and lays out a block, so that no release reads another's. The compiled
# kernels differ by processor, and their revision is in the fingerprint.
_COMPUTING_CODE = "backends", "kv_cache", "models", "runner/inputs"


class DamagedEntryError(Exception):
    """Its message completes "An entry was not used, since"."""


class Roots(NamedTuple):
    text: bytes
    images: bytes  # for blocks that have seen an image, since a vision tower rounds by machine

    @classmethod
    def of(cls, identity: object, tower: object) -> "Roots":
        """The `repr` of each holds all that decides the bytes."""
        common = code_digest(_COMPUTING_CODE), sys.byteorder, identity
        return cls(
            *(hashlib.blake2s(ascii(each).encode()).digest() for each in (common, (common, tower)))
        )


class Names:
    """Of one sequence's entries."""

    def __init__(self, roots: Roots, table: BlockTable) -> None:
        images = table.request.mm_features
        self._roots = roots
        self._first_seeing = images[0].offset // table.block_size if images else sys.maxsize

    def of(self, key: bytes, index: int) -> bytes:
        """`key` is the pool's, for the sequence's block of that index."""
        root = self._roots.text if index < self._first_seeing else self._roots.images
        return hashlib.blake2s(key, key=root).digest()


def header_of(name: bytes, content: Bytes) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, content.size, name, xxhash.xxh3_128_digest(content.data))


def content_of(entry: bytes, name: bytes, size: int) -> Bytes:
    """Raises DamagedEntryError unless it is whole, and the one that was asked for."""
    if len(entry) < HEADER_BYTES or not entry.startswith(_MAGIC):
        raise DamagedEntryError("it has no header")
    _, version, stated_size, stated_name, checksum = _HEADER.unpack_from(entry)
    content = np.frombuffer(entry, np.uint8, offset=HEADER_BYTES)
    if version != VERSION:
        raise DamagedEntryError(f"its format has version {version}, and this core's has {VERSION}")
    if stated_name != name:
        raise DamagedEntryError("it was saved under another name")
    if not content.size == stated_size == size:
        raise DamagedEntryError(f"it does not hold the {size:,} bytes of a block")
    if checksum != xxhash.xxh3_128_digest(content.data):
        raise DamagedEntryError("its checksum is wrong")
    return content
