"""Writes a Responses request's input items down for the chat template."""

from typing import Any, get_args

from octavo.errors import InvalidRequest
from octavo_server.api.openai.responses.items import (
    CallType,
    HostedCallType,
    Item,
    OutputType,
    Part,
    Tool,
    ToolUpdate,
    required,
)
from octavo_server.api.openai.responses.tools import Tools, flat_name
from octavo_server.api.transcript import Transcript, media_note, media_refusal, record_text

_CALLS, _OUTPUTS, _HOSTED_CALLS = map(get_args, (CallType, OutputType, HostedCallType))
_ARGUMENTS_OF_BUILT_INS = (
    *("action", "actions", "code", "operation", "queries", "revised_prompt"),
    *("file_id", "video_id", "start_seconds", "end_seconds"),
)
_MEDIA = {
    "input_image": "image",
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
            param = f"input[{index}]"
            if item.role == "user" and index == turns[-1] and not self.transcript.follows_result:
                _refuse_media(item, param)
            self._add_item(item, param)
            self._has_begun |= item.role not in ("system", "developer", "user")

    def _add_item(self, item: Item, param: str) -> None:
        transcript = self.transcript
        match item.type:
            case None | "message":
                role, content = required(item, "role", param), required(item, "content", param)
                if role in ("system", "developer"):
                    self._add_system(_joined(content, f"{param}.content"))
                else:
                    transcript.add_text(role, _joined(content, f"{param}.content"))
            case "agent_message":
                transcript.add_text("user", _agent_text(item.content or ""))
            case "reasoning":
                field = "content" if item.content else "summary"
                transcript.add_reasoning(_joined(getattr(item, field) or "", f"{param}.{field}"))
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
                transcript.add_text("user", f"From {item.name or 'a tool'}: {_result(item, param)}")
            case "tool_search_output":
                found = self._tools.load(_tool_list(item, param), f"{param}.tools")
                transcript.add_result(_call_id(item, param), found or "No tools were found.")
            case kind:
                if kind in _CALLS or kind in _HOSTED_CALLS:
                    transcript.add_call(_call_id(item, param), *_call(item, kind, param))
                if kind in _OUTPUTS or kind in _HOSTED_CALLS:
                    transcript.add_result(_call_id(item, param), _result(item, param))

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


def _result(item: Item, param: str) -> str:
    if item.type in ("function_call_output", "custom_tool_call_output"):
        required(item, "output", param)
    if item.type in ("computer_call_output", "image_generation_call"):
        return media_note("image")
    if isinstance(item.output, str | list):
        return _joined(item.output, f"{param}.output")
    if item.type == "video_read_call_output":
        return media_note("video")
    records = (item.output, item.result, item.results, item.outputs, item.error)
    return "\n".join(record_text(record) for record in records if record)


def _agent_text(content: str | list[Part]) -> str:
    """What one of Codex's agents tells another.

    Codex expects the server to encrypt it, and so labels the model's plain words as encrypted.
    """
    if isinstance(content, str):
        return content
    return "".join(part.text or part.encrypted_content or "" for part in content)


def _tool_list(item: Item, param: str) -> list[Tool]:
    if not isinstance(item.tools, list):
        raise InvalidRequest(f"{param}.tools must be a list.", f"{param}.tools")
    return item.tools


def _joined(content: str | list[Part], param: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_part_text(part, f"{param}[{index}]") for index, part in enumerate(content))


def _part_text(part: Part, param: str) -> str:
    if part.outcome is not None:
        return record_text(part.members())
    if kind := _MEDIA.get(required(part, "type", param)):
        return media_note(kind)
    return part.text or part.refusal or ""


def _refuse_media(message: Item, param: str) -> None:
    for index, part in enumerate(message.content if isinstance(message.content, list) else ()):
        if kind := _MEDIA.get(part.type or ""):
            raise media_refusal(kind, f"{param}.content[{index}].type")
