"""Who goes first when places in the batch, blocks or a step's tokens are too few for all.

`waiting.py` orders the queue. This file decides who is preempted, who may overtake a long prompt,
and how a burst of prompts is paced. The scheduler carries the decisions out.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, islice

from octavo.kv_cache.manager import KVCacheManager
from octavo.request import ChoiceGroup, Request
from octavo.scheduling.waiting import Standing, WaitingQueue

_LOOKAHEAD = 64  # places in the queue that are searched for short prompts, or given room at once
# A step of this many tokens already keeps a GPU's matmuls busy. A longer one mostly stalls streams.
_PACED_TOKENS = 1024
_MAX_PACED_BACKLOG = 4 * _PACED_TOKENS  # with more waiting, catching up matters most
# Room that was made by preemption stays free for this many steps, up to this part of the batch.
# Otherwise each in a series of short requests would preempt the one that had just come back.
_SPARE_STEPS, _SPARE_SHARE = 64, 1 / 8
# Cached blocks cost a step no tokens, but each takes the host about two microseconds.
_MAX_ADMITTED_BLOCKS = 32_768


class Policy:
    def __init__(
        self,
        running: list[Request],
        waiting: WaitingQueue,
        cache: KVCacheManager,
        max_num_seqs: int,
    ) -> None:
        """It only reads the first three. `running` is sorted by priority and then arrival."""
        self._running, self._waiting, self._cache = running, waiting, cache
        self._token_budget = cache.layout.max_chunk
        self._most_spare = max(int(max_num_seqs * _SPARE_SHARE), 1)
        self._num_spare = self._spare_steps_left = self._most_running = 0
        self._displaced: Standing = (0, 0)
        self._overtakers: list[Request] | None = None  # None unless the step has a long prompt

    def begin_step(self) -> None:
        self._overtakers = None
        if self._spare_steps_left:
            self._spare_steps_left -= 1

    def displaced(self, num_free: int) -> list[Request]:
        """The running requests that give way to the head of the queue, beside `num_free` places.

        They make places for all who claim one and blocks for the first, or else none gives way.
        """
        if not (claimants := self._claimants()):
            return []
        first = claimants[0]
        num_free = self._cache.num_admissible(first, num_free)
        if num_free >= len(claimants) and self._cache.num_to_evict(first, []) == 0:
            return []
        if not all(request.num_due for request in self._running):
            return []  # one is about to end, and to free its place
        ranked = self._by_standing()[::-1]
        claims = [self._claim(request, place) for place, request in enumerate(claimants)]
        contests = zip(claims[max(num_free, 0) :], ranked, strict=False)
        num_for_places = sum(claim < standing for claim, (standing, _) in contests)
        victims = [request for standing, request in ranked if claims[0] < standing]
        num_for_blocks = self._cache.num_to_evict(first, victims)
        return [] if num_for_blocks is None else victims[: max(num_for_places, num_for_blocks)]

    def note_displaced(self, victims: list[Request]) -> None:
        """Call this once they are back in the queue."""
        already_spare = self._num_spare if self._spare_steps_left else 0
        self._num_spare = min(already_spare + len(victims), self._most_spare)
        self._most_running = max(len(self._running) + len(victims) - self._num_spare, 1)
        self._displaced = min(map(self._waiting.standing, victims))
        self._spare_steps_left = _SPARE_STEPS

    def least_deserving(self) -> Request:
        """The running request that gives way when the pool cannot hold them all."""
        return self._by_standing()[-1][1] if self._waiting.large_groups else self._running[-1]

    def chunk_size(self, request: Request, place: int, room: int, has_free_place: bool) -> int:
        """The tokens, out of `room`, for the prompt that is at `place` among the running requests.

        A prompt of several steps leaves up to half of each to short prompts and more urgent ones.
        """
        num_tokens = min(request.num_due, room)
        if request.num_due <= self._token_budget:
            return num_tokens
        priority, self._overtakers = request.spec.priority, []
        peers = (each for each in self._running[place:] if each.spec.priority == priority)
        num_wanted = sum(max(each.num_due - 1, 0) for each in peers)
        for each in islice(self._waiting, _LOOKAHEAD if has_free_place else 0):
            if each.spec.priority <= priority and self._may_admit(each):
                num_due = self._cache.num_uncached(each)
                if num_due <= self._token_budget or each.spec.priority < priority:
                    self._overtakers.append(each)
                    num_wanted += num_due
        return num_tokens - min(num_tokens // 2, num_wanted)

    def candidates(self) -> Iterator[Request]:
        """The waiting requests in their turn. Admit each before asking for the next."""
        num_blocks = 0
        for request in self._queue_heads() if self._overtakers is None else self._overtakers:
            if num_blocks > _MAX_ADMITTED_BLOCKS or not self._may_admit(request):
                return
            yield request
            num_blocks += len(request.blocks) * len(request.blocks[0])

    def paced_reserve(self, num_streams: int) -> int:
        """The tokens that a step leaves unused, to spread a few prompts over a few steps."""
        if self._overtakers is not None:
            return 0  # the long prompt has left just enough of the budget for them
        # With no streams nobody notices a long step, and many streams make any step long.
        if not 0 < num_streams <= _PACED_TOKENS // 2:
            return 0
        backlog = accumulate(request.num_tokens for request in self._waiting)
        if any(total > _MAX_PACED_BACKLOG for total in backlog):
            return 0
        return max(self._token_budget - _PACED_TOKENS, 0)

    def _queue_heads(self) -> Iterator[Request]:
        while lane := self._waiting.next_lane():
            yield lane[0]

    def _may_admit(self, request: Request) -> bool:
        if request.num_pending:  # it was preempted, and its last token is still on the device
            return False
        return not (
            self._spare_steps_left
            and len(self._running) >= self._most_running
            and self._waiting.standing(request) >= self._displaced
        )

    def _claimants(self) -> list[Request]:
        """The requests at the head of the queue, if they may preempt some that run."""
        lane = self._waiting.next_lane()
        if not lane or not self._running or not self._outranks_any(lane[0]):
            return []
        if not self._may_admit(lane[0]):
            return []
        first = lane[:_LOOKAHEAD]
        totals = accumulate(each.num_tokens for each in first)
        return first[: max(sum(total <= self._token_budget for total in totals), 1)]

    def _outranks_any(self, request: Request) -> bool:
        """A quick test, which spares most steps of a full batch the ranking."""
        standing = self._waiting.standing(request)
        return self._running[-1].spec.priority > request.spec.priority or any(
            group.num_running and (group.priority, group.num_running - 1) > standing
            for group in self._waiting.large_groups
        )

    def _claim(self, request: Request, place: int) -> Standing:
        """Its standing once the `place` requests before it in its lane have been admitted."""
        priority, share = self._waiting.standing(request)
        if (group := request.group) and group.is_large:
            share = max(share, group.num_running + place)
        return priority, share

    def _by_standing(self) -> list[tuple[Standing, Request]]:
        """The running requests, each with the share that its group would keep without it.

        Only a strictly better standing preempts, so the loser can never preempt in return.
        """
        num_older: Counter[ChoiceGroup] = Counter()
        ranked = []
        for request in self._running:
            share = 0
            if (group := request.group) and group.is_large:
                share = num_older[group]
                num_older[group] += 1
            ranked.append(((request.spec.priority, share), request))
        return sorted(ranked, key=lambda entry: entry[0])
