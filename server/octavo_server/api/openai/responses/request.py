"""A Responses request, and the job that it asks for."""

from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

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
)
from octavo_server.api.openai.responses.tools import Tools
from octavo_server.api.schema import (
    Items,
    Refused,
    refusing,
    within,
)

MAX_ITEMS = 2**15  # each takes a kilobyte as a model, however short its JSON

_NeedsStorage = SkipJsonSchema[
    Annotated[Any, refusing(", as nothing is stored: send the earlier items in input")]
]


class ResponsesRequest(GenerationFields):
    input: str | Annotated[Items[Item], Field(max_length=MAX_ITEMS)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, within("max_tokens")] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    tools: Items[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    include: Items[str] | None = None
    top_logprobs: Annotated[int, within("logprobs")] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    previous_response_id: _NeedsStorage = None
    conversation: _NeedsStorage = None
    prompt: Refused = None
    background: Refused = None
    context_management: Refused = None
    moderation: Refused = None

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
            case TextFormat(type="json_object"):
                asked["text.format"] = {"json_object": True}
            case TextFormat(type="json_schema", schema_=None):
                raise InvalidRequest("text.format.schema is required.", "text.format.schema")
            case TextFormat(type="json_schema", schema_=schema):
                asked["text.format"] = {"json": schema}
        return asked


def to_job(body: ResponsesRequest, tools: Tools) -> Job:
    """Fills `tools`, which the answer needs to tell what the model called."""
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
