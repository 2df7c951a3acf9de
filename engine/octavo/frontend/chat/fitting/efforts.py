"""Agents send a reasoning effort with every request, and some templates raise on most values."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from octavo.frontend.chat.fitting.template_inputs import TemplateInputs

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def with_nearest_effort(
    inputs: TemplateInputs, render: Callable[[TemplateInputs], str]
) -> TemplateInputs:
    """The higher of two that are equally near, and "none" only if that was asked for."""
    if (wanted := inputs.variables.get("reasoning_effort")) not in _EFFORTS:
        return inputs
    rank = _EFFORTS.index(wanted)
    ranks = range(1 if rank else 0, len(_EFFORTS))
    greeting = replace(inputs, messages=[{"role": "user", "content": "Hi"}], tools=[], documents=[])
    for other in sorted(ranks, key=lambda other: (abs(other - rank), -other)):
        variables = inputs.variables | {"reasoning_effort": _EFFORTS[other]}
        with suppress(Exception):  # a template is a program, and may raise anything
            render(replace(greeting, variables=variables))
            return replace(inputs, variables=variables)
    return inputs
