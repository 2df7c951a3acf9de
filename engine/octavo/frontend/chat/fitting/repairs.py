"""Ways to say the same conversation in a shape that more templates take. None drops any text."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

from octavo.frontend.chat.fitting import wording
from octavo.frontend.chat.fitting.template_inputs import (
    INSTRUCTING_ROLES,
    Message,
    TemplateInputs,
    first_turn,
    joined,
    rounds,
    split_instructions,
)

Repair = Callable[[TemplateInputs], TemplateInputs]

_MISTRAL_ID = re.compile(r"[a-zA-Z0-9]{9}")


def documents_as_text(inputs: TemplateInputs) -> TemplateInputs:
    if not inputs.documents:
        return inputs
    return replace(_instruct(inputs, wording.describe_documents(inputs.documents)), documents=[])


def tools_as_text(inputs: TemplateInputs) -> TemplateInputs:
    """Tools that may not be called are not described: the model's calls would show as content."""
    if inputs.tools and inputs.may_call:
        inputs = _instruct(inputs, wording.describe_tools(inputs.tools, inputs.write_calls))
    return replace(inputs, tools=[])


def calls_as_text(inputs: TemplateInputs) -> TemplateInputs:
    """Calls become the assistant's text, and results the user's."""
    messages = []
    for message, answers, others in rounds(inputs.messages):
        if calls := [call["function"] for call in message.get("tool_calls", [])]:
            written = inputs.write_calls([(call["name"], call["arguments"]) for call in calls])
            message = _without_calls(message) | {"content": joined([message["content"], written])}
        messages.append(_results_as_turn([message]) if message["role"] == "tool" else message)
        named = [a | {"name": c["name"]} for c, a in zip(calls, answers, strict=True) if a]
        if results := named + others:
            messages.append(_results_as_turn(results))
    return replace(inputs, messages=messages)


def system_as_user(inputs: TemplateInputs) -> TemplateInputs:
    """The instructions open the first user turn."""
    if all(message["role"] not in INSTRUCTING_ROLES for message in inputs.messages):
        return inputs
    messages = one_system_message(inputs).messages
    if messages[0]["role"] == "system":
        opening = [messages[0] | {"role": "user"}, *messages[1:2]]
        messages = [*_merged(opening, "user"), *messages[2:]]
    return replace(inputs, messages=messages)


def schemas_as_text(inputs: TemplateInputs) -> TemplateInputs:
    """For templates that translate schemas, and raise on keywords that they did not expect."""

    def simplify(function: dict[str, Any]) -> dict[str, Any]:
        schema = function.get("parameters")
        fields = schema if isinstance(schema, dict) else {}
        properties, required = fields.get("properties"), fields.get("required")
        properties = properties if isinstance(properties, dict) else {}
        text = wording.describe_schema(schema) if schema else ""
        return function | {
            "description": joined([str(function.get("description") or ""), text]),
            "parameters": {
                "type": "object",
                "properties": {name: _plain_schema(each) for name, each in properties.items()},
                "required": required if isinstance(required, list) else [],
            },
        }

    return _with_functions(inputs, simplify)


def one_system_message(inputs: TemplateInputs) -> TemplateInputs:
    """The opening instructions are merged at the front, and later ones become user turns."""
    instructions, rest = split_instructions(inputs.messages)
    messages = _merged([m | {"role": "system"} for m in instructions], "system")
    messages += [m | {"role": "user"} if m["role"] in INSTRUCTING_ROLES else m for m in rest]
    return replace(inputs, messages=messages)


def one_result_per_call(inputs: TemplateInputs) -> TemplateInputs:
    """A call without a result gets one that says so. A result without a call is a user turn."""
    messages = []
    for message, answers, others in rounds(_merged(inputs.messages, "assistant")):
        messages.append(_results_as_turn([message]) if message["role"] == "tool" else message)
        for call, answer in zip(message.get("tool_calls", []), answers, strict=True):
            result = answer or {"role": "tool", "content": wording.NO_RESULT}
            link = {"tool_call_id": call["id"]} if "id" in call else {}
            messages.append(result | link | {"name": call["function"]["name"]})
        if others:
            messages.append(_results_as_turn(others))
    return replace(inputs, messages=messages)


def no_empty_answers(inputs: TemplateInputs) -> TemplateInputs:
    """An answer is empty if it was cut short while the model thought."""
    end = len(inputs.messages) - inputs.continues
    kept = [m for m in inputs.messages[:end] if not _is_answer(m) or m["content"].strip()]
    return replace(inputs, messages=kept + inputs.messages[end:])


def merged_turns(inputs: TemplateInputs) -> TemplateInputs:
    return replace(inputs, messages=_merged(_merged(inputs.messages, "user"), "assistant"))


def text_apart_from_calls(inputs: TemplateInputs) -> TemplateInputs:
    """For templates that show nothing but the calls of a turn that has some."""
    messages = []
    for message in inputs.messages:
        if "tool_calls" in message and message["content"].strip():
            messages.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        messages.append(message)
    return replace(inputs, messages=messages)


def one_call_per_turn(inputs: TemplateInputs) -> TemplateInputs:
    """Each call is followed by its own result."""
    messages = []
    for message, answers, others in rounds(inputs.messages):
        if "tool_calls" not in message:
            messages.append(message)
        for call, answer in zip(message.get("tool_calls", []), answers, strict=True):
            messages += [message | {"tool_calls": [call]}, *([answer] if answer else [])]
            message = {"role": "assistant", "content": ""}
        messages += others
    return replace(inputs, messages=messages)


def alternating_turns(inputs: TemplateInputs) -> TemplateInputs:
    """A user opens the conversation, and the assistant speaks between results and a user."""
    messages = list(inputs.messages)
    first = first_turn(messages)
    if first == len(messages) or messages[first]["role"] != "user":
        messages.insert(first, {"role": "user", "content": ""})
    filled = messages[:1]
    for message in messages[1:]:
        previous = filled[-1]
        if message["role"] == "user" and previous["role"] == "tool":
            filled.append({"role": "assistant", "content": wording.ASSISTANT_FILLER})
        elif "tool_calls" in message and _is_answer(previous):
            # Mistral's templates repeat the tools before each turn that equals the last user turn,
            # so the fillers must differ from each other.
            filled.append({"role": "user", "content": wording.USER_FILLER, "place": len(filled)})
        filled.append(message)
    return replace(inputs, messages=filled)


def nine_character_ids(inputs: TemplateInputs) -> TemplateInputs:
    """Mistral's templates take no others. An id is hashed, so it is the same on every turn."""

    def shorten(call_id: str) -> str:
        if _MISTRAL_ID.fullmatch(call_id):
            return call_id
        return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    messages: list[Message] = []
    for message, answers, others in rounds(inputs.messages):
        if message["role"] == "tool":
            others = [message]
        elif calls := message.get("tool_calls"):
            ids = [shorten(c.get("id") or f"{len(messages)}.{i}") for i, c in enumerate(calls)]
            calls = [call | {"id": id_} for call, id_ in zip(calls, ids, strict=True)]
            messages.append(message | {"tool_calls": calls})
            messages += [a | {"tool_call_id": i} for a, i in zip(answers, ids, strict=True) if a]
        else:
            messages.append(message)
        messages += [m | {"tool_call_id": shorten(m.get("tool_call_id", ""))} for m in others]
    return replace(inputs, messages=messages)


def complete_tools(inputs: TemplateInputs) -> TemplateInputs:
    """The API lets a tool go without a description or parameters."""

    def complete(function: dict[str, Any]) -> dict[str, Any]:
        schema = function.get("parameters") or {}
        if isinstance(schema, dict):
            schema = {"type": "object", "properties": {}} | schema
        return function | {"description": function.get("description") or "", "parameters": schema}

    return _with_functions(inputs, complete)


# They are made in this order, which runs from the one that takes a model furthest from what it
# was trained on to the mildest.
REPAIRS: tuple[Repair, ...] = (
    documents_as_text,
    tools_as_text,
    calls_as_text,
    system_as_user,
    schemas_as_text,
    one_system_message,
    one_result_per_call,
    no_empty_answers,
    merged_turns,
    text_apart_from_calls,
    one_call_per_turn,
    alternating_turns,
    nine_character_ids,
    complete_tools,
)


def _instruct(inputs: TemplateInputs, text: str) -> TemplateInputs:
    """Adds `text` to the first message if that holds instructions, and otherwise before it."""
    first, *rest = inputs.messages
    if first["role"] not in INSTRUCTING_ROLES:
        first, rest = {"role": "system", "content": ""}, inputs.messages
    return replace(inputs, messages=[first | {"content": joined([first["content"], text])}, *rest])


def _merged(messages: list[Message], role: str) -> list[Message]:
    """Each run of messages in `role` becomes one message."""
    merged: list[Message] = []
    for each_role, group in groupby(messages, itemgetter("role")):
        run = list(group)
        if each_role != role or len(run) == 1:
            merged += run
            continue
        turn = run[0] | {"content": joined(m["content"] for m in run)}
        if reasoning := joined(m.get("reasoning", "") for m in run):
            turn["reasoning"] = turn["reasoning_content"] = reasoning
        if calls := [call for m in run for call in m.get("tool_calls", [])]:
            turn["tool_calls"] = calls
        merged.append(turn)
    return merged


def _results_as_turn(results: list[Message]) -> Message:
    text = wording.describe_results((m.get("name"), m["content"]) for m in results)
    return {"role": "user", "content": text}


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _with_functions(
    inputs: TemplateInputs, change: Callable[[dict[str, Any]], dict[str, Any]]
) -> TemplateInputs:
    tools = [
        tool | {"function": change(tool["function"])}
        if isinstance(tool.get("function"), dict)
        else tool
        for tool in inputs.tools
    ]
    return replace(inputs, tools=tools)


def _plain_schema(schema: Any) -> dict[str, Any]:
    kind = schema.get("type") if isinstance(schema, dict) else None
    return {"type": kind if isinstance(kind, str) else "any", "description": ""}
