"""The queue of waiting requests, in which no client crowds out the others.

Requests go by priority and then by arrival. The exception is a large group: choices that a client
sent together and that need much of the batch. They wait in a lane of their own, whose next request
goes only when no other lane has a smaller share of the batch. Ordinary requests count as having no
share. So the choices of a modest `n` still run side by side, and read their common prompt once.
"""

from bisect import insort
from collections.abc import Iterator
from itertools import chain, islice

from octavo.request import ChoiceGroup, Request

# A group is large if it has more than this part of the batch's places or of the pool's tokens.
_LARGE_PLACES, _LARGE_TOKENS = 1 / 8, 1 / 4
_PROMPT_TOKENS = 1 / 4  # a large group's prompt of this part of the pool is worth the whole batch

Standing = tuple[int, int]  # a priority, then a share of the batch in places; lower goes first


class WaitingQueue:
    def __init__(self, max_num_seqs: int, pool_tokens: int) -> None:
        self._max_num_seqs, self._pool_tokens = max_num_seqs, pool_tokens
        self._places_per_prompt_token = max_num_seqs / (pool_tokens * _PROMPT_TOKENS)
        self._ordinary: list[Request] = []  # sorted, like each large group's lane
        self._groups: dict[int, ChoiceGroup] = {}
        self.large_groups: list[ChoiceGroup] = []  # by priority and then arrival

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
            # A long prompt counts as many places. Otherwise the pool would fill with many groups'
            # prompts, each of them used by a single request.
            prompt_share = int(len(request.prompt) * self._places_per_prompt_token)
            share = max(group.num_running, prompt_share)
        return request.spec.priority, share

    def push(self, request: Request) -> None:
        insort(self._lane_of(request), request)

    def remove(self, request: Request) -> None:
        self._lane_of(request).remove(request)

    def join_group(self, request: Request) -> None:
        if (key := request.spec.group) is not None:
            group = request.group = self._groups.setdefault(key, ChoiceGroup(request.order))
            group.num_open += 1
            if group.num_open > max(self._max_num_seqs * _LARGE_PLACES, 1):
                self._give_lane(group)

    def leave_group(self, request: Request) -> None:
        if (group := request.group) and request.spec.group is not None:
            group.num_open -= 1
            if not group.num_open:
                del self._groups[request.spec.group]
                if group.is_large:
                    self.large_groups.remove(group)

    def note_growth(self, request: Request, num_tokens: int) -> None:
        """A group's first request is not counted, since any request may have one."""
        if (group := request.group) and request.order != group.order:
            group.num_tokens += num_tokens
            if group.num_tokens > self._pool_tokens * _LARGE_TOKENS:
                self._give_lane(group)

    def _give_lane(self, group: ChoiceGroup) -> None:
        if not group.is_large:
            group.is_large = True
            group.waiting = [each for each in self._ordinary if each.group is group]
            self._ordinary = [each for each in self._ordinary if each.group is not group]
            insort(self.large_groups, group, key=lambda each: each.order)

    def _lane_of(self, request: Request) -> list[Request]:
        group = request.group
        return group.waiting if group and group.is_large else self._ordinary

    def _lanes(self) -> Iterator[list[Request]]:
        """Those that are not empty. No more of them could be served than there are places."""
        lanes = chain([self._ordinary], (group.waiting for group in self.large_groups))
        return islice(filter(None, lanes), self._max_num_seqs + 1)

    def _turn(self, lane: list[Request]) -> tuple[Standing, tuple[int, int]]:
        return self.standing(lane[0]), lane[0].order
