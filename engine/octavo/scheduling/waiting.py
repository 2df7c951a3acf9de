"""The queue of waiting sequences, in which no client's request crowds out the others.

Sequences go by priority and then by arrival. The exception is a large group: one client's request
that needs much of the batch. It waits in a lane of its own, and its next sequence goes only when no
other lane's request has a smaller share of the batch. Ordinary requests count as having no share.
So the choices of a modest `n` still run side by side, and read their common prompt once.
"""

from bisect import insort
from collections.abc import Iterator
from itertools import chain, islice

from octavo.scheduling.request import Group, Request

# A group is large if it has more than this part of the batch's rows or of the pool's tokens.
_LARGE_ROWS, _LARGE_TOKENS = 1 / 8, 1 / 4
_PROMPT_TOKENS = 1 / 4  # a large group's prompt of this part of the pool is worth all the rows

Standing = tuple[int, int]  # a priority, then a share of the batch in rows; lower goes first


class WaitingQueue:
    def __init__(self, num_rows: int, pool_tokens: int) -> None:
        self._num_rows, self._pool_tokens = num_rows, pool_tokens
        self._rows_per_prompt_token = num_rows / (pool_tokens * _PROMPT_TOKENS)
        self._ordinary: list[Request] = []  # sorted, like each large group's lane
        self._groups: dict[int, Group] = {}
        self.large_groups: list[Group] = []  # by priority and then arrival

    def __len__(self) -> int:
        return len(self._ordinary) + sum(len(group.waiting) for group in self.large_groups)

    def __iter__(self) -> Iterator[Request]:
        """Whole lanes, starting with the one whose turn it is."""
        if not self.large_groups:
            return iter(self._ordinary)
        return chain.from_iterable(sorted(self._lanes(), key=self._turn))

    def next_lane(self) -> list[Request]:
        """The lane whose turn it is. It is empty only if nothing waits."""
        if not self.large_groups:
            return self._ordinary
        return min(self._lanes(), key=self._turn, default=[])

    def standing(self, request: Request) -> Standing:
        group, share = request.group, 0
        if group and group.is_large and (group.num_running or group is not self.large_groups[0]):
            # A long prompt counts as many rows. Otherwise the pool would fill with many groups'
            # prompts, each of them used by a single row.
            prompt_share = int(len(request.prompt) * self._rows_per_prompt_token)
            share = max(group.num_running, prompt_share)
        return request.spec.priority, share

    def push(self, request: Request) -> None:
        insort(self._lane_of(request), request)

    def remove(self, request: Request) -> None:
        self._lane_of(request).remove(request)

    def join_group(self, request: Request) -> None:
        if (key := request.spec.group) is not None:
            group = request.group = self._groups.setdefault(key, Group(request.order))
            group.num_open += 1
            if group.num_open > max(self._num_rows * _LARGE_ROWS, 1):
                self._give_lane(group)

    def leave_group(self, request: Request) -> None:
        if (group := request.group) and request.spec.group is not None:
            group.num_open -= 1
            if not group.num_open:
                del self._groups[request.spec.group]
                if group.is_large:
                    self.large_groups.remove(group)

    def note_growth(self, request: Request, num_tokens: int) -> None:
        """A group's first sequence is not counted, since any request may have one."""
        if (group := request.group) and request.order != group.order:
            group.num_tokens += num_tokens
            if group.num_tokens > self._pool_tokens * _LARGE_TOKENS:
                self._give_lane(group)

    def _give_lane(self, group: Group) -> None:
        if not group.is_large:
            group.is_large = True
            group.waiting = [each for each in self._ordinary if each.group is group]
            self._ordinary = [each for each in self._ordinary if each.group is not group]
            insort(self.large_groups, group, key=lambda each: each.order)

    def _lane_of(self, request: Request) -> list[Request]:
        group = request.group
        return group.waiting if group and group.is_large else self._ordinary

    def _lanes(self) -> Iterator[list[Request]]:
        """Those that are not empty. No more of them could be served than there are rows."""
        lanes = chain([self._ordinary], (group.waiting for group in self.large_groups))
        return islice(filter(None, lanes), self._num_rows + 1)

    def _turn(self, lane: list[Request]) -> tuple[Standing, tuple[int, int]]:
        return self.standing(lane[0]), lane[0].order
