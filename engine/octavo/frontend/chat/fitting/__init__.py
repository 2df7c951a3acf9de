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
from octavo.frontend.chat.fitting.draft import Draft, Message
from octavo.frontend.chat.fitting.efforts import with_nearest_effort
from octavo.frontend.chat.fitting.repairs import REPAIRS, Repair

Render = Callable[[Draft], str]

LONG_HISTORY = 32  # messages; beyond this, repairs are chosen on an abridged history

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Markers are digits, which survive quoting and changes of case.
_MARKER = re.compile(r"7301\d{9}")


def render_whole(draft: Draft, render: Render) -> str:
    """If no repair helps, the template has the last word: it raises, or shows what it wants to."""
    draft = with_nearest_effort(draft, render)
    if len(draft.messages) > LONG_HISTORY:
        repairs, prompt = _find_repairs(replace(draft, messages=abridge(draft.messages)), render)
        if prompt is not None:
            with suppress(Exception):  # something in the part that was cut needs another repair
                return render(_repaired(draft, repairs))
    _, prompt = _find_repairs(draft, render)
    return render(draft) if prompt is None else prompt


def _find_repairs(draft: Draft, render: Render) -> tuple[list[Repair], str | None]:
    """The repairs that `draft` needs, and the prompt that they give, or None if none is whole."""
    if (prompt := _attempt(draft, render)) is not None:
        return [], prompt
    _check_roles(draft, render)
    # A repair is made only if all the milder ones after it are not enough without it.
    needed = []
    for index, repair in enumerate(REPAIRS):
        changed, milder = repair(draft), REPAIRS[index + 1 :]
        if changed != draft and _attempt(_repaired(draft, milder), render) is None:
            needed.append(repair)
            draft = changed
    return needed, _attempt(draft, render)


def _repaired(draft: Draft, repairs: Sequence[Repair]) -> Draft:
    for repair in repairs:
        draft = repair(draft)
    return draft


def _attempt(draft: Draft, render: Render) -> str | None:
    """The prompt, or None if the template refuses the draft or leaves something out."""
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
        if _attempt(replace(draft, messages=messages, tools=[], documents=[]), render) is None:
            raise InvalidRequest(
                f"The chat template has no place for the role {role!r:.100} in messages: "
                f"use one of {', '.join(_ROLES)}.",
                "messages",
            )
