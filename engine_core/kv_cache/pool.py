"""The pages of the pool, handed out as blocks that can be shared and found again by a key."""

from array import array
from collections import OrderedDict


class BlockPool:
    """Reference-counted blocks. A block that nobody holds keeps its contents until it is reused.

    A block is one page or several, and is known by its first. An operation costs no more than the
    pages that it moves, and nothing is made for a page until it is first handed out.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = self.num_free = num_pages
        self._holders: list[int] = []  # by page, for those used so far
        # By page, how often it has been taken as a block. Until the next time, a published block's
        # contents stay as they are.
        self.takes: list[int] = []
        self._wide: dict[int, array[int]] = {}  # the pages of each block that has several
        # Free, with nothing worth keeping, by size. Wide ones stay whole until pages are needed.
        self._blank: dict[int, list[int]] = {1: []}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free and cached, oldest first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self.lookup = self._block_of.get

    def pages_of(self, block: int) -> "array[int]":
        return self._wide.get(block) or array("i", [block])

    def is_free(self, block: int) -> bool:
        return self._holders[block] == 0

    def is_published(self, block: int) -> bool:
        return block in self._key_of

    def take(self, size: int = 1) -> int:
        """A free block to write in. Blank ones go first, so that memory follows use."""
        if blank := self._blank.get(size):
            block = blank.pop()
        elif size == 1:
            block = self._take_page()
        else:
            pages = array("i", [self._take_page() for _ in range(size)])
            self._wide[block := pages[0]] = pages
        self._holders[block] = 1
        self.takes[block] += 1
        self.num_free -= size
        return block

    def share(self, block: int) -> None:
        """Hold a block that `lookup` found, or hold one again."""
        if not self._holders[block]:
            del self._evictable[block]
            self.num_free -= len(self._wide[block]) if block in self._wide else 1
        self._holders[block] += 1

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block] == 0:
            size = len(self._wide[block]) if block in self._wide else 1
            self.num_free += size
            if block in self._key_of:
                self._evictable[block] = None
            else:
                self._blank.setdefault(size, []).append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Let others find a full block that the caller holds, unless they can find its twin."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def refresh(self, key: bytes) -> None:
        """What has this key, if it is free, is now the last to be evicted."""
        if (block := self._block_of.get(key, -1)) in self._evictable:
            self._evictable.move_to_end(block)

    def unpublish(self, key: bytes) -> None:
        if (block := self._block_of.pop(key, None)) is not None:
            del self._key_of[block]
            if block in self._evictable:
                del self._evictable[block]
                self._blank.setdefault(len(self.pages_of(block)), []).append(block)

    def unpublish_all(self) -> None:
        for key in [self._key_of[block] for block in self._evictable]:
            self.unpublish(key)
        self._block_of.clear()
        self._key_of.clear()

    def _take_page(self) -> int:
        singles = self._blank[1]
        if singles:
            return singles.pop()
        if self._wide and (blank := next(filter(None, self._blank.values()), None)):
            block = blank.pop()
        elif len(self._holders) < self.num_pages:
            self._holders.append(0)
            self.takes.append(0)
            return len(self._holders) - 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        if block in self._wide:
            singles += self._wide.pop(block)[:0:-1]
        return block
