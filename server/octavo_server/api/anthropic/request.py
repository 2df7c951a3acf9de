"""A Messages request, and the job that it asks for.

`cache_control` needs no field, because every prefix is cached.
"""

from typing import Any, Literal

from msgspec import Struct

from octavo.errors import InvalidRequest
from octavo.text.chat import Conversation
from octavo_server.api.fields import Constraints, GenerationFields
from octavo_server.api.transcript import Transcript, function_tool
from octavo_server.generation.job import Job


class Text(Struct, tag="text"):
    text: str


class Thought(Struct, tag="thinking"):
    thinking: str


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text] | None = None
    is_error: bool | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Text | Thought | ToolUse | ToolResult]


class CustomTool(Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    type: Literal["custom"] | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    format: OutputFormat | None = None
    effort: str | None = None


class MessagesRequest(GenerationFields, kw_only=True):
    messages: list[Turn]
    system: str | list[Text] | None = None
    stop_sequences: list[str] | None = None
    tools: list[CustomTool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older name of `output_config.format`
    chat_template_kwargs: dict[str, Any] | None = None

    # Known only so that they can be refused.
    container: dict[str, Any] | str | None = None
    mcp_servers: list[Any] | None = None

    def constraints(self) -> Constraints:
        formats = {
            "output_config.format": self.output_config and self.output_config.format,
            "output_format": self.output_format,
        }
        own = {name: {"json": wanted.schema} for name, wanted in formats.items() if wanted}
        return super().constraints() | own


def to_job(body: MessagesRequest) -> Job:
    conversation = to_conversation(body)
    sampling: dict[str, Any] = {}
    field_names = {"prompt": "messages"}
    if body.stop_sequences:
        sampling["stop"], field_names["stop"] = body.stop_sequences, "stop_sequences"
    budget = body.thinking_token_budget
    if body.thinking and body.thinking.budget_tokens is not None:
        budget = body.thinking.budget_tokens
        field_names["thinking_token_budget"] = "thinking.budget_tokens"
    choice = body.tool_choice or ToolChoice("auto")
    if choice.type == "tool" and choice.name is None:
        raise InvalidRequest("tool_choice.name is required.", "tool_choice.name")
    return body.job(
        sampling,
        field_names,
        source=conversation,
        shorten_to_fit=True,  # the protocol requires a limit, so clients send a generous one
        tool_choice="required" if choice.type in ("any", "tool") else choice.type,
        forced_tool=choice.name if choice.type == "tool" else None,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        thinking_token_budget=budget,
    )


def to_conversation(body: MessagesRequest) -> Conversation:
    body.refuse("container", "mcp_servers")
    if not body.messages:
        raise InvalidRequest("messages must not be empty.", "messages")
    transcript = Transcript()
    if body.system:
        transcript.add_text("system", _joined(body.system))
    for index, turn in enumerate(body.messages):
        _add_turn(transcript, turn, f"messages[{index}]")
    messages = transcript.messages
    if messages[-1] == {"role": "assistant"}:
        messages.pop()  # an empty prefill
    is_prefill = (
        bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    )
    kwargs: dict[str, Any] = {}
    if body.thinking:
        kwargs["enable_thinking"] = body.thinking.type != "disabled"
    if body.output_config and body.output_config.effort:
        kwargs["reasoning_effort"] = body.output_config.effort
    return Conversation(
        messages=messages,
        tools=[function_tool(t.name, t.description, t.input_schema) for t in body.tools or ()],
        add_generation_prompt=not is_prefill,
        continue_final_message=is_prefill,
        template_kwargs=kwargs | (body.chat_template_kwargs or {}),
    )


def _add_turn(transcript: Transcript, turn: Turn, param: str) -> None:
    blocks = turn.content or ""
    for index, block in enumerate([Text(blocks)] if isinstance(blocks, str) else blocks):
        match turn.role, block:
            case role, Text(text):
                transcript.add_text(role, text)
            case "assistant", Thought(text):
                transcript.add_reasoning(text)
            case "assistant", ToolUse(call_id, name, arguments):
                transcript.add_call(call_id, name, arguments)
            case "user", ToolResult(call_id, content, is_error):
                # Templates have no place for the flag, and the model has to know.
                transcript.add_result(call_id, ("Error: " if is_error else "") + _joined(content))
            case _:
                place = f"{param}.content[{index}]"
                raise InvalidRequest(f"{place} cannot come from the role {turn.role}.", place)


def _joined(content: str | list[Text] | None) -> str:
    if isinstance(content, list):
        return "\n".join(block.text for block in content)
    return content or ""
