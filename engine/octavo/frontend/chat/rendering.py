"""Writes a conversation as a prompt, with the model's chat template in Jinja's sandbox."""

import inspect
import json
import re
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, cast

from octavo.errors import InvalidRequest
from octavo.frontend.chat.call_formats import call_writer
from octavo.frontend.chat.fitting import dialects, render_whole
from octavo.frontend.chat.fitting.template_inputs import TemplateInputs, joined
from octavo.frontend.chat.image_marks import ImageMarks, is_image_part
from octavo.frontend.images.refusal import image_refusal
from octavo.frontend.tokenizer import REPLACEMENT, Tokenizer

_SURROGATE = re.compile("[\ud800-\udfff]")
_PROBE = "730100"


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """Messages and tools are in the shape of OpenAI's chat API."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Any] | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    mm_processor_kwargs: Mapping[str, Any] | None = None


def find_template(tokenizer: Tokenizer, has_tools: bool = False) -> str | None:
    """The model's own template. A few models have a second one for tools."""
    template = tokenizer.pretrained.chat_template
    if isinstance(template, dict):
        return (has_tools and template.get("tool_use")) or template.get("default")
    return template


def render_chat(
    tokenizer: Tokenizer,
    conversation: Conversation,
    template: str | None,
    *,
    call_format: str | None = None,
    may_call: bool = True,
    image_marks: ImageMarks | None = None,
) -> str:
    """With no `template`, uses the model's own.

    Tools that the template leaves out are described if the model `may_call` them. The description
    asks for `call_format`, or else for the format that the template suggests. Any images leave
    marks in the prompt, for `image_marks` to take.
    """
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
        _for_template(message, f"messages[{index}]", "developer" in template, image_marks)
        for index, message in enumerate(conversation.messages)
    ]
    inputs = TemplateInputs(
        messages=messages,
        tools=list(conversation.tools or ()),
        documents=conversation.documents or [],
        variables=dict(conversation.template_kwargs),
        write_calls=call_writer(template, call_format),
        may_call=may_call,
        continues=conversation.continue_final_message,
    )

    needs_parts = "image" in template and _reads_only_parts(weakref.ref(tokenizer), template)

    def fill(inputs: TemplateInputs) -> str:
        prompt = apply(
            list(map(_in_parts, inputs.messages)) if needs_parts else inputs.messages,
            tools=inputs.tools or None,
            documents=inputs.documents or None,
            chat_template=template,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            tokenize=False,
            **inputs.variables,
        )
        return dialects.finish(prompt, template)

    def render(inputs: TemplateInputs) -> str:
        inputs = dialects.adapt(inputs, template)
        return image_marks.render(inputs, fill) if image_marks else fill(inputs)

    try:
        # A client that cuts a text by UTF-16 units can leave half a character in its history.
        return _SURROGATE.sub(REPLACEMENT, render_whole(inputs, render))
    except InvalidRequest:
        raise
    except Exception as error:  # a template is a program, and may raise anything on odd messages
        cause = str(error).partition("\n")[0][:300]
        raise InvalidRequest(f"The chat template refused messages: {cause}", "messages") from error


@lru_cache(16)
def _reads_only_parts(tokenizer: weakref.ref[Tokenizer], template: str) -> bool:
    """Some templates for images, such as SmolVLM's, drop content that is a plain string.

    The reference is weak so that the cache keeps no vocabulary alive.
    """
    apply = cast(Tokenizer, tokenizer()).pretrained.apply_chat_template

    def shows(message: dict[str, Any]) -> bool:
        with suppress(Exception):
            return _PROBE in apply([message], chat_template=template, tokenize=False)
        return False

    message = {"role": "user", "content": _PROBE}
    return not shows(message) and shows(_in_parts(message))


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    if isinstance(text := message.get("content"), str):
        return message | {"content": [{"type": "text", "text": text}]}
    return message


def has_images(conversation: Conversation) -> bool:
    messages = (each for each in conversation.messages if isinstance(each, Mapping))
    contents = (each.get("content") for each in messages)
    return any(any(map(is_image_part, each)) for each in contents if isinstance(each, list))


def content_text(content: Any, param: str, image_marks: ImageMarks | None = None) -> str:
    """A message's content, which may be null or a list of parts, as one text."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise InvalidRequest(f"{param} must be a string or a list of parts.", param)
    return "\n".join(
        _part_text(part, f"{param}[{n}]", image_marks) for n, part in enumerate(content)
    )


def _part_text(part: Any, param: str, image_marks: ImageMarks | None) -> str:
    if image_marks and is_image_part(part):
        return image_marks.mark(part, param)
    match part:
        case (
            str(text)
            | {"type": "text" | "input_text" | "output_text", "text": str(text)}
            | {"type": "refusal", "refusal": str(text)}
            | {"type": "image_url", "fallback": str(text)}
        ):
            return text
    if is_image_part(part):
        raise no_images(part.get("param", param))
    raise InvalidRequest(
        f"{param} must be a text or an image: audio, video and files are not supported.", param
    )


def no_images(param: str) -> InvalidRequest:
    return image_refusal(
        param,
        "this model has no supported vision tower, or --language-model-only or "
        "--limit-mm-per-prompt has turned it off",
    )


def _for_template(
    message: Any, param: str, knows_developer: bool, image_marks: ImageMarks | None
) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequest(f"{param}.role is required, as a string.", f"{param}.role")
    result = {key: value for key, value in message.items() if value is not None}
    if "audio" in result:
        raise InvalidRequest(f"{param}.audio is not supported.", f"{param}.audio")
    if result["role"] == "developer" and not knows_developer:
        result["role"] = "system"
    elif result["role"] == "function":  # the API's older name for a result
        result["role"] = "tool"
    result["content"] = joined(
        content_text(result.get(key), f"{param}.{key}", image_marks)
        for key in ("content", "refusal")
    )
    reasonings = [result.pop(key, None) for key in ("reasoning", "reasoning_content")]
    if texts := [text for text in reasonings if isinstance(text, str)]:
        result["reasoning"] = result["reasoning_content"] = texts[0] or texts[-1]
    if "tool_call_id" in result:
        result["tool_call_id"] = str(result["tool_call_id"])
    # Templates test whether the key is there, so an empty list must go.
    calls = result.pop("tool_calls", None) or []
    if not isinstance(calls, list):
        raise InvalidRequest(f"{param}.tool_calls must be a list.", f"{param}.tool_calls")
    calls = [_call(call, f"{param}.tool_calls[{index}]") for index, call in enumerate(calls)]
    if function := result.pop("function_call", None):  # the API's older form of a call
        calls.append(_call({"function": function}, f"{param}.function_call"))
    return result | {"tool_calls": calls} if calls else result


def _call(call: Any, param: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str()} as function}:
            function = {**function, "arguments": _arguments(function.get("arguments"))}
        case {"custom": {"name": str(name), "input": text}}:
            function = {"name": name, "arguments": {"input": text}}
        case _:
            raise InvalidRequest(f"{param} must have a function with a name.", param)
    result = {key: value for key, value in call.items() if value is not None and key != "custom"}
    if "id" in result:
        result["id"] = str(result["id"])
    return result | {"type": "function", "function": function}


def _arguments(given: Any) -> dict[str, Any]:
    """The API carries a call's arguments as JSON text, and templates expect an object.

    A model can write any text there, or be cut short, and the client will send that back.
    """
    value = given
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(given.strip() or "null")
    if isinstance(value, Mapping):
        return dict(value)
    return {} if value is None or value == [] else {"invalid_arguments": given}
