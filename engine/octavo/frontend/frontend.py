"""The one front end of `LLM`, `AsyncLLM` and the server: from what is asked to what can run."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from octavo.constraints import StructuredOutputsConfig
from octavo.frontend.chat import Conversation, find_template, render_chat
from octavo.frontend.chat.image_marks import ImageMarks
from octavo.frontend.chat.rendering import has_images, no_images
from octavo.frontend.chat.template import read_template, try_template
from octavo.frontend.chat_rules import callable_tools, chat_rules
from octavo.frontend.images.layouts import layout_of
from octavo.frontend.images.prompts import ImageIntake, ImageSource, PromptImages
from octavo.frontend.inputs.builder import RequestBuilder, naming_prompt
from octavo.frontend.inputs.generation_config import read_generation_config
from octavo.frontend.inputs.prompt import Prompt, image_sources_of, unpack_prompt
from octavo.frontend.inputs.validation import check_repetitions
from octavo.frontend.job import Job
from octavo.frontend.parsing import AnswerParser, ChatFormat
from octavo.frontend.tokenizer import Tokenizer
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.config import is_pooling
from octavo.lora.library import AdapterLibrary
from octavo.lora.request import LoRARequest
from octavo.messages import EngineRequest
from octavo.options import EngineOptions, FrontendOptions
from octavo.reports import EngineInfo
from octavo.sampling_params import SamplingParams


@dataclass(frozen=True)
class Plan:
    """A request that has passed every check."""

    requests: list[EngineRequest]  # `params.n` for each prompt in turn
    params: SamplingParams
    make_parser: Callable[[], AnswerParser] | None = None
    model: str = ""  # the name to answer under


class Frontend:
    """Its methods raise `InvalidRequest`. They can be slow, and are safe across threads."""

    def __init__(
        self, engine: EngineOptions, options: FrontendOptions, get_info: Callable[[], EngineInfo]
    ) -> None:
        """`get_info` waits for the engine, so it is called when all else has loaded."""
        self._template = read_template(options.chat_template)
        self._template_kwargs = options.default_chat_template_kwargs
        self._call_format = options.tool_call_parser
        grammar_config = StructuredOutputsConfig.from_mapping(options.structured_outputs_config)
        self.checkpoint = checkpoint = Checkpoint.of(engine)
        self.engine_options, self.options = engine, options
        self._generation = read_generation_config(
            checkpoint, options.generation_config, options.override_generation_config
        )
        # As in vLLM, the operator's value is a limit, and the checkpoint's only a default.
        self._most_tokens = (options.override_generation_config or {}).get("max_new_tokens")
        end_token_ids = checkpoint.end_token_ids()
        self.tokenizer: Tokenizer | None = None
        if engine.skip_tokenizer_init:
            self._generation.stop_strings = None
        else:
            self.tokenizer = Tokenizer.load(checkpoint, engine.tokenizer, engine.tokenizer_revision)
            if not is_pooling(checkpoint, engine):  # A reranker's template has other roles.
                try_template(self.tokenizer, self._template, self._template_kwargs)
            self.chat_format = ChatFormat.recognize(
                self._template or find_template(self.tokenizer, has_tools=True),
                self.tokenizer.pretrained,
                options.tool_call_parser,
                options.reasoning_parser,
                grammar_config,
            )
            end_token_ids |= self.chat_format.end_token_ids
        self.info = get_info()
        self.builder = RequestBuilder(
            self.info, self.tokenizer, end_token_ids, self._generation, grammar_config
        )
        self.adapters = AdapterLibrary(checkpoint, engine, self.info.lora)
        self._intake: ImageIntake | None = None
        if self.info.max_image_tokens and self.tokenizer and (layout := layout_of(checkpoint)):
            folder = str(checkpoint.folder)
            self._intake = ImageIntake(layout, folder, self.tokenizer, self.info, engine, options)

    @property
    def takes_images(self) -> bool:
        return self._intake is not None

    @property
    def chat_template(self) -> str | None:
        return self._template or (find_template(self.tokenizer) if self.tokenizer else None)

    def default_params(self) -> SamplingParams:
        return self._generation.params({})

    def render(
        self, conversation: Conversation, may_call: bool = True, template: str | None = None
    ) -> tuple[str, list[ImageSource]]:
        """The prompt, which has one placeholder for each image."""
        tokenizer = self.builder.need_tokenizer("messages")
        kwargs = {**self._template_kwargs, **conversation.template_kwargs}
        conversation = dataclasses.replace(conversation, template_kwargs=kwargs)
        marks = None
        if self._intake and has_images(conversation):
            marks = ImageMarks(self._intake.layout)
        prompt = render_chat(
            tokenizer,
            conversation,
            template or self._template,
            call_format=self._call_format,
            may_call=may_call,
            image_marks=marks,
        )
        return marks.take(prompt) if marks else (prompt, [])

    def expand_images(
        self,
        prompt: Any,
        sources: list[ImageSource],
        settings: Mapping[str, Any] | None,
        cache_salt: str | None,
    ) -> tuple[Any, PromptImages | None]:
        """Text stays text, and token ids stay ids."""
        if not sources:
            return prompt, None
        if self._intake is None:
            raise no_images(sources[0].param)
        return self._intake.expand(prompt, sources, settings, cache_salt)

    def plan_prompts(
        self,
        prompts: Sequence[Prompt],
        params: Sequence[SamplingParams],
        priorities: Sequence[int],
        lora_requests: Sequence[LoRARequest | None],
        add_special_tokens: bool = True,
    ) -> list[Plan]:
        """For the Python API: a plan for each prompt, whose answer is not parsed."""
        plans = []
        templates: dict[int, EngineRequest] = {}  # by the identity of their parameters
        adapters = self.adapters.find_all(lora_requests)
        for index, (prompt, own, priority) in enumerate(
            zip(prompts, params, priorities, strict=True)
        ):
            with naming_prompt(index, len(prompts)):
                content, cache_salt = unpack_prompt(prompt)
                content, images = self.expand_images(content, *image_sources_of(prompt), cache_salt)
                if (template := templates.get(id(own))) is None:
                    template = templates[id(own)] = self.builder.template(own)
                # Requests with one object for their rules share a limit on their grammar's time.
                rules = template.rules and replace(template.rules)
                choices = self.builder.choices(
                    replace(template, rules=rules, adapter=adapters[index]),
                    content,
                    own,
                    add_special_tokens=add_special_tokens,
                    shorten_to_fit=True,
                    priority=priority,
                    cache_salt=cache_salt,
                    images=images,
                )
            plans.append(Plan(choices, own))
        return plans

    def plan(self, job: Job) -> Plan:
        self.builder.need_generator()
        plan = self._build(job)
        if job.repeats_prompt:
            check_repetitions(plan.requests, plan.params)
        return plan

    def _build(self, job: Job) -> Plan:
        given = {name: value for name, value in job.sampling.items() if value is not None}
        params = self._generation.params(given, max_tokens=None)
        if job.default_max_tokens is not None and "max_tokens" not in given:
            params.max_tokens = max(job.default_max_tokens, params.min_tokens)
        if self._most_tokens is not None and params.max_tokens is not None:
            params.max_tokens = min(params.max_tokens, self._most_tokens)
        build = partial(
            self.builder.build,
            shorten_to_fit=job.shorten_to_fit or "max_tokens" not in given,
            priority=job.priority,
            cache_salt=job.cache_salt,
            adapter=job.adapter,
        )
        if not isinstance(job.source, Conversation):
            add_special = job.add_special_tokens is not False
            return Plan(build(job.source, params, add_special_tokens=add_special), params)

        tools = callable_tools(job, job.source)
        prompt, sources = self.render(job.source, may_call=bool(tools))
        if job.has_grammar or job.thinking_token_budget is not None:
            prompt = self.chat_format.before_rules(prompt)
        if job.tool_choice == "required":
            params.structured_outputs = None  # it describes content, and there will be none
        text, images = self.expand_images(
            prompt, sources, job.source.mm_processor_kwargs, job.cache_salt
        )
        add_special = bool(job.add_special_tokens)
        requests = build([text], params, add_special_tokens=add_special, images=images)
        rules = chat_rules(self.chat_format, job, prompt, tools, requests[0].rules)
        parallel = job.parallel_tool_calls
        make_parser = self.chat_format.parser_factory(prompt, tools, parallel, job.has_grammar)
        return Plan([replace(each, rules=rules) for each in requests], params, make_parser)
