"""Fits a conversation to a chat template, so that nothing in it is refused or left out.

Clients resend their history, so one turn that a template cannot take would end a conversation for
good. Templates are programs, and what one takes is found by running it. A conversation that comes
out whole is left as it is. Any other gets the repairs that it turns out to need.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

from octavo.errors import InvalidRequest
from octavo.text.fitting.draft import Draft, Message
from octavo.text.fitting.repairs import REPAIRS, Repair

Render = Callable[[Draft], str]

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Markers are digits, which survive quoting and changes of case.
_MARKER = re.compile(r"7301\d{9}")


def render_whole(draft: Draft, render: Render) -> str:
    """If no repair helps, the template has the last word: it raises, or shows what it wants to."""
    if (prompt := _attempt(draft, (), render)) is not None:
        return prompt
    _check_roles(draft, render)
    # A repair is made only if all the milder ones after it are not enough without it.
    repaired = draft
    for index, repair in enumerate(REPAIRS):
        if (changed := repair(repaired)) == repaired:
            continue
        if (without := _attempt(repaired, REPAIRS[index + 1 :], render)) is None:
            repaired = changed
        else:
            prompt = without
    return prompt or _attempt(repaired, (), render) or render(draft)


def _attempt(draft: Draft, repairs: Sequence[Repair], render: Render) -> str | None:
    """The prompt after `repairs`, or None if the template refuses it or leaves something out."""
    for repair in repairs:
        draft = repair(draft)
    outline, markers = _outline(draft)
    try:
        return render(draft) if markers <= set(_MARKER.findall(render(outline))) else None
    except Exception:  # a template is a program, and may raise anything
        return None


def _outline(draft: Draft) -> tuple[Draft, set[str]]:
    """A draft of the same shape, with a marker in place of each thing that the model must see.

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

    messages = [outline(message) for message in draft.messages]
    tools, documents = [], []
    if draft.tools:
        schema = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
        function = {"name": mark(), "description": "A tool", "parameters": schema}
        tools = [{"type": "function", "function": function}]
    if draft.documents and draft.documents[0]:
        documents = [dict.fromkeys(draft.documents[0], mark())]
    return replace(draft, messages=messages, tools=tools, documents=documents), markers


def _check_roles(draft: Draft, render: Render) -> None:
    """A role outside the API means what the template makes of it, so it has no repair."""
    for role in dict.fromkeys(m["role"] for m in draft.messages if m["role"] not in _ROLES):
        messages = [{"role": "user", "content": "Hello"}, {"role": role, "content": "Hello"}]
        if _attempt(replace(draft, messages=messages, tools=[], documents=[]), (), render) is None:
            raise InvalidRequest(
                f"The chat template has no place for the role {role!r:.100}: "
                f"use one of {', '.join(_ROLES)}.",
                "messages",
            )
