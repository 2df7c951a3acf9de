"""The replica's end of its links: runs their requests through the app, and gathers the answers."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from functools import partial

from starlette.types import ASGIApp, Message

from octavo.logs import logger
from octavo_server.cluster.batches import in_batches
from octavo_server.cluster.link import HttpRequest, Parts, Submission

# Serve stops a replica once it has no call of Serve's own, so a stream must not outlast its work
# by much.
IDLE_S = 1
SILENT_S = 60  # An ingress that submits nothing for this long, not even a heartbeat, is dead.


@dataclass
class _Outbox:
    running: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    parts: Parts = field(default_factory=list)
    has_parts: asyncio.Event = field(default_factory=asyncio.Event)
    heard_at: float = field(default_factory=time.monotonic)

    def put(self, number: int, messages: list[Message] | None) -> None:
        self.parts.append((number, messages))
        self.has_parts.set()

    def end(self, number: int, _: object) -> None:
        del self.running[number]
        self.put(number, None)


class Outboxes:
    def __init__(self, app: ASGIApp, pause_s: Callable[[], float]) -> None:
        self._app, self._pause_s = app, pause_s
        self._by_link: defaultdict[str, _Outbox] = defaultdict(_Outbox)

    @property
    def num_requests(self) -> int:
        return sum(len(outbox.running) for outbox in self._by_link.values())

    def submit(self, link: str, requests: Submission) -> None:
        if link in self._by_link:
            self._by_link[link].heard_at = time.monotonic()
        for number, request in requests.items():
            if request:
                outbox = self._by_link[link]
                task = asyncio.create_task(self._answer(request, partial(outbox.put, number)))
                task.add_done_callback(partial(outbox.end, number))
                outbox.running[number] = task
            elif link in self._by_link and number in self._by_link[link].running:
                self._by_link[link].running[number].cancel()

    async def answers(self, link: str) -> AsyncGenerator[Parts, None]:
        """Ends once the link is idle. Its jobs are aborted if this is cancelled or fails."""
        outbox = self._by_link[link]
        try:
            while time.monotonic() < outbox.heard_at + SILENT_S:
                try:
                    await asyncio.wait_for(outbox.has_parts.wait(), IDLE_S)
                except TimeoutError:
                    if not (outbox.running or outbox.parts):
                        return
                else:
                    outbox.has_parts.clear()
                    parts, outbox.parts = outbox.parts, []
                    yield parts
            raise TimeoutError("The ingress is silent, so its requests are dropped.")
        finally:
            del self._by_link[link]
            for task in outbox.running.values():
                task.cancel()

    async def _answer(self, request: HttpRequest, put: Callable[[list[Message]], None]) -> None:
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": request.body})
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        answering = asyncio.ensure_future(self._app(request.scope, incoming.get, outgoing.put))
        try:
            async for messages in in_batches(outgoing, answering, self._pause_s):
                put(messages)
            if error := answering.exception():  # the app has answered with a 500
                logger.error("A request failed", exc_info=error)
        finally:
            answering.cancel()
