"""Decides which replica gets a request: the one that holds its prefix, unless that is too busy."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

MAX_KEYS = 2**15  # for each replica: 5 MB, which stand for 2 million tokens or more

# Holding a whole prompt is worth so many more open requests than the idlest replica has.
_WORTH_IN_REQUESTS = 4
_WORTH_AS_SHARE_OF_LOAD = 0.5

_Replica = TypeVar("_Replica", bound=Hashable)


class Placement(Generic[_Replica]):
    """Remembers where prompts went. A replica may have evicted one since, which costs a miss."""

    def __init__(self) -> None:
        # Both levels are ordered by last use.
        self._held: dict[_Replica, OrderedDict[bytes, None]] = {}

    def rank(self, keys: Sequence[bytes], loads: Mapping[_Replica, int]) -> list[_Replica]:
        """The replicas in `loads`, best first. Any others are gone, and are forgotten."""
        unused = {replica: OrderedDict[bytes, None]() for replica in loads.keys() - self._held}
        self._held = unused | {each: held for each, held in self._held.items() if each in loads}
        matched = {replica: _num_held(keys, held) for replica, held in self._held.items()}
        # What all of them hold, such as a system prompt, speaks for none.
        common = min(matched.values(), default=0)
        worth = _WORTH_IN_REQUESTS + _WORTH_AS_SHARE_OF_LOAD * min(loads.values(), default=0)
        worth_of_key = worth / max(1, len(keys) - common)
        # Among equals the one that has waited longest stays first, so new prompts fill all caches.
        return sorted(matched, key=lambda each: loads[each] - worth_of_key * matched[each])

    def record(self, keys: Sequence[bytes], replica: _Replica) -> None:
        held = self._held[replica] = self._held.pop(replica, OrderedDict())
        for key in reversed(keys):  # so that a prompt's end is forgotten before its beginning
            held[key] = None
            held.move_to_end(key)
        while len(held) > MAX_KEYS:
            held.popitem(last=False)


def _num_held(keys: Sequence[bytes], held: Mapping[bytes, None]) -> int:
    return next((index for index, key in enumerate(keys) if key not in held), len(keys))
