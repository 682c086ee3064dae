"""Each sequence's block table, and the prefix cache that lets sequences share blocks.

A block's key is a cryptographic hash of its tokens, its images and the key before it, so equal keys
mean equal prefixes. Only full blocks are shared, and a shared block is never written again.
"""

import hashlib
from array import array
from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter

import msgspec

from engine_core.proto.messages import EngineCoreRequest
from engine_core.proto.multimodal import MultiModalFeature


class BlockPool:
    """Reference-counted blocks. A block that nobody holds keeps its contents until it is reused.

    Every operation is O(1), and nothing is made for a block until it is first handed out.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders: list[int] = []  # by block id, for the blocks used so far
        self._blank: list[int] = []  # free, with nothing worth keeping
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free and cached, oldest first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders) + len(self._blank) + len(self._evictable)

    def lookup(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def is_free(self, block: int) -> bool:
        return self._holders[block] == 0

    def take(self) -> int:
        """A free block to write in. Blank ones go first, so that memory follows use."""
        if self._blank:
            block = self._blank.pop()
        elif len(self._holders) < self.num_blocks:
            block = len(self._holders)
            self._holders.append(0)
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        """Hold a block that `lookup` found."""
        self._evictable.pop(block, None)
        self._holders[block] += 1

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block] == 0:
            if block in self._key_of:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Let others find a full block that the caller holds, unless they can find its twin."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def unpublish(self, block: int) -> None:
        """Hide a block that the caller holds."""
        if block in self._key_of:
            del self._block_of[self._key_of.pop(block)]

    def unpublish_all(self) -> None:
        self._blank.extend(self._evictable)
        self._evictable.clear()
        self._block_of.clear()
        self._key_of.clear()


@dataclass(slots=True)
class BlockTable:
    keys: list[bytes]  # the root's, then each block's; they outlive a preemption
    images: list[MultiModalFeature]
    block_ids: "array[int]" = field(default_factory=lambda: array("i"))  # as a backend reads it
    num_published: int = 0
    epoch: int = 0  # the cache's, when these blocks were claimed

    def share_keys(self, other: "BlockTable") -> None:
        """Of a table for the same tokens, so that they are hashed and held once."""
        if self.keys[0] == other.keys[0] and self.images == other.images:
            self.keys = other.keys


def _key(*fields: object) -> bytes:
    # msgpack frames every field, so a value in one can never pass for a value in another.
    return hashlib.blake2s(msgspec.msgpack.encode(fields)).digest()


class KVCacheManager:
    def __init__(self, num_blocks: int, block_size: int, enable_prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self.caching = enable_prefix_caching
        self._epoch = 0

    @property
    def usage(self) -> float:
        return 1 - self.pool.num_free / self.pool.num_blocks

    def new_table(self, request: EngineCoreRequest) -> BlockTable:
        adapter = request.adapter and request.adapter.digest
        return BlockTable([_key(request.cache_salt, adapter)], request.mm_features)

    def estimate(self, table: BlockTable, token_ids: list[int], max_cached: int, guess: int) -> int:
        """How many tokens `claim` would reuse, in time that follows the change from a guess."""
        most = max_cached // self.block_size
        hits = min(guess // self.block_size, most)
        while hits and self._find(table, token_ids, hits - 1) is None:
            hits -= 1
        while hits < most and self._find(table, token_ids, hits) is not None:
            hits += 1
        return hits * self.block_size

    def claim(self, table: BlockTable, token_ids: list[int], max_cached: int) -> int | None:
        """Fill an empty table with room for all the tokens, reusing up to `max_cached` of them.

        Return how many are reused, or None, with nothing changed, if the pool is too full.
        """
        hits = self._cached_prefix(table, token_ids, max_cached // self.block_size)
        wanted = -(-len(token_ids) // self.block_size) - len(hits)
        if wanted + sum(map(self.pool.is_free, hits)) > self.pool.num_free:
            return None
        for block in hits:
            self.pool.share(block)
        table.block_ids = array("i", hits + [self.pool.take() for _ in range(wanted)])
        table.num_published = len(hits)
        table.epoch = self._epoch
        return len(hits) * self.block_size

    def catch_up(
        self, table: BlockTable, token_ids: list[int], num_computed: int, max_cached: int
    ) -> int:
        """Take over the blocks that others have computed since the claim. Return the new count."""
        while (index := num_computed // self.block_size) < max_cached // self.block_size:
            block = self._find(table, token_ids, index)
            if block is None or table.epoch != self._epoch:
                break
            self.pool.share(block)
            self.pool.release(table.block_ids[index])
            table.block_ids[index], table.num_published = block, index + 1
            num_computed = (index + 1) * self.block_size
        return num_computed

    def grow(self, table: BlockTable, num_tokens: int) -> bool:
        """Make room for `num_tokens`, or return False if the pool runs out first."""
        while len(table.block_ids) * self.block_size < num_tokens:
            if not self.pool.num_free:
                return False
            table.block_ids.append(self.pool.take())
        return True

    def publish(self, table: BlockTable, token_ids: list[int], num_computed: int) -> None:
        """Offer the full blocks among the first `num_computed` tokens to later sequences."""
        while (index := table.num_published) < num_computed // self.block_size:
            if self.caching and table.epoch == self._epoch:
                self.pool.publish(table.block_ids[index], self._key_at(table, token_ids, index))
            table.num_published += 1

    def release(self, table: BlockTable, *, spoiled: bool = False) -> None:
        """Empty a table. Spoiled blocks leave the cache too."""
        # Last block first, so that eviction shortens a prefix and does not cut it at the root.
        for block in reversed(table.block_ids):
            if spoiled:
                self.pool.unpublish(block)
            self.pool.release(block)
        table.block_ids = array("i")

    def reset_prefix_cache(self) -> None:
        """Forget every prefix. Running sequences keep their blocks, but publish no more."""
        self.pool.unpublish_all()
        self._epoch += 1

    def _cached_prefix(self, table: BlockTable, token_ids: list[int], max_blocks: int) -> list[int]:
        hits: list[int] = []
        while len(hits) < max_blocks:
            if (block := self._find(table, token_ids, len(hits))) is None:
                break
            hits.append(block)
        return hits

    def _find(self, table: BlockTable, token_ids: list[int], index: int) -> int | None:
        return self.pool.lookup(self._key_at(table, token_ids, index)) if self.caching else None

    def _key_at(self, table: BlockTable, token_ids: list[int], index: int) -> bytes:
        keys = table.keys
        while (count := len(keys)) <= index + 1:
            end = count * self.block_size
            start = end - self.block_size
            images = table.images and _beginning_between(table.images, start, end)
            keys.append(_key(keys[-1], token_ids[start:end], images))
        return keys[index + 1]


def _beginning_between(
    images: list[MultiModalFeature], start: int, end: int
) -> list[tuple[bytes, int, int]]:
    first, last = (bisect_left(images, at, key=attrgetter("offset")) for at in (start, end))
    return [(image.digest, image.offset, image.length) for image in images[first:last]]
