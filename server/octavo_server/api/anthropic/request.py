"""A Messages request, and the job that it asks for.

`cache_control` needs no field, because every prefix is cached.
"""

from typing import Any, Literal

from pydantic import Field

from octavo.errors import InvalidRequest
from octavo.frontend.chat import Conversation
from octavo.frontend.job import Job
from octavo_server.api.anthropic.content import Text, Tool, Turn
from octavo_server.api.anthropic.history import History
from octavo_server.api.fields import Constraints, GenerationFields
from octavo_server.api.schema import Items, Refused, RequestModel


class ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(RequestModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class OutputFormat(RequestModel):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(RequestModel):
    format: OutputFormat | None = None
    effort: str | None = None


class Thread(RequestModel):
    type: Literal["create"]  # nothing is stored, so no thread can be continued


class MessagesRequest(GenerationFields):
    messages: Items[Turn]
    system: str | Items[Text] | None = None
    stop_sequences: Items[str] | None = None
    tools: Items[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older name of `output_config.format`
    chat_template_kwargs: dict[str, Any] | None = None

    container: Refused = None
    mcp_servers: Refused = None
    compaction: Refused = None
    thread: Thread | None = None

    def constraints(self) -> Constraints:
        formats = {
            "output_config.format": self.output_config and self.output_config.format,
            "output_format": self.output_format,
        }
        own = {name: {"json": wanted.schema_} for name, wanted in formats.items() if wanted}
        return super().constraints() | own


def to_job(body: MessagesRequest) -> Job:
    history = _history(body)
    sampling: dict[str, Any] = {}
    field_names = {"prompt": "messages"}
    if body.stop_sequences:
        sampling["stop"], field_names["stop"] = body.stop_sequences, "stop_sequences"
    budget = body.thinking_token_budget
    if body.thinking and body.thinking.budget_tokens is not None:
        budget = body.thinking.budget_tokens
        field_names["thinking_token_budget"] = "thinking.budget_tokens"
    choice = body.tool_choice or ToolChoice(type="auto")
    if choice.type == "tool" and choice.name is None:
        raise InvalidRequest("tool_choice.name is required.", "tool_choice.name")
    return body.job(
        sampling,
        field_names,
        source=_conversation(body, history),
        shorten_to_fit=True,  # the protocol requires a limit, so clients send a generous one
        tool_choice="required" if choice.type in ("any", "tool") else choice.type,
        forced_tool=choice.name if choice.type == "tool" else None,
        callable_tools=list(history.toolbox.callable.values()),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        thinking_token_budget=budget,
    )


def to_conversation(body: MessagesRequest) -> Conversation:
    return _conversation(body, _history(body))


def _history(body: MessagesRequest) -> History:
    if not body.messages:
        raise InvalidRequest("messages must not be empty.", "messages")
    history = History(body.system or "", body.messages, body.tools or [])
    if body.tool_choice and body.tool_choice.name:
        history.toolbox.show([body.tool_choice.name])  # it may be a deferred one
    return history


def _conversation(body: MessagesRequest, history: History) -> Conversation:
    messages = history.transcript.messages
    if messages[-1:] == [{"role": "assistant"}]:
        messages.pop()  # an empty prefill
    is_prefill = (
        bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    )
    kwargs: dict[str, Any] = {}
    if body.thinking:
        kwargs["enable_thinking"] = body.thinking.type != "disabled"
    for config in (body.output_config, *(turn.output_config for turn in body.messages)):
        if config and config.effort:
            kwargs["reasoning_effort"] = config.effort
    return Conversation(
        messages=messages,
        tools=history.toolbox.for_template,
        add_generation_prompt=not is_prefill,
        continue_final_message=is_prefill,
        template_kwargs=kwargs | (body.chat_template_kwargs or {}),
    )
