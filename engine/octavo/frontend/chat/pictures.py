"""Carries a conversation's pictures through the chat template.

While messages are fitted to the template, their content is text, with a numbered mark for each
picture. So a picture moves with its text, and is found again wherever that ends up.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from octavo.errors import InvalidRequest
from octavo.frontend.images.layouts import Layout
from octavo.frontend.images.prompts import Picture

_OPEN, _CLOSE = f"picture{secrets.token_hex()}n", "x"  # No user's text can spell this.
_MARK = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")
_BREAKS_AROUND_MARK = re.compile(f"\n?({_OPEN}[0-9]+{_CLOSE})\n?")


def is_picture(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image_url", "image_pil")


class Pictures:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._given: list[Picture] = []

    def mark(self, part: Mapping[str, Any], param: str) -> str:
        param = part.get("param", param)
        match part:
            case {"image_url": {"url": str(source)} | str(source)}:
                self._given.append(Picture(source, param))
            case {"image_pil": image} if hasattr(image, "getpixel"):
                self._given.append(Picture(image, param))
            case _:
                raise InvalidRequest(f"{param} must hold a URL or a Pillow image.", param)
        return f"{_OPEN}{len(self._given) - 1}{_CLOSE}"

    def for_template(self, message: dict[str, Any], template: str) -> dict[str, Any]:
        """Templates place a user's picture in their own way, so those become parts again."""
        content = message.get("content")
        if not isinstance(content, str) or _OPEN not in content:
            return message
        content = _BREAKS_AROUND_MARK.sub(r"\1", content)  # Only texts are joined by a break.
        if "image" not in template or message["role"] != "user":
            return message | {"content": content}
        parts: list[dict[str, str]] = []
        pieces = _MARK.split(content)
        # Mistral's put a lone picture before a lone text, but the mark makes those three parts.
        if len(pieces) == 3 and not pieces[2] and "sort(attribute=" in template:
            pieces.reverse()
        for index, piece in enumerate(pieces):
            if index % 2:
                parts += [{"type": "image"}, {"type": "text", "text": f"{_OPEN}{piece}{_CLOSE}"}]
            elif piece:
                parts.append({"type": "text", "text": piece})
        return message | {"content": parts}

    def take(self, prompt: str) -> tuple[str, list[Picture]]:
        """The prompt with a placeholder for each mark, and the pictures in that order."""
        first, *rest = _MARK.split(prompt)
        *texts, last = first, *rest[1::2]
        framed, pieces = self._layout.frame.format(self._layout.placeholder), []
        for text in texts:
            before, found, after = text.rpartition(framed)
            if not found or after.strip():  # The template has not written the placeholder.
                before, after = text, ""
            pieces += [self._as_text(before), framed, after]
        return "".join(pieces) + self._as_text(last), [self._given[int(n)] for n in rest[::2]]

    def _as_text(self, text: str) -> str:
        """What a user or a tool wrote stays text, even if it spells a picture's token."""
        for token in {self._layout.placeholder, self._layout.token}:
            text = text.replace(token, f"{token[0]}\u200b{token[1:]}")
        return text
