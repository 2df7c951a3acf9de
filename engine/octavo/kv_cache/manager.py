"""The KV cache manager: all that the scheduler knows of blocks, prefixes and recurrent states.

Blocks are allocated for the most tokens that a request may have. They are published to the prefix
cache, and freed behind a window, by the tokens that it surely has.
"""

from collections.abc import Iterable

from octavo.kv_cache.block_pool import BlockPool
from octavo.kv_cache.block_tables import BlockTables
from octavo.kv_cache.layout import CacheChanges, CacheLayout, TableWrite
from octavo.kv_cache.states import RecurrentStates
from octavo.reports import HostStats
from octavo.request import Request


class KVCacheManager:
    def __init__(
        self, layout: CacheLayout, blocks: BlockPool, states: BlockPool, prefix_caching: bool
    ) -> None:
        self.layout = layout
        self.tables = BlockTables(layout, blocks, prefix_caching)
        self.states = RecurrentStates(layout, states, prefix_caching) if states.num_blocks else None
        self._changes = CacheChanges([], {})

    @property
    def capacity(self) -> int:
        """The tokens that the pool holds."""
        num_blocks = self.tables.pool.num_blocks
        return self.layout.longest(num_blocks, num_blocks * self.layout.block_size)

    @property
    def usage(self) -> float:
        return 1 - self.tables.pool.num_free / self.tables.pool.num_blocks

    def num_uncached(self, request: Request) -> int:
        """The tokens that a waiting request would have to compute."""
        return request.num_tokens - self.find_prefix(request)[0] * self.layout.block_size

    def num_admissible(self, request: Request, most: int) -> int:
        """How many of `most` requests, starting with this one, there are free states for."""
        if self.states is None:
            return most
        resumes = self.find_prefix(request)[0] > 0  # it then holds the saved state too
        return min(most, self.states.pool.num_free - resumes)

    def num_to_evict(self, request: Request, victims: list[Request]) -> int | None:
        """How many of `victims` must go before its blocks fit, or None if all are too few."""
        return self.tables.num_to_evict(request, self.find_prefix(request)[0], victims)

    def attach(self, request: Request) -> bool:
        """Starts a request from its longest cached prefix, if the rest of its tokens would fit."""
        prefix, matched = self.find_prefix(request)
        if self.states and not self.states.can_attach(request, prefix, matched):
            return False
        if not self.tables.attach(request, prefix):
            return False
        if self.states:
            self.states.attach(request, prefix, matched)
        return True

    def chunk_size(self, request: Request, most: int) -> int:
        """A chunk of a prompt ends early where a state is worth saving."""
        return self.states.chunk_size(request, most) if self.states else most

    def allocate(self, request: Request, num_tokens: int) -> bool:
        """Holds blocks for a request's next `num_tokens`, or says that there are too few."""
        return self.tables.grow(request, request.max_computed + num_tokens)

    def allocate_lookahead(self, request: Request, max_length: int) -> int:
        """Returns how many slots the request has. A drafter makes do without what does not fit."""
        self.tables.extend(request, min(request.max_computed + self.layout.lookahead, max_length))
        return min(len(request.blocks[0]) * self.layout.block_size, max_length)

    def add_to_step(self, request: Request, start: int, num_written: int) -> None:
        """Call this once `num_computed` has moved on from `start`.

        The device already has the first `num_written` columns of the request's block tables.
        """
        req_index = request.req_index
        assert req_index is not None
        if len(request.blocks[0]) > num_written:
            self._changes.table_writes.extend(
                TableWrite(table, req_index, num_written, blocks[num_written:])
                for table, blocks in enumerate(request.blocks)
            )
        if self.states:
            self._changes.state_moves[req_index] = self.states.move(request, start)
        self.tables.publish(request)

    def close_step(self) -> CacheChanges:
        changes, self._changes = self._changes, CacheChanges([], {})
        if self.states:
            self.states.close_step()
        return changes

    def publish(self, request: Request) -> None:
        """Offers the blocks that the latest tokens have filled to the prefix cache."""
        self.tables.publish(request)

    def free(self, request: Request) -> None:
        self.tables.release(request)
        if self.states:
            self.states.release(request)

    def withdraw(self, request: Request) -> None:
        """Takes all that a failed request read or wrote out of the cache, as it may hold NaN."""
        self.tables.withdraw(request)
        if self.states:
            self.states.withdraw(request)

    def clear(self) -> None:
        """Empties the prefix cache. No request may be running."""
        self.tables.clear()
        if self.states:
            self.states.pool.clear()

    def prefetch(self, queue: Iterable[Request]) -> None:
        """This and `host_stats` are for a `TieredManager`."""

    def host_stats(self) -> HostStats | None:
        return None

    def find_prefix(self, request: Request) -> tuple[int, int]:
        """In blocks: the longest prefix that it can resume from, and the longest that matches.

        To resume, it also needs the blocks inside each window there, and the state saved there.
        """
        prefix = matched = self.tables.match(request)
        while prefix and not (
            (self.states is None or self.states.is_saved(request, prefix))
            and self.tables.has_windows_at(request, prefix)
        ):
            prefix -= 1
        return prefix, matched
