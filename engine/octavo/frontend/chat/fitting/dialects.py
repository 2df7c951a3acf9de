"""Reshapes OpenAI's messages for the families whose templates expect something else.

Each is told by a sign in the template's source, and its changes are made to every conversation.
"""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import Any

from octavo.frontend.chat.call_formats import to_json
from octavo.frontend.chat.fitting.repairs import Repair, one_call_per_turn
from octavo.frontend.chat.fitting.template_inputs import (
    INSTRUCTING_ROLES,
    Message,
    TemplateInputs,
    first_turn,
    joined,
    rounds,
    split_instructions,
    with_results,
)

_NEAREST_HARMONY_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_HARMONY_HEADER = re.compile(r"<\|channel\|>(analysis|final)<\|message\|>")
# Harmony has commentary text and later developer messages, but its template writes neither. Each
# is passed as another kind of message that opens with the right header, and `finish` takes the
# template's header away.
_COMMENTARY, _DEVELOPER = "<|channel|>commentary<|message|>", "<|start|>developer<|message|>"


def adapt(inputs: TemplateInputs, template: str) -> TemplateInputs:
    for change in _changes_for(template):
        inputs = change(inputs)
    return inputs


def finish(prompt: str, template: str) -> str:
    """Completes what `adapt` could not ask of the template."""
    if _harmony in _changes_for(template):
        prompt = prompt.replace("<|channel|>final<|message|>" + _COMMENTARY, _COMMENTARY)
        prompt = prompt.replace("<|start|>user<|message|>" + _DEVELOPER, _DEVELOPER)
    return prompt


def _harmony(inputs: TemplateInputs) -> TemplateInputs:
    """gpt-oss's template reads one system message, and one call with its result at a time."""
    instructions, others = split_instructions(inputs.messages)
    others = one_call_per_turn(replace(inputs, messages=others)).messages
    answers = [
        i for i, m in enumerate(others) if m["role"] == "assistant" and "tool_calls" not in m
    ]
    messages = [{"role": "system", "content": joined(m["content"] for m in instructions)}]
    for index, message in enumerate(others):
        if message["role"] == "assistant":
            messages += _harmony_turn(message, is_answered=bool(answers) and index < answers[-1])
        elif message["role"] == "tool":
            messages.append(message | {"content": _unquoted(message["content"])})
        elif message["role"] in INSTRUCTING_ROLES:
            messages.append({"role": "user", "content": _DEVELOPER + message["content"]})
        else:
            messages.append(message)
    tools = [t | {"function": {"description": "", **_set(t["function"])}} for t in inputs.tools]
    variables = dict(inputs.variables)
    if effort := _NEAREST_HARMONY_EFFORT.get(variables.get("reasoning_effort", "")):
        variables["reasoning_effort"] = effort
    return replace(inputs, messages=messages, tools=tools, variables=variables)


def _harmony_turn(message: Message, is_answered: bool) -> list[Message]:
    """Text before a call counts as analysis, which the template drops once an answer follows."""
    # The template raises on these headers, which a model may have written or quoted.
    content, reasoning = (
        _HARMONY_HEADER.sub(r"\1: ", message.get(key, "")) for key in ("content", "reasoning")
    )
    message = message | {"content": content}
    if "tool_calls" not in message:
        return [message | {"thinking": reasoning} if reasoning else message]
    call = message | {"content": "", "thinking": joined([reasoning, content])}
    if content and is_answered:
        return [{"role": "assistant", "content": _COMMENTARY + content}, call]
    return [call]


def _glm4(inputs: TemplateInputs) -> TemplateInputs:
    """Each call is a message of its own, and results have the role `observation`."""
    messages = []
    for message, results in with_results(inputs.messages):
        calls = [call["function"] for call in message.get("tool_calls", [])]
        messages += [message] if message["content"] or not calls else []
        messages += [
            {"role": "assistant", "metadata": call["name"], "content": to_json(call["arguments"])}
            for call in calls
        ]
        messages += results
    messages = [m | {"role": "observation"} if m["role"] == "tool" else m for m in messages]
    return replace(inputs, messages=messages)


def _deepseek(inputs: TemplateInputs) -> TemplateInputs:
    """Only its place tells which call a result answers, and the switch is called `thinking`."""
    messages = [m for head, rest in with_results(inputs.messages) for m in (head, *rest)]
    return replace(inputs, messages=messages, variables=_with_thinking(inputs.variables))


def _kimi(inputs: TemplateInputs) -> TemplateInputs:
    """Kimi names a function only in its call's id, and copies the form of the earlier ones."""
    numbers = count()
    messages = []
    for message, answers, others in rounds(inputs.messages):
        calls = [
            call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"}
            for call in message.get("tool_calls", [])
        ]
        messages.append(message | {"tool_calls": calls} if calls else message)
        pairs = zip(answers, calls, strict=True)
        messages += [result | {"tool_call_id": call["id"]} for result, call in pairs if result]
        messages += others
    return replace(inputs, messages=messages, variables=_with_thinking(inputs.variables))


def _with_reasoning(inputs: TemplateInputs) -> TemplateInputs:
    """K2-Horizon's template raises on an answer without reasoning, which most clients drop."""
    blank = {"reasoning_content": ""}
    messages = [blank | m if m["role"] == "assistant" else m for m in inputs.messages]
    return replace(inputs, messages=messages)


def _phi4_mini(inputs: TemplateInputs) -> TemplateInputs:
    """The template takes the tools from the system message, as JSON text."""
    if not inputs.tools:
        return inputs
    messages = list(inputs.messages)
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": "You are an assistant with tools."})
    messages[0] = messages[0] | {"tools": to_json([tool["function"] for tool in inputs.tools])}
    return replace(inputs, messages=messages)


def _with_thinking(variables: dict[str, Any]) -> dict[str, Any]:
    if "enable_thinking" in variables:
        return {"thinking": variables["enable_thinking"], **variables}
    return variables


def _arguments_as_text(inputs: TemplateInputs) -> TemplateInputs:
    def written(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"] | {"arguments": to_json(call["function"]["arguments"])}
        return call | {"type": "function", "function": function}

    messages = [
        m | {"tool_calls": list(map(written, m["tool_calls"]))} if "tool_calls" in m else m
        for m in inputs.messages
    ]
    return replace(inputs, messages=messages)


def _qwen_query(inputs: TemplateInputs) -> TemplateInputs:
    """Qwen3.5's template wants a user turn that does not look like a tool's result."""
    texts = (m["content"].strip() for m in inputs.messages if m["role"] == "user")
    if any(not (t.startswith("<tool_response>") and t.endswith("</tool_response>")) for t in texts):
        return inputs
    messages = list(inputs.messages)
    messages.insert(first_turn(messages), {"role": "user", "content": ""})
    return replace(inputs, messages=messages)


_DIALECTS: list[tuple[re.Pattern[str], Repair]] = [
    (re.compile(r"<\|channel\|>analysis"), _harmony),
    (re.compile(r"(?s)\A\s*\[gMASK\](?!.*tool_calls).*metadata"), _glm4),
    (re.compile("<｜Assistant｜>"), _deepseek),
    (re.compile(r"\+ tool\['function'\]\['arguments'\] \+"), _arguments_as_text),
    (re.compile(r"<\|tool_call_argument_begin\|>"), _kimi),
    (re.compile(r"message\['tools'\] \+ '<\|/tool\|>"), _phi4_mini),
    (re.compile(r"<\|ifm\|im_start\|>"), _with_reasoning),
    (re.compile("No user query found"), _qwen_query),
]


@lru_cache(maxsize=16)
def _changes_for(template: str) -> list[Repair]:
    return [change for sign, change in _DIALECTS if sign.search(template)]


def _unquoted(text: str) -> Any:
    """For a template that prints a value as JSON, which would quote JSON text a second time."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict | list):
            return value
    return text


def _set(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
