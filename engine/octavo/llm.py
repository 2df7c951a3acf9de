"""Batch generation inside the caller's process, in the shape of vLLM's `LLM`."""

import dataclasses
import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from octavo.constraints import StructuredOutputsConfig
from octavo.errors import InvalidRequest
from octavo.frontend.chat import Conversation, render_chat
from octavo.frontend.inputs.builder import RequestBuilder, naming_prompt
from octavo.frontend.inputs.generation_config import read_generation_config
from octavo.frontend.tokenizer import Tokenizer
from octavo.guest import TorchSettings, log_shown, release_memory, signals_held, torch_isolated
from octavo.launch import launch_engine
from octavo.loading.checkpoint import Checkpoint
from octavo.messages import EngineRequest
from octavo.options import EngineOptions
from octavo.outputs import OutputCollector, RequestOutput
from octavo.sampling_params import SamplingParams
from octavo.vllm_options import VLLM_OPTIONS, review_vllm_option

Prompt = str | Mapping[str, Any] | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Loads a model. `options` are the fields of `EngineOptions`, which are vLLM's names."""

    @log_shown()
    def __init__(
        self,
        model: str,
        *,
        generation_config: str = "auto",
        override_generation_config: Mapping[str, Any] | None = None,
        structured_outputs_config: Mapping[str, Any] | None = None,
        disable_log_stats: bool = True,  # for vLLM's scripts; only the server logs statistics
        **options: Any,
    ) -> None:
        for name in [name for name in options if name in VLLM_OPTIONS]:
            value = options.pop(name)
            review_vllm_option(name, value, f"{name}={value!r}")
        if options.get("max_model_len") in (-1, "auto"):
            del options["max_model_len"]
        if "dtype" in options:
            options["dtype"] = str(options["dtype"]).removeprefix("torch.")
        chosen = EngineOptions(model=str(model), **options)
        grammar_config = StructuredOutputsConfig.from_mapping(structured_outputs_config or {})
        checkpoint = Checkpoint.of(chosen)
        self._generation = read_generation_config(
            checkpoint, generation_config, override_generation_config
        )
        tokenizer = None
        if chosen.skip_tokenizer_init:
            self._generation.stop_strings = None
        else:
            tokenizer = Tokenizer.load(checkpoint, chosen.tokenizer)
        gc.collect()  # an earlier `LLM` that is only part of a cycle by now still holds its memory
        with torch_isolated() as callers:
            self._engine = launch_engine(chosen)
            self._torch_settings = TorchSettings.current()
        self._follows_threads = (
            chosen.tensor_parallel_size == 1
            and self._torch_settings.num_threads == callers.num_threads
        )
        self._builder = RequestBuilder(
            self._engine.info,
            tokenizer,
            checkpoint.end_token_ids(),
            self._generation,
            grammar_config,
        )
        self._lock = threading.Lock()

    def __del__(self) -> None:
        if hasattr(self, "_engine") and not sys.is_finalizing():
            del self._engine
            release_memory()

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._builder.need_tokenizer("get_tokenizer").lend()

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the model's `generation_config.json`."""
        return self._generation.params({})

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any request is invalid, none runs.

        A prompt is a string, `{"prompt": text}` or `{"prompt_token_ids": ids}`.
        """
        batch: list[Any] = [prompts] if isinstance(prompts, (str, Mapping)) else list(prompts)
        if batch and isinstance(batch[0], int):
            batch = [batch]
        return self._run(batch, sampling_params, use_tqdm, priority, add_special_tokens=True)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each in a list of them."""
        tokenizer = self._builder.need_tokenizer("messages")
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
                prompts.append(render_chat(tokenizer, conversation, chat_template))
        return self._run(prompts, sampling_params, use_tqdm, None, add_special_tokens=False)

    @log_shown()
    def _run(
        self,
        prompts: Sequence[Prompt],
        sampling_params: Params,
        show_progress: bool,
        priorities: Sequence[int] | None,
        add_special_tokens: bool,
    ) -> list[RequestOutput]:
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        if isinstance(sampling_params, SamplingParams):
            sampling_params = [sampling_params] * len(prompts)
        sampling_params = list(sampling_params)
        priorities = [0] * len(prompts) if priorities is None else list(map(int, priorities))
        for name, values in (("sampling_params", sampling_params), ("priority", priorities)):
            if len(values) != len(prompts):
                raise InvalidRequest(
                    f"{name} has {len(values)} entries for {len(prompts)} prompts.", name
                )

        tokenizer = self._builder.tokenizer
        outputs: list[RequestOutput] = []
        requests: list[EngineRequest] = []
        collectors: dict[int, OutputCollector] = {}
        templates: dict[int, EngineRequest] = {}  # by the identity of their parameters
        for index, (prompt, params) in enumerate(zip(prompts, sampling_params, strict=True)):
            with naming_prompt(index, len(prompts)):
                content, cache_salt = _unpack(prompt)
                if (template := templates.get(id(params))) is None:
                    template = templates[id(params)] = self._builder.template(params)
                # Sequences with one object for their rules share a limit on their grammar's time.
                choices = self._builder.choices(
                    replace(template, rules=template.rules and replace(template.rules)),
                    content,
                    params,
                    add_special_tokens=add_special_tokens,
                    shorten_to_fit=True,
                    priority=priorities[index],
                    cache_salt=cache_salt,
                )
            text = content if isinstance(content, str) else None
            tokens = choices[0].prompt
            # The caller's own integers are much quicker to list than new ones.
            token_ids = content[-len(tokens) :] if isinstance(content, list) else list(tokens)
            output = RequestOutput(str(choices[0].id), text, token_ids, None, [])
            for choice in choices:
                collectors[choice.id] = OutputCollector(output, choice, params, tokenizer)
            outputs.append(output)
            requests += choices

        if tokenizer and any(request.has_grammar for request in requests):
            self._engine.use_vocabulary(tokenizer.vocabulary)
        with (
            self._lock,
            torch_isolated() as callers,
            _progress_bar(len(requests), show_progress) as advance,
        ):
            settings = self._torch_settings
            if self._follows_threads:
                settings = settings._replace(num_threads=callers.num_threads)
            settings.apply()
            self._drive(requests, collectors, advance)
        return outputs

    def _drive(
        self,
        requests: list[EngineRequest],
        collectors: dict[int, OutputCollector],
        advance: Callable[[], None],
    ) -> None:
        engine = self._engine
        try:
            with signals_held():
                for request in requests:
                    engine.add(request)
            while engine.has_work:
                with signals_held() as arrived:
                    while engine.has_work and not arrived:
                        self._step(collectors, advance)
        finally:
            with signals_held():
                for request_id in collectors:
                    engine.abort(request_id)

    def _step(self, collectors: dict[int, OutputCollector], advance: Callable[[], None]) -> None:
        for update in self._engine.step():
            request_id = update.request_id
            if collectors[request_id].push(update):
                del collectors[request_id]
                if update.finish_reason is None:
                    self._engine.abort(request_id)
                advance()


def _unpack(prompt: Prompt) -> tuple[str | Iterable[int], str | None]:
    """The text or the token ids, and the cache salt."""
    if not isinstance(prompt, Mapping):
        return prompt, None
    if unknown := set(prompt) - {"prompt", "prompt_token_ids", "cache_salt"}:
        raise InvalidRequest(f"A prompt cannot have {unknown.pop()!r}.", "prompt")
    return prompt.get("prompt_token_ids", prompt.get("prompt", ())), prompt.get("cache_salt")


@contextmanager
def _progress_bar(total: int, show: bool) -> Iterator[Callable[[], None]]:
    if not show:
        yield lambda: None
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
        task = progress.add_task("Generating", total=total)
        yield lambda: progress.advance(task)
