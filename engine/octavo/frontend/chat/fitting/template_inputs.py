"""What a template is about to be given, and ways to walk through its messages."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from octavo.frontend.chat.call_formats import CallWriter

# As `chat` has checked it: the content is a string, and a call's arguments are an object.
Message = dict[str, Any]

INSTRUCTING_ROLES = ("system", "developer")


@dataclass(frozen=True)
class TemplateInputs:
    """Its parts may be the caller's own, so they are copied and never changed in place."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    documents: list[dict[str, Any]]
    variables: dict[str, Any]
    write_calls: CallWriter
    may_call: bool  # whether the answer will be searched for calls
    continues: bool  # whether the answer continues the final message


def first_turn(messages: list[Message]) -> int:
    """The index at which the leading instructions end."""
    turns = (i for i, message in enumerate(messages) if message["role"] not in INSTRUCTING_ROLES)
    return next(turns, len(messages))


def split_instructions(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The instructions that come before the assistant first speaks, and the other messages.

    Later instructions keep their place, so that the prefix before them stays cached. They only
    make way for tool results, which must follow their calls.
    """
    roles = [message["role"] for message in messages]
    start = roles.index("assistant") if "assistant" in roles else len(roles)
    instructions = [m for m in messages[:start] if m["role"] in INSTRUCTING_ROLES]
    others = [m for m in messages[:start] if m["role"] not in INSTRUCTING_ROLES]
    for _, run in groupby(messages[start:], lambda m: m["role"] in ("tool", *INSTRUCTING_ROLES)):
        others += sorted(run, key=lambda m: m["role"] in INSTRUCTING_ROLES)
    return instructions, others


def with_results(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, and if it has calls the tool results that follow it, in the calls' order."""
    for message, answers, others in rounds(messages):
        yield message, [*filter(None, answers), *others]


def rounds(
    messages: list[Message],
) -> Iterator[tuple[Message, list[Message | None], list[Message]]]:
    """Each message, the result of each of its calls or None, and the results left over."""
    start = 0
    while start < len(messages):
        calls = messages[start].get("tool_calls", [])
        end = start + 1
        while calls and end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        yield messages[start], *_match(calls, messages[start + 1 : end])
        start = end


def _match(
    calls: list[dict[str, Any]], results: list[Message]
) -> tuple[list[Message | None], list[Message]]:
    """Results go to calls by id. Where either has no id, they go in order."""
    places: dict[str | None, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        places[call.get("id")].append(place)
    answers: list[Message | None] = [None] * len(calls)
    unmatched = []
    for result in results:
        if waiting := places[result.get("tool_call_id")] or places[None]:
            answers[waiting.popleft()] = result
        else:
            unmatched.append(result)
    free = deque(place for place, answer in enumerate(answers) if answer is None)
    others = []
    for result in unmatched:
        if free and "tool_call_id" not in result:
            answers[free.popleft()] = result
        else:
            others.append(result)
    return answers, others


def joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))
