"""Reshapes OpenAI's messages for the templates that expect something else.

Each is told by a sign in the template's source. Messages come in as `chat` has checked them.
"""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

_NEAREST_HARMONY_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


@dataclass
class TemplateInput:
    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]


def adapt(given: TemplateInput, template: str) -> None:
    """Changes `given`, its messages and their calls in place, but nothing that they hold."""
    for sign, change in _DIALECTS:
        if sign.search(template):
            change(given)


def _harmony(given: TemplateInput) -> None:
    """gpt-oss's template reads one system message, and one call with its result at a time."""
    instructions = [m for m in given.messages if m["role"] in ("system", "developer")]
    others = [m for m in given.messages if m["role"] not in ("system", "developer")]
    given.messages = [{"role": "system", "content": _joined(m["content"] for m in instructions)}]
    for message, results in _with_results(others):
        if calls := message.get("tool_calls", []):
            # It shows either text before a call as analysis, and refuses to have both.
            text = _joined([message.get("reasoning", ""), message["content"]])
            message |= {"content": "", "thinking": text, "tool_calls": calls[:1]}
        given.messages.append(message)
        for index, result in enumerate(results):
            if 0 < index < len(calls):
                given.messages.append({"role": "assistant", "tool_calls": [calls[index]]})
            given.messages.append(result | {"content": _unquoted(result["content"])})
    given.tools = [
        t | {"function": {"description": "", **_set(t["function"])}} for t in given.tools
    ]
    if effort := _NEAREST_HARMONY_EFFORT.get(given.variables.get("reasoning_effort", "")):
        given.variables["reasoning_effort"] = effort


def _glm4(given: TemplateInput) -> None:
    """Each call is a message of its own, and results have the role `observation`."""
    messages = []
    for message, results in _with_results(given.messages):
        calls = [call["function"] for call in message.get("tool_calls", [])]
        messages += [message] if message["content"] or not calls else []
        messages += [
            {"role": "assistant", "metadata": call["name"], "content": _dump(call["arguments"])}
            for call in calls
        ]
        messages += [result | {"role": "observation"} for result in results]
    given.messages = messages


def _deepseek(given: TemplateInput) -> None:
    """Only its place tells which call a result answers, and the switch is called `thinking`."""
    given.messages = [m for head, rest in _with_results(given.messages) for m in (head, *rest)]
    if "enable_thinking" in given.variables:
        given.variables.setdefault("thinking", given.variables["enable_thinking"])


def _arguments_as_text(given: TemplateInput) -> None:
    for message in given.messages:
        for call in message.get("tool_calls", []):
            call["type"] = "function"
            call["function"]["arguments"] = _dump(call["function"]["arguments"])


_DIALECTS: list[tuple[re.Pattern[str], Callable[[TemplateInput], None]]] = [
    (re.compile(r"<\|channel\|>analysis"), _harmony),
    (re.compile(r"(?s)\A\s*\[gMASK\](?!.*tool_calls).*metadata"), _glm4),
    (re.compile("<｜Assistant｜>"), _deepseek),
    (re.compile(r"\+ tool\['function'\]\['arguments'\] \+"), _arguments_as_text),
]


def _with_results(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, and the tool results that follow it in the order of its calls."""
    starts = [i for i, message in enumerate(messages) if i == 0 or message["role"] != "tool"]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=False):
        calls = messages[start].get("tool_calls", [])
        places = {call.get("id"): place for place, call in enumerate(calls)}
        results = messages[start + 1 : end]
        yield messages[start], sorted(results, key=lambda m: places.get(m.get("tool_call_id"), 0))


def _unquoted(text: str) -> Any:
    """For a template that prints a value as JSON, which would quote JSON text a second time."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict | list):
            return value
    return text


def _set(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
