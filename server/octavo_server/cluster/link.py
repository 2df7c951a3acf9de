"""Carries all the requests between an ingress and a replica in few of Ray's calls.

A call costs Ray milliseconds of CPU, whatever it holds. So the ingress submits together the
requests that arrived during its last call, and one stream brings back all their answers.
"""

import asyncio
import contextlib
import contextvars
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from starlette.types import Message, Send

from octavo.logs import logger

# Ray does not cancel a dead ingress's calls, so a replica must hear from a live one this often.
HEARTBEAT_S = 5


@dataclass(frozen=True)
class HttpRequest:
    """An HTTP request that has passed the ingress's guards."""

    scope: dict[str, Any]
    body: bytes


Submission = dict[int, HttpRequest | None]  # by the request's number; None cancels it
Parts = list[tuple[int, list[Message] | None]]  # more of each answer; None ends it


class ReplicaLost(Exception):
    def __init__(self, can_retry: bool) -> None:
        # Only if the replica never accepted it: a request that kills one must not kill the next.
        self.can_retry = can_retry


@dataclass
class _Answer:
    parts: asyncio.Queue[list[Message] | ReplicaLost | None] = field(default_factory=asyncio.Queue)
    is_accepted: bool = False


class Link:
    """The ingress's end. It closes when the replica is lost, or has had nothing to do.

    `submit` and `answers` call the replica, and raise `ConnectionError` if it is gone.
    `submit` also tells it how many seconds the previous submission took.
    """

    def __init__(
        self,
        submit: Callable[[str, Submission, float], Awaitable[None]],
        answers: Callable[[str], AsyncGenerator[Parts, None]],
    ) -> None:
        self._submit, self._answers = submit, answers
        self._id, self._numbers = uuid.uuid4().hex, itertools.count()
        self._open: dict[int, _Answer] = {}  # until the replica ends them, even if cancelled
        self._unsent: Submission = {}
        self._has_unsent = asyncio.Event()
        self._running: asyncio.Task[None] | None = None
        self.is_closed = False

    @property
    def num_open(self) -> int:
        return len(self._open)

    async def relay(self, request: HttpRequest, send: Send) -> None:
        """Raises `ReplicaLost`. Cancelling this aborts the job."""
        if not self._running:
            # In a request's context, Serve would cancel the link's calls with that request.
            self._running = asyncio.create_task(self._run(), context=contextvars.Context())
        number = next(self._numbers)
        answer = self._open[number] = _Answer()
        self._unsent[number] = request
        self._has_unsent.set()
        try:
            while messages := await answer.parts.get():
                if isinstance(messages, ReplicaLost):
                    raise messages
                for message in messages:
                    await send(message)
        finally:
            if self._unsent.pop(number, None):
                del self._open[number]
            elif number in self._open:
                self._unsent[number] = None
                self._has_unsent.set()

    async def _run(self) -> None:
        is_gone = False
        try:
            async with asyncio.TaskGroup() as tasks:
                sending = tasks.create_task(self._keep_sending())
                try:
                    # The replica ends an idle stream, and may not yet have heard of a new request.
                    while self._open:
                        async for parts in self._answers(self._id):
                            self._deliver(parts)
                finally:
                    self.is_closed = True
                sending.cancel()
        except* ConnectionError:
            is_gone = True
        except* Exception:
            logger.exception("The link to a replica failed")
        finally:
            for answer in self._open.values():
                answer.parts.put_nowait(ReplicaLost(is_gone and not answer.is_accepted))

    async def _keep_sending(self) -> None:
        delay_s = 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._has_unsent.wait()
            self._has_unsent.clear()
            requests, self._unsent = self._unsent, {}
            sent_at = time.monotonic()
            await self._submit(self._id, requests, delay_s)
            delay_s = time.monotonic() - sent_at
            for number in requests.keys() & self._open.keys():
                self._open[number].is_accepted = True

    def _deliver(self, parts: Parts) -> None:
        for number, messages in parts:
            answer = self._open[number] if messages else self._open.pop(number)
            answer.is_accepted = True
            answer.parts.put_nowait(messages)
