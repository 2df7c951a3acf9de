"""Admits jobs, sends them to the engine, and routes each step's updates back to them."""

import asyncio
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from octavo.errors import InvalidRequest
from octavo.logs import logger
from octavo.messages import Update
from octavo_server.errors import ApiError
from octavo_server.generation.generation import Generation, Sequence
from octavo_server.generation.job import Job
from octavo_server.generation.model import ServedModel
from octavo_server.metrics import Metrics
from octavo_server.process.wire import Abort, Add, Command, Step
from octavo_server.settings import Settings

_NUM_GRAMMAR_THREADS = 8


class Service:
    """Lives on the event loop. A sequence is in `_open` for as long as the engine may run it."""

    def __init__(
        self, model: ServedModel, settings: Settings, send: Callable[[Command], None]
    ) -> None:
        self.model = model
        self.metrics = Metrics(model.names[0], model.info)
        self.unavailable: str | None = None  # why no more jobs are taken
        self._settings = settings
        self._send = send
        self._open: dict[int, Sequence] = {}
        self._sent_vocabulary = False
        # Checking a grammar can take seconds, in which it must not hold up plain requests.
        self._grammar_threads = ThreadPoolExecutor(_NUM_GRAMMAR_THREADS, "grammar")

    @property
    def num_open(self) -> int:
        return len(self._open)

    async def start(self, job: Job) -> Generation:
        """Raises `ApiError` if the job is refused."""
        arrived_at = time.monotonic()
        name = self.model.resolve_name(job.model)
        self._admit(1)  # under overload, spend nothing on a job that has no chance
        threads = self._grammar_threads if job.has_grammar else None
        try:
            plan = await asyncio.get_running_loop().run_in_executor(threads, self.model.plan, job)
        except InvalidRequest as error:
            raise _in_clients_words(error, job.field_names) from None
        self._admit(len(plan.requests))
        if self._settings.enable_log_requests:
            logger.info("Request %d: %.2000r", plan.requests[0].id, job.source)
        generation = Generation(plan, name, self.model.tokenizer, arrived_at, self._abort)
        if plan.requests[0].has_grammar and self.model.tokenizer and not self._sent_vocabulary:
            self._send(self.model.tokenizer.vocabulary)
            self._sent_vocabulary = True
        self._send(Add.pack(plan.requests, plan.params.n))
        self._open.update((each.request.id, each) for each in generation.sequences)
        return generation

    def on_step(self, step: Step) -> None:
        now = time.monotonic()
        self.metrics.engine = step.stats
        for update in step.updates:
            # The engine may have made a few more tokens before it heard of an abort.
            if sequence := self._open.get(update.request_id):
                try:
                    self._route(sequence, update, now)
                except Exception:
                    logger.exception("Request %d failed in the front end", update.request_id)
                    sequence.generation.close(ApiError(500, "The answer could not be decoded."))

    def fail_all(self, error: ApiError) -> None:
        for generation in {sequence.generation for sequence in self._open.values()}:
            generation.close(error)

    def _admit(self, num_sequences: int) -> None:
        limit = self._settings.max_num_queued_reqs
        if self.unavailable:
            raise ApiError(503, self.unavailable)
        if num_sequences > limit:
            raise ApiError(
                400, f"The request has {num_sequences} choices; this server takes {limit}.", "n"
            )
        if len(self._open) + num_sequences > limit:
            raise ApiError(503, "The server's queue is full: try again shortly.")

    def _route(self, sequence: Sequence, update: Update, now: float) -> None:
        generation = sequence.generation
        if update.finish_reason == "error":
            self._retire(sequence, "error", now)
            logger.warning("Request %d failed: %r", update.request_id, update.error)
            # Clients retry a 500, which is futile if their own rules are the likely cause.
            status = 400 if generation.may_be_impossible else 500
            generation.close(ApiError(status, update.error or "The engine failed."))
            return
        self.metrics.record_update(sequence.timeline, update, now)
        sequence.push(update)
        if reason := sequence.answer.finish_reason:
            if update.finish_reason is None:
                self._send(Abort([update.request_id]))
            self._retire(sequence, reason, now)
            if not generation.num_open:
                longest = max(each.answer.num_tokens for each in generation.sequences)
                self.metrics.record_longest_choice(longest)

    def _abort(self, generation: Generation) -> None:
        running = [each for each in generation.sequences if each.request.id in self._open]
        self._send(Abort([each.request.id for each in running]))
        for sequence in running:
            self._retire(sequence, "abort", time.monotonic())

    def _retire(self, sequence: Sequence, reason: str, now: float) -> None:
        del self._open[sequence.request.id]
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
    return ApiError(400, message, theirs)
