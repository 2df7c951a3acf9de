"""Gives each request a recurrent state, and saves states for the prefix cache.

Saving copies nothing. A step that starts on a block boundary writes its state to a new index, and
leaves the old one in the cache. Chunks are cut so that steps start where a hit is likely.

Decoding may write a state only every few tokens. The end of a block is always one of those, so a
saved state has no records to replay.
"""

from dataclasses import dataclass

from octavo.kv_cache.block_pool import BlockPool
from octavo.kv_cache.layout import NO_STATE, CacheLayout, StateMove
from octavo.request import Request

# A chat's next turn repeats the prompt, except perhaps the few tokens that open the answer.
_OPENING_TOKENS = 8


@dataclass(slots=True)
class _Holding:
    source: int
    target: int
    cuts: list[int]  # the positions at which a chunk should end, ascending
    latest_in_answer: bytes | None = None  # only the last state saved in an answer is kept
    num_records: int = 0  # tokens since the state was last written


class RecurrentStates:
    def __init__(self, layout: CacheLayout, pool: BlockPool, prefix_caching: bool) -> None:
        self.pool = pool
        self._size, self._prefix_caching = layout.block_size, prefix_caching
        # With drafts the host cannot tell which step of an answer starts on a boundary.
        self._saves_in_answers = not layout.max_drafts
        self._write_period = 1 + layout.max_deferred
        assert self._size % self._write_period == 0
        self._held: dict[Request, _Holding] = {}
        # The step being scheduled reads these, so they are released only after it.
        self._read_now: list[int] = []
        # That step reaches the states of these hashes, and the next one will save them.
        self._coming: set[bytes] = set()

    def is_saved(self, request: Request, prefix: int) -> bool:
        return self.pool.holds(self._hash(request, prefix))

    def can_attach(self, request: Request, prefix: int, matched: int) -> bool:
        """The first `matched` blocks are cached, and a state is saved after `prefix` of them."""
        if any(self._hash(request, end) in self._coming for end in range(matched, prefix, -1)):
            return False  # waiting a step is quicker than computing it twice
        source = self._source(request, prefix)
        num_needed = 2 if prefix and (source == NO_STATE or self.pool.is_free(source)) else 1
        return self.pool.num_free >= num_needed

    def attach(self, request: Request, prefix: int, matched: int) -> None:
        if (source := self._source(request, prefix)) != NO_STATE:
            self.pool.share(source)
        # Where this request parts from an earlier one, a third is likely to part too.
        ends = {matched, (request.num_tokens - _OPENING_TOKENS) // self._size}
        cuts = sorted(end * self._size for end in ends if end > prefix)
        self._held[request] = _Holding(source, self.pool.allocate(), cuts)

    def chunk_size(self, request: Request, num_tokens: int) -> int:
        """How many of `num_tokens` the request's next chunk should take."""
        start = request.num_computed
        if not self._prefix_caching:
            return num_tokens
        end = start + num_tokens
        if end < request.num_tokens and end - end % self._size > start:
            end -= end % self._size
        return min([end, *(cut for cut in self._held[request].cuts if cut > start)]) - start

    def move(self, request: Request, start: int) -> StateMove:
        """For the step that computes from `start` up to the request's `num_computed`."""
        held, end = self._held[request], request.num_computed
        if self._prefix_caching and (self._saves_in_answers or start < request.num_tokens - 1):
            if held.source == held.target and start % self._size == 0 and self.pool.num_free:
                self._save(request, held, start)
            if end % self._size == 0 and end < request.num_tokens:
                self._coming.add(self._hash(request, end // self._size))
        defers = held.source == held.target and end == start + 1 and end % self._write_period > 0
        move = StateMove(held.source, held.target, defers, held.num_records)
        held.num_records = held.num_records + 1 if defers else 0
        if held.source not in (held.target, NO_STATE):
            self._read_now.append(held.source)
        held.source = held.target
        return move

    def close_step(self) -> None:
        self.pool.release(self._read_now)
        self._read_now.clear()
        self._coming.clear()

    def release(self, request: Request) -> None:
        self.pool.release([self._held.pop(request).target])

    def withdraw(self, request: Request) -> None:
        for block_hash in request.block_hashes:
            self.pool.withdraw(block_hash)

    def _save(self, request: Request, held: _Holding, position: int) -> None:
        state_hash = self._hash(request, position // self._size)
        if self.pool.find(state_hash) is not None:
            return
        self.pool.publish(held.source, state_hash)
        if position > len(request.spec.prompt):
            if held.latest_in_answer is not None:
                self.pool.withdraw(held.latest_in_answer)
            held.latest_in_answer = state_hash
        held.target = self.pool.allocate()

    def _source(self, request: Request, prefix: int) -> int:
        index = self.pool.find(self._hash(request, prefix)) if prefix else None
        return NO_STATE if index is None else index

    def _hash(self, request: Request, prefix: int) -> bytes:
        return request.block_hash(prefix - 1, self._size)
