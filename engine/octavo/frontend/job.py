"""A request, in no protocol's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from octavo.frontend.chat import Conversation
from octavo.lora.adapter import Adapter

Prompts = Sequence[str | Sequence[int]]


@dataclass(frozen=True, kw_only=True)
class Job:
    # A conversation's answer is parsed for reasoning and tool calls; that of a prompt is not.
    source: Conversation | Prompts
    model: str | None = None
    # Arguments for `SamplingParams`. Where one is None or missing, the model's default holds.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    default_max_tokens: int | None = None  # None leaves it to the model, or fills the context
    shorten_to_fit: bool = False  # cut a `max_tokens` that has no room, instead of refusing it
    add_special_tokens: bool | None = None  # None is true for prompts, false for a conversation
    repeats_prompt: bool = False  # each choice's answer does, as text, token ids or logprobs
    priority: int = 0
    cache_salt: str | None = None
    adapter: Adapter | None = None

    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None  # with "required", the only tool that may be called
    # The tools that may be called, if they are not just those that the template is given.
    callable_tools: Sequence[Mapping[str, Any]] | None = None
    parallel_tool_calls: bool = True
    thinking_token_budget: int | None = None

    # The protocol's own names for fields, so that a refusal names what the client sent.
    field_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def has_grammar(self) -> bool:
        return self.tool_choice == "required" or bool(self.sampling.get("structured_outputs"))

    @property
    def wants_json(self) -> bool:
        wanted = self.sampling.get("structured_outputs")
        return bool(wanted and wanted.is_json)

    @property
    def has_text(self) -> bool:
        """Whether there is anything to render or tokenize."""
        if isinstance(self.source, Conversation) or self.sampling.get("bad_words"):
            return True
        return any(isinstance(prompt, str) for prompt in self.source)
