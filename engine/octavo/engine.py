"""The engine: token ids in, token ids out. One call of `step` is one forward pass."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from itertools import count
from secrets import token_hex
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from octavo.constraints import Constraint, ConstraintManager
from octavo.control.control import Control
from octavo.messages import EngineRequest, Start, TokenLogprobs, Update, Vocabulary
from octavo.reports import EngineInfo, EngineStats
from octavo.request import Request
from octavo.runner.output import ModelRunnerOutput
from octavo.runner.sampler import Masks
from octavo.scheduling.output import SchedulerOutput
from octavo.scheduling.scheduler import Scheduler

_IDLE_WAIT_S = 0.002
_BAD_LOGITS = "The model's logits were NaN or infinite."


class Executor(Protocol):
    """What runs the steps: a `ModelRunner`, or a `TensorParallelExecutor` around one."""

    runs_ahead: bool  # whether its calls return before the device has done their work

    def forward(self, scheduled: SchedulerOutput) -> None: ...

    def blank_masks(self, req_indexes: list[int]) -> Masks: ...

    def drafts_of(self, req_indexes: list[int]) -> list[list[int]]:
        """Those that the step under way verifies, for requests with rules. It may wait."""

    def sample(self, masks: Masks | None) -> Callable[[], ModelRunnerOutput]:
        """Ends the step. The function that it returns waits for the device."""

    def on_failure(self, report: Callable[[str], None]) -> None: ...

    def close(self) -> None: ...


@dataclass(slots=True)
class _Open:
    """What is kept about an unfinished request beside its scheduling."""

    request: Request
    added_at: float
    constraint: Constraint | None = None
    is_retry: bool = False
    queued_s: float | None = None
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    pooled: bytes | None = None


class _InFlight(NamedTuple):
    wait: Callable[[], ModelRunnerOutput]
    members: dict[int, _Open]  # by request id
    scheduled: SchedulerOutput


class Engine:
    """`octavo.launch` builds one from its options."""

    control: Control  # for sleep and new weights

    def __init__(self, scheduler: Scheduler, executor: Executor, info: EngineInfo) -> None:
        self._scheduler, self._executor, self.info = scheduler, executor, info
        self._constraints = ConstraintManager(info.vocab_size)
        # Requests whose grammars are being compiled, each with the time of its arrival.
        self._preparing: dict[int, tuple[EngineRequest, float, Future[Constraint]]] = {}
        self._open: dict[int, _Open] = {}
        self._in_flight: _InFlight | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._has_active or self._preparing or self._in_flight)

    @property
    def _has_active(self) -> bool:
        return len(self._open) > self._scheduler.num_paused

    def on_failure(self, report: Callable[[str], None]) -> None:
        """Another thread will `report` the loss of a worker, even between steps."""
        self._executor.on_failure(report)

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._constraints.use_vocabulary(vocabulary)

    def add(self, spec: EngineRequest) -> None:
        if spec.rules is None:
            self._open[spec.id] = _Open(self._scheduler.add(spec), time.monotonic())
        else:
            self._preparing[spec.id] = spec, time.monotonic(), self._constraints.prepare(spec)

    def abort(self, request_id: int) -> None:
        if preparing := self._preparing.pop(request_id, None):
            preparing[2].cancel()
        if request_id in self._open:
            self._finish(request_id)

    def pause(self, request_id: int) -> None:
        """Stops its tokens, after any in flight. One whose rules are not ready is left alone."""
        if entry := self._open.get(request_id):
            self._scheduler.pause(entry.request)

    def resume(self, request_id: int) -> None:
        if entry := self._open.get(request_id):
            self._scheduler.resume(entry.request)

    def stats(self) -> EngineStats:
        stats = self._scheduler.stats()
        stats.num_waiting += len(self._preparing)
        return stats

    def close(self) -> None:
        """Aborts every request and ends the workers. Dropping the engine then frees its memory."""
        for request_id in [*self._preparing, *self._open]:
            self.abort(request_id)
        self._in_flight = None
        self._executor.close()

    def step(self) -> list[Update]:
        """Launches the next step, and returns the tokens of the one before it.

        The forward pass goes first, to keep the GPU busy while the host commits. Sampling goes
        last, because a constraint's mask depends on the token just committed.
        """
        updates = self._add_prepared() if self._preparing else []
        scheduled = self._scheduler.schedule()
        if not scheduled.requests:
            return updates + self.commit()
        members = self._members(scheduled)
        self._executor.forward(scheduled)
        updates += self.commit()
        wait_for_device = self._executor.sample(self._masks(scheduled))
        self._in_flight = _InFlight(wait_for_device, members, scheduled)
        if not self._executor.runs_ahead:
            updates += self.commit()
        return updates

    def _add_prepared(self) -> list[Update]:
        if not self._has_active:
            wait([future for *_, future in self._preparing.values()], _IDLE_WAIT_S, FIRST_COMPLETED)
        failures = []
        for spec, added_at, future in [
            entry for entry in self._preparing.values() if entry[2].done()
        ]:
            del self._preparing[spec.id]
            if error := future.exception():
                failures.append(Update(spec.id, None, "error", error=str(error)))
            else:
                self._open[spec.id] = _Open(self._scheduler.add(spec), added_at, future.result())
        return failures

    def _members(self, scheduled: SchedulerOutput) -> dict[int, _Open]:
        for new in scheduled.new_requests:
            if (entry := self._open[new.spec.id]).queued_s is None:
                entry.queued_s = time.monotonic() - entry.added_at
        return {each.spec.id: self._open[each.spec.id] for each in scheduled.requests}

    def _masks(self, scheduled: SchedulerOutput) -> Masks | None:
        constraints = {
            each.req_index: entry.constraint
            for each in scheduled.requests
            if each.spec.rules is not None
            and each.samples
            and (entry := self._open.get(each.spec.id))
            and entry.request.spec is each.spec
            and entry.constraint is not None
            and entry.constraint.is_active
        }
        if not constraints:
            return None
        req_indexes, active = list(constraints), list(constraints.values())
        if not scheduled.num_drafts:
            masks = self._executor.blank_masks(req_indexes)
            self._constraints.fill_masks(active, masks.bits.numpy())
            return masks
        counts = {each.req_index: each.num_drafts for each in scheduled.requests}
        held = zip(req_indexes, self._executor.drafts_of(req_indexes), strict=True)
        drafts = [tokens[: counts[req_index]] for req_index, tokens in held]
        masks = self._executor.blank_masks([i for i in req_indexes for _ in range(1 + counts[i])])
        self._constraints.fill_masks_with_drafts(active, drafts, masks.bits.numpy())
        return masks

    def commit(self) -> list[Update]:
        """Waits for the step in flight, and gives each request the tokens that it yielded."""
        if self._in_flight is None:
            return []
        (wait_for_device, members, scheduled), self._in_flight = self._in_flight, None
        output = wait_for_device()
        if self._scheduler.drafts:
            self._scheduler.drafts.observe(scheduled, output.sampled, output.finished_at)
        for request_id, first, entries in output.prompt_logprobs:
            members[request_id].prompt_logprobs[first:] = entries  # a preemption repeats some
        for request_id, pooled in output.pooled:
            members[request_id].pooled = pooled
        updates, yields = [], []
        for request_id, tokens, num_drafts in output.sampled:
            # An aborted request's tokens are dropped, even if its id is already in use again.
            if (entry := members[request_id]) is not self._open.get(request_id):
                continue
            self._scheduler.settle(entry.request, num_drafts)
            if tokens:
                yields.append((entry, tokens, output.logprobs.get(request_id)))
            elif not self._retry_alone(entry):
                error = (entry.constraint and entry.constraint.error) or _BAD_LOGITS
                updates.append(Update(request_id, None, "error", error=error))
                self._finish(request_id, failed=True)
        for place in count():  # a token of each request at a time, as grammars advance together
            if bound := [(e.constraint, tokens[place]) for e, tokens, _ in yields if e.constraint]:
                self._constraints.advance(bound)
            remaining = []
            for entry, tokens, logprobs in yields:
                update = Update(entry.request.spec.id, tokens[place])
                update.logprobs = logprobs[place] if logprobs else None
                updates.append(update)
                if self._append(entry, tokens[place], update) and place + 1 < len(tokens):
                    remaining.append((entry, tokens, logprobs))
            if not (yields := remaining):
                break
        return updates

    def _append(self, entry: _Open, token: int, update: Update) -> bool:
        """Completes `update`. Returns whether the request can take a further token of the step."""
        request, spec, constraint = entry.request, entry.request.spec, entry.constraint
        if constraint is not None and constraint.error:
            update.token, update.logprobs = None, None
            update.finish_reason, update.error = "error", constraint.error
            self._finish(spec.id)
            return False

        goes_on = self._scheduler.commit(request, token)
        if (num_outputs := len(request.outputs)) == 1:
            scored = None if spec.prompt_logprobs is None else entry.prompt_logprobs
            queued_s = entry.queued_s or 0.0
            update.start = Start(request.num_cached or 0, queued_s, scored, entry.pooled)
            entry.prompt_logprobs = []
        if spec.max_tokens == 0:
            update.token = update.logprobs = None
            update.finish_reason = "stop" if entry.pooled else "length"
        elif token in spec.stop_token_ids or (constraint is not None and constraint.is_complete):
            update.finish_reason = "stop"
        elif num_outputs == spec.max_tokens:
            update.finish_reason = "length"
        else:
            return goes_on
        self._finish(spec.id)
        return False

    def _retry_alone(self, entry: _Open) -> bool:
        """Whether a failed request starts again, because the NaN may have come with its prefix.

        A NaN spreads to the earlier tokens of its chunk, whose blocks others may already share.
        """
        request = entry.request
        if entry.is_retry or not request.num_cached or request.outputs:
            return False
        self._finish(request.spec.id, failed=True)
        again = self._scheduler.add(replace(request.spec, cache_salt=token_hex()))
        self._open[request.spec.id] = _Open(again, entry.added_at, entry.constraint, is_retry=True)
        return True

    def _finish(self, request_id: int, *, failed: bool = False) -> None:
        self._scheduler.remove(self._open.pop(request_id).request, failed=failed)
