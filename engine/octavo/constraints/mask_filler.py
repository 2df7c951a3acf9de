"""Runs a batch's matchers in parallel, and finds any grammar that holds the others up."""

from time import perf_counter, process_time, thread_time

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

# llguidance's own limits stop most masks near 15 ms, but let an ambiguous grammar take seconds.
MAX_MASK_S = 0.1
MAX_REQUEST_S = 0.4  # for the masks of all of a request's sequences in one step
_WAVE_ROWS = 4  # of each request, between two looks at the clock

Rows = list[tuple[LLMatcher, int]]


class MaskFiller:
    def __init__(self) -> None:
        self._executor = LLExecutor()
        self._was_slow = False

    def consume(self, work: list[tuple[LLMatcher, int]]) -> None:
        """Gives each matcher its token. One that cannot take it stops with an error."""
        self._executor.consume_token_par(work)

    def fill(self, requests: list[Rows], masks: NDArray[np.int32]) -> list[int]:
        """Fills each matcher's row of `masks`, but gives up on a request that takes too long.

        Returns the rows of such requests. They are timed apart only once the batch has been slow.
        """
        started_at, num_done = perf_counter(), 0
        unfinished = requests
        while unfinished and not self._was_slow:
            wave = [row for rows in unfinished for row in rows[num_done : num_done + _WAVE_ROWS]]
            fill_next_token_bitmask_par(self._executor, wave, masks)
            num_done += _WAVE_ROWS
            unfinished = [rows for rows in unfinished if len(rows) > num_done]
            self._was_slow = perf_counter() - started_at > MAX_MASK_S
        if num_done == 0:
            self._was_slow = False
        slow = [rows for rows in unfinished if not self._fill_in_time(rows[num_done:], masks)]
        return [row for rows in slow for _, row in rows]

    def _fill_in_time(self, rows: Rows, masks: NDArray[np.int32]) -> bool:
        """CPU time counts, and not the wall clock alone, so that a busy machine fails nobody."""
        started_at, cpu_at_start, thread_at_start = perf_counter(), process_time(), thread_time()
        fill_next_token_bitmask(rows[0][0], masks, rows[0][1])
        if thread_time() - thread_at_start > MAX_MASK_S:
            return False
        for first in range(1, len(rows), _WAVE_ROWS):
            fill_next_token_bitmask_par(self._executor, rows[first : first + _WAVE_ROWS], masks)
            if min(perf_counter() - started_at, process_time() - cpu_at_start) > MAX_REQUEST_S:
                return False
        return True
