"""The tools of a conversation, which may come and go as it proceeds."""

import json
from collections.abc import Container, Iterable
from typing import Any

from octavo.errors import InvalidRequest

Function = dict[str, Any]  # a tool in the shape of OpenAI's chat API

# One short reference can stand for a whole group of tools, so the body's size is no bound.
MAX_TOOL_CHANGES = 20_000


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None
) -> Function:
    given = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {k: v for k, v in given.items() if v is not None}}


def built_in_refusal(kind: str | None, param: str) -> InvalidRequest:
    return InvalidRequest(
        f"{param} is {kind!r:.100}, a built-in tool that this server does not have: "
        "declare it with a name and a schema, and run it in the client.",
        param,
    )


class Toolbox:
    """Templates list tools at the start of the prompt, where a change would defeat the cache.

    So only the first tools go to the template. `load` and `remove` return a text that tells the
    model of a later change, in its place in the conversation.
    """

    def __init__(self) -> None:
        self.callable: dict[str, Function] = {}
        self._shown: dict[str, Function] = {}
        self._defined: dict[str, Function] = {}
        self._described: set[str] = set()  # those whose definitions are in the prompt
        self._num_changes = 0

    @property
    def for_template(self) -> list[Function]:
        """With no tools at all, a template would not explain how to call one."""
        return list((self._shown or self.callable).values())

    def define(self, tool: Function) -> str:
        """Returns the name by which the tool can be shown or loaded."""
        name: str = tool["function"]["name"]
        if self._defined.get(name) != tool:
            self._defined[name] = tool
            self._described.discard(name)
        return name

    def show(self, names: Iterable[str]) -> None:
        """Gives the template those of the tools that the model has not been told of."""
        for name in names:
            self._count_change()
            if name in self._defined and name not in self._described:
                self._shown[name] = self.callable[name] = self._defined[name]
                self._described.add(name)

    def load(self, names: Iterable[str]) -> str:
        lines = []
        for name in names:
            self._count_change()
            if (tool := self._defined.get(name)) is None:
                lines.append(f"The tool {name} is not available.")
                continue
            self.callable[name] = tool
            if name in self._described:
                lines.append(f"You can now call the tool {name}.")
            else:
                lines.append(f"You can now call this tool: {json.dumps(tool, ensure_ascii=False)}")
                self._described.add(name)
        return "\n".join(lines)

    def remove(self, names: Iterable[str]) -> str:
        lines = []
        for name in names:
            self._count_change()
            if self.callable.pop(name, None):
                lines.append(f"The tool {name} is no longer available.")
        return "\n".join(lines)

    def restrict(self, names: Container[str], hides_others: bool) -> None:
        self.callable = {name: tool for name, tool in self.callable.items() if name in names}
        if hides_others:
            self._shown = {name: tool for name, tool in self._shown.items() if name in names}

    def _count_change(self) -> None:
        self._num_changes += 1
        if self._num_changes > MAX_TOOL_CHANGES:
            raise InvalidRequest(
                f"tools are declared, added or removed more than {MAX_TOOL_CHANGES:,} times.",
                "tools",
            )
