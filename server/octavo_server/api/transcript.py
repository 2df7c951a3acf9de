"""Builds the messages and tools that chat templates expect, from the shapes of other protocols."""

from typing import Any


class Transcript:
    """Pieces that follow each other in one role make one message: templates expect turns."""

    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []

    def add_text(self, role: str, text: str) -> None:
        self._append(role, "content", text)

    def add_reasoning(self, text: str) -> None:
        self._append("assistant", "reasoning", text)

    def add_call(self, call_id: str, name: str, arguments: dict[str, Any]) -> None:
        function = {"name": name, "arguments": arguments}
        calls = self._turn("assistant").setdefault("tool_calls", [])
        calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _append(self, role: str, key: str, text: str) -> None:
        message = self._turn(role)
        if text:
            # Taken out first, so that Python can grow it in place.
            joined = message.pop(key, "")
            joined += f"\n{text}" if joined else text
            message[key] = joined

    def _turn(self, role: str) -> dict[str, Any]:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role})
        return self.messages[-1]


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None
) -> dict[str, Any]:
    given = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {k: v for k, v in given.items() if v is not None}}
