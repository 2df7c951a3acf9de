"""Builds the messages that chat templates expect, from the shapes of other protocols.

Clients resend their whole history, so whatever is refused here is refused on every later turn.
Anything that has already happened is therefore written down, if only as a note.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from octavo_server.api.media import Piece, as_content, as_part, media_note

_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Transcript:
    """Pieces that follow each other in one role make one message: templates expect turns."""

    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []

    def add_text(self, role: str, text: str) -> None:
        self._append(role, "content", text)

    def add_content(self, role: str, pieces: Iterable[Piece]) -> None:
        if isinstance(content := as_content(pieces), str):
            self.add_text(role, content)
            return
        message = self._turn(role)
        if isinstance(earlier := message.get("content", ""), str):
            message["content"] = [as_part(earlier)] if earlier else []
        message["content"] += content

    def add_reasoning(self, text: str) -> None:
        if text:
            self._append("assistant", "reasoning", text)

    def add_call(self, call_id: str, name: str, arguments: dict[str, Any] | str) -> None:
        function = {"name": name, "arguments": arguments}
        calls = self._turn("assistant").setdefault("tool_calls", [])
        calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, *pieces: Piece) -> None:
        content = as_content(pieces)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    @property
    def follows_result(self) -> bool:
        """Whether a user's text would come right after a tool's result."""
        roles = [message["role"] for message in self.messages[-2:]]
        return roles[-1:] == ["tool"] or roles == ["tool", "user"]

    def _append(self, role: str, key: str, text: str) -> None:
        message = self._turn(role)
        if text and isinstance(message.get(key), list):
            message[key].append(as_part(text))
        elif text:
            # Taken out first, so that Python can grow it in place.
            joined = message.pop(key, "")
            joined += f"\n{text}" if joined else text
            message[key] = joined

    def _turn(self, role: str) -> dict[str, Any]:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role})
        return self.messages[-1]


def without_billing_header(system: str) -> str:
    """Claude Code opens its system prompt with a line that changes, which defeats the cache."""
    return _BILLING_HEADER.sub("", system)


def record_text(record: Any) -> str:
    """What a tool of another server returned, as text."""
    return record if isinstance(record, str) else json.dumps(_readable(record), ensure_ascii=False)


def _readable(value: Any) -> Any:
    """Encrypted and encoded bytes would fill the context and tell the model nothing."""
    match value:
        case {"type": "base64"}:
            return media_note("file")
        case str() if value.startswith("data:") and ";base64," in value[:100]:
            return media_note("file")
        case dict():
            keys = [key for key in value if not key.startswith("encrypted_")]
            return {key: _readable(value[key]) for key in keys if value[key] is not None}
        case list():
            return [_readable(entry) for entry in value]
    return value
