"""What the dispatcher observes, for whoever keeps statistics."""

import time

from octavo.control.calls import Outcome
from octavo.messages import Update
from octavo.reports import EngineStats


class Timeline:
    """When things happened to one choice."""

    __slots__ = (
        "arrived_at",
        "first_token_at",
        "last_token_at",
        "num_prompt_tokens",
        "queued_s",
        "sent_at",
    )

    def __init__(self, arrived_at: float, num_prompt_tokens: int) -> None:
        self.arrived_at = arrived_at
        self.num_prompt_tokens = num_prompt_tokens
        self.queued_s: float | None = None  # in the engine; known with the first token
        self.sent_at = self.first_token_at = self.last_token_at = time.monotonic()


class StatLogger:
    """For one engine. This one keeps nothing. Its methods are called on the event loop."""

    def record_step(self, stats: EngineStats) -> None:
        """Comes before the step's updates."""

    def record_outcome(self, outcome: Outcome) -> None:
        """Of a trainer's call."""

    def record_update(self, timeline: Timeline, update: Update, now: float) -> None:
        """The updates of one step have the same `now`."""

    def record_finish(self, timeline: Timeline, reason: str, num_tokens: int, now: float) -> None:
        """`reason` is stop, length, abort or error."""

    def record_longest_choice(self, num_tokens: int) -> None:
        """All the choices of a request have finished."""
