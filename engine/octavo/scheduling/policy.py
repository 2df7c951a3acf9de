"""Who goes first when rows, blocks or a step's tokens are too few for all.

`waiting.py` orders the queue. This file decides who is preempted, who may overtake a long prompt,
and how a burst of prompts is paced. The scheduler carries the decisions out.
"""

from collections import Counter
from collections.abc import Callable
from itertools import accumulate, islice

from octavo.scheduling.request import Group, Request
from octavo.scheduling.waiting import Standing, WaitingQueue

_LOOKAHEAD = 64  # places in the queue that are searched for short prompts, or given room at once
# A step of this many tokens already keeps a GPU's matmuls busy. A longer one mostly stalls streams.
_PACED_TOKENS = 1024
_MAX_PACED_BACKLOG = 4 * _PACED_TOKENS  # with more waiting, catching up matters most
# Room that was made by preemption stays free for this many steps, up to this part of the rows.
# Otherwise each in a series of short requests would preempt the sequence that had just come back.
_SPARE_STEPS, _SPARE_ROWS = 64, 1 / 8


class Policy:
    def __init__(
        self, running: list[Request], waiting: WaitingQueue, num_rows: int, token_budget: int
    ) -> None:
        """It reads `running`, which is sorted by priority and then arrival, and `waiting`."""
        self._running, self._waiting, self._token_budget = running, waiting, token_budget
        self._most_spare = max(int(num_rows * _SPARE_ROWS), 1)
        self._num_spare = self._spare_steps_left = self._most_running = 0
        self._displaced: Standing = (0, 0)

    def begin_step(self) -> None:
        if self._spare_steps_left:
            self._spare_steps_left -= 1

    def may_admit(self, request: Request) -> bool:
        if request.num_pending:  # it was preempted, and its last token is still on the device
            return False
        return not (
            self._spare_steps_left
            and len(self._running) >= self._most_running
            and self._waiting.standing(request) >= self._displaced
        )

    def least_deserving(self) -> Request:
        """The running sequence that gives way when the pool cannot hold them all."""
        return self._by_standing()[-1][1] if self._waiting.large_groups else self._running[-1]

    def claimants(self) -> list[Request]:
        """The sequences at the head of the queue, if they may preempt some that run."""
        lane = self._waiting.next_lane()
        if not lane or not self._running or not self._outranks_any(lane[0]):
            return []
        if not self.may_admit(lane[0]):
            return []
        first = lane[:_LOOKAHEAD]
        totals = accumulate(each.num_tokens for each in first)
        return first[: max(sum(total <= self._token_budget for total in totals), 1)]

    def victims(self, claimants: list[Request], num_free: int) -> tuple[list[Request], int]:
        """Those that the first claimant may preempt, in the order in which they should go.

        Also returns how many must go to give rows to the claimants, beside `num_free` rows.
        """
        if not all(request.num_due for request in self._running):
            return [], 0  # one is about to end, and to free its place
        ranked = self._by_standing()[::-1]
        claims = [self._claim(request, place) for place, request in enumerate(claimants)]
        contests = zip(claims[max(num_free, 0) :], ranked, strict=False)
        num_for_rows = sum(claim < standing for claim, (standing, _) in contests)
        return [request for standing, request in ranked if claims[0] < standing], num_for_rows

    def note_displaced(self, victims: list[Request]) -> None:
        """Call this once they are back in the queue."""
        already_spare = self._num_spare if self._spare_steps_left else 0
        self._num_spare = min(already_spare + len(victims), self._most_spare)
        self._most_running = max(len(self._running) + len(victims) - self._num_spare, 1)
        self._displaced = min(map(self._waiting.standing, victims))
        self._spare_steps_left = _SPARE_STEPS

    def overtakers(
        self, long: Request, count_due: Callable[[Request], int]
    ) -> tuple[list[Request], int]:
        """A prompt of several steps shares them with short prompts, and with more urgent ones.

        Returns those that are waiting, and the tokens that they are due.
        """
        overtakers, num_wanted, priority = [], 0, long.spec.priority
        for request in islice(self._waiting, _LOOKAHEAD):
            if request.spec.priority <= priority and self.may_admit(request):
                num_due = count_due(request)
                if num_due <= self._token_budget or request.spec.priority < priority:
                    overtakers.append(request)
                    num_wanted += num_due
        return overtakers, num_wanted

    def paced_reserve(self, num_streams: int) -> int:
        """The tokens that a step leaves unused, to spread a few prompts over a few steps."""
        # With no streams nobody notices a long step, and many streams make any step long.
        if not 0 < num_streams <= _PACED_TOKENS // 2:
            return 0
        backlog = accumulate(request.num_tokens for request in self._waiting)
        if any(total > _MAX_PACED_BACKLOG for total in backlog):
            return 0
        return max(self._token_budget - _PACED_TOKENS, 0)

    def _outranks_any(self, request: Request) -> bool:
        """The quick test that most steps of a full batch end with."""
        standing = self._waiting.standing(request)
        return self._running[-1].spec.priority > request.spec.priority or any(
            group.num_running and (group.priority, group.num_running - 1) > standing
            for group in self._waiting.large_groups
        )

    def _claim(self, request: Request, place: int) -> Standing:
        """Its standing once the `place` sequences before it in its lane have been admitted."""
        priority, share = self._waiting.standing(request)
        if (group := request.group) and group.is_large:
            share = max(share, group.num_running + place)
        return priority, share

    def _by_standing(self) -> list[tuple[Standing, Request]]:
        """The running sequences, each with the share that its group would keep without it.

        Only a strictly better standing preempts, so the loser can never preempt in return.
        """
        num_older: Counter[Group] = Counter()
        ranked = []
        for request in self._running:
            share = 0
            if (group := request.group) and group.is_large:
                share = num_older[group]
                num_older[group] += 1
            ranked.append(((request.spec.priority, share), request))
        return sorted(ranked, key=lambda entry: entry[0])
