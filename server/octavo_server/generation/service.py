"""Admits jobs, sends them to the engine, and routes each step's updates back to them."""

import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial

from octavo.errors import InvalidRequest
from octavo.frontend.job import Job
from octavo.logs import logger
from octavo.messages import Update
from octavo.process.wire import Abort, Add, Command, Pause, Resume, Step
from octavo_server.errors import ApiError
from octavo_server.generation.budget import fit_to_budget
from octavo_server.generation.generation import Generation, Sequence
from octavo_server.generation.model import Plan, ServedModel
from octavo_server.generation.threads import Lane, Threads
from octavo_server.metrics import Metrics
from octavo_server.settings import Settings


class Service:
    """Lives on the event loop. A sequence is in `_running` for as long as the engine may run it."""

    def __init__(
        self, model: ServedModel, settings: Settings, send: Callable[[Command], None]
    ) -> None:
        self.model = model
        self.metrics = Metrics(model.names[0], model.info)
        self.threads = Threads()
        self.unavailable: str | None = None  # why no more jobs are taken
        self.num_open = 0  # sequences, from their job's arrival until its answer has been sent
        self._settings = settings
        self._send = send
        self._running: dict[int, tuple[Generation, Sequence]] = {}
        self._sent_vocabulary = False

    @asynccontextmanager
    async def generate(self, job: Job, lane: Lane, is_streamed: bool) -> AsyncIterator[Generation]:
        """Raises `ApiError` if the job is refused. Leaving the block aborts what still runs."""
        arrived_at = time.monotonic()
        name = self.model.resolve_name(job.model)
        with self._admitted(1):
            plan = await self._plan(job, lane, is_streamed)
        with self._admitted(len(plan.requests)):
            if self._settings.enable_log_requests:
                logger.info("Request %d: %.2000r", plan.requests[0].id, job.source)
            generation = Generation(plan, name, self.model.tokenizer, arrived_at)
            if plan.requests[0].has_grammar and self.model.tokenizer and not self._sent_vocabulary:
                self._send(self.model.tokenizer.vocabulary)
                self._sent_vocabulary = True
            self._send(Add.pack(plan.requests, plan.params.n))
            self._running |= {each.request.id: (generation, each) for each in generation.sequences}
            try:
                yield generation
            finally:
                self._abort(generation)

    def on_step(self, step: Step) -> None:
        now = time.monotonic()
        self.metrics.engine = step.stats
        served: set[Generation] = set()
        for update in step.updates:
            # The engine may have made a few more tokens before it heard of an abort.
            if found := self._running.get(update.request_id):
                generation, sequence = found
                served.add(generation)
                try:
                    self._route(generation, sequence, update, now)
                except Exception:
                    logger.exception("Request %d failed in the front end", update.request_id)
                    self._fail(generation, 500, "The answer could not be decoded.")
        for generation in served:
            if generation.is_backed_up:
                self._pause(generation)

    def stop_admitting(self, reason: str) -> None:
        """Jobs that have not reached the engine get a 503 too."""
        self.unavailable = reason
        self.threads.refuse_all(reason)

    def fail_all(self, reason: str) -> None:
        self.stop_admitting(reason)
        for generation in {generation for generation, _ in self._running.values()}:
            self._fail(generation, 503, reason)

    @contextmanager
    def _admitted(self, num_sequences: int) -> Iterator[None]:
        limit = self._settings.max_num_queued_reqs
        if self.unavailable:
            raise ApiError(503, self.unavailable)
        if num_sequences > limit:
            raise ApiError(
                400, f"The request has {num_sequences} choices; this server takes {limit}.", "n"
            )
        if self.num_open + num_sequences > limit:
            raise ApiError(503, "The server's queue is full: try again shortly.")
        self.num_open += num_sequences
        try:
            yield
        finally:
            self.num_open -= num_sequences

    async def _plan(self, job: Job, lane: Lane, is_streamed: bool) -> Plan:
        try:
            if job.has_grammar:
                plan = await self.threads.run_with_trials(lane, self.model.plan, job)
            elif lane == "large" or job.has_text:
                plan = await self.threads.run(lane, self.model.plan, job)
            else:
                plan = self.model.plan(job)  # checking token ids is quicker than waking a thread
            return fit_to_budget(plan, job, is_streamed)
        except InvalidRequest as error:
            raise _in_clients_words(error, job.field_names) from None

    def _route(
        self, generation: Generation, sequence: Sequence, update: Update, now: float
    ) -> None:
        if update.finish_reason == "error":
            self._retire(sequence, "error", now)
            logger.warning("Request %d failed: %r", update.request_id, update.error)
            # Clients retry a 500, which is futile if their own rules are the likely cause.
            status = 400 if generation.may_be_impossible else 500
            self._fail(generation, status, update.error or "The engine failed.")
            return
        self.metrics.record_update(sequence.timeline, update, now)
        generation.deliver(sequence.push(update))
        if reason := sequence.answer.finish_reason:
            if update.finish_reason is None:
                self._send(Abort([update.request_id]))
            self._retire(sequence, reason, now)
            if not generation.num_open:
                longest = max(each.answer.num_tokens for each in generation.sequences)
                self.metrics.record_longest_choice(longest)

    def _pause(self, generation: Generation) -> None:
        """Its sequences leave the batch to others until the client has caught up."""
        request_ids = [each.request.id for each in generation.sequences]
        self._send(Pause(request_ids))
        generation.resume = partial(self._send, Resume(request_ids))

    def _fail(self, generation: Generation, status: int, message: str) -> None:
        self._abort(generation)
        generation.fail(status, message)

    def _abort(self, generation: Generation) -> None:
        if running := [each for each in generation.sequences if each.request.id in self._running]:
            self._send(Abort([each.request.id for each in running]))
        for sequence in running:
            self._retire(sequence, "abort", time.monotonic())

    def _retire(self, sequence: Sequence, reason: str, now: float) -> None:
        del self._running[sequence.request.id]
        self.metrics.record_finish(sequence.timeline, reason, sequence.answer.num_tokens, now)


def _in_clients_words(error: InvalidRequest, field_names: Mapping[str, str]) -> ApiError:
    ours = error.param or ""
    theirs = field_names.get(ours)
    if theirs is None:
        return ApiError.from_invalid(error)
    # A name without an underscore is also a plain word, unless it opens the message.
    message = str(error)
    if "_" in ours:
        message = message.replace(ours, theirs)
    elif message.startswith(ours):
        message = theirs + message.removeprefix(ours)
    return ApiError(400, message, theirs, error.overflow)
