"""The engine: token ids in, token ids out. One call of `step` is one forward pass."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from secrets import token_hex

from msgspec.structs import replace

from octavo.constraints import Constraint, ConstraintFactory
from octavo.distributed.rendezvous import Peers
from octavo.messages import EngineRequest, EngineStats, Start, TokenLogprobs, Update, Vocabulary
from octavo.options import EngineOptions
from octavo.runner.draws import Draws
from octavo.runner.sampler import Hidden, Masks
from octavo.scheduling.request import Request, Step
from octavo.startup.build import start

_IDLE_WAIT_S = 0.002
_BAD_LOGITS = "The model's logits were NaN or infinite."


@dataclass(slots=True)
class _Open:
    """What is kept about a request beside its scheduling."""

    request: Request
    added_at: float
    constraint: Constraint | None = None
    is_retry: bool = False
    queued_s: float | None = None
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)


class Engine:
    """`octavo.launch` starts one."""

    def __init__(self, options: EngineOptions, peers: Peers | None = None) -> None:
        self._runner, self._scheduler, self.info = start(options, peers or Peers())
        self._constraints = ConstraintFactory(self.info.vocab_size)
        self._preparing: dict[int, tuple[EngineRequest, float, Future[Constraint]]] = {}
        self._open: dict[int, _Open] = {}
        self._in_flight: tuple[Draws, dict[int, _Open]] | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._has_active or self._preparing or self._in_flight)

    @property
    def _has_active(self) -> bool:
        return len(self._open) > self._scheduler.num_paused

    def on_failure(self, report: Callable[[str], None]) -> None:
        """Have another thread `report` a lost rank, even between steps. One device has none."""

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
            self._close(request_id)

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

    def step(self) -> list[Update]:
        """Launch the next step, and return the tokens of the one before it.

        The forward pass goes first, to keep the GPU busy while the host commits. Sampling goes
        last, because a constraint's mask depends on the token just committed.
        """
        updates = self._add_prepared() if self._preparing else []
        step = self._scheduler.schedule()
        if not step.pieces:
            return updates + self._commit()
        self._note_admissions(step)
        hidden = self._forward(step)
        updates += self._commit()
        members = {
            piece.spec.id: entry
            for piece in step.pieces
            if (entry := self._open.get(piece.spec.id)) and entry.request.spec is piece.spec
        }
        self._in_flight = self._runner.sampler.draw(hidden, self._masks(step, members)), members
        if not self._runner.runs_ahead:
            updates += self._commit()
        return updates

    def _forward(self, step: Step) -> Hidden:
        return self._runner.forward(step)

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

    def _note_admissions(self, step: Step) -> None:
        for admission in step.admissions:
            if (entry := self._open[admission.spec.id]).queued_s is None:
                entry.queued_s = time.monotonic() - entry.added_at

    def _masks(self, step: Step, members: dict[int, _Open]) -> Masks | None:
        constraints = {
            piece.row: entry.constraint
            for piece in step.pieces
            if piece.spec.rules is not None
            and piece.samples
            and (entry := members.get(piece.spec.id))
            and entry.constraint is not None
            and entry.constraint.is_active
        }
        if not constraints:
            return None
        masks = self._runner.sampler.blank_masks(list(constraints))
        self._constraints.fill_masks(list(constraints.values()), masks.bits.numpy())
        return masks

    def _commit(self) -> list[Update]:
        if self._in_flight is None:
            return []
        (draws, members), self._in_flight = self._in_flight, None
        result = draws.wait()
        for request_id, first, entries in result.prompt_logprobs:
            if entry := members.get(request_id):
                entry.prompt_logprobs[first:] = entries  # again, after a preemption
        drawn = [
            (entry, token)
            for request_id, token in result.tokens
            # An aborted request's token is dropped, even if its id is already in use again.
            if (entry := members.get(request_id)) and self._open.get(request_id) is entry
        ]
        if bound := [
            (entry.constraint, token)
            for entry, token in drawn
            if entry.constraint is not None and token is not None
        ]:
            self._constraints.advance(bound)
        return [
            self._advance(entry, token, result.logprobs.get(entry.request.spec.id))
            for entry, token in drawn
            if token is not None or not self._retry_alone(entry)
        ]

    def _retry_alone(self, entry: _Open) -> bool:
        """Whether a failed request starts again, because the NaN may have come with its prefix.

        A NaN spreads to the earlier tokens of its chunk, whose blocks others may already share.
        """
        request = entry.request
        if entry.is_retry or not request.num_cached or request.num_outputs:
            return False
        self._close(request.spec.id, failed=True)
        again = self._scheduler.add(replace(request.spec, cache_salt=token_hex()))
        self._open[request.spec.id] = _Open(again, entry.added_at, entry.constraint, is_retry=True)
        return True

    def _advance(self, entry: _Open, token: int | None, logprobs: TokenLogprobs | None) -> Update:
        request, spec, constraint = entry.request, entry.request.spec, entry.constraint
        if (constraint is not None and constraint.error) or token is None:
            self._close(spec.id, failed=token is None)
            error = (constraint and constraint.error) or _BAD_LOGITS
            return Update(spec.id, None, "error", error=error)

        self._scheduler.commit(request, token)
        num_outputs = request.num_outputs
        update = Update(spec.id, token, logprobs=logprobs)
        if num_outputs == 1:
            scored = None if spec.prompt_logprobs is None else entry.prompt_logprobs
            update.start = Start(request.num_cached or 0, entry.queued_s or 0.0, scored)
            entry.prompt_logprobs = []
        if spec.max_tokens == 0:
            update.token, update.logprobs, update.finish_reason = None, None, "length"
        elif token in spec.stop_token_ids or (constraint is not None and constraint.is_complete):
            update.finish_reason = "stop"
        elif num_outputs == spec.max_tokens:
            update.finish_reason = "length"
        if update.finish_reason is not None:
            self._close(spec.id)
        return update

    def _close(self, request_id: int, *, failed: bool = False) -> None:
        self._scheduler.remove(self._open.pop(request_id).request, failed=failed)
