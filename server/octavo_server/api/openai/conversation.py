"""The fields that make up a conversation, in the routes that share them."""

from typing import Any, Protocol

from octavo.text.chat import Conversation


class ConversationFields(Protocol):
    tools: list[dict[str, Any]] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    chat_template_kwargs: dict[str, Any] | None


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
