"""Keeps enough requests open to fill the engine's batch, and no more than the server takes."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator

from octavo_server.api.app import build_app
from octavo_server.api.body_limits import MAX_BYTES_OF_ALL_BODIES
from octavo_server.batch.calls import call
from octavo_server.batch.lines import Answer, Request
from octavo_server.service import Service

_FEWEST_LINES = 64
_SHARE_OF_QUEUE = 3 / 4  # leaves room for the sequences of the lines that have just begun
_MAX_OPEN_BYTES = MAX_BYTES_OF_ALL_BODIES // 2
_STARTS_AT_ONCE = 32  # Only once a line has begun does the service know how many sequences it has.
_OVERLOADED = 503


class Runner:
    def __init__(self, service: Service, record: Callable[[Request, Answer], None]) -> None:
        self._service, self._record = service, record
        self._app = build_app(service, service.settings)
        # One batch runs while another waits, so the engine never waits for this process.
        num_places = len(service.metrics) * service.frontend.info.max_num_seqs
        self._max_lines = max(2 * num_places, _FEWEST_LINES)
        self._window = self._max_lines  # It shrinks when the server is overloaded.
        self._max_sequences = service.settings.max_num_queued_reqs * _SHARE_OF_QUEUE
        self._num_open = self._num_open_bytes = self._num_started = 0
        self._refused: deque[Request] = deque()
        self._line_ended = asyncio.Event()

    async def run(self, requests: Iterator[Request]) -> None:
        """Raises `EngineDeadError` if the engine fails. Open lines are then not recorded."""
        try:
            async with asyncio.TaskGroup() as group:
                await self._feed(requests, group)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _feed(self, requests: Iterator[Request], group: asyncio.TaskGroup) -> None:
        while True:
            request = None
            if self._has_room():
                request = self._refused.popleft() if self._refused else next(requests, None)
            if request:
                self._num_open += 1
                self._num_open_bytes += len(request.body)
                self._num_started += 1
                group.create_task(self._answer(request))
                if self._num_started % _STARTS_AT_ONCE == 0:
                    await asyncio.sleep(0)
            elif self._num_open:
                self._line_ended.clear()
                await self._line_ended.wait()
            else:
                return

    def _has_room(self) -> bool:
        return (
            self._num_open < self._window
            and self._num_open_bytes < _MAX_OPEN_BYTES
            and self._service.num_open < self._max_sequences
        )

    async def _answer(self, request: Request) -> None:
        was_alone, num_started = self._num_open == 1, self._num_started
        if request.problem:
            answer = Answer.of(400, request.problem)
        else:
            answer = await call(self._app, request)
        if answer.status != 200:
            self._service.llm.check_admitting()  # A dead engine is not this line's failure.
        if answer.status == _OVERLOADED and not (was_alone and num_started == self._num_started):
            self._refused.append(request)
            self._window = max(min(self._window, self._num_open) // 2, 1)
        else:
            self._record(request, answer)
            self._window = min(self._window + 1, self._max_lines)
        self._num_open -= 1
        self._num_open_bytes -= len(request.body)
        self._line_ended.set()
