"""A Responses request, and the job that it asks for."""

from typing import Any, Literal

from octavo.errors import InvalidRequest
from octavo.frontend.chat import Conversation
from octavo.frontend.job import Job
from octavo_server.api.fields import Constraints, GenerationFields
from octavo_server.api.openai.conversation import effort_kwargs
from octavo_server.api.openai.responses.history import History
from octavo_server.api.openai.responses.items import (
    Item,
    ReasoningConfig,
    TextConfig,
    TextFormat,
    Tool,
    ToolChoice,
    required,
)
from octavo_server.api.openai.responses.tools import Tools


class ResponsesRequest(GenerationFields, kw_only=True):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    truncation: Literal["auto", "disabled"] | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    # Known only so that they can be refused.
    previous_response_id: str | None = None
    conversation: dict[str, Any] | str | None = None
    prompt: dict[str, Any] | None = None
    background: bool | None = None
    context_management: list[Any] | None = None
    moderation: dict[str, Any] | None = None

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())

    @property
    def items(self) -> list[Item]:
        return (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )

    @property
    def text_format(self) -> TextFormat | None:
        """A `configuration_update` item wins over the request's field and over earlier items."""
        configs = [self.text, *(item.text for item in self.items)]
        return next((c.format for c in reversed(configs) if c and c.format), None)

    @property
    def effort(self) -> str | None:
        configs = [self.reasoning, *(item.reasoning for item in self.items)]
        return next((c.effort for c in reversed(configs) if c and c.effort), None)

    def constraints(self) -> Constraints:
        asked = super().constraints()
        match self.text_format:
            case TextFormat("json_object"):
                asked["text.format"] = {"json_object": True}
            case TextFormat("json_schema") as wanted:
                asked["text.format"] = {"json": required(wanted, "schema", "text.format")}
        return asked


def to_job(body: ResponsesRequest, tools: Tools) -> Job:
    """Fills `tools`, which the answer needs to tell what the model called."""
    for name in ("previous_response_id", "conversation"):
        if getattr(body, name):
            raise InvalidRequest(
                f"{name} is not supported, as nothing is stored: send the earlier items in input.",
                name,
            )
    body.refuse("prompt", "background", "context_management", "moderation")
    sampling = {"logprobs": (body.top_logprobs or 0) if body.wants_logprobs else None}
    field_names = {"prompt": "input", "messages": "input", "logprobs": "top_logprobs"}
    if body.max_output_tokens is not None:
        sampling["max_tokens"] = body.max_output_tokens
        field_names["max_tokens"] = "max_output_tokens"
    tools.declare(body.tools or [], "tools")
    history = History(body.instructions, body.items, tools)
    tool_fields = tools.job_fields(body.tool_choice or "auto")
    conversation = Conversation(
        messages=history.transcript.messages,
        tools=tools.toolbox.for_template,
        template_kwargs=effort_kwargs(body.effort) | (body.chat_template_kwargs or {}),
    )
    return body.job(
        sampling,
        field_names,
        source=conversation,
        shorten_to_fit=body.truncation == "auto",
        parallel_tool_calls=body.parallel_tool_calls is not False,
        **tool_fields,
    )
