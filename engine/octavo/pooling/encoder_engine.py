"""The engine for encoders. A request is one whole sequence in one step, and keeps no cache."""

import time
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from octavo.control.control import Control
from octavo.messages import EngineRequest, Start, Update, Vocabulary
from octavo.pooling.encoder_runner import EncoderRunner
from octavo.pooling.pooler import PendingVectors
from octavo.reports import EngineInfo, EngineStats

_NOT_FINITE = "The model's output was NaN or infinite."


class _Entry(NamedTuple):
    """The first three fields order the queue."""

    priority: int
    turn: int
    arrival: int
    spec: EngineRequest
    added_at: float


class _InFlight(NamedTuple):
    entries: list[_Entry]
    vectors: PendingVectors
    launched_at: float


class EncoderEngine:
    """It has the interface of `Engine`.

    Clients' requests share the steps by tokens, so a query does not wait for a whole corpus. A
    sequence's turn is the queue's own when it arrives, plus the tokens of its request up to it.
    Requests of one sequence count as one request together, and so keep their order.
    """

    control: Control

    def __init__(self, runner: EncoderRunner, max_num_tokens: int, info: EngineInfo) -> None:
        assert info.max_model_len <= max_num_tokens
        self._runner, self._max_num_tokens, self.info = runner, max_num_tokens, info
        self._open: dict[int, _Entry] = {}
        self._queue: list[_Entry] = []  # a heap, in which aborted entries stay until they come up
        self._in_flight: _InFlight | None = None
        self._arrivals = count()
        self._turn = 0  # of the latest sequence to run
        self._last_turns: dict[int | None, int] = {}  # by group

    @property
    def has_work(self) -> bool:
        return bool(self._queue or self._in_flight)

    def add(self, spec: EngineRequest) -> None:
        if spec.group not in self._last_turns:  # A group's sequences are added in a row.
            self._last_turns = {None: self._last_turns.get(None, 0), spec.group: 0}
        turn = max(self._turn, self._last_turns[spec.group]) + len(spec.prompt)
        self._last_turns[spec.group] = turn
        entry = _Entry(spec.priority, turn, next(self._arrivals), spec, time.monotonic())
        self._open[spec.id] = entry
        heappush(self._queue, entry)

    def abort(self, request_id: int) -> None:
        self._open.pop(request_id, None)
        if not self._open:
            self._queue.clear()

    def step(self) -> list[Update]:
        """Launches the next step, and returns the vectors of the one before it."""
        launched = None
        if entries := self._schedule():
            now = time.monotonic()
            launched = _InFlight(entries, self._runner.run([each.spec for each in entries]), now)
        if self._runner.runs_ahead:
            launched, self._in_flight = self._in_flight, launched
        return self._commit(launched) if launched else []

    def commit(self) -> list[Update]:
        in_flight, self._in_flight = self._in_flight, None
        return self._commit(in_flight) if in_flight else []

    def stats(self) -> EngineStats:
        entries = self._in_flight.entries if self._in_flight else ()
        num_running = sum(map(self._is_open, entries))
        return EngineStats(num_running, len(self._open) - num_running)

    def close(self) -> None:
        self._open.clear()
        self._queue, self._in_flight = [], None

    def pause(self, request_id: int) -> None:
        """A request has one update, so there is nothing to hold back."""

    def resume(self, request_id: int) -> None:
        """See `pause`."""

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        """No request has a grammar."""

    def on_failure(self, report: Callable[[str], None]) -> None:
        """One device has no worker to lose."""

    def _is_open(self, entry: _Entry) -> bool:
        """An aborted request's id may already be in use again."""
        return self._open.get(entry.spec.id) is entry

    def _schedule(self) -> list[_Entry]:
        entries: list[_Entry] = []
        queue, budget = self._queue, self._max_num_tokens
        while queue and len(entries) < self.info.max_num_seqs:
            if self._is_open(entry := queue[0]):
                if (budget := budget - len(entry.spec.prompt)) < 0:
                    break
                entries.append(entry)
                self._turn = max(self._turn, entry.turn)
            heappop(queue)
        return entries

    def _commit(self, step: _InFlight) -> list[Update]:
        updates = []
        for entry, vector in zip(step.entries, step.vectors.wait(), strict=True):
            if not self._is_open(entry):
                continue
            del self._open[request_id := entry.spec.id]
            if vector is None:
                updates.append(Update(request_id, None, "error", error=_NOT_FINITE))
            else:
                start = Start(0, step.launched_at - entry.added_at, None, vector)
                updates.append(Update(request_id, None, "stop", start=start))
        return updates
