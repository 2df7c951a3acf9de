"""Keeps an answer's deltas until it is complete, in a thirtieth of the memory that they take."""

import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

from msgspec import msgpack

from octavo.frontend.output.delta import Delta
from octavo.frontend.parsing import Content, Event, Reasoning
from octavo.messages import TokenLogprobs

# So many deltas of a request are left as they are, so that ordinary answers are never packed.
_MOST_LOOSE = 16_384
_FEWEST_IN_CHUNK, _MOST_IN_CHUNK = 64, 2048


class ChoiceLog:
    """One choice's deltas, in order. It can be read many times."""

    def __init__(self, chunk_size: int = _MOST_IN_CHUNK) -> None:
        self._chunk_size = chunk_size
        self._chunks: list[bytes] = []
        self._loose: list[Delta] = []

    def __iter__(self) -> Iterator[Delta]:
        return chain(chain.from_iterable(map(_unpack, self._chunks)), self._loose)

    @property
    def first(self) -> Delta:
        return next(iter(self))

    @property
    def last(self) -> Delta:
        return self._loose[-1]

    def append(self, delta: Delta) -> None:
        if len(self._loose) == self._chunk_size:
            self._chunks.append(_pack(self._loose))
            self._loose = []
        self._loose.append(delta)


class DeltaLog:
    """A request's deltas, one choice after the other."""

    def __init__(self, num_choices: int) -> None:
        chunk_size = min(max(_MOST_LOOSE // num_choices, _FEWEST_IN_CHUNK), _MOST_IN_CHUNK)
        self.choices = [ChoiceLog(chunk_size) for _ in range(num_choices)]

    def __iter__(self) -> Iterator[Delta]:
        return chain.from_iterable(self.choices)

    def extend(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            self.choices[delta.index].append(delta)


def _pack(deltas: list[Delta]) -> bytes:
    """Each field becomes a column of similar values, which compresses well."""
    columns: dict[str, Any] = {
        name: [getattr(delta, name) for delta in deltas] for name in Delta.__struct_fields__
    }
    columns["offset"] = [after - before for before, after in pairwise([0, *columns["offset"]])]
    columns["events"] = list(map(_abridged_events, deltas))
    columns["logprobs"] = msgpack.encode(columns["logprobs"])
    return zlib.compress(pickle.dumps(list(columns.values())), level=1)


def _unpack(chunk: bytes) -> Iterator[Delta]:
    columns = dict(zip(Delta.__struct_fields__, pickle.loads(zlib.decompress(chunk)), strict=True))
    columns["offset"] = accumulate(columns["offset"])
    columns["events"] = [
        [events(text)] if isinstance(events, type) else events
        for events, text in zip(columns["events"], columns["text"], strict=True)
    ]
    columns["logprobs"] = msgpack.decode(columns["logprobs"], type=list[TokenLogprobs | None])
    return map(Delta, *columns.values())


def _abridged_events(delta: Delta) -> Sequence[Event] | type[Event]:
    """Most deltas have one event that repeats their text. Its class then stands for it."""
    match delta.events:
        case [Content() | Reasoning() as event] if event.text == delta.text:
            return type(event)
    return delta.events or ()
