"""How long a replica's streams gather tokens, since each message costs Ray milliseconds of CPU."""

import time
from collections.abc import Callable

_MESSAGES_PER_S = 250  # of all replicas together. At 1,000, two cores served 40% fewer tokens.
_PAUSE_IN_DELAYS = 4
_LONGEST_PAUSE_S = 1
_TIMER_SLACK_S = 0.002  # uvloop's timers may fire a millisecond early


class Pace:
    """All streams pause until the same tick, so that a link sends their tokens together."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._next_tick = clock, 0.0

    def pause_s(self, num_streams: int) -> float:
        now = self._clock()
        if self._next_tick < now + _TIMER_SLACK_S:
            self._next_tick = now + min(_LONGEST_PAUSE_S, num_streams / _MESSAGES_PER_S)
        return self._next_tick - now

    def note_delay(self, delay_s: float) -> None:
        """A slow call shows that Ray is behind, so later tokens make way for new requests."""
        pause_s = min(_LONGEST_PAUSE_S, _PAUSE_IN_DELAYS * delay_s)
        self._next_tick = max(self._next_tick, self._clock() + pause_s)
