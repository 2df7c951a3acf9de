"""Writes a conversation as a prompt, with the model's chat template in Jinja's sandbox."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from octavo.errors import InvalidRequest
from octavo.text.dialects import TemplateInput, adapt
from octavo.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """Messages and tools are in the shape of OpenAI's chat API."""

    messages: Sequence[Mapping[str, Any]]
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


def find_template(tokenizer: Tokenizer, has_tools: bool = False) -> str | None:
    """The model's own template. A few models have a second one for tools."""
    template = tokenizer.pretrained.chat_template
    if isinstance(template, dict):
        return (has_tools and template.get("tool_use")) or template.get("default")
    return template


def render_chat(tokenizer: Tokenizer, conversation: Conversation, template: str | None) -> str:
    """With no `template`, uses the model's own."""
    template = template or find_template(tokenizer, bool(conversation.tools))
    if not template:
        raise InvalidRequest(
            "This model has no chat template: supply one with --chat-template, or send a prompt.",
            "messages",
        )
    if not conversation.messages:
        raise InvalidRequest("messages must not be empty.", "messages")
    if conversation.continue_final_message and conversation.add_generation_prompt:
        raise InvalidRequest(
            "continue_final_message needs add_generation_prompt to be false.",
            "continue_final_message",
        )
    apply = tokenizer.pretrained.apply_chat_template
    # These would reach transformers and not the template; one of them replaces the template.
    reserved = {*inspect.signature(apply).parameters, "conversations", "messages", "self"}
    if clashes := reserved.intersection(conversation.template_kwargs):
        raise InvalidRequest(
            f"chat_template_kwargs cannot set {min(clashes)}.", "chat_template_kwargs"
        )
    messages = [
        _for_template(message, f"messages[{index}]", "developer" in template)
        for index, message in enumerate(conversation.messages)
    ]
    given = TemplateInput(messages, conversation.tools or [], dict(conversation.template_kwargs))
    try:
        adapt(given, template)
        return apply(
            given.messages,
            tools=given.tools or None,
            documents=conversation.documents,
            chat_template=template,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            tokenize=False,
            **given.variables,
        )
    except Exception as error:  # a template is a program, and may raise anything on odd messages
        cause = str(error).partition("\n")[0][:300]
        raise InvalidRequest(f"The chat template refused messages: {cause}", "messages") from error


def content_text(content: Any, param: str) -> str:
    """A message's content, which may be null or a list of parts, as one text."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise InvalidRequest(f"{param} must be a string or a list of parts.", param)
    return "\n".join(_part_text(part, f"{param}[{index}]") for index, part in enumerate(content))


def _part_text(part: Any, param: str) -> str:
    match part:
        case (
            str(text)
            | {"type": "text" | "input_text" | "output_text", "text": str(text)}
            | {"type": "refusal", "refusal": str(text)}
        ):
            return text
    raise InvalidRequest(
        f'{param} must be {{"type": "text", "text": ...}}: '
        "images, audio and files are not supported.",
        param,
    )


def _for_template(message: Any, param: str, knows_developer: bool) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequest(f"{param}.role is required, as a string.", f"{param}.role")
    result = {key: value for key, value in message.items() if value is not None}
    for key in ("audio", "function_call"):
        if key in result:
            raise InvalidRequest(f"{param}.{key} is not supported.", f"{param}.{key}")
    if result["role"] == "developer" and not knows_developer:
        result["role"] = "system"
    result["content"] = content_text(result.get("content"), f"{param}.content")
    if reasoning := result.get("reasoning") or result.get("reasoning_content"):
        result["reasoning"] = result["reasoning_content"] = reasoning
    # Templates test whether the key is there, so an empty list must go.
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise InvalidRequest(f"{param}.tool_calls must be a list.", f"{param}.tool_calls")
        result["tool_calls"] = [
            _with_parsed_arguments(call, f"{param}.tool_calls[{index}]")
            for index, call in enumerate(calls)
        ]
    return result


def _with_parsed_arguments(call: Any, param: str) -> dict[str, Any]:
    """The API carries a call's arguments as JSON text, and templates expect an object."""
    match call:
        case {"function": {"name": str()} as function}:
            arguments = function.get("arguments") or {}
        case _:
            raise InvalidRequest(f"{param} must have a function with a name.", param)
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            param += ".function.arguments"
            raise InvalidRequest(f"{param} is not valid JSON.", param) from None
    return {**call, "function": {**function, "arguments": arguments}}
