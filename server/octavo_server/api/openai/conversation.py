"""The fields that make up a conversation, in the routes that share them."""

from typing import Any, Protocol

from octavo.text.chat import Conversation


class ConversationFields(Protocol):
    tools: list[dict[str, Any]] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    chat_template_kwargs: dict[str, Any] | None


class NamedChoice(Protocol):
    @property
    def name(self) -> str: ...


def to_conversation(messages: list[dict[str, Any]], body: ConversationFields) -> Conversation:
    continues = bool(body.continue_final_message)
    opens_turn = body.add_generation_prompt
    return Conversation(
        messages=messages,
        tools=body.tools,
        add_generation_prompt=not continues if opens_turn is None else opens_turn,
        continue_final_message=continues,
        template_kwargs=body.chat_template_kwargs or {},
    )


def effort_kwargs(effort: str | None) -> dict[str, Any]:
    """Some templates take the effort, and others only a switch."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def tool_fields(choice: str | NamedChoice | None, parallel: bool | None) -> dict[str, Any]:
    """A `Job`'s fields for `tool_choice` and `parallel_tool_calls`."""
    choice = choice or "auto"
    return {
        "tool_choice": choice if isinstance(choice, str) else "required",
        "forced_tool": None if isinstance(choice, str) else choice.name,
        "parallel_tool_calls": parallel is not False,
    }
