"""A Responses answer, whole and as events."""

from typing import Annotated, Any, Literal

from pydantic import Field

from octavo_server.api.openai.answers import ErrorInfo, TokenLogprob
from octavo_server.api.openai.responses.items import ReasoningConfig, TextConfig, Tool, ToolChoice
from octavo_server.api.schema import PerToken, ResponseModel


class OutputText(ResponseModel):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[TokenLogprob]


class ReasoningText(ResponseModel):
    type: Literal["reasoning_text"]
    text: str


class _Item(ResponseModel):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: list[Any]
    content: list[ReasoningText]


class _NamedCall(_Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(_NamedCall):
    type: Literal["function_call"]
    arguments: str


class CustomToolCallItem(_NamedCall):
    type: Literal["custom_tool_call"]
    input: str


class ToolSearchCallItem(_Item):
    type: Literal["tool_search_call"]
    call_id: str
    execution: Literal["client"]
    arguments: dict[str, Any]


OutputItem = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomToolCallItem | ToolSearchCallItem,
    Field(discriminator="type"),
]


class InputTokensDetails(ResponseModel):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(ResponseModel):
    reasoning_tokens: int


class ResponseUsage(ResponseModel):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseError(ResponseModel):
    code: Literal["server_error", "invalid_prompt"]
    message: str


class IncompleteDetails(ResponseModel):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseObject(ResponseModel):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    output: PerToken[OutputItem]
    usage: ResponseUsage | None
    store: Literal[False] = False
    # The rest repeats the request.
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    reasoning: ReasoningConfig | None
    temperature: float
    top_p: float
    text: TextConfig
    tool_choice: Literal["auto", "none", "required"] | ToolChoice
    tools: list[Tool]
    truncation: Literal["auto", "disabled"]


class _Event(ResponseModel):
    sequence_number: int


class StatusEvent(_Event):
    type: Literal[
        "response.created",
        "response.in_progress",
        "response.completed",
        "response.incomplete",
        "response.failed",
    ]
    response: ResponseObject


class ItemEvent(_Event):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: OutputItem


class _WithinItem(_Event):
    item_id: str
    output_index: int


class PartEvent(_WithinItem):
    type: Literal["response.content_part.added", "response.content_part.done"]
    content_index: int
    part: OutputText | ReasoningText


class TextDeltaEvent(_WithinItem):
    type: Literal["response.output_text.delta", "response.reasoning_text.delta"]
    content_index: int
    delta: str
    logprobs: list[TokenLogprob] | None = None


class TextDoneEvent(_WithinItem):
    type: Literal["response.output_text.done", "response.reasoning_text.done"]
    content_index: int
    text: str
    logprobs: list[TokenLogprob] | None = None


class CallDeltaEvent(_WithinItem):
    type: Literal["response.function_call_arguments.delta", "response.custom_tool_call_input.delta"]
    delta: str


class ArgumentsDoneEvent(_WithinItem):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class InputDoneEvent(_WithinItem):
    type: Literal["response.custom_tool_call_input.done"]
    input: str


class ErrorEvent(_Event):
    type: Literal["error"]
    code: Literal["server_error", "invalid_prompt"]
    message: str
    param: str | None
    error: ErrorInfo


ResponseEvent = Annotated[
    (StatusEvent | ItemEvent | PartEvent | TextDeltaEvent | TextDoneEvent)
    | (CallDeltaEvent | ArgumentsDoneEvent | InputDoneEvent | ErrorEvent),
    Field(discriminator="type"),
]
