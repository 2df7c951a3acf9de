"""What the scheduler knows of a model's cache."""

from bisect import bisect_right
from dataclasses import dataclass


@dataclass(frozen=True)
class CacheLayout:
    """A request has a block table for each of `windows`. All tables draw on one pool."""

    block_size: int
    windows: tuple[int, ...] = (0,)  # the tokens that a table's layers see; 0 is all of them
    max_chunk: int = 1  # the most tokens that a request computes in one step
    recompute_past: int = 0  # a request that outgrows this length needs all its keys anew

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def first_seen(self, window: int, position: int) -> int:
        """The first block of a table that the token at `position` reads."""
        return max(position + 1 - window, 0) // self.block_size if window else 0

    def most_blocks(self, num_tokens: int, start: int = 0) -> int:
        """The most that a request holds at once on its way from `start` to `num_tokens`."""
        total = 0
        for window in self.windows:
            count = self.blocks_for(num_tokens) - self.first_seen(window, start)
            reach = self.blocks_for(window - 1 + self.max_chunk) + 1
            total += min(count, reach) if window else count
        return total

    def longest(self, num_blocks: int, limit: int) -> int:
        """The longest request, up to `limit`, that a pool of `num_blocks` can serve."""
        return bisect_right(range(1, limit + 1), num_blocks, key=self.most_blocks)
