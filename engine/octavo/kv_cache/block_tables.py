"""Each request's block tables, and the prefix cache through which requests share blocks."""

from collections import Counter
from itertools import chain

from octavo.kv_cache.block_pool import BlockPool
from octavo.kv_cache.events import CacheEvents
from octavo.kv_cache.layout import NO_BLOCK, CacheLayout
from octavo.request import Request


class BlockTables:
    """A cached block is known by its hash and its table. Lengths of prefixes count blocks."""

    def __init__(self, layout: CacheLayout, pool: BlockPool, prefix_caching: bool) -> None:
        self.layout, self.pool = layout, pool
        self.events: CacheEvents | None = None
        self._size, self._prefix_caching = layout.block_size, prefix_caching
        self._lasting = [table for table, window in enumerate(layout.windows) if not window]
        self._sliding = [(table, window) for table, window in enumerate(layout.windows) if window]

    def match(self, request: Request) -> int:
        """The longest prefix that the tables without a window have cached."""
        if not self._prefix_caching or request.scores_prompt:
            return 0
        most = (request.num_tokens - 1) // self._size  # the last token is computed for its logits
        for index in range(most):
            for table in self._lasting:
                if not self.pool.holds(self._key(request, table, index)):
                    return index
        return most

    def has_windows_at(self, request: Request, prefix: int) -> bool:
        """Whether the windows of the token after a prefix are cached."""
        return all(
            self.pool.holds(self._key(request, table, index))
            for table, window in self._sliding
            for index in reversed(self._seen_after(prefix, window))
        )

    def keys(self, request: Request, prefix: int) -> list[tuple[bytes, int]]:
        """Those of the blocks that the token after a prefix reads."""
        return [
            self._key(request, table, index)
            for table, window in enumerate(self.layout.windows)
            for index in self._seen_after(prefix, window)
        ]

    def num_needed(self, request: Request, prefix: int) -> int:
        """The free blocks that a request takes, if it starts after a prefix."""
        return self._shortfall(request, prefix, self._hits(request, prefix)) + self.pool.num_free

    def attach(self, request: Request, prefix: int) -> bool:
        hits = self._hits(request, prefix)
        if self._shortfall(request, prefix, hits) > 0:
            return False
        for block in chain(*hits):
            self.pool.share(block)
        request.blocks = [[NO_BLOCK] * (prefix - len(blocks)) + blocks for blocks in hits]
        request.num_published, request.num_computed = prefix, prefix * self._size
        return True

    def num_to_evict(self, request: Request, prefix: int, victims: list[Request]) -> int | None:
        """How many of `victims` must go before `attach` succeeds, or None if all are too few."""
        hits = self._hits(request, prefix)
        shortfall = self._shortfall(request, prefix, hits)
        if shortfall <= 0:
            return 0
        if shortfall > sum(len(blocks) for victim in victims for blocks in victim.blocks):
            return None
        kept = {NO_BLOCK, *chain(*hits)}
        num_released: Counter[int] = Counter()
        for count, victim in enumerate(victims, 1):
            blocks = set(chain(*victim.blocks)) - kept
            num_released.update(blocks)
            shortfall -= sum(
                num_released[each] == self.pool.num_references(each) for each in blocks
            )
            if shortfall <= 0:
                return count
        return None

    def grow(self, request: Request, length: int) -> bool:
        """Frees the blocks behind its windows, and adds those up to `length` if it can."""
        for table, window in self._sliding:
            blocks = request.blocks[table]
            index = self.layout.first_seen(window, request.num_computed) - 1
            while index >= 0 and blocks[index] != NO_BLOCK:
                self.pool.release([blocks[index]])
                blocks[index] = NO_BLOCK
                index -= 1
        return self.extend(request, length)

    def extend(self, request: Request, length: int) -> bool:
        num_new = -(-length // self._size) - len(request.blocks[0])
        if num_new > 0:
            if num_new * len(request.blocks) > self.pool.num_free:
                return False
            for blocks in request.blocks:
                blocks += [self.pool.allocate() for _ in range(num_new)]
        return True

    def publish(self, request: Request) -> None:
        """Offers the full blocks that are computed or scheduled, and whose tokens are committed.

        Each layer stores all of a step's keys before it attends, so a request later in the same
        step can already read them.
        """
        num_full = min(request.num_computed, request.num_tokens) // self._size
        if num_full > request.num_published and self._prefix_caching:
            for index in range(request.num_published, num_full):
                block_hash = request.block_hash(index, self._size)
                for table, blocks in enumerate(request.blocks):
                    if blocks[index] != NO_BLOCK:
                        self.pool.publish(blocks[index], (block_hash, table))
            request.num_published = num_full
        if self.events:  # Also the evictions that made room for this request.
            self.events.report(request)

    def release(self, request: Request) -> None:
        # The last block is freed first, so that a prefix stays cached longer than what follows it.
        blocks = chain.from_iterable(zip(*map(reversed, request.blocks), strict=True))
        self.pool.release([block for block in blocks if block != NO_BLOCK])
        request.blocks, request.num_computed = [], 0

    def withdraw(self, request: Request) -> None:
        for block_hash in request.block_hashes:
            for table in range(len(self.layout.windows)):
                self.pool.withdraw((block_hash, table))
        if self.events:
            self.events.report()

    def clear(self) -> None:
        self.pool.clear()
        if self.events:
            self.events.report_cleared()

    def _hits(self, request: Request, prefix: int) -> list[list[int]]:
        """For each table, the blocks on the device that the token after a prefix reads."""
        return [
            [
                block
                for index in self._seen_after(prefix, window)
                if (block := self.pool.find(self._key(request, table, index))) is not None
            ]
            for table, window in enumerate(self.layout.windows)
        ]

    def _shortfall(self, request: Request, prefix: int, hits: list[list[int]]) -> int:
        num_in_use = sum(not self.pool.is_free(block) for block in chain(*hits))
        num_needed = self.layout.most_blocks(request.num_tokens, prefix * self._size)
        return num_needed - num_in_use - self.pool.num_free

    def _key(self, request: Request, table: int, index: int) -> tuple[bytes, int]:
        return request.block_hash(index, self._size), table

    def _seen_after(self, prefix: int, window: int) -> range:
        return range(self.layout.first_seen(window, prefix * self._size), prefix)
