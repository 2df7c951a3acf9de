"""The input items and tools of a Responses request. An item of any other type is refused."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from octavo.errors import InvalidRequest

# A namespace's name is repeated for each of its tools, so names cannot be of any length.
Name = Annotated[str, Meta(max_length=256)]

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


class InputFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class Member(Struct, omit_defaults=True):
    """A tool that may be inside a namespace."""

    type: str | None = None
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    defer_loading: bool | None = None


class Tool(Member, omit_defaults=True):
    tools: list[Member] | None = None
    execution: Literal["server", "client"] | None = None


class ToolReference(Struct, omit_defaults=True):
    type: str
    name: Name | None = None
    namespace: Name | None = None


class ToolChoice(Struct, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: Name | None = None
    namespace: Name | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[ToolReference] | None = None


class ToolEntry(Struct):
    definition: Tool | None = None
    reference: ToolReference | None = None


class ToolUpdate(Struct):
    add: list[ToolEntry] | None = None
    remove: list[ToolReference] | None = None
    replace: list[ToolEntry] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None


class TextConfig(Struct):
    format: TextFormat | None = None


class ReasoningConfig(Struct):
    effort: str | None = None


class Part(Struct, omit_defaults=True):
    type: Literal[TextPartType, MediaPartType] | None = None
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    # The parts of a shell's output have these, and no type.
    stdout: str | None = None
    stderr: str | None = None
    outcome: dict[str, Any] | None = None


class Item(Struct):
    """One class for every kind, because a message may leave out its `type`."""

    type: (
        Literal[MessageType, CallType, OutputType, HostedCallType, UpdateType, SkippedType] | None
    ) = None
    id: str | None = None

    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    current_time: str | None = None

    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: str | list[Part] | dict[str, Any] | None = None

    tools: list[Tool] | ToolUpdate | None = None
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


def required(holder: Struct, name: str, param: str) -> Any:
    if (value := getattr(holder, name)) is None:
        raise InvalidRequest(f"{param}.{name} is required.", f"{param}.{name}")
    return value
