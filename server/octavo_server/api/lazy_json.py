"""Writes JSON a piece at a time, so that a long answer is never in memory all at once."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

from octavo_server.api.schema import RequestModel, ResponseModel

_BATCH_SIZE = 128
_GAP = b"\0"  # JSON escapes this byte, so it can mark the place of a lazy list


class LazyList:
    """A list whose items are made while `json_pieces` writes them, `batch_size` at a time."""

    def __init__(self, make_items: Callable[[], Iterable[Any]], batch_size: int) -> None:
        self._make_items, self._batch_size = make_items, batch_size

    def pieces(self) -> Iterator[bytes]:
        items, separator = iter(self._make_items()), b""
        yield b"["
        while batch := list(islice(items, self._batch_size)):
            yield separator
            yield from _pieces(batch, slice(1, -1))
            separator = b","
        yield b"]"


def list_of(make_items: Callable[[], Iterable[Any]]) -> list[Any] | LazyList:
    """The items in a plain list if they are few, and otherwise in a lazy one."""
    first = list(islice(make_items(), _BATCH_SIZE))
    return first if len(first) < _BATCH_SIZE else LazyList(make_items, _BATCH_SIZE)


def json_pieces(content: Any, *, skip: int = 0) -> Iterator[bytes]:
    """Without its first `skip` bytes. `content` may hold models and lazy lists."""
    return _pieces(content, slice(skip, None))


def _pieces(content: Any, part: slice) -> Iterator[bytes]:
    lazy_lists: list[LazyList] = []

    def leave_gap(value: LazyList | RequestModel | ResponseModel) -> Any:
        if not isinstance(value, LazyList):
            return value.members()
        lazy_lists.append(value)
        return msgspec.Raw(_GAP)

    first, *others = msgspec.json.encode(content, enc_hook=leave_gap)[part].split(_GAP)
    yield first
    for lazy, following in zip(lazy_lists, others, strict=True):
        yield from lazy.pieces()
        yield following
