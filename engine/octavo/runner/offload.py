"""Copies blocks and states between the device and the host tier, beside the computation.

Each direction has a stream of its own, and uses the GPU's copy engines alone. A copy waits for the
steps before it and for the last copy of either of its ends. A step waits for the last copy of each
block and state that it takes.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import torch

from octavo.kv_cache.layout import BLOCKS, STATES, Copy
from octavo.kv_cache.storage import KVCache
from octavo.runner.pinned import PinnedMemory
from octavo.scheduling.output import SchedulerOutput

# Copies share an event up to this size. Smaller groups let a load follow its store sooner.
_GROUP_BYTES = 32 << 20

_Place = tuple[bool, int, int]  # whether it is on the host, its kind, and its index


class _Group(NamedTuple):
    to_host: bool
    total_bytes: int  # of its direction, up to its end
    done: torch.cuda.Event


class Offloader:
    def __init__(self, cache: KVCache, sizes: Sequence[int]) -> None:
        """`sizes` are the host's numbers of blocks and of states."""
        self._cache, device = cache, cache.config.device
        self.unit_bytes = cache.block_bytes, cache.state_bytes
        widths = [[part.size(1) for part in parts] for parts in cache.memory]
        lengths = [size * width for size, row in zip(sizes, widths, strict=True) for width in row]
        self._memory = PinnedMemory(sum(lengths), device)
        pieces = iter(self._memory.tensor.split(lengths))
        self._host = [
            [next(pieces).view(size, width) for width in row]
            for size, row in zip(sizes, widths, strict=True)
        ]
        # These three are indexed by `to_host`.
        self._streams = [torch.cuda.Stream() for _ in range(2)] if device.type == "cuda" else []
        self._under_way: list[deque[_Group]] = [deque(), deque()]
        self._issued_bytes, self._done_bytes = [0, 0], [0, 0]
        self._last: dict[_Place, _Group] = {}

    def arrived(self) -> int:
        """The bytes that have reached the device since the start."""
        for to_host, groups in enumerate(self._under_way):
            while groups and groups[0].done.query():
                self._done_bytes[to_host] = groups.popleft().total_bytes
        return self._done_bytes[False]

    def before_step(self, scheduled: SchedulerOutput) -> None:
        if copies := scheduled.copies:
            self._copy(copies.stores, to_host=True)
            self._copy(copies.loads, to_host=False)
        if not self._last:
            return
        self.arrived()
        if not any(self._under_way):
            self._last.clear()
            return
        blocks = chain.from_iterable(write.blocks for write in scheduled.table_writes)
        states = chain.from_iterable(move.indexes for move in scheduled.state_moves.values())
        self._wait_for((False, BLOCKS, block) for block in blocks)
        self._wait_for((False, STATES, state) for state in states)

    def after_step(self, scheduled: SchedulerOutput) -> None:
        if scheduled.copies:
            self._copy(scheduled.copies.stores_after, to_host=True)

    def _copy(self, copies: list[Copy], to_host: bool) -> None:
        if copies and self._streams:
            self._streams[to_host].wait_stream(torch.cuda.current_stream())
        for group in self._grouped(copies):
            with self._in_order(group, to_host):
                for kind, block, place in group:
                    for device, host in zip(
                        self._cache.memory[kind], self._host[kind], strict=True
                    ):
                        if to_host:
                            host[place].copy_(device[block], non_blocking=True)
                        else:
                            device[block].copy_(host[place], non_blocking=True)

    def _grouped(self, copies: list[Copy]) -> Iterator[list[Copy]]:
        start = num_bytes = 0
        for end, copy in enumerate(copies, 1):
            num_bytes += self.unit_bytes[copy.kind]
            if num_bytes >= _GROUP_BYTES or end == len(copies):
                yield copies[start:end]
                start, num_bytes = end, 0

    @contextmanager
    def _in_order(self, copies: list[Copy], to_host: bool) -> Iterator[None]:
        self._issued_bytes[to_host] += sum(self.unit_bytes[each.kind] for each in copies)
        if not self._streams:
            yield
            self._done_bytes[to_host] = self._issued_bytes[to_host]
            return
        ends = [(False, kind, block) for kind, block, _ in copies]
        ends += [(True, kind, place) for kind, _, place in copies]
        with torch.cuda.stream(self._streams[to_host]):
            self._wait_for(ends)
            yield
            group = _Group(to_host, self._issued_bytes[to_host], torch.cuda.Event())
            group.done.record()
        self._under_way[to_host].append(group)
        self._last |= dict.fromkeys(ends, group)

    def _wait_for(self, places: Iterable[_Place]) -> None:
        """On the current stream. A direction's copies end in order, so its last will do."""
        groups = sorted(set(filter(None, map(self._last.get, places))))
        for group in {each.to_host: each for each in groups}.values():
            if group.total_bytes > self._done_bytes[group.to_host]:
                group.done.wait()
