"""A Messages answer, whole and as events, and Anthropic's shape of an error."""

from typing import Annotated, Any, Literal

from pydantic import Field

from octavo_server.api.schema import ResponseModel
from octavo_server.errors import ApiError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class MessagesErrorInfo(ResponseModel):
    type: str
    message: str


class MessagesError(ResponseModel):
    type: Literal["error"] = "error"
    error: MessagesErrorInfo

    @classmethod
    def of(cls, error: ApiError) -> "MessagesError":
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        message = str(error)
        if error.overflow:
            # Claude Code compacts its history at these words, and reads the numbers.
            num_tokens, limit = error.overflow
            message = f"prompt is too long: {num_tokens} tokens > {limit} maximum"
        return cls(error=MessagesErrorInfo(type=kind, message=message))


class TokenCount(ResponseModel):
    input_tokens: int


class TextBlock(ResponseModel):
    type: Literal["text"]
    text: str


class ThinkingBlock(ResponseModel):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(ResponseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


ContentBlock = Annotated[TextBlock | ThinkingBlock | ToolUseBlock, Field(discriminator="type")]


class MessageUsage(ResponseModel):
    """The three counts of input add up to the prompt."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0
    output_tokens: int


class Ending(ResponseModel):
    stop_reason: Literal["end_turn", "max_tokens", "tool_use", "stop_sequence"] | None
    stop_sequence: str | None


class Message(Ending):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[ContentBlock]
    usage: MessageUsage


class MessageStartEvent(ResponseModel):
    type: Literal["message_start"]
    message: Message


class BlockStartEvent(ResponseModel):
    type: Literal["content_block_start"]
    index: int
    content_block: ContentBlock


class TextDelta(ResponseModel):
    type: Literal["text_delta"]
    text: str


class ThinkingDelta(ResponseModel):
    type: Literal["thinking_delta"]
    thinking: str


class SignatureDelta(ResponseModel):
    type: Literal["signature_delta"]
    signature: str


class InputJsonDelta(ResponseModel):
    type: Literal["input_json_delta"]
    partial_json: str


class BlockDeltaEvent(ResponseModel):
    type: Literal["content_block_delta"]
    index: int
    delta: TextDelta | ThinkingDelta | SignatureDelta | InputJsonDelta = Field(discriminator="type")


class BlockStopEvent(ResponseModel):
    type: Literal["content_block_stop"]
    index: int


class MessageDeltaEvent(ResponseModel):
    type: Literal["message_delta"]
    delta: Ending
    usage: MessageUsage


class BareEvent(ResponseModel):
    type: Literal["message_stop", "ping"]


MessageEvent = Annotated[
    (MessageStartEvent | BlockStartEvent | BlockDeltaEvent | BlockStopEvent)
    | (MessageDeltaEvent | BareEvent | MessagesError),
    Field(discriminator="type"),
]
