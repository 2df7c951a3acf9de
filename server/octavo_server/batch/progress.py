"""Shows how far a job is: with a bar on a terminal, and otherwise in the log."""

import asyncio
import time
from datetime import timedelta
from typing import Any, NoReturn

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from octavo.logs import logger
from octavo_server.metrics import Metrics

_BAR_INTERVAL_S, _LOG_INTERVAL_S = 0.25, 10
_MAX_FAILURES_LOGGED = 10


class Tally:
    def __init__(self, num_lines: int, num_kept: int, metrics: list[Metrics]) -> None:
        self._num_lines, self._num_kept, self._metrics = num_lines, num_kept, metrics
        self.num_answered = self.num_failed = 0  # in this run
        self._started_at = time.monotonic()

    def count(self, error: dict[str, Any] | None) -> None:
        if error is None:
            self.num_answered += 1
            return
        self.num_failed += 1
        if self.num_failed <= _MAX_FAILURES_LOGGED:
            logger.warning("Line %d failed: %r", error["line"], error["message"])

    async def show(self) -> NoReturn:
        console = Console(stderr=True)
        while not console.is_interactive:
            await asyncio.sleep(_LOG_INTERVAL_S)
            logger.info("%s", self._status())
        columns = BarColumn(bar_width=20), TextColumn("{task.description}")
        with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
            task = bar.add_task("", total=self._num_lines)
            while True:
                bar.update(task, completed=self._num_done, description=self._status(), refresh=True)
                await asyncio.sleep(_BAR_INTERVAL_S)

    def summary(self) -> str:
        seconds = time.monotonic() - self._started_at
        num_in = sum(each.num_prompt_tokens for each in self._metrics)
        num_out = sum(each.num_output_tokens for each in self._metrics)
        counts = [f"{self.num_answered:,} answered", f"{self.num_failed:,} failed"]
        if self._num_kept:
            counts.append(f"{self._num_kept:,} kept from before")
        if num_left := self._num_lines - self._num_done:
            counts.append(f"{num_left:,} left")
        return (
            f"{', '.join(counts)}, in {seconds:.2f} s: {self.num_answered / seconds:,.1f} lines/s, "
            f"{num_in / seconds:,.0f} tokens/s in, {num_out / seconds:,.0f} out"
        )

    @property
    def _num_done(self) -> int:
        return self._num_kept + self.num_answered + self.num_failed

    def _status(self) -> str:
        status = f"{self._num_done:,} of {self._num_lines:,} lines, {self.num_failed:,} failed"
        if not self.num_answered:
            return status
        rate = (self.num_answered + self.num_failed) / (time.monotonic() - self._started_at)
        left = timedelta(seconds=round((self._num_lines - self._num_done) / rate))
        return f"{status}, {rate:,.1f} lines/s, {left} left"
