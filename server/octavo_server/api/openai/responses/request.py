"""A Responses request, and the job that it asks for."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from octavo.errors import InvalidRequest
from octavo.text.chat import Conversation
from octavo_server.api.fields import Constraints, GenerationFields
from octavo_server.api.openai.conversation import effort_kwargs, tool_fields
from octavo_server.api.transcript import Transcript, function_tool
from octavo_server.generation.job import Job


class Part(Struct):
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str | None = None
    refusal: str | None = None


class Item(Struct):
    """One class for every kind, because a message may leave out its `type`."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Part] | None = None


class FunctionTool(Struct):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionChoice(Struct):
    type: Literal["function"]
    name: str


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None


class TextConfig(Struct):
    format: TextFormat | None = None


class ReasoningConfig(Struct):
    effort: str | None = None


class ResponsesRequest(GenerationFields, kw_only=True):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    truncation: Literal["auto", "disabled"] | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    tools: list[FunctionTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice | None = None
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

    def constraints(self) -> Constraints:
        asked = super().constraints()
        match self.text and self.text.format:
            case TextFormat("json_object"):
                asked["text.format"] = {"json_object": True}
            case TextFormat("json_schema") as wanted:
                asked["text.format"] = {"json": _required(wanted, "schema", "text.format")}
        return asked


def to_job(body: ResponsesRequest) -> Job:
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
    return body.job(
        sampling,
        field_names,
        source=_conversation(body),
        shorten_to_fit=body.truncation == "auto",
        **tool_fields(body.tool_choice, body.parallel_tool_calls),
    )


def _conversation(body: ResponsesRequest) -> Conversation:
    transcript = Transcript()
    if body.instructions:
        transcript.add_text("system", body.instructions)
    items = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    for index, item in enumerate(items):
        _add_item(transcript, item, f"input[{index}]")
    kwargs = effort_kwargs(body.reasoning.effort if body.reasoning else None)
    return Conversation(
        messages=transcript.messages,
        tools=[function_tool(t.name, t.description, t.parameters) for t in body.tools or ()],
        template_kwargs=kwargs | (body.chat_template_kwargs or {}),
    )


def _add_item(transcript: Transcript, item: Item, param: str) -> None:
    match item.type:
        case "reasoning":
            transcript.add_reasoning(_joined(item.content or item.summary or ""))
        case "function_call":
            call_id, name = _required(item, "call_id", param), _required(item, "name", param)
            transcript.add_call(call_id, name, _arguments(item, f"{param}.arguments"))
        case "function_call_output":
            output = _required(item, "output", param)
            transcript.add_result(_required(item, "call_id", param), _joined(output))
        case _:
            role, content = _required(item, "role", param), _required(item, "content", param)
            transcript.add_text("system" if role == "developer" else role, _joined(content))


def _arguments(call: Item, param: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(call.arguments or "{}", type=dict)
    except (msgspec.DecodeError, RecursionError):
        raise InvalidRequest(f"{param} must be a JSON object, as text.", param) from None


def _joined(content: str | list[Part]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text or part.refusal or "" for part in content)


def _required(holder: Struct, name: str, param: str) -> Any:
    if (value := getattr(holder, name)) is None:
        raise InvalidRequest(f"{param}.{name} is required.", f"{param}.{name}")
    return value
