"""Batch generation and pooling inside the caller's process, in the shape of vLLM's `LLM`."""

from __future__ import annotations

import dataclasses
import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from octavo.control import calls
from octavo.engine_args import read_options, refuse_given
from octavo.errors import EngineAsleepError, InvalidRequest, StartupError
from octavo.frontend.chat import Conversation
from octavo.frontend.frontend import Frontend
from octavo.frontend.inputs.builder import naming_prompt
from octavo.frontend.inputs.prompt import Prompt
from octavo.frontend.output.choice import Choice
from octavo.guest import (
    TorchSettings,
    few_collections,
    import_rich,
    log_shown,
    release_memory,
    signals_held,
    torch_isolated,
)
from octavo.launch import launch_engine
from octavo.logs import logger
from octavo.lora.request import LoRARequest
from octavo.options import EngineOptions
from octavo.outputs import OutputCollector, RequestOutput
from octavo.pooling_params import PoolingJob, PoolingParams, Task, need_pooling, pair_up
from octavo.reports import EngineInfo
from octavo.sampling_params import SamplingParams

if TYPE_CHECKING:
    from octavo.pooling.outputs import PoolingRequestOutput
    from octavo.script_args import EngineArgs

Messages = Sequence[Mapping[str, Any]]
_Running = dict[int, tuple[Choice, OutputCollector]]  # by the engine's request id
Params = SamplingParams | Sequence[SamplingParams] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
AnyPoolingParams = PoolingParams | Sequence[PoolingParams] | None


class LLM:
    """Loads a model. `options` are the fields of `EngineOptions` and `FrontendOptions`."""

    @log_shown()
    def __init__(self, model: str, **options: Any) -> None:
        import_rich()
        chosen, frontend_options = read_options(model, **options)
        if chosen.data_parallel_size > 1:
            raise StartupError(
                "LLM runs one engine, so data_parallel_size must be 1: use AsyncLLM or octavo "
                "serve, or one LLM in each process with its own CUDA_VISIBLE_DEVICES."
            )
        self._frontend = Frontend(chosen, frontend_options, lambda: self._launch(chosen))
        self._lock = threading.Lock()
        self._outcome = calls.Outcome()  # of the last call for a trainer
        self._pooling = None
        if self._frontend.info.pooled_width:
            from octavo.pooling.frontend import PoolingFrontend

            self._pooling = PoolingFrontend(self._frontend)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> LLM:
        return cls(**vars(engine_args))

    def __del__(self) -> None:
        if hasattr(self, "_engine") and not sys.is_finalizing():
            self._engine.close()
            del self._engine
            release_memory()

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._frontend.builder.need_tokenizer("get_tokenizer").lend()

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the model's `generation_config.json`."""
        return self._frontend.default_params()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: None = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any request is invalid, none runs.

        A prompt is a string, `{"prompt": text}` or `{"prompt_token_ids": ids}`.
        """
        refuse_given(
            tokenization_kwargs=tokenization_kwargs, mm_processor_kwargs=mm_processor_kwargs
        )
        arguments = _listed(prompts), sampling_params, use_tqdm, priority, lora_request
        return self._run(*arguments, add_special_tokens=True)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",  # Content reaches the template as text.
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each in a list of them."""
        self._frontend.builder.need_generator()
        refuse_given(tokenization_kwargs=tokenization_kwargs)
        is_batch = bool(messages) and isinstance(messages[0], (list, tuple))
        batch: Sequence[Any] = messages if is_batch else [messages]
        shared = Conversation(
            messages=(),
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            template_kwargs=chat_template_kwargs or {},
        )
        prompts = []
        for index, each in enumerate(batch):
            with naming_prompt(index, len(batch)):
                conversation = dataclasses.replace(shared, messages=each)
                text, sources = self._frontend.render(conversation, template=chat_template)
            prompts.append(
                {
                    "prompt": text,
                    "multi_modal_data": {"image": sources},
                    "mm_processor_kwargs": mm_processor_kwargs,
                }
            )
        arguments = prompts, sampling_params, use_tqdm, priority, lora_request
        return self._run(*arguments, add_special_tokens=False)

    def embed(
        self, prompts: Prompt | Iterable[Prompt], **options: Any
    ) -> list[PoolingRequestOutput]:
        """Each result has `outputs.embedding`. `options` are those of `encode`."""
        return self.encode(prompts, pooling_task="embed", **options)

    def classify(
        self, prompts: Prompt | Iterable[Prompt], **options: Any
    ) -> list[PoolingRequestOutput]:
        """Each result has `outputs.probs`. `options` are those of `encode`."""
        return self.encode(prompts, pooling_task="classify", **options)

    def score(
        self, data_1: str | Iterable[str], data_2: str | Iterable[str], /, **options: Any
    ) -> list[PoolingRequestOutput]:
        """Scores one query against each document, or each against its own, in `outputs.score`."""
        pairs = pair_up(_listed(data_1), _listed(data_2))
        return self.encode(pairs, pooling_task="score", **options)

    @log_shown()
    def encode(
        self,
        prompts: Prompt | Iterable[Any],
        pooling_params: AnyPoolingParams = None,
        *,
        pooling_task: Task | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: None = None,
        tokenization_kwargs: None = None,
    ) -> list[PoolingRequestOutput]:
        """One result for each prompt, in order. The task is by default the model's own."""
        pooling = need_pooling(self._pooling)
        refuse_given(lora_request=lora_request, tokenization_kwargs=tokenization_kwargs)
        from octavo.pooling.batch import run_batch, split_job

        job = PoolingJob(task=pooling_task or pooling.spec.task, inputs=_listed(prompts))
        parts = split_job(job, pooling_params, truncate_prompt_tokens)
        with self._engine_in_use("Pooling", len(job.inputs), use_tqdm) as advance:
            return run_batch(self._engine, pooling, parts, advance)

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Empties the prefix cache, and always its host tier too."""
        return self._call([calls.ResetPrefixCache(reset_running_requests)]).succeeded

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Frees the device. Level 1 keeps the weights on the host, and level 2 drops them.

        No request is open between calls, so `mode` has nothing to act on.
        """
        self._call([calls.sleep_call(level)])

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Takes back the memory of "weights", of "kv_cache", or by default of both."""
        self._call([calls.wake_up_call(tags)])

    def is_sleeping(self) -> bool:
        return self._outcome.level > 0

    def load_weights(self, named_tensors: calls.NamedTensors) -> None:
        """Replaces some or all of the weights, and empties the prefix cache."""
        self._call(calls.load_calls(named_tensors))

    def collective_rpc(
        self, method: str, timeout: float | None = None, args: Any = (), kwargs: Any = None
    ) -> list[None]:
        """Only "reload_weights", which reads the model's files again."""
        self._call([calls.rpc_call(method, args, kwargs)])
        return [None]

    @log_shown()
    def _call(self, each_call: Iterable[calls.Call]) -> calls.Outcome:
        with self._lock:
            for call in each_call:  # The caller's generator runs in the caller's own modes.
                with self._in_engines_modes(), signals_held():
                    self._engine.commit()  # An interrupted `generate` leaves a step in flight.
                    self._outcome = self._engine.control.call(call)
                if self._outcome.error:
                    raise InvalidRequest(self._outcome.error)
            return self._outcome

    def _launch(self, options: EngineOptions) -> EngineInfo:
        gc.collect()  # an earlier `LLM` that is only part of a cycle by now still holds its memory
        with few_collections(), torch_isolated() as callers:
            self._engine = launch_engine(options)
            self._torch_settings = TorchSettings.current()
        self._follows_threads = (
            options.tensor_parallel_size == 1
            and self._torch_settings.num_threads == callers.num_threads
        )
        return self._engine.info

    @log_shown()
    def _run(
        self,
        prompts: Sequence[Prompt],
        sampling_params: Params,
        show_progress: bool,
        priorities: int | Sequence[int] | None,
        lora_requests: LoRARequests,
        add_special_tokens: bool,
    ) -> list[RequestOutput]:
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        if isinstance(sampling_params, SamplingParams):
            sampling_params = [sampling_params] * len(prompts)
        sampling_params = list(sampling_params)
        if priorities is None or isinstance(priorities, int):
            priorities = [priorities or 0] * len(prompts)
        priorities = list(map(int, priorities))
        if not isinstance(lora_requests, Sequence):
            lora_requests = [lora_requests] * len(prompts)
        for name, values in (
            ("sampling_params", sampling_params),
            ("priority", priorities),
            ("lora_request", lora_requests),
        ):
            if len(values) != len(prompts):
                raise InvalidRequest(
                    f"{name} has {len(values)} entries for {len(prompts)} prompts.", name
                )

        plans = self._frontend.plan_prompts(
            prompts, sampling_params, priorities, lora_requests, add_special_tokens
        )
        tokenizer = self._frontend.tokenizer
        collectors = []
        running: _Running = {}
        for prompt, plan in zip(prompts, plans, strict=True):
            collectors.append(OutputCollector(str(plan.requests[0].id), prompt, plan, tokenizer))
            for index, request in enumerate(plan.requests):
                running[request.id] = Choice(index, request, plan.params, tokenizer), collectors[-1]

        if tokenizer and any(plan.requests[0].has_grammar for plan in plans):
            self._engine.use_vocabulary(tokenizer.vocabulary)
        with self._engine_in_use("Generating", len(running), show_progress) as advance:
            self._drive(running, advance)
        return [collector.take() for collector in collectors]

    @contextmanager
    def _engine_in_use(
        self, label: str, total: int, show_progress: bool
    ) -> Iterator[Callable[[int], None]]:
        """Yields what advances the progress bar."""
        with self._lock, self._in_engines_modes():
            if self._outcome.obstacle:
                raise EngineAsleepError(self._outcome.obstacle)
            with signals_held():
                self._engine.control.prepare()
            with _progress_bar(label, total, show_progress) as advance:
                yield advance

    @contextmanager
    def _in_engines_modes(self) -> Iterator[None]:
        with torch_isolated() as callers:
            settings = self._torch_settings
            if self._follows_threads:
                settings = settings._replace(num_threads=callers.num_threads)
            settings.apply()
            yield

    def _drive(self, running: _Running, advance: Callable[[int], None]) -> None:
        engine = self._engine
        try:
            with signals_held():
                for choice, _ in running.values():
                    engine.add(choice.request)
            while engine.has_work:
                with signals_held() as arrived:
                    while engine.has_work and not arrived:
                        self._step(running, advance)
        finally:
            with signals_held():
                for request_id in running:
                    engine.abort(request_id)

    def _step(self, running: _Running, advance: Callable[[int], None]) -> None:
        for update in self._engine.step():
            if (request_id := update.request_id) not in running:
                continue  # a stop string ended it at an earlier token of this step
            choice, collector = running[request_id]
            if update.start and choice.index == 0:
                collector.start(update.start.num_cached_tokens, update.start.prompt_logprobs)
            collector.add(delta := choice.push(update))
            if delta.finish_reason:
                del running[request_id]
                if update.error:
                    logger.warning("Request %s failed: %s", request_id - choice.index, update.error)
                elif update.finish_reason is None:
                    self._engine.abort(request_id)
                advance(1)


def _listed(prompts: Prompt | Iterable[Any]) -> list[Any]:
    batch: list[Any] = [prompts] if isinstance(prompts, (str, Mapping)) else list(prompts)
    return [batch] if batch and isinstance(batch[0], int) else batch


@contextmanager
def _progress_bar(label: str, total: int, show: bool) -> Iterator[Callable[[int], None]]:
    if not show:
        yield lambda count: None
        return

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(
        *columns,
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,  # what the caller prints meanwhile stays on its own stream
        redirect_stderr=False,
    )
    with progress:
        task = progress.add_task(label, total=total)
        yield lambda count: progress.advance(task, count)
