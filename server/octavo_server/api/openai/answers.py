"""The answers of completions and chat, whole and as events, and OpenAI's shape of an error."""

from typing import Literal

from octavo.outputs import Logprob
from octavo_server.api.schema import PerToken, ResponseModel
from octavo_server.errors import ApiError

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}


class ErrorInfo(ResponseModel):
    message: str
    type: str
    param: str | None
    code: int | Literal["context_length_exceeded"]


class ErrorResponse(ResponseModel):
    error: ErrorInfo

    @classmethod
    def of(cls, error: ApiError) -> "ErrorResponse":
        default = "server_error" if error.status >= 500 else "invalid_request_error"
        info = ErrorInfo(
            message=str(error),
            type=_ERROR_TYPES.get(error.status, default),
            param=error.param,
            code="context_length_exceeded" if error.overflow else error.status,
        )
        return cls(error=info)


class PromptTokensDetails(ResponseModel):
    cached_tokens: int


class Usage(ResponseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class _AboutPrompt(ResponseModel):
    prompt_logprobs: PerToken[dict[int, Logprob] | None] | None = None
    prompt_token_ids: PerToken[int] | None = None


class _Choice(ResponseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "abort"] | None
    stop_reason: str | int | None
    token_ids: PerToken[int] | None = None


class _Envelope(ResponseModel):
    id: str
    created: int
    model: str
    usage: Usage | None = None


class CompletionLogprobs(ResponseModel):
    tokens: PerToken[str]
    token_logprobs: PerToken[float | None]
    top_logprobs: PerToken[dict[str, float] | None]
    text_offset: PerToken[int]


class CompletionChoice(_AboutPrompt, _Choice):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(_Envelope):
    """A whole answer, or one event of a stream."""

    object: Literal["text_completion"]
    choices: PerToken[CompletionChoice]


class TopLogprob(ResponseModel):
    token: str
    logprob: float
    bytes: list[int] | None


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(ResponseModel):
    content: PerToken[TokenLogprob]


class CalledFunction(ResponseModel):
    name: str
    arguments: str


class ToolCall(ResponseModel):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantMessage(ResponseModel):
    role: Literal["assistant"]
    content: str | None
    tool_calls: list[ToolCall] | None = None
    reasoning: str | None
    reasoning_content: str | None


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_AboutPrompt, _Envelope):
    object: Literal["chat.completion"]
    choices: PerToken[ChatChoice]


class FunctionDelta(ResponseModel):
    name: str | None = None
    arguments: str


class ToolCallDelta(ResponseModel):
    index: int
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionDelta


class MessageDelta(ResponseModel):
    role: Literal["assistant"] | None = None
    content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class ChatChunkChoice(_Choice):
    delta: MessageDelta
    logprobs: ChatLogprobs | None


class ChatCompletionChunk(_AboutPrompt, _Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
