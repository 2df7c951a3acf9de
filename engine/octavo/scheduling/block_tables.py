"""Gives each request its blocks, and shares those of a common prefix."""

from hashlib import sha256

from msgspec.msgpack import encode

from octavo.scheduling.block_pool import BlockPool
from octavo.scheduling.request import Request


class BlockTables:
    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self._block_size = block_size
        self._prefix_caching = prefix_caching

    def attach(self, request: Request) -> bool:
        """Start a request from its longest cached prefix, if the rest of its tokens would fit."""
        hits = self._cached_prefix(request)
        num_new = self._blocks_for(len(request.tokens)) - len(hits)
        if num_new + sum(map(self.pool.is_free, hits)) > self.pool.num_free:
            return False
        for block in hits:
            self.pool.share(block)
        request.blocks, request.num_published = hits, len(hits)
        request.num_computed = len(hits) * self._block_size
        return True

    def grow(self, request: Request, num_tokens: int) -> bool:
        """Hold blocks for a request's first `num_tokens`, or say that there are too few."""
        num_new = self._blocks_for(num_tokens) - len(request.blocks)
        if num_new > 0:
            if num_new > self.pool.num_free:
                return False
            request.blocks += [self.pool.allocate() for _ in range(num_new)]
        return True

    def publish(self, request: Request) -> None:
        """Offer the full blocks that are computed or scheduled, and whose tokens are committed.

        Each layer stores all of a step's keys before it attends, so a request later in the same
        step can already read them.
        """
        num_full = min(request.num_computed, len(request.tokens)) // self._block_size
        if self._prefix_caching and num_full > request.num_published:
            for index in range(request.num_published, num_full):
                self.pool.publish(request.blocks[index], self._hash(request, index))
            request.num_published = num_full

    def release(self, request: Request) -> None:
        for block in reversed(request.blocks):  # so that a prefix outlives what follows it
            self.pool.release(block)
        request.blocks, request.num_computed = [], 0

    def withdraw(self, request: Request) -> None:
        """Take a failed request's blocks out of the cache: its hits too, as any may hold NaN."""
        for block_hash in request.block_hashes:
            self.pool.withdraw(block_hash)

    def _cached_prefix(self, request: Request) -> list[int]:
        hits: list[int] = []
        if self._prefix_caching and request.reads_cache:
            # The last token is always computed, for its logits.
            for index in range((len(request.tokens) - 1) // self._block_size):
                if (block := self.pool.find(self._hash(request, index))) is None:
                    break
                hits.append(block)
        return hits

    def _hash(self, request: Request, index: int) -> bytes:
        """A digest of the salt and of all tokens up to the end of block `index`."""
        hashes, size = request.block_hashes, self._block_size
        while (known := len(hashes)) <= index:
            parent = hashes[-1] if hashes else ascii(request.spec.cache_salt)
            tokens = request.tokens[known * size : (known + 1) * size]
            hashes.append(sha256(encode((parent, tokens))).digest())
        return hashes[index]

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)
