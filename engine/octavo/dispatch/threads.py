"""Runs slow work off the event loop, in lanes, so that none waits behind a slower kind."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal, TypeVar

from octavo.dispatch.trials import Trials
from octavo.errors import EngineDeadError

Lane = Literal["ordinary", "large", "images"]

# Large bodies get few threads, because a tokenizer needs a hundred times a text's size in memory.
# Those for images mostly wait, for a host or for a worker process.
_NUM_THREADS: dict[Lane, int] = {"ordinary": 8, "large": 2, "images": 8}

_T = TypeVar("_T")


class Threads:
    def __init__(self) -> None:
        self._lanes = {lane: ThreadPoolExecutor(size, lane) for lane, size in _NUM_THREADS.items()}
        self._refusals: dict[asyncio.Future[Any], str | None] = {}  # for all unfinished work
        self._trials = Trials()

    def change_loop(self) -> None:
        """The trials' semaphores belong to the loop that first waited for them."""
        self._trials = Trials()

    async def run(self, lane: Lane, work: Callable[..., _T], *arguments: Any) -> _T:
        """If the caller is cancelled, work that has not begun never will."""
        loop = asyncio.get_running_loop()
        return await self._wait(loop.run_in_executor(self._lanes[lane], work, *arguments))

    async def run_with_trials(self, lane: Lane, work: Callable[..., _T], *arguments: Any) -> _T:
        """For work that may meet a new grammar. It holds no thread while that is tried."""
        attempts = self._trials.complete(partial(work, *arguments), partial(self.run, lane))
        return await self._wait(asyncio.create_task(attempts))

    async def _wait(self, result: asyncio.Future[_T]) -> _T:
        self._refusals[result] = None
        try:
            return await result
        except asyncio.CancelledError:
            if reason := self._refusals[result]:
                raise EngineDeadError(reason) from None
            raise
        finally:
            del self._refusals[result]

    def refuse_all(self, reason: str) -> None:
        """Whoever waits for a result gets an `EngineDeadError` at once."""
        for result in self._refusals:
            self._refusals[result] = reason
            result.cancel()
