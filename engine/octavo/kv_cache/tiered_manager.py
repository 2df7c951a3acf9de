"""The KV cache manager of an engine with a host tier."""

from collections.abc import Iterable

from octavo.kv_cache.host_tier import HostTier, TieredPool
from octavo.kv_cache.layout import BLOCKS, STATES, CacheChanges, CacheLayout, Copies
from octavo.kv_cache.manager import KVCacheManager
from octavo.reports import HostStats
from octavo.request import Request

_MOST_PREFETCHED = 8  # requests; each is looked up again in every step until it is admitted


class TieredManager(KVCacheManager):
    """A hit on the host is first fetched into free blocks, and is then a hit like any other.

    A waiting request holds nothing meanwhile, so it cannot keep memory from the running ones.
    """

    def __init__(
        self, layout: CacheLayout, num_blocks: int, num_states: int, host: HostTier, longest: int
    ) -> None:
        """`longest` is the most tokens of a request."""
        # A load is quickest if nothing must be stored to make room for it.
        most_taken = max(layout.most_blocks(longest), 2 * layout.most_blocks(layout.max_chunk))
        self._blocks = TieredPool(num_blocks, host, BLOCKS, most_taken + most_taken // 8)
        self._states = TieredPool(num_states, host, STATES, max(num_states // 8, 2))
        super().__init__(layout, self._blocks, self._states, prefix_caching=True)
        self.host, self._hit_tokens = host, 0
        self._step_is_empty = True

    def prefetch(self, queue: Iterable[Request]) -> None:
        """For as many as fit together, so that none evicts what another has just fetched."""
        num_blocks = self._blocks.num_free
        num_states = self._states.num_free // 2 if self.states else _MOST_PREFETCHED
        for _, request in zip(range(min(num_states, _MOST_PREFETCHED)), queue, strict=False):
            prefix, _ = self.find_prefix(request)
            if (num_blocks := num_blocks - self.tables.num_needed(request, prefix)) < 0:
                return
            self._fetch(request, prefix)

    def attach(self, request: Request) -> bool:
        """While others run, it also fails until most of the prefix has arrived."""
        prefix, matched = self.find_prefix(request)
        if self.states and not self.states.can_attach(request, prefix, matched):
            return False
        if self.tables.num_needed(request, prefix) > self._blocks.num_free:
            return False
        is_far_off = self.host.is_far_off(self._fetch(request, prefix))
        if (is_far_off and not self._step_is_empty) or not super().attach(request):
            return False
        num_fetched = self._blocks.take_unread(request.blocks[0])
        if request.num_cached is None:  # Like other hits, it counts only at the first admission.
            self._hit_tokens += num_fetched * self.layout.block_size
        return True

    def add_to_step(self, request: Request, start: int, num_written: int) -> None:
        self._step_is_empty = False
        super().add_to_step(request, start, num_written)

    def close_step(self) -> CacheChanges:
        changes = super().close_step()
        if self._step_is_empty:  # It will not be run, so the copies wait for the next.
            return changes
        self._step_is_empty = True
        stores, loads = self.host.take_stores(), self.host.take_loads()
        self._blocks.store_ahead()
        self._states.store_ahead()
        if self.tables.events:
            self.tables.events.report()
        copies = Copies(stores, loads, self.host.take_stores())
        return changes._replace(copies=copies) if any(copies) else changes

    def clear(self) -> None:
        self.host.clear()
        super().clear()

    def host_stats(self) -> HostStats:
        host = self.host
        return HostStats(host.usage, self._hit_tokens, host.stored_bytes, host.loaded_bytes)

    def _fetch(self, request: Request, prefix: int) -> int:
        mark = self._blocks.fetch(self.tables.keys(request, prefix))
        if self.tables.events:
            self.tables.events.report(request)
        if self.states and prefix:
            state_hash = request.block_hash(prefix - 1, self.layout.block_size)
            mark = max(mark, self._states.fetch([state_hash]))
        return mark
