"""Carries a conversation's images through the chat template.

While messages are fitted to the template, their content is text, with a numbered mark for each
image. So an image moves with its text, and is found again wherever that ends up.
"""

import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from octavo.errors import InvalidRequest
from octavo.frontend.chat.fitting import Render
from octavo.frontend.chat.fitting.template_inputs import Message, TemplateInputs
from octavo.frontend.images.layouts import Layout
from octavo.frontend.images.prompts import ImageSource

_OPEN, _CLOSE = f"image{secrets.token_hex()}n", "x"  # No user's text can spell this.
_MARK = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")
_BREAKS_AROUND_MARK = re.compile(f"\n?({_OPEN}[0-9]+{_CLOSE})\n?")


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image_url", "image_pil")


class ImageMarks:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._framed = layout, layout.frame.format(layout.placeholder)
        self._given: list[ImageSource] = []

    def mark(self, part: Mapping[str, Any], param: str) -> str:
        param = part.get("param", param)
        match part:
            case {"image_url": {"url": str(source)} | str(source)}:
                self._given.append(ImageSource(source, param))
            case {"image_pil": image} if hasattr(image, "getpixel"):
                self._given.append(ImageSource(image, param))
            case _:
                raise InvalidRequest(f"{param} must hold a URL or a Pillow image.", param)
        return f"{_OPEN}{len(self._given) - 1}{_CLOSE}"

    def render(self, inputs: TemplateInputs, render: Render) -> str:
        """Lets the template place as many images as it can, and marks where it put them.

        Templates move, number or frame the parts that they know. Many know none in a tool's result
        or the system message, and there the mark stays in the text.
        """
        holding = {each["role"] for each in inputs.messages if _has_marks(each)}
        if not holding:
            return render(inputs)
        arrange = _marks_first if self._layout.leads else _without_breaks
        messages = [arrange(each) for each in inputs.messages]
        inputs = replace(
            inputs, messages=self._as_text(messages), tools=self._as_text(inputs.tools)
        )
        choices = holding, holding & {"user", "tool"}, holding & {"user"}
        for roles in dict.fromkeys(map(frozenset, filter(None, choices))):
            with suppress(Exception):  # a template is a program, and may raise anything
                return self._render_parts(inputs, render, roles)
        return render(inputs)

    def take(self, prompt: str) -> tuple[str, list[ImageSource]]:
        """The prompt with a placeholder for each mark, and the images in that order."""
        pieces = _MARK.split(self._layout.opening + prompt.removeprefix(self._layout.opening))
        sources = [self._given[int(number)] for number in pieces[1::2]]
        return self._framed.join(self._as_text(pieces[::2])), sources

    def _render_parts(self, inputs: TemplateInputs, render: Render, roles: frozenset[str]) -> str:
        """Raises unless the template writes one placeholder for each image in those roles."""
        messages, marks = [], []
        for message in inputs.messages:
            if message["role"] in roles and _has_marks(message):
                marks += [found[0] for found in _MARK.finditer(message["content"])]
                message = message | {"content": _parts(message["content"])}
            messages.append(message)
        first, *rest = render(replace(inputs, messages=messages)).split(self._framed)
        return first + "".join(mark + text for mark, text in zip(marks, rest, strict=True))

    def _as_text(self, value: Any) -> Any:
        """What a user or a tool wrote stays text, even if it spells an image's token."""
        if isinstance(value, Mapping):
            return {self._as_text(key): self._as_text(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._as_text(each) for each in value]
        if isinstance(value, str):
            for token in {self._layout.placeholder, self._layout.token}:
                value = value.replace(token, f"{token[0]}\u200b{token[1:]}")
        return value


def _has_marks(message: Message) -> bool:
    return isinstance(content := message.get("content"), str) and _OPEN in content


def _without_breaks(message: Message) -> Message:
    """Parts were joined by line breaks, which belong only between two texts."""
    if not _has_marks(message):
        return message
    return message | {"content": _BREAKS_AROUND_MARK.sub(r"\1", message["content"])}


def _marks_first(message: Message) -> Message:
    if not _has_marks(message):
        return message
    marks = "".join(found[0] for found in _MARK.finditer(message["content"]))
    texts = filter(None, _BREAKS_AROUND_MARK.split(message["content"])[::2])
    return message | {"content": marks + "\n".join(texts)}


def _parts(content: str) -> list[dict[str, str]]:
    return [
        {"type": "image"} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(_MARK.split(content))
        if piece
    ]
