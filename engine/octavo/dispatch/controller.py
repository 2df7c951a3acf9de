"""Pauses the engines, puts them to sleep and gives them weights, for `AsyncLLM`.

New requests wait here while any of that goes on, so that none sees half of an update.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager

from octavo.control.calls import (
    Call,
    Freeze,
    LoadWeights,
    Outcome,
    ResetPrefixCache,
    Sleep,
)
from octavo.dispatch.dispatcher import Dispatcher
from octavo.errors import EngineAsleepError, EngineDeadError, InvalidRequest
from octavo.process.wire import Command, Step

MODES = "abort", "wait", "keep"  # what becomes of the open requests


class Controller:
    def __init__(
        self, send_to_all: Callable[[Command], None], num_engines: int, dispatcher: Dispatcher
    ) -> None:
        self._send, self._dispatcher = send_to_all, dispatcher
        self.outcomes = [Outcome()] * num_engines  # each engine's latest
        # For each engine, the lists that its next outcomes go to. It answers calls in order.
        self._awaited: list[deque[list[Outcome]]] = [deque() for _ in range(num_engines)]
        self._waiters: set[asyncio.Future[None]] = set()
        self._failure: str | None = None
        self._is_busy = self.is_paused = False

    @property
    def _obstacle(self) -> str | None:
        return next((each.obstacle for each in self.outcomes if each.obstacle), None)

    @property
    def _is_settled(self) -> bool:
        """A call whose caller was cancelled is still carried out, and may change `outcomes`."""
        return not (self._is_busy or any(self._awaited))

    def on_step(self, rank: int, step: Step) -> None:
        self._dispatcher.on_step(rank, step)
        if step.outcome:
            self.outcomes[rank] = step.outcome
            self._awaited[rank].popleft().append(step.outcome)
        if self._waiters and (step.outcome or self._dispatcher.is_idle):
            self.notify()

    def fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        self.notify()

    def notify(self) -> None:
        """Has all who wait look at their conditions again."""
        for waiter in self._waiters:
            if not waiter.done() and not waiter.get_loop().is_closed():
                waiter.set_result(None)

    async def admit(self, is_aborted: Callable[[], bool] = bool) -> None:
        """Returns when a request may be submitted, which must follow without a wait."""
        await self._until(lambda: (self._is_settled and not self.is_paused) or is_aborted())
        if (obstacle := self._obstacle) and not is_aborted():
            raise EngineAsleepError(obstacle)

    async def pause(self, mode: str, clear_cache: bool) -> None:
        async with self._alone():
            await self._settle(mode)
            self.is_paused = True
            await self._call(Freeze(True))
            if clear_cache:
                await self._call(ResetPrefixCache(preempts=True))

    async def resume(self) -> None:
        async with self._alone():
            self.is_paused = False
            await self._call(Freeze(False))

    async def sleep(self, call: Sleep, mode: str) -> None:
        async with self._alone():
            await self._settle(mode)
            await self._call(call)

    async def load_weights(self, calls: Iterator[LoadWeights]) -> None:
        async with self._alone():
            try:
                await self._call(Freeze(True))
                for call in calls:  # on the caller's thread, whose generator may join collectives
                    await self._call(await asyncio.to_thread(call.packed))
            finally:
                self._start(Freeze(self.is_paused))

    async def call(self, call: Call) -> bool:
        async with self._alone():
            return await self._call(call)

    async def _settle(self, mode: str) -> None:
        if mode not in MODES:
            raise InvalidRequest(f"mode must be abort, wait or keep, not {mode!r:.50}.", "mode")
        if mode == "abort":
            self._dispatcher.cut_short()
        elif mode == "wait" and not (self.is_paused or self._obstacle):  # or they would never end
            await self._until(lambda: self._dispatcher.is_idle)

    async def _call(self, call: Call) -> bool:
        outcomes = self._start(call)
        await self._until(lambda: len(outcomes) == len(self.outcomes))
        if error := next((each.error for each in outcomes if each.error), None):
            raise InvalidRequest(error)
        return all(each.succeeded for each in outcomes)

    def _start(self, call: Call) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for awaited in self._awaited:
            awaited.append(outcomes)
        self._send(call)
        return outcomes

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        await self._until(lambda: self._is_settled)
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False
            self.notify()

    async def _until(self, condition: Callable[[], bool]) -> None:
        """asyncio's own locks and events would tie this to one event loop."""
        while not self._failure and not condition():
            self._waiters.add(waiter := asyncio.get_running_loop().create_future())
            try:
                await waiter
            finally:
                self._waiters.discard(waiter)
        if self._failure:
            raise EngineDeadError(self._failure)
