"""A pool of reference-counted blocks. A freed block can be found by its hash until it is reused.

Recurrent states are counted by a pool of this kind too.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._references = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[Hashable, int] = {}
        self._hash_of: dict[int, Hashable] = {}
        # For KV events: each hash that has come or gone, and whether it came.
        self.journal: list[tuple[Hashable, bool]] | None = None

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def num_cached(self) -> int:
        return len(self._block_of)

    def is_free(self, block: int) -> bool:
        return not self._references[block]

    def num_references(self, block: int) -> int:
        return self._references[block]

    def find(self, block_hash: Hashable) -> int | None:
        return self._block_of.get(block_hash)

    def holds(self, block_hash: Hashable) -> bool:
        """Whether a request can have this block without computing it."""
        return block_hash in self._block_of

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            self._evict(block)
        self._references[block] = 1
        return block

    def share(self, block: int) -> None:
        if self.is_free(block):
            del self._evictable[block]
        self._references[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        """A batch may let go of a million references at once, so this loop calls nothing."""
        references = self._references
        for block in blocks:
            assert references[block] > 0
            references[block] -= 1
            if not references[block]:
                if block in self._hash_of:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)

    def publish(self, block: int, block_hash: Hashable) -> None:
        if block_hash not in self._block_of:
            self._block_of[block_hash], self._hash_of[block] = block, block_hash
            if self.journal is not None:
                self.journal.append((block_hash, True))

    def withdraw(self, block_hash: Hashable) -> None:
        if (block := self._block_of.get(block_hash)) is not None:
            self._forget(block)
            if self.is_free(block):
                del self._evictable[block]
                self._empty.append(block)

    def clear(self) -> None:
        """Forgets every hash."""
        self._empty += self._evictable
        for each in (self._evictable, self._block_of, self._hash_of):
            each.clear()

    def _evict(self, block: int) -> None:
        self._forget(block)

    def _forget(self, block: int) -> None:
        del self._block_of[block_hash := self._hash_of.pop(block)]
        if self.journal is not None:
            self.journal.append((block_hash, False))
