"""Requests in the shapes that Codex CLI sends."""

import json

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from octavo_server.api.openai.responses.custom_input import CustomInput
from octavo_server.api.toolbox import MAX_TOOL_CHANGES
from server.speaking import CITY, HELLO, calling, events_of, saying, shown_to_model
from tiny_chat import CONTEXT

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
WEATHER = {"type": "function", "name": "weather", "strict": False, "parameters": CITY}
TIME = WEATHER | {"name": "time"}
TRAVEL = {"type": "namespace", "name": "travel", "description": "For trips.", "tools": [TIME]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /(.|\\n)*/'}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": CITY}
TOOLS = [WEATHER, PATCH, TRAVEL, SEARCH, {"type": "web_search", "external_web_access": False}]
EDIT = '*** Begin\n+é "🙂" \\ \t'
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "high"}


def message(role, *parts):
    content = [{"type": "input_text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"type": "message", "role": role, "content": content}


def request(items, **fields):
    return {
        "model": "tiny",
        "input": items,
        "tools": TOOLS,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"turn": "1"},
        "max_output_tokens": 300,
        **fields,
    }


@pytest.fixture
def stream(server):
    def call(items=HELLO, **fields):
        status, text = server.call("/v1/responses", request(items, stream=True, **fields))
        assert status == 200, text
        return [EVENT.validate_python(event) for event in events_of(text)]

    return call


def shown(items, **fields):
    return shown_to_model("/v1/responses", request(items, **fields))


def test_a_session_has_each_kind_of_call_and_keeps_its_prefix(stream):
    found = TRAVEL | {"name": "sky", "tools": [TIME | {"defer_loading": True}]}
    oslo = '{"city": "Oslo"}'
    turns = [
        (
            calling("travel__time", city="Oslo"),
            {"type": "function_call", "name": "time", "namespace": "travel", "arguments": oslo},
            {"type": "function_call_output", "output": [IMAGE]},
        ),
        (
            calling("apply_patch", input=EDIT),
            {"type": "custom_tool_call", "name": "apply_patch", "input": EDIT},
            {"type": "custom_tool_call_output", "output": "Done"},
        ),
        (
            calling("tool_search", city="Oslo"),
            {"type": "tool_search_call", "execution": "client", "arguments": {"city": "Oslo"}},
            {"type": "tool_search_output", "execution": "client", "tools": [found]},
        ),
        (
            calling("sky.time", city="Oslo"),
            {"type": "function_call", "name": "time", "namespace": "sky"},
            {"type": "function_call_output", "output": "noon"},
        ),
    ]
    items, num_earlier = [message("developer", "Be brief.", "Be kind."), message("user", "Hi")], 0
    for text, expected, result in turns:
        response = stream(items, **saying(text))[-1].response
        (call,) = (item.to_dict() for item in response.output)
        assert expected.items() <= call.items()
        assert response.usage.input_tokens_details.cached_tokens > num_earlier - 80
        num_earlier = response.usage.input_tokens
        items += [call, result | {"call_id": call["call_id"]}]
    assert num_earlier > 500

    conversation = shown(items)
    names = [tool["function"]["name"] for tool in conversation.tools]
    assert names == ["weather", "apply_patch", "travel__time", "tool_search"]
    calls = [m["tool_calls"][0]["function"] for m in conversation.messages if "tool_calls" in m]
    assert [call["name"] for call in calls] == [names[2], names[1], names[3], "sky__time"]
    assert calls[1]["arguments"] == {"input": EDIT}
    results = [m["content"] for m in conversation.messages if m["role"] == "tool"]
    assert [part["fallback"] for part in results[0]] == [
        "[image left out: this model reads only text]"
    ]
    assert '"sky__time"' in results[2]
    assert json.dumps(CITY, ensure_ascii=False) in results[2]


def test_a_custom_call_streams_its_input_and_is_the_same_whole(stream, server):
    says = saying(calling("apply_patch", input=EDIT))
    _, _, added, *deltas, done, item_done, _ = stream(**says)
    assert (added.item.type, added.item.input) == ("custom_tool_call", "")
    assert {event.type for event in deltas} == {"response.custom_tool_call_input.delta"}
    assert len(deltas) > 3
    assert "".join(event.delta for event in deltas) == done.input == item_done.item.input == EDIT
    whole = Response.model_validate(server.call("/v1/responses", request(HELLO, **says))[1])
    assert whole.output[0].input == EDIT


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(), st.booleans(), st.integers(1, 9), st.sampled_from(["input", "patch"]))
def test_the_pieces_of_a_custom_input_add_up(text, is_ascii, size, key):
    arguments, reader = json.dumps({key: text}, ensure_ascii=is_ascii), CustomInput()
    pieces = [reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    assert "".join(pieces) + reader.finish() == reader.text == text


@pytest.mark.parametrize(
    ("arguments", "text"), [('{"input": "cut sh', "cut sh"), ("plain", "plain"), ("{}", "{}")]
)
def test_a_broken_custom_input_reaches_the_tool(arguments, text):
    reader = CustomInput()
    assert reader.feed(arguments) + reader.finish() == text


def test_the_model_sees_grammars_and_what_a_namespace_is_for():
    _, patch, time, _ = (tool["function"] for tool in shown(HELLO).tools)
    assert GRAMMAR["definition"] in patch["parameters"]["properties"]["input"]["description"]
    assert "For trips." in time["description"]


@pytest.mark.parametrize("regex", ["[ab]{3}", "^[ab]{3}$"])
def test_a_forced_custom_call_fits_its_regex(stream, regex):
    code = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": regex}}
    choice = {"type": "custom", "name": "apply_patch"}
    (call,) = stream(tools=[WEATHER, code], tool_choice=choice)[-1].response.output
    assert (len(call.input), call.input.strip("ab")) == (3, "")


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "time"},
        {"type": "allowed_tools", "mode": "required", "tools": [{**TRAVEL, "tools": None}]},
    ],
    ids=["named", "allowed"],
)
def test_a_choice_reaches_into_a_namespace(stream, choice):
    (call,) = stream(tool_choice=choice, parallel_tool_calls=False)[-1].response.output
    assert (call.namespace, call.name) == ("travel", "time")


def test_tools_that_are_not_allowed_are_hidden_unless_a_call_is_forced():
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [WEATHER]}
    assert shown(HELLO, tool_choice=choice) == shown(HELLO, tools=[WEATHER])
    assert shown(HELLO, tool_choice=choice | {"mode": "required"}) == shown(HELLO)


def test_tools_may_come_as_the_first_item(stream):
    default = {"type": "namespace", "name": "functions", "description": "", "tools": [PATCH]}
    items = [{"type": "additional_tools", "role": "developer", "tools": [default]}, *HELLO]
    assert shown(items, tools=None) == shown(HELLO, tools=[PATCH])
    says = saying(calling("apply_patch", input="x"))
    (call,) = stream(items, tools=None, **says)[-1].response.output
    assert (call.namespace, call.name, call.input) == ("functions", "apply_patch", "x")


def test_a_deferred_tool_is_hidden_only_if_the_client_can_load_it():
    deferred = TIME | {"defer_loading": True}
    assert len(shown(HELLO, tools=[deferred, SEARCH]).tools) == 1
    (tool,) = shown(HELLO, tools=[deferred, {"type": "tool_search"}]).tools
    assert tool["function"]["name"] == "time"


def test_an_update_changes_what_may_be_called_and_not_the_first_tools(stream):
    update = {
        "type": "configuration_update",
        "reasoning": {"effort": "none"},
        "tools": {"replace": [{"definition": TIME}]},
    }
    items = [*HELLO, message("assistant", "Hi"), update, *HELLO]
    fields = {"tool_choice": "required", "parallel_tool_calls": False}
    (call,) = stream(items, reasoning={"effort": "high"}, **fields)[-1].response.output
    assert (call.name, call.namespace) == ("time", None)
    assert shown(items).tools == shown(HELLO).tools


def test_references_cannot_multiply_the_work(server):
    many = TRAVEL | {"tools": [{"type": "function", "name": f"f{i}"} for i in range(1000)]}
    update = {"add": [{"reference": TRAVEL}] * (MAX_TOOL_CHANGES // 1000 + 1)}
    items = [{"type": "configuration_update", "tools": update}]
    status, answer = server.call("/v1/responses", request(items, tools=[many]))
    assert (status, answer["error"]["param"]) == (400, "tools")


def test_two_tools_cannot_share_the_name_that_the_model_sees(server):
    body = request(HELLO, tools=[TRAVEL, TIME | {"name": "travel__time"}])
    assert server.call("/v1/responses", body)[1]["error"]["param"] == "tools[1].name"


def test_a_subagent_gets_its_task():
    task = {"type": "encrypted_content", "encrypted_content": "Count the files."}
    item = message("user", "Payload:\n", task) | {"type": "agent_message", "role": None}
    assert shown([item]).messages == [{"role": "user", "content": "Payload:\nCount the files."}]


@pytest.mark.parametrize("arguments", ['{"text":"a rather lo', "null", "[]", ""])
def test_a_call_that_was_cut_short_can_be_sent_back(stream, arguments):
    call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": arguments}
    result = {"type": "function_call_output", "call_id": "1", "output": "failed to parse"}
    assert stream([*HELLO, call, result], **saying("Oh"))[-1].response.output_text == "Oh"


def test_a_call_that_the_model_breaks_off_does_not_end_the_turn(stream):
    broken = calling("weather", city="Oslo").partition("slo")[0]
    response = stream(**saying(broken))[-1].response
    assert (response.status, response.output[0].status) == ("completed", "incomplete")


def test_an_image_is_refused_once_and_the_session_goes_on(server, stream):
    items = [message("user", "Look", IMAGE)]
    status, answer = server.call("/v1/responses", request(items))
    assert (status, answer["error"]["param"]) == (400, "input[0].content[1]")
    assert stream([*items, *HELLO], **saying("Hi"))[-1].response.output_text == "Hi"


def test_an_overflow_has_the_code_that_codex_knows(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(model="tiny", input="word " * CONTEXT, stream=True)
    assert refusal.value.code == "context_length_exceeded"
