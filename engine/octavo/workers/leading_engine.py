"""The engine of rank 0, which alone schedules, and whose every step the other ranks repeat."""

import weakref
from collections.abc import Callable

from octavo.engine import Engine
from octavo.messages import Update
from octavo.options import EngineOptions
from octavo.runner.sampler import Hidden
from octavo.scheduling.request import Step
from octavo.workers.pool import Followers
from octavo.workers.steps import encode_step


class LeadingEngine(Engine):
    def __init__(self, options: EngineOptions, followers: Followers) -> None:
        super().__init__(options, followers)
        followers.least()  # they are ready too
        self._followers = followers
        weakref.finalize(self, followers.end)

    def on_failure(self, report: Callable[[str], None]) -> None:
        self._followers.on_loss(report)

    def step(self) -> list[Update]:
        with self._followers.watched():
            self._followers.check()
            return super().step()

    def _forward(self, step: Step) -> Hidden:
        self._followers.send(encode_step(step))
        return super()._forward(step)
