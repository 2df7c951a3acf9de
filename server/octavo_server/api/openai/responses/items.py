"""The input items and tools of a Responses request. An item of any other type is refused."""

from typing import Annotated, Any, Literal

from pydantic import Field

from octavo.errors import InvalidRequest
from octavo_server.api.schema import (
    Items,
    RequestModel,
)

# A namespace's name is repeated for each of its tools, so names cannot be of any length.
Name = Annotated[str, Field(max_length=256)]

TextPartType = Literal[
    "input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"
]
MediaPartType = Literal[
    "input_image", "input_audio", "input_file", "input_video_reference", "encrypted_content"
]

MessageType = Literal["message", "agent_message", "reasoning", "current_time_reminder"]
CallType = Literal[
    "function_call",
    "custom_tool_call",
    "tool_search_call",
    "apply_patch_call",
    "clock_call",
    "computer_call",
    "local_shell_call",
    "program",
    "shell_call",
    "video_metadata_call",
    "video_read_call",
]
OutputType = Literal[
    "function_call_output",
    "custom_tool_call_output",
    "tool_search_output",
    "apply_patch_call_output",
    "clock_call_output",
    "computer_call_output",
    "local_shell_call_output",
    "program_output",
    "shell_call_output",
    "video_metadata_call_output",
    "video_read_call_output",
]
# OpenAI's servers run these tools, and one item holds both the call and its result.
HostedCallType = Literal[
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_call",
    "web_search_call",
]
UpdateType = Literal["additional_tools", "configuration_update"]
SkippedType = Literal[
    "mcp_approval_request", "mcp_approval_response", "mcp_list_tools", "reasoning_deadline"
]


class InputFormat(RequestModel):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class Member(RequestModel):
    """A tool that may be inside a namespace."""

    type: str | None = None
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    defer_loading: bool | None = None


class Tool(Member):
    tools: Items[Member] | None = None
    execution: Literal["server", "client"] | None = None


class ToolReference(RequestModel):
    type: str
    name: Name | None = None
    namespace: Name | None = None


class ToolChoice(RequestModel):
    type: Literal["function", "custom", "allowed_tools"]
    name: Name | None = None
    namespace: Name | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Items[ToolReference] | None = None


class ToolEntry(RequestModel):
    definition: Tool | None = None
    reference: ToolReference | None = None


class ToolUpdate(RequestModel):
    add: Items[ToolEntry] | None = None
    remove: Items[ToolReference] | None = None
    replace: Items[ToolEntry] | None = None


class TextFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class TextConfig(RequestModel):
    format: TextFormat | None = None


class ReasoningConfig(RequestModel):
    effort: str | None = None


class ImageLink(RequestModel):
    """The chat API's form, which gateways pass on."""

    url: str


class Part(RequestModel):
    type: Literal[TextPartType, MediaPartType] | None = None
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: str | ImageLink | None = None
    # The parts of a shell's output have these, and no type.
    stdout: str | None = None
    stderr: str | None = None
    outcome: dict[str, Any] | None = None


class Item(RequestModel):
    """One class for every kind, because a message may leave out its `type`."""

    type: (
        Literal[MessageType, CallType, OutputType, HostedCallType, UpdateType, SkippedType] | None
    ) = None
    id: str | None = None

    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | Items[Part] | None = None
    summary: Items[Part] | None = None
    current_time: str | None = None

    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: str | Items[Part] | dict[str, Any] | None = None

    tools: Items[Tool] | ToolUpdate | None = None
    reasoning: ReasoningConfig | None = None
    text: TextConfig | None = None

    # What built-in tools were asked.
    action: Any = None
    actions: Any = None
    code: Any = None
    operation: Any = None
    queries: Any = None
    revised_prompt: Any = None
    file_id: Any = None
    video_id: Any = None
    start_seconds: Any = None
    end_seconds: Any = None
    # What they answered.
    result: Any = None
    results: Any = None
    outputs: Any = None
    error: Any = None


def required(holder: RequestModel, name: str, param: str) -> Any:
    if (value := getattr(holder, name)) is None:
        raise InvalidRequest(f"{param}.{name} is required.", f"{param}.{name}")
    return value
