"""Reference-counted blocks. A block that nobody holds keeps its contents until it is reused.

Every operation is O(1), and nothing is made for a block until it is first handed out.
"""

from collections import OrderedDict


class BlockPool:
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
