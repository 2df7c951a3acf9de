"""The fields that make up a conversation, in the routes that share them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Required

from pydantic import with_config
from typing_extensions import TypedDict

from octavo.errors import InvalidRequest
from octavo.frontend.chat import Conversation
from octavo_server.api.schema import (
    AsSent,
    Items,
    Refused,
    RequestModel,
)
from octavo_server.api.transcript import media_note, without_billing_header

Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]]

_MEDIA = {
    "image_url": "image",
    "input_audio": "audio",
    "audio_url": "audio",
    "video_url": "video",
    "file": "file",
}


# Templates take messages and tools as dictionaries, with whatever other keys a client adds.


@with_config(extra="allow")
class ContentPart(TypedDict, total=False):
    type: str
    text: str | None


@with_config(extra="allow")
class EarlierFunction(TypedDict, total=False):
    name: str | None
    arguments: Any


@with_config(extra="allow")
class EarlierCall(TypedDict, total=False):
    id: str | int | None
    function: EarlierFunction | None


@with_config(extra="allow")
class ChatMessage(TypedDict, total=False):
    role: Required[str]
    content: str | Items[str | ContentPart] | None
    tool_calls: Items[EarlierCall] | None
    tool_call_id: str | int | None


@with_config(extra="allow")
class FunctionDefinition(TypedDict, total=False):
    name: Required[str]
    description: str | None
    parameters: dict[str, Any] | None


@with_config(extra="allow")
class ChatTool(TypedDict, total=False):
    type: str | None
    function: FunctionDefinition


class FunctionName(RequestModel):
    name: str


class NamedTool(RequestModel):
    function: FunctionName


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"]
    tools: Items[NamedTool]

    def among(self, tools: Tools | None) -> Tools:
        names = {tool.function.name for tool in self.tools}
        return [tool for tool in tools or () if _name_of(tool) in names]


class ToolChoice(RequestModel):
    type: Literal["function", "allowed_tools"] | None = None
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


AnyToolChoice = Literal["auto", "none", "required"] | ToolChoice


class ConversationFields(RequestModel):
    tools: AsSent[Items[ChatTool]] | None = None
    tool_choice: AnyToolChoice | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    chat_template: Refused = None  # a client may not bring its own


def to_conversation(messages: Sequence[Message], body: ConversationFields) -> Conversation:
    continues = bool(body.continue_final_message)
    opens_turn = body.add_generation_prompt
    tools: Tools | None = body.tools
    match body.tool_choice:
        case ToolChoice(allowed_tools=AllowedTools(mode="auto") as allowed):
            tools = allowed.among(tools)  # no grammar keeps the model from a tool that it sees
    return Conversation(
        messages=_as_text(messages),
        tools=tools,
        add_generation_prompt=not continues if opens_turn is None else opens_turn,
        continue_final_message=continues,
        template_kwargs=body.chat_template_kwargs or {},
    )


def effort_kwargs(effort: str | None) -> dict[str, Any]:
    """Some templates take the effort, and others only a switch."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def choice_fields(choice: str | ToolChoice | None, tools: Tools | None) -> dict[str, Any]:
    """A `Job`'s fields for `tool_choice`."""
    match choice:
        case ToolChoice(allowed_tools=AllowedTools() as allowed):
            return {"tool_choice": allowed.mode, "callable_tools": allowed.among(tools)}
        case ToolChoice(function=FunctionName(name=name)):
            return {"tool_choice": "required", "forced_tool": name}
        case ToolChoice(type=kind):
            param = f"tool_choice.{kind or 'function'}"
            raise InvalidRequest(f"{param} is required.", param)
    return {"tool_choice": choice or "auto"}


def _name_of(tool: Mapping[str, Any]) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


def _as_text(messages: Sequence[Message]) -> list[Message]:
    """Media become notes, except in the user's newest message, where they will be refused.

    A tool's message cannot hold an image, so agents send one in a user's message right after it.
    """
    roles = [message.get("role") for message in messages]
    newest = max((index for index, role in enumerate(roles) if role == "user"), default=None)
    if newest and roles[newest - 1] in ("tool", "function"):
        newest = None
    return [m if index == newest else _with_notes(m) for index, m in enumerate(messages)]


def _with_notes(message: Message) -> Message:
    content = message.get("content")
    if message.get("audio"):  # an earlier spoken answer
        return {**message, "audio": None, "content": content or media_note("audio")}
    is_system = message.get("role") == "system"
    if isinstance(content, list):
        parts = [_part_or_note(part, is_system) for part in content]
        return {**message, "content": [part for part in parts if part is not None]}
    if is_system and isinstance(content, str):
        return {**message, "content": without_billing_header(content)}
    return message


def _part_or_note(part: Any, is_system: bool) -> Any:
    match part:
        case {"type": str(kind)} if kind in _MEDIA:
            return media_note(_MEDIA[kind])
        case {"type": "text", "text": str(text)} if is_system and text:
            return without_billing_header(text) or None  # gateways pass Claude Code's through
    return part
