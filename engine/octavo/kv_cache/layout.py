"""The sizes of a model's cache, and the changes that a step makes to the device's tables."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

NO_BLOCK = -1  # stands for a block that has fallen behind a window
NO_STATE = -1  # a fresh request starts from this
BLOCKS, STATES = 0, 1  # the kinds of memory


class TableWrite(NamedTuple):
    """Blocks that are appended to one of a request's block tables."""

    table: int
    req_index: int
    first_column: int
    blocks: list[int]


class StateMove(NamedTuple):
    """The index from which a request's state is read, and that to which the next one is written."""

    source: int
    target: int
    defers: bool = False  # see `octavo_kernels.DeferredWrites` for these two
    num_records: int = 0

    @property
    def indexes(self) -> tuple[int, int]:
        return self.source, self.target


class Copy(NamedTuple):
    """A block or a state on its way between the device and the host tier."""

    kind: int
    on_device: int
    on_host: int


class Copies(NamedTuple):
    """Of one step, in their order."""

    stores: list[Copy]  # to the host, of what the step evicts
    loads: list[Copy]
    stores_after: list[Copy]  # of what later steps will evict


class CacheChanges(NamedTuple):
    table_writes: list[TableWrite]
    state_moves: dict[int, StateMove]
    copies: Copies | None = None


@dataclass(frozen=True)
class CacheLayout:
    """A request has a block table for each of `windows`. All tables draw on one pool."""

    block_size: int
    windows: tuple[int, ...] = (0,)  # the tokens that a table's layers see; 0 is all of them
    max_chunk: int = 1  # the most tokens that a request computes in one step
    # LongRoPE rotates all of a request's tokens differently once it is longer than this. It is
    # then computed anew, with this number added to its positions to reach the second table.
    longrope_threshold: int = 0
    max_drafts: int = 0  # that a request verifies in one step
    lookahead: int = 0  # slots after a request's computed tokens, which its drafter writes
    max_deferred: int = 0  # steps in a row that may leave a request's state unwritten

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
            reach = (
                self.blocks_for(window - 1 + self.max_chunk + self.max_drafts + self.lookahead) + 1
            )
            total += min(count, reach) if window else count
        return total

    def longest(self, num_blocks: int, limit: int) -> int:
        """The longest request, up to `limit`, that a pool of `num_blocks` can serve."""
        return bisect_right(range(1, limit + 1), num_blocks, key=self.most_blocks)
