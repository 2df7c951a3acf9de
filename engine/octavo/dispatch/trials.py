"""Awaits the trials of new grammars, so that they hold no thread and end with their clients."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from octavo.constraints.trial import (
    MAX_CPU_S,
    TOO_SLOW,
    Outcome,
    Trial,
    Untried,
    deferring_trials,
)

# Nearly every grammar passes within the short limit. The others start again in a queue of their
# own, where they delay only each other.
_QUICK_CPU_S = 1
_NUM_QUICK = 16
_NUM_SLOW = 2

_T = TypeVar("_T")


class Trials:
    """Lives on the event loop."""

    def __init__(self) -> None:
        self._quick, self._slow = asyncio.Semaphore(_NUM_QUICK), asyncio.Semaphore(_NUM_SLOW)
        self._readers = ThreadPoolExecutor(_NUM_QUICK + _NUM_SLOW, "trial")
        self._running: dict[Trial, asyncio.Task[Outcome]] = {}
        self._num_waiting: Counter[Trial] = Counter()

    async def complete(
        self, work: Callable[[], _T], run: Callable[[Callable[[], _T]], Awaitable[_T]]
    ) -> _T:
        """Has `run` do `work`, and again after the trial of each new grammar that it meets."""
        outcomes: dict[Trial, Outcome] = {}

        def attempt() -> _T:
            with deferring_trials(outcomes):
                return work()

        while True:
            try:
                return await run(attempt)
            except Untried as untried:
                trial = untried.trial
            outcomes[trial] = await self._outcome(trial)

    async def _outcome(self, trial: Trial) -> Outcome:
        """Requests for one grammar share its trial, which ends when the last of them leaves."""
        if trial not in self._running:
            self._running[trial] = asyncio.create_task(self._run(trial))
        self._num_waiting[trial] += 1
        try:
            return await asyncio.shield(self._running[trial])
        finally:
            self._num_waiting[trial] -= 1
            if not self._num_waiting[trial]:
                del self._num_waiting[trial]
                self._running.pop(trial).cancel()

    async def _run(self, trial: Trial) -> Outcome:
        async with self._quick:
            outcome = await self._run_for(trial, _QUICK_CPU_S)
        if outcome != TOO_SLOW:
            return outcome
        async with self._slow:
            return await self._run_for(trial, MAX_CPU_S)

    async def _run_for(self, trial: Trial, cpu_s: int) -> Outcome:
        child = trial.start(cpu_s)
        # Shielded, because only `wait` closes the child's pipes and collects its status.
        waiting = asyncio.get_running_loop().run_in_executor(self._readers, trial.wait, child)
        try:
            return await asyncio.shield(waiting)
        finally:
            child.kill()
