"""Writes a Responses request's input items down for the chat template."""

from typing import Any, get_args

from octavo.errors import InvalidRequest
from octavo_server.api.media import Piece, image_piece, media_note, media_piece, prefixed
from octavo_server.api.openai.responses.items import (
    CallType,
    HostedCallType,
    ImageLink,
    Item,
    OutputType,
    Part,
    Tool,
    ToolUpdate,
    required,
)
from octavo_server.api.openai.responses.tools import Tools, flat_name
from octavo_server.api.transcript import Transcript, record_text

_CALLS, _OUTPUTS, _HOSTED_CALLS = map(get_args, (CallType, OutputType, HostedCallType))
_ARGUMENTS_OF_BUILT_INS = (
    *("action", "actions", "code", "operation", "queries", "revised_prompt"),
    *("file_id", "video_id", "start_seconds", "end_seconds"),
)
_MEDIA = {
    "input_audio": "audio",
    "input_file": "file",
    "input_video_reference": "video",
    "encrypted_content": "encrypted content",
}


class History:
    def __init__(self, instructions: str | None, items: list[Item], tools: Tools) -> None:
        self.transcript = Transcript()
        self._tools = tools
        self._has_begun = False  # whether the model has had a turn
        self._add_system(instructions or "")
        turns = [i for i, item in enumerate(items) if item.role not in ("system", "developer")]
        for index, item in enumerate(items):
            is_newest = item.role == "user" and index == turns[-1]
            is_asked_about = is_newest and not self.transcript.follows_result
            self._add_item(item, f"input[{index}]", is_asked_about)
            self._has_begun |= item.role not in ("system", "developer", "user")

    def _add_item(self, item: Item, param: str, is_asked_about: bool) -> None:
        transcript = self.transcript
        match item.type:
            case None | "message":
                role, content = required(item, "role", param), required(item, "content", param)
                pieces = _pieces(content, f"{param}.content", is_asked_about)
                if role not in ("system", "developer"):
                    transcript.add_content(role, pieces)
                elif any(pieces):
                    transcript.add_content("system", pieces)
            case "agent_message":
                transcript.add_content("user", _agent_pieces(item.content or "", param))
            case "reasoning":
                field = "content" if item.content else "summary"
                pieces = _pieces(getattr(item, field) or "", f"{param}.{field}")
                texts = (each if isinstance(each, str) else media_note("image") for each in pieces)
                transcript.add_reasoning("\n".join(texts))
            case "current_time_reminder":
                self._add_system(f"The time is {required(item, 'current_time', param)}.")
            case "additional_tools" if not self._has_begun:
                self._tools.declare(_tool_list(item, param), f"{param}.tools")
            case "additional_tools":
                self._add_system(self._tools.load(_tool_list(item, param), f"{param}.tools"))
            case "configuration_update" if isinstance(item.tools, ToolUpdate):
                self._add_system(self._tools.update(item.tools, f"{param}.tools"))
            case "function_call_output" if item.call_id is None:
                # It answers no call, so templates have no place for it among the results.
                sender = f"From {item.name or 'a tool'}: "
                transcript.add_content("user", prefixed(sender, _result(item, param)))
            case "tool_search_output":
                found = self._tools.load(_tool_list(item, param), f"{param}.tools")
                transcript.add_result(_call_id(item, param), found or "No tools were found.")
            case kind:
                if kind in _CALLS or kind in _HOSTED_CALLS:
                    transcript.add_call(_call_id(item, param), *_call(item, kind, param))
                if kind in _OUTPUTS or kind in _HOSTED_CALLS:
                    transcript.add_result(_call_id(item, param), *_result(item, param))

    def _add_system(self, text: str) -> None:
        if text:
            self.transcript.add_text("system", text)


def _call_id(item: Item, param: str) -> str:
    if item.type in ("function_call", "custom_tool_call", "custom_tool_call_output"):
        return required(item, "call_id", param)
    return item.call_id or item.id or ""


def _call(item: Item, kind: str, param: str) -> tuple[str, Any]:
    """The name and the arguments of the function that the model would have called."""
    if kind in ("function_call", "custom_tool_call", "mcp_call"):
        name = flat_name(required(item, "name", param), item.namespace)
        return name, {"input": item.input or ""} if kind == "custom_tool_call" else item.arguments
    given = {name: getattr(item, name) for name in _ARGUMENTS_OF_BUILT_INS}
    arguments = item.arguments or {name: v for name, v in given.items() if v is not None}
    return kind.removesuffix("_call"), arguments


def _result(item: Item, param: str) -> list[Piece]:
    if item.type in ("function_call_output", "custom_tool_call_output"):
        required(item, "output", param)
    if item.type == "computer_call_output":
        url = item.output.get("image_url") if isinstance(item.output, dict) else None
        return [image_piece(url, f"{param}.output")]
    if item.type == "image_generation_call":
        url = item.result and isinstance(item.result, str) and f"data:;base64,{item.result}"
        return [image_piece(url, f"{param}.result")]
    if isinstance(item.output, str | list):
        return _pieces(item.output, f"{param}.output")
    if item.type == "video_read_call_output":
        return [media_note("video")]
    records = (item.output, item.result, item.results, item.outputs, item.error)
    return [record_text(record) for record in records if record]


def _agent_pieces(content: str | list[Part], param: str) -> list[Piece]:
    """What one of Codex's agents tells another.

    Codex expects the server to encrypt it, and so labels the model's plain words as encrypted.
    """
    if isinstance(content, str):
        return [content]
    images = [
        _piece(part, f"{param}.content[{index}]", is_asked_about=False)
        for index, part in enumerate(content)
        if part.type == "input_image"
    ]
    return ["".join(part.text or part.encrypted_content or "" for part in content), *images]


def _tool_list(item: Item, param: str) -> list[Tool]:
    if not isinstance(item.tools, list):
        raise InvalidRequest(f"{param}.tools must be a list.", f"{param}.tools")
    return item.tools


def _pieces(content: str | list[Part], param: str, is_asked_about: bool = False) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    return [_piece(part, f"{param}[{index}]", is_asked_about) for index, part in enumerate(content)]


def _piece(part: Part, param: str, is_asked_about: bool) -> Piece:
    if part.outcome is not None:
        return record_text(part.members())
    if required(part, "type", param) == "input_image":
        url = part.image_url.url if isinstance(part.image_url, ImageLink) else part.image_url
        return image_piece(url, param, is_asked_about)
    if kind := _MEDIA.get(part.type or ""):
        return media_piece(kind, f"{param}.type", is_asked_about)
    return part.text or part.refusal or ""
