"""Fits a conversation to a chat template, so that nothing in it is refused or left out.

Clients resend their history, so one turn that a template cannot take would end a conversation for
good. Templates are programs, and what one takes is found by running it. A conversation that comes
out whole is left as it is. Any other gets the repairs that it turns out to need.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count

from octavo.errors import InvalidRequest
from octavo.frontend.chat.fitting.abridging import abridge
from octavo.frontend.chat.fitting.efforts import with_nearest_effort
from octavo.frontend.chat.fitting.repairs import REPAIRS, Repair
from octavo.frontend.chat.fitting.template_inputs import Message, TemplateInputs

Render = Callable[[TemplateInputs], str]

LONG_HISTORY = 32  # messages; beyond this, repairs are chosen on an abridged history

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Markers are digits, which survive quoting and changes of case.
_MARKER = re.compile(r"7301\d{9}")


def render_whole(inputs: TemplateInputs, render: Render) -> str:
    """If no repair helps, the template has the last word: it raises, or shows what it wants to."""
    inputs = with_nearest_effort(inputs, render)
    if len(inputs.messages) > LONG_HISTORY:
        repairs, prompt = _find_repairs(replace(inputs, messages=abridge(inputs.messages)), render)
        if prompt is not None:
            with suppress(Exception):  # something in the part that was cut needs another repair
                return render(_repaired(inputs, repairs))
    _, prompt = _find_repairs(inputs, render)
    return render(inputs) if prompt is None else prompt


def _find_repairs(inputs: TemplateInputs, render: Render) -> tuple[list[Repair], str | None]:
    """The repairs that `inputs` need, and the prompt that they give, or None if none is whole."""
    if (prompt := _attempt(inputs, render)) is not None:
        return [], prompt
    _check_roles(inputs, render)
    # A repair is made only if all the milder ones after it are not enough without it.
    needed = []
    for index, repair in enumerate(REPAIRS):
        changed, milder = repair(inputs), REPAIRS[index + 1 :]
        if changed != inputs and _attempt(_repaired(inputs, milder), render) is None:
            needed.append(repair)
            inputs = changed
    return needed, _attempt(inputs, render)


def _repaired(inputs: TemplateInputs, repairs: Sequence[Repair]) -> TemplateInputs:
    for repair in repairs:
        inputs = repair(inputs)
    return inputs


def _attempt(inputs: TemplateInputs, render: Render) -> str | None:
    """The prompt, or None if the template refuses the inputs or leaves something out."""
    outline, markers = _outline(inputs)
    try:
        return render(inputs) if markers <= set(_MARKER.findall(render(outline))) else None
    except Exception:  # a template is a program, and may raise anything
        return None


def _outline(inputs: TemplateInputs) -> tuple[TemplateInputs, set[str]]:
    """Inputs of the same shape, with a marker in place of each thing that the model must see.

    The real text could not be looked for, since templates trim and quote it, and it may occur
    twice. Reasoning has no marker: templates leave it out on purpose.
    """
    markers: set[str] = set()
    numbers = count()

    def mark() -> str:
        markers.add(marker := f"7301{next(numbers):09}")
        return marker

    def outline(message: Message) -> Message:
        message = message | {"content": mark() if message["content"].strip() else ""}
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                call | {"function": call["function"] | {"name": mark()}} for call in calls
            ]
        return message

    messages = [outline(message) for message in inputs.messages]
    tools, documents = [], []
    if inputs.tools:
        schema = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
        function = {"name": mark(), "description": "A tool", "parameters": schema}
        tools = [{"type": "function", "function": function}]
    if inputs.documents and inputs.documents[0]:
        documents = [dict.fromkeys(inputs.documents[0], mark())]
    return replace(inputs, messages=messages, tools=tools, documents=documents), markers


def _check_roles(inputs: TemplateInputs, render: Render) -> None:
    """A role outside the API means what the template makes of it, so it has no repair."""
    for role in dict.fromkeys(m["role"] for m in inputs.messages if m["role"] not in _ROLES):
        messages = [{"role": "user", "content": "Hello"}, {"role": role, "content": "Hello"}]
        if _attempt(replace(inputs, messages=messages, tools=[], documents=[]), render) is None:
            raise InvalidRequest(
                f"The chat template has no place for the role {role!r:.100} in messages: "
                f"use one of {', '.join(_ROLES)}.",
                "messages",
            )
