"""The fields that make up a conversation, in the routes that share them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Required

from pydantic import with_config
from typing_extensions import TypedDict

from octavo.errors import InvalidRequest
from octavo.frontend.chat import Conversation
from octavo_server.api.media import image_piece, media_note, media_piece
from octavo_server.api.schema import (
    AsSent,
    Items,
    Refused,
    RequestModel,
)
from octavo_server.api.transcript import without_billing_header

Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]]

_MEDIA = {
    "image_pil": "image",
    "image_embeds": "image",
    "input_audio": "audio",
    "audio_url": "audio",
    "video_url": "video",
    "file": "file",
}


# Templates take messages and tools as dictionaries, with whatever other keys a client adds.


@with_config(extra="allow")
class ImageUrl(TypedDict, total=False):
    url: str | None


@with_config(extra="allow")
class ContentPart(TypedDict, total=False):
    type: str
    text: str | None
    image_url: str | ImageUrl | None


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
    mm_processor_kwargs: dict[str, Any] | None = None
    chat_template: Refused = None  # a client may not bring its own


def to_conversation(messages: Sequence[Message], body: ConversationFields) -> Conversation:
    continues = bool(body.continue_final_message)
    opens_turn = body.add_generation_prompt
    tools: Tools | None = body.tools
    match body.tool_choice:
        case ToolChoice(allowed_tools=AllowedTools(mode="auto") as allowed):
            tools = allowed.among(tools)  # no grammar keeps the model from a tool that it sees
    return Conversation(
        messages=_with_media(messages),
        tools=tools,
        add_generation_prompt=not continues if opens_turn is None else opens_turn,
        continue_final_message=continues,
        template_kwargs=body.chat_template_kwargs or {},
        mm_processor_kwargs=body.mm_processor_kwargs,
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


def _with_media(messages: Sequence[Message]) -> list[Message]:
    """Media that cannot be read become notes, except in the user's newest message.

    A tool's message cannot hold an image, so agents send one in a user's message right after it.
    """
    roles = [message.get("role") for message in messages]
    newest = max((index for index, role in enumerate(roles) if role == "user"), default=None)
    if newest and roles[newest - 1] in ("tool", "function"):
        newest = None
    return [
        _message(message, f"messages[{index}]", is_asked_about=index == newest)
        for index, message in enumerate(messages)
    ]


def _message(message: Message, param: str, is_asked_about: bool) -> Message:
    content = message.get("content")
    is_system = message.get("role") == "system"
    if isinstance(content, list):
        parts = (
            _part(part, f"{param}.content[{index}]", is_system, is_asked_about)
            for index, part in enumerate(content)
        )
        content = [part for part in parts if part is not None]
    elif is_system and isinstance(content, str):
        content = without_billing_header(content)
    if message.get("audio") and not is_asked_about:  # an earlier spoken answer
        return {**message, "audio": None, "content": content or media_note("audio")}
    return message if content is None else {**message, "content": content}


def _part(part: Any, param: str, is_system: bool, is_asked_about: bool) -> Any:
    if not isinstance(part, dict):
        return part
    # vLLM lets an image's part leave out its type, or have that of the Responses API.
    kind = part.get("type", "image_url" if "image_url" in part else None)
    if kind in ("image_url", "input_image"):
        url = part.get("image_url")
        return image_piece(url.get("url") if isinstance(url, dict) else url, param, is_asked_about)
    if kind in _MEDIA:
        return media_piece(_MEDIA[kind], param, is_asked_about)
    if kind == "text" and is_system and part.get("text"):
        return without_billing_header(part["text"]) or None  # gateways pass Claude Code's through
    return part
