"""Streaming generation from asyncio, in the shape of vLLM's `AsyncLLM`. The server is built on it.

The engine has a process of its own, so its steps never hold up the caller's event loop.
"""

import asyncio
import sys
import time
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from octavo.control import calls
from octavo.dispatch.controller import Controller
from octavo.dispatch.dispatcher import Dispatcher
from octavo.dispatch.generation import Generation
from octavo.dispatch.stats import StatLogger
from octavo.dispatch.threads import Lane, Threads
from octavo.engine_args import read_options, refuse_given
from octavo.errors import EngineDeadError, InvalidRequest
from octavo.frontend.frontend import Frontend, Plan
from octavo.frontend.inputs.prompt import Prompt
from octavo.frontend.job import Job
from octavo.guest import log_shown
from octavo.lora.request import LoRARequest
from octavo.outputs import OutputCollector, RequestOutput
from octavo.pooling_params import PoolingJob, PoolingParams, need_pooling
from octavo.process.replicas import Replicas
from octavo.process.watchdog import DEFAULT_TIMEOUT_S
from octavo.sampling_params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from octavo.pooling.outputs import PoolingRequestOutput
    from octavo.script_args import EngineArgs


class AsyncLLM:
    """Use it from one event loop at a time."""

    def __init__(
        self,
        process: Replicas,
        frontend: Frontend,
        stats: Sequence[StatLogger] = (),
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        self.frontend, self.threads = frontend, Threads()
        self._process, self._timeout_s = process, timeout_s
        senders = [each.send for each in process.processes]
        caches = frontend.engine_options.enable_prefix_caching and frontend.info.num_blocks > 0
        self._dispatcher = Dispatcher(senders, frontend.tokenizer, stats, caches)
        self.controller = Controller(process.send_to_all, len(senders), self._dispatcher)
        self._refusal: str | None = None  # why no more requests are taken
        self._supervisor: asyncio.Task[str] | None = None
        # By the caller's id. A request that is still being tokenized has no generation yet.
        self._open: dict[str, Generation | None] = {}
        self._aborted_early: set[str] = set()
        self.pooling = None
        if frontend.info.pooled_width:
            from octavo.pooling.frontend import PoolingFrontend

            self.pooling = PoolingFrontend(frontend)

    @classmethod
    @log_shown()
    def from_engine_args(cls, engine_args: "EngineArgs") -> "AsyncLLM":
        """Returns once the model has loaded, or raises `StartupError`."""
        options, frontend_options = read_options(**vars(engine_args))
        with ExitStack() as stack:
            process = stack.enter_context(Replicas(options))
            llm = cls(process, Frontend(options, frontend_options, process.wait_until_started))
            stack.pop_all()
        return llm

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.shutdown()

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: None = None,
        trace_headers: Mapping[str, str] | None = None,  # Only the server sends traces.
        data_parallel_rank: int | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields as tokens come, or as `output_kind` says. Leaving the loop aborts the request."""
        refuse_given(tokenization_kwargs=tokenization_kwargs)
        with self._opened(request_id) as arrived_at:
            arguments = [prompt], [sampling_params], [priority], [lora_request]
            [plan] = await self.threads.run_with_trials(
                "ordinary", self.frontend.plan_prompts, *arguments
            )
            collector = OutputCollector(request_id, prompt, plan, self.frontend.tokenizer)
            await self.controller.admit(lambda: request_id in self._aborted_early)
            if request_id not in self._aborted_early:
                with self.submit(plan, arrived_at, data_parallel_rank) as generation:
                    self._open[request_id] = generation
                    while deltas := await generation.take():
                        for delta in deltas:
                            if delta.start and delta.index == 0:
                                scored = generation.prompt_logprobs_of(0)
                                collector.start(delta.start.num_cached_tokens, scored)
                            collector.add(delta)
                        if collector.is_finished:
                            break
                        if sampling_params.output_kind != RequestOutputKind.FINAL_ONLY:
                            yield collector.take()
        collector.abort_unfinished()
        yield collector.take()

    async def encode(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams,
        request_id: str,
        *,
        lora_request: None = None,
        priority: int = 0,
    ) -> AsyncGenerator["PoolingRequestOutput", None]:
        """Yields a pooling model's one result, or nothing if the request is aborted."""
        pooling = need_pooling(self.pooling)
        refuse_given(lora_request=lora_request)
        job = PoolingJob(
            task=pooling.spec.task, inputs=[prompt], params=pooling_params, priority=priority
        )
        with self._opened(request_id) as arrived_at:
            plan = await self.threads.run("ordinary", pooling.plan, job)
            await self.controller.admit(lambda: request_id in self._aborted_early)
            if request_id in self._aborted_early:
                return
            with self.submit(plan, arrived_at) as generation:
                self._open[request_id] = generation
                pooled = await generation.take_pooled()
        if pooled:
            [output] = plan.outputs(pooled, [generation.num_cached_tokens])
            output.request_id = request_id
            yield output

    @contextmanager
    def _opened(self, request_id: str) -> Iterator[float]:
        """Holds a caller's id, and yields the time of its arrival."""
        if request_id in self._open:
            raise InvalidRequest(f"The request {request_id!r} is still running.", "request_id")
        self._open[request_id] = None
        try:
            self.check_admitting()
            yield time.monotonic()
        finally:
            del self._open[request_id]
            self._aborted_early.discard(request_id)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each request's last output has the finish reason "abort". Unknown ids are ignored."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if generation := self._open.get(each):
                self._dispatcher.abort(generation)
            elif each in self._open:
                self._aborted_early.add(each)
                self.controller.notify()

    def shutdown(self) -> None:
        """Ends the engine's process. Open and later requests raise `EngineDeadError`."""
        self.fail_all(self._refusal or "The engine has been shut down.")
        process, supervisor = self._process, self._supervisor
        process.kill()
        if supervisor is None or supervisor.done() or supervisor.get_loop().is_closed():
            process.close()
        else:  # the loop must first stop watching the sockets
            supervisor.add_done_callback(lambda _: process.close())
            supervisor.get_loop().call_soon_threadsafe(supervisor.cancel)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self.frontend.builder.need_tokenizer("get_tokenizer").lend()

    async def check_health(self) -> None:
        """Raises `EngineDeadError` if the engine is stuck, has failed or has been shut down."""
        self.check_admitting()
        if stall := self._process.describe_stall():
            raise EngineDeadError(stall)

    # For trainers. `mode` says whether open requests "abort", "wait" until they end, or "keep".

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Empties it and its host tier. It fails beside running requests, unless it resets them."""
        call = calls.ResetPrefixCache(bool(reset_running_requests))
        return await self._live_controller().call(call)

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Frees the devices. Level 1 keeps the weights on the host, and level 2 drops them."""
        await self._live_controller().sleep(calls.sleep_call(level), mode)

    async def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Takes back the memory of "weights", of "kv_cache", or by default of both."""
        await self._live_controller().call(calls.wake_up_call(tags))

    async def is_sleeping(self) -> bool:
        return any(each.level for each in self.controller.outcomes)

    async def load_weights(self, named_tensors: calls.NamedTensors) -> None:
        """Replaces some or all of the weights. Open requests go on from their tokens with those."""
        await self._live_controller().load_weights(calls.load_calls(named_tensors))

    async def collective_rpc(
        self, method: str, timeout: float | None = None, args: Any = (), kwargs: Any = None
    ) -> list[None]:
        """Only "reload_weights", which reads the model's files again."""
        await self._live_controller().call(calls.rpc_call(method, args, kwargs))
        return [None]

    async def pause_generation(
        self,
        *,
        mode: str = "abort",
        wait_for_inflight_requests: bool = False,
        clear_cache: bool = True,
    ) -> None:
        """New requests wait until `resume_generation`."""
        mode = "wait" if wait_for_inflight_requests else mode
        await self._live_controller().pause(mode, clear_cache)

    async def resume_generation(self) -> None:
        await self._live_controller().resume()

    async def is_paused(self) -> bool:
        return self.controller.is_paused

    def _live_controller(self) -> Controller:
        self.check_admitting()  # which also has the engines' answers heard on this loop
        return self.controller

    # The server's side, which also has conversations, tools and several prompts in a request.

    async def plan(self, job: Job, lane: Lane) -> Plan:
        self.check_admitting()
        if job.has_grammar:
            return await self.threads.run_with_trials(lane, self.frontend.plan, job)
        if lane == "large" or job.has_text:
            return await self.threads.run(lane, self.frontend.plan, job)
        return self.frontend.plan(job)  # checking token ids is quicker than waking a thread

    @contextmanager
    def submit(
        self, plan: Plan, arrived_at: float, rank: int | None = None
    ) -> Iterator[Generation]:
        """Await `controller.admit` first. Leaving the block aborts what still runs."""
        self.check_admitting()
        generation = self._dispatcher.start(plan, arrived_at, rank)
        try:
            yield generation
        finally:
            self._dispatcher.abort(generation)

    def adapters_in_use(self) -> tuple[set[str], set[str]]:
        """The names of those with a request that has begun its answer, and with one that waits."""
        return self._dispatcher.adapters_in_use()

    async def wait_until_failed(self) -> str:
        """Returns how the engine failed. By then it is dead, and so are its requests."""
        return await asyncio.shield(self._supervised())

    def stop_admitting(self, reason: str) -> None:
        """Requests that have not reached the engine are refused too."""
        self._refusal = reason
        self.threads.refuse_all(reason)
        self.controller.fail(reason)

    def fail_all(self, reason: str) -> None:
        self.stop_admitting(reason)
        self._dispatcher.fail_all(reason)

    def check_admitting(self) -> None:
        """Raises `EngineDeadError` if requests are no longer taken."""
        if not self._refusal and (supervisor := self._supervised()).done():
            self._refusal = supervisor.result()
        if self._refusal:
            raise EngineDeadError(self._refusal)

    def _supervised(self) -> asyncio.Task[str]:
        """The task that hears the engine. It starts anew on a new event loop."""
        if self._supervisor is None or self._supervisor.cancelled():
            self.threads.change_loop()
            device = self.frontend.info.device
            self._supervisor = asyncio.create_task(
                _supervise(
                    self._process, self._dispatcher, self.controller, self._timeout_s, device
                )
            )
        return self._supervisor


async def _supervise(
    process: Replicas, dispatcher: Dispatcher, controller: Controller, timeout_s: float, device: str
) -> str:
    """It holds no `AsyncLLM`, so that one can be collected while the loop runs."""
    failure = "The engine is no longer heard."
    try:
        async with asyncio.TaskGroup() as group:
            listening = group.create_task(process.listen(controller.on_step))
            failure = f"{await process.wait_until_failed(timeout_s, device)} while serving."
            listening.cancel()
            controller.fail(failure)
    finally:
        dispatcher.fail_all(failure)
    return failure
