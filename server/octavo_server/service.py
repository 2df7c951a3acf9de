"""What the server adds to `AsyncLLM`: the model's names, a bounded queue and metrics."""

import dataclasses
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.types import Scope

from octavo.async_llm import AsyncLLM
from octavo.dispatch.generation import Generation
from octavo.dispatch.threads import Lane
from octavo.errors import InvalidRequest
from octavo.frontend.chat import Conversation
from octavo.frontend.chat.image_marks import is_image_part
from octavo.frontend.frontend import Frontend, Plan
from octavo.frontend.job import Job
from octavo.logs import logger
from octavo.options import EngineOptions
from octavo.pooling_params import PoolingJob, need_pooling
from octavo.process.replicas import Replicas
from octavo.sampling_params import SamplingParams
from octavo_server.budget import MAX_PROMPT_TOKENS, fit_to_budget
from octavo_server.errors import ApiError
from octavo_server.metrics import Metrics
from octavo_server.models import ServedModels
from octavo_server.settings import Settings
from octavo_server.summary import log_summary

if TYPE_CHECKING:
    from octavo.pooling.plan import PoolingPlan
    from octavo_server.tracing.spans import Tracer


class Service:
    """Waits for the engine to load, and from then on lives on the event loop."""

    def __init__(self, process: Replicas, options: EngineOptions, settings: Settings) -> None:
        self.frontend = Frontend(options, settings, process.wait_until_started)
        self.models = ServedModels(options.model, settings, self.frontend.adapters)
        name = self.models.main_name
        self.metrics = [Metrics(name, info, rank) for rank, info in enumerate(process.infos)]
        self.llm = AsyncLLM(process, self.frontend, self.metrics, settings.engine_timeout)
        if self.frontend.info.lora:  # as in vLLM, one series stands for all engines
            self.metrics[0].watch_adapters(options.max_loras, self.llm.adapters_in_use)
        self.num_open = 0  # choices, from their job's arrival until its answer has been sent
        self.settings = settings
        self._tracer: Tracer | None = None
        if settings.otlp_traces_endpoint:
            from octavo_server.tracing import spans

            self._tracer = spans.Tracer(settings.otlp_traces_endpoint)
        log_summary(self.frontend)

    @asynccontextmanager
    async def generate(
        self, job: Job, lane: Lane, is_streamed: bool, scope: Scope
    ) -> AsyncIterator[Generation]:
        """Leaving the block aborts what still runs."""
        arrived_at = time.monotonic()
        name = self.models.resolve(job.model)
        if adapter := self.models.by_name[name].adapter:
            job = dataclasses.replace(job, adapter=adapter)
        self.check_trusted(job.source)
        with self._admitted(1):
            try:
                plan = fit_to_budget(await self.llm.plan(job, lane), job, is_streamed)
                self._check_logprobs(plan.params)
            except InvalidRequest as error:
                raise _in_clients_words(error, job.field_names) from None
        with self._admitted(len(plan.requests)):
            self._log_request(plan, job.source)
            await self.llm.controller.admit()
            with self._submitted(
                dataclasses.replace(plan, model=name), arrived_at, scope
            ) as generation:
                yield generation

    @asynccontextmanager
    async def pool(
        self, job: PoolingJob, lane: Lane, scope: Scope
    ) -> AsyncIterator[tuple["PoolingPlan", list[bytes]]]:
        """Yields the engine's vectors. The job keeps its place in the queue within the block."""
        arrived_at = time.monotonic()
        name, pooling = self.models.resolve(job.model), need_pooling(self.llm.pooling)
        if (count := pooling.num_sequences(job)) > (limit := self.settings.max_num_queued_reqs):
            problem = f"The request makes {count} sequences, and this server takes {limit}"
            raise ApiError(400, f"{problem}: send fewer at once.", job.param)
        with self._admitted(count):
            plan = await self.llm.threads.run(lane, pooling.plan, job, MAX_PROMPT_TOKENS)
            plan = dataclasses.replace(plan, model=name)
            self._log_request(plan, job.inputs[:100])
            await self.llm.controller.admit()
            with self._submitted(plan, arrived_at, scope) as generation:
                pooled = await generation.take_pooled()
            if len(pooled) < len(plan.requests):
                raise ApiError(503, "The request was aborted by a pause: send it again.")
            yield plan, pooled

    def check_trusted(self, source: object) -> None:
        has_settings = isinstance(source, Conversation) and source.mm_processor_kwargs
        if has_settings and not self.settings.trust_request_mm_kwargs:
            param = "mm_processor_kwargs"
            raise ApiError(400, f"{param} is turned off on this server.", param)

    def flush_traces(self) -> None:
        if self._tracer:
            self._tracer.close()

    def _check_logprobs(self, params: SamplingParams) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            if 0 <= (limit := self.settings.max_logprobs) < (getattr(params, name) or 0):
                raise InvalidRequest(f"{name} must be at most {limit} on this server.", name)

    def _log_request(self, plan: Plan, source: object) -> None:
        if self.settings.enable_log_requests:
            text = repr(_for_log(source))[: self.settings.max_log_len]
            logger.info("Request %d: %s", plan.requests[0].id, text)

    @contextmanager
    def _submitted(self, plan: Plan, arrived_at: float, scope: Scope) -> Iterator[Generation]:
        with self.llm.submit(plan, arrived_at, _asked_rank(scope)) as generation:
            try:
                yield generation
            except BaseException as error:
                if self._tracer:
                    self._tracer.record(generation, scope, error)
                raise
            if self._tracer:
                self._tracer.record(generation, scope, None)

    @contextmanager
    def _admitted(self, num_choices: int) -> Iterator[None]:
        limit = self.settings.max_num_queued_reqs
        self.llm.check_admitting()
        if num_choices > limit:
            raise ApiError(
                400, f"The request has {num_choices} choices; this server takes {limit}.", "n"
            )
        if self.num_open + num_choices > limit:
            raise ApiError(503, "The server's queue is full: try again shortly.")
        self.num_open += num_choices
        try:
            yield
        finally:
            self.num_open -= num_choices


def _asked_rank(scope: Scope) -> int | None:
    """The engine that a router has chosen. As in vLLM, a value that is no number is ignored."""
    try:
        return int(Headers(scope=scope).get("x-data-parallel-rank", ""))
    except ValueError:
        return None


def _for_log(source: object) -> object:
    """Without its images, whose megabytes would be slow to write and would hide the text."""
    if not isinstance(source, Conversation):
        return source
    messages = []
    for message in source.messages:
        if isinstance(content := message.get("content"), list):
            parts = ["<image>" if is_image_part(part) else part for part in content]
            message = {**message, "content": parts}
        messages.append(message)
    return dataclasses.replace(source, messages=messages)


def _in_clients_words(error: InvalidRequest, field_names: Mapping[str, str]) -> ApiError:
    ours = error.param or ""
    theirs = field_names.get(ours)
    if theirs is None:
        return ApiError.of(error)
    # A name without an underscore is also a plain word, unless it opens the message.
    message = str(error)
    if "_" in ours:
        message = message.replace(ours, theirs)
    elif message.startswith(ours):
        message = theirs + message.removeprefix(ours)
    return ApiError(400, message, theirs, error.overflow)
