"""Runs a batch's matchers in parallel, and finds any grammar that holds the others up."""

from time import perf_counter, thread_time

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

# llguidance's own limits stop most masks near 15 ms, but let an ambiguous grammar take seconds.
MAX_MASK_S = 0.1


class MaskFiller:
    def __init__(self) -> None:
        self._executor = LLExecutor()
        self._was_slow = False

    def consume(self, work: list[tuple[LLMatcher, int]]) -> None:
        """Gives each matcher its token. One that cannot take it stops with an error."""
        self._executor.consume_token_par(work)

    def fill(self, work: list[tuple[LLMatcher, int]], masks: NDArray[np.int32]) -> list[int]:
        """Fills each matcher's row of `masks`. Returns the rows that took too long."""
        if self._was_slow:
            self._was_slow = False
            return self._fill_one_by_one(work, masks)
        start = perf_counter()
        fill_next_token_bitmask_par(self._executor, work, masks)
        self._was_slow = perf_counter() - start > MAX_MASK_S
        return []

    def _fill_one_by_one(
        self, work: list[tuple[LLMatcher, int]], masks: NDArray[np.int32]
    ) -> list[int]:
        slow_rows = []
        for matcher, row in work:
            start = thread_time()  # not the wall clock, so that a busy machine fails nobody
            fill_next_token_bitmask(matcher, masks, row)
            if thread_time() - start > MAX_MASK_S:
                slow_rows.append(row)
        return slow_rows
