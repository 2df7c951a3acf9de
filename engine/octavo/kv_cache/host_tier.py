"""A second prefix cache in host memory, which takes what the device evicts.

This side only keeps the accounts and lists the copies. `runner/offload.py` makes them, and has a
step wait for those of the blocks that it takes. So a copy's progress affects speed, never results.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import islice

from octavo.kv_cache.block_pool import BlockPool
from octavo.kv_cache.layout import BLOCKS, Copy

# A step waits for up to this many bytes to arrive, which takes 2 ms at 50 GB/s. With more to come,
# the request stays in the queue while the others run.
_WAITED_BYTES = 100 << 20


class HostTier:
    def __init__(
        self, sizes: Sequence[int], unit_bytes: Sequence[int], arrived: Callable[[], int]
    ) -> None:
        """`sizes` and `unit_bytes` are of blocks and then of states.

        `arrived` gives the bytes that have reached the device since the start.
        """
        self.pools = [BlockPool(size) for size in sizes]
        self._unit_bytes, self._arrived = unit_bytes, arrived
        self._stores: list[Copy] = []
        self._loads: list[Copy] = []
        self.stored_bytes = self.loaded_bytes = 0

    @property
    def usage(self) -> float:
        return self.pools[BLOCKS].num_cached / self.pools[BLOCKS].num_blocks

    def store(self, kind: int, block: int, block_hash: Hashable) -> None:
        """Makes the host's copy of a block the last to be evicted. Adds it if there is none."""
        pool = self.pools[kind]
        if (place := pool.find(block_hash)) is not None:
            pool.share(place)
        elif pool.num_free:
            pool.publish(place := pool.allocate(), block_hash)
            self._stores.append(Copy(kind, block, place))
            self.stored_bytes += self._unit_bytes[kind]
        else:
            return
        pool.release([place])

    def load(self, kind: int, block: int, place: int) -> int:
        """Takes over a reference to `place`. Returns a mark for `is_far_off`."""
        self._loads.append(Copy(kind, block, place))
        self.loaded_bytes += self._unit_bytes[kind]
        return self.loaded_bytes

    def is_far_off(self, mark: int) -> bool:
        return mark > _WAITED_BYTES and mark - self._arrived() > _WAITED_BYTES

    def take_stores(self) -> list[Copy]:
        stores, self._stores = self._stores, []
        return stores

    def take_loads(self) -> list[Copy]:
        """Their places were held until now, so that the step's stores could all go first."""
        loads, self._loads = self._loads, []
        for kind, _, place in loads:
            self.pools[kind].release([place])
        return loads

    def clear(self) -> None:
        """Listed copies are still made. Nothing reads them, as with a block that was evicted."""
        for pool in self.pools:
            pool.clear()


class TieredPool(BlockPool):
    """The device's blocks or states, in front of a host tier."""

    def __init__(self, num_blocks: int, tier: HostTier, kind: int, num_ahead: int) -> None:
        """The next `num_ahead` blocks to be evicted are stored early, so that no step waits."""
        super().__init__(num_blocks)
        self._tier, self._kind, self._host = tier, kind, tier.pools[kind]
        # Both tiers hold these, so they are kept to a part of the host's.
        self._num_ahead = min(num_ahead, -(-self._host.num_blocks // 4))
        self._num_taken = 0  # since blocks were last stored ahead
        self._marks = [0] * num_blocks  # of each block's load
        self._unread: set[int] = set()  # loaded, and not yet counted as a request's hit

    def holds(self, block_hash: Hashable) -> bool:
        return block_hash in self._block_of or self._host.holds(block_hash)

    def allocate(self) -> int:
        block = super().allocate()
        self._num_taken, self._marks[block] = self._num_taken + 1, 0
        self._unread.discard(block)
        return block

    def withdraw(self, block_hash: Hashable) -> None:
        super().withdraw(block_hash)
        self._host.withdraw(block_hash)

    def store_ahead(self) -> None:
        """It looks at all of them, so it waits until a good part has been taken."""
        if self._num_taken > self._num_ahead // 16:
            self._num_taken = 0
            for block in islice(self._evictable, max(self._num_ahead - len(self._empty), 0)):
                self._tier.store(self._kind, block, self._hash_of[block])

    def fetch(self, hashes: Sequence[Hashable]) -> int:
        """Brings to the device those that only the host has. Returns the mark of the last load.

        The pool must have room for all. They stay free, as the last that it would evict.
        """
        places = {each: self._host.find(each) for each in hashes if each not in self._block_of}
        if places:
            present = [self._block_of[each] for each in hashes if each not in places]
            for block in present:
                self.share(block)
            for place in places.values():
                assert place is not None
                self._host.share(place)
            for block_hash, place in places.items():
                assert place is not None
                self.publish(block := self.allocate(), block_hash)
                self._marks[block] = self._tier.load(self._kind, block, place)
                self._unread.add(block)
            self.release(self._block_of[each] for each in reversed(hashes))
        return max((self._marks[self._block_of[each]] for each in hashes), default=0)

    def take_unread(self, blocks: Sequence[int]) -> int:
        """How many of a request's hits no other request has read since they were loaded."""
        found = self._unread.intersection(blocks)
        self._unread -= found
        return len(found)

    def _evict(self, block: int) -> None:
        self._tier.store(self._kind, block, self._hash_of[block])
        super()._evict(block)
