"""Runs each step on rank 0, which alone schedules, and has the workers repeat it."""

import weakref
from collections.abc import Callable

from octavo.control.calls import RankCall
from octavo.control.residence import Residence
from octavo.errors import InvalidRequest
from octavo.runner.model_runner import ModelRunner
from octavo.runner.output import ModelRunnerOutput
from octavo.runner.sampler import Masks
from octavo.scheduling.output import SchedulerOutput
from octavo.workers.pool import WorkerPool
from octavo.workers.steps import encode_call, encode_step


class TensorParallelExecutor:
    def __init__(self, runner: ModelRunner, residence: Residence, workers: WorkerPool) -> None:
        self.runner, self._residence, self.workers = runner, residence, workers
        self.runs_ahead = runner.runs_ahead
        self._is_mid_step = False
        weakref.finalize(self, workers.end)

    def forward(self, scheduled: SchedulerOutput) -> None:
        if self._is_mid_step:  # the workers wait in a collective that rank 0 never joined
            self.workers.end("Rank 0 failed in an earlier step.")
        self._is_mid_step = True
        with self.workers.watched():
            self.workers.check()
            self.workers.send(encode_step(scheduled))
            self.runner.forward(scheduled)

    def blank_masks(self, req_indexes: list[int]) -> Masks:
        return self.runner.blank_masks(req_indexes)

    def drafts_of(self, req_indexes: list[int]) -> list[list[int]]:
        with self.workers.watched():
            return self.runner.drafts_of(req_indexes)

    def sample(self, masks: Masks | None) -> Callable[[], ModelRunnerOutput]:
        with self.workers.watched():
            wait = self.runner.sample(masks)
        self._is_mid_step = False
        return self.workers.watched()(wait)

    def apply(self, call: RankCall) -> None:
        with self.workers.watched():
            self.workers.check()
            self.workers.send(encode_call(call))
            try:
                return self._residence.apply(call)
            except InvalidRequest as error:  # All ranks have refused it, and are still in step.
                refusal = str(error)
        raise InvalidRequest(refusal)

    def on_failure(self, report: Callable[[str], None]) -> None:
        self.workers.on_loss(report)

    def close(self) -> None:
        self.workers.end()
        self.runner.close()
