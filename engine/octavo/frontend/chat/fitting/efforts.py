"""Agents send a reasoning effort with every request, and some templates raise on most values."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from octavo.frontend.chat.fitting.draft import Draft

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def with_nearest_effort(draft: Draft, render: Callable[[Draft], str]) -> Draft:
    """The higher of two that are equally near, and "none" only if that was asked for."""
    if (wanted := draft.variables.get("reasoning_effort")) not in _EFFORTS:
        return draft
    rank = _EFFORTS.index(wanted)
    ranks = range(1 if rank else 0, len(_EFFORTS))
    greeting = replace(draft, messages=[{"role": "user", "content": "Hi"}], tools=[], documents=[])
    for other in sorted(ranks, key=lambda other: (abs(other - rank), -other)):
        variables = draft.variables | {"reasoning_effort": _EFFORTS[other]}
        with suppress(Exception):  # a template is a program, and may raise anything
            render(replace(greeting, variables=variables))
            return replace(draft, variables=variables)
    return draft
