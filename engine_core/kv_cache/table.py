"""What one sequence holds of the pool, and the keys of its blocks.

A block's key is a cryptographic hash of its tokens, its images and the key before it, so equal keys
mean equal prefixes.
"""

import hashlib
from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from operator import attrgetter

import msgspec

from engine_core.proto.messages import EngineCoreRequest
from engine_core.proto.multimodal import MultiModalFeature


@dataclass(slots=True, eq=False)
class BlockTable:
    request: EngineCoreRequest
    block_size: int
    keys: list[bytes]  # the root's, then each block's; they outlive a preemption
    # The pages of its keys and values, as a backend reads them: a row for each of the layout's
    # tables. Each claim and each release makes a new list.
    rows: "list[array[int]]" = field(default_factory=list)
    claimed: bool = False
    num_published: int = 0
    epoch: int = 0  # the cache's, when these blocks were claimed

    @classmethod
    def of(cls, request: EngineCoreRequest, block_size: int) -> "BlockTable":
        adapter = request.adapter and request.adapter.digest
        return cls(request, block_size, [_key(request.cache_salt, adapter)])

    def share_keys(self, other: "BlockTable") -> None:
        """Of a table for the same tokens, so that they are hashed and held once."""
        if self.keys[0] == other.keys[0] and self.request.mm_features == other.request.mm_features:
            self.keys = other.keys

    def key_of(self, token_ids: list[int], blocks: int) -> bytes:
        """Of the sequence's first so many blocks, and so of the last of them."""
        keys = self.keys
        while (count := len(keys)) <= blocks:
            end, images = count * self.block_size, self.request.mm_features
            start = end - self.block_size
            opened = images and _beginning_between(images, start, end)
            keys.append(_key(keys[-1], token_ids[start:end], opened))
        return keys[blocks]


def _key(*fields: object) -> bytes:
    # msgpack frames every field, so a value in one can never pass for a value in another.
    return hashlib.blake2s(msgspec.msgpack.encode(fields)).digest()


def _beginning_between(
    images: list[MultiModalFeature], start: int, end: int
) -> list[tuple[bytes, int, int]]:
    first, last = (bisect_left(images, at, key=attrgetter("offset")) for at in (start, end))
    return [(image.digest, image.offset, image.length) for image in images[first:last]]
