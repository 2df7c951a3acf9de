"""`/v1/messages` through Anthropic's client."""

import itertools

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from server.serving import wait_for
from server.speaking import (
    AFTER_CALLS,
    CALLS,
    CITY,
    HELLO,
    TEXT_AND_CALLS,
    TOOLS,
    Trip,
    events_of,
    saying,
)
from tiny_chat import CONTEXT

CUSTOM_TOOLS = [{"name": tool["function"]["name"], "input_schema": CITY} for tool in TOOLS]
THINKING = {"type": "enabled", "budget_tokens": 12}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CALL = {"type": "tool_use", "id": "1", "name": "time", "input": {}}


def messages_of(server, key="none"):
    url = server.url.removesuffix("/v1")
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0).messages


@pytest.fixture(scope="module")
def api(server):
    return messages_of(server)


@pytest.fixture(params=["whole", "streamed"])
def ask(request, api):
    """Checks every answer against the client's types, which the client itself does not."""

    def call(messages=HELLO, extra=None, **fields):
        fields = {"model": "tiny", "messages": messages, "max_tokens": 300, **fields}
        if request.param == "whole":
            answer = api.create(**fields, extra_body=extra)
        else:
            with api.stream(**fields, extra_body=extra) as stream:
                answer = stream.get_final_message()
        return Message.model_validate(answer.to_dict(warnings=False))

    return call


def num_prompt_tokens(answer):
    return answer.usage.input_tokens + answer.usage.cache_read_input_tokens


def test_an_answer_is_that_of_transformers(ask, reference):
    system = "Be brief. " * 20
    prompt = reference.chat_prompt([{"role": "system", "content": system}, *HELLO])
    blocks = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
    for form in (system, blocks):
        answer = ask(extra={"ignore_eos": True}, system=form, max_tokens=20)
        assert answer.content[0].text == reference.text(reference.greedy(prompt, 20))
        assert (answer.stop_reason, answer.usage.output_tokens) == ("max_tokens", 20)
        assert num_prompt_tokens(answer) == len(prompt)
    assert answer.usage.cache_read_input_tokens >= 64


def test_stop_sequences_and_a_generous_limit(ask):
    answer = ask(extra=saying("one, two"), stop_sequences=["x", ", t"], max_tokens=2 * CONTEXT)
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", ", t")
    assert answer.content[0].text == "one"
    answer = ask(extra=saying("one, two"), stop_sequences=["x"])
    assert (answer.stop_reason, answer.stop_sequence) == ("end_turn", None)


def test_a_last_turn_of_the_assistant_is_continued(ask, reference):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    prompt = reference.chat_prompt(
        messages, continue_final_message=True, add_generation_prompt=False
    )
    answer = ask(messages, saying(" met"))
    assert (answer.content[0].text, num_prompt_tokens(answer)) == (" met", len(prompt))
    empty = ask([*HELLO, {"role": "assistant", "content": ""}], max_tokens=1)
    assert num_prompt_tokens(empty) == len(reference.chat_prompt(HELLO))


def test_a_tool_round_trip(ask, api, reference):
    first = ask(extra=saying(TEXT_AND_CALLS), tools=CUSTOM_TOOLS)
    text, *calls = first.content
    assert (text.text, first.stop_reason) == ("Let me look.", "tool_use")
    assert [{"name": call.name, "arguments": call.input} for call in calls] == CALLS

    outcomes = [
        {"content": [{"type": "text", "text": "rain"}]},
        {"content": "no data", "is_error": True},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, **outcome}
        for call, outcome in zip(calls, outcomes, strict=True)
    ]
    earlier = {"role": "assistant", "content": [block.model_dump() for block in first.content]}
    messages = [*HELLO, earlier, {"role": "user", "content": results}]
    fields = {"system": "Be brief.", "tools": CUSTOM_TOOLS}
    second = ask(messages, {"ignore_eos": True}, max_tokens=8, **fields)
    prompt = reference.chat_prompt(AFTER_CALLS, tools=TOOLS)
    assert second.content[0].text == reference.text(reference.greedy(prompt, 8))
    assert api.count_tokens(model="tiny", messages=messages, **fields).input_tokens == len(prompt)


def test_tool_choice(ask):
    (call,) = ask(tools=CUSTOM_TOOLS, tool_choice={"type": "tool", "name": "time"}).content
    assert (call.name, call.input["city"] in ("Oslo", "Zürich")) == ("time", True)
    any_one = {"type": "any", "disable_parallel_tool_use": True}
    assert [block.type for block in ask(tools=CUSTOM_TOOLS, tool_choice=any_one).content] == [
        "tool_use"
    ]
    assert ask(tools=CUSTOM_TOOLS, tool_choice=any_one, max_tokens=45).stop_reason == "max_tokens"
    answer = ask(extra=saying(TEXT_AND_CALLS), tools=CUSTOM_TOOLS, tool_choice={"type": "none"})
    assert [block.text for block in answer.content] == [TEXT_AND_CALLS]


def test_thinking_is_a_block_that_can_be_omitted_or_sent_back(ask):
    thought, text = ask(extra=saying("Yes"), thinking=THINKING).content
    assert (bool(thought.thinking), bool(thought.signature), text.text) == (True, True, "Yes")
    earlier = {"role": "assistant", "content": [thought.model_dump(), text.model_dump()]}
    answer = ask(
        [*HELLO, earlier, *HELLO], saying("No"), thinking=THINKING | {"display": "omitted"}
    )
    assert (answer.content[0].thinking, answer.content[1].text) == ("", "No")


def test_parse_returns_the_callers_class(api):
    answer = api.parse(model="tiny", messages=HELLO, max_tokens=300, output_format=Trip)
    assert isinstance(answer.parsed_output, Trip)


def test_the_events_come_in_order(server):
    body = {"messages": HELLO, "tools": CUSTOM_TOOLS, "thinking": THINKING, "max_tokens": 300}
    raw = events_of(
        server.call("/v1/messages?beta=true", body | saying(TEXT_AND_CALLS) | {"stream": True})[1]
    )
    events = map(pydantic.TypeAdapter(RawMessageStreamEvent).validate_python, raw)
    steps = (
        (e.delta.type if e.type == "content_block_delta" else e.type, getattr(e, "index", None))
        for e in events
    )
    deltas = [["thinking_delta", "signature_delta"], ["text_delta"], *[["input_json_delta"]] * 2]
    blocks = [
        (kind, index)
        for index, kinds in enumerate(deltas)
        for kind in ("content_block_start", *kinds, "content_block_stop")
    ]
    expected = [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert [step for step, _ in itertools.groupby(steps)] == expected


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": [CALL]}]}, "messages[0].content[0]"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": CUSTOM_TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"thinking": THINKING | {"budget_tokens": -1}}, "thinking.budget_tokens"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "output_config.format",
        ),
        ({"container": "box"}, "container"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_400_names_the_field(ask, change, param):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(**change)
    error = ErrorResponse.model_validate(refusal.value.body).error
    field = error.message.removeprefix("Could not process image at ").split()[0].rstrip(":")
    assert (error.type, field) == ("invalid_request_error", param)


def test_a_failure_ends_the_stream_and_the_client_raises(api):
    dead_end = saying("a!") | {"bad_words": ["!"]}
    stream = api.create(
        model="tiny", messages=HELLO, max_tokens=9, stream=True, extra_body=dead_end
    )
    with pytest.raises(anthropic.APIStatusError, match="invalid_request_error"):
        list(stream)


def test_the_guards_answer_in_this_protocols_shape(guarded_server):
    def refusal(key, model=""):
        with pytest.raises(anthropic.APIStatusError) as raised:
            messages_of(guarded_server, key).create(model=model, messages=HELLO, max_tokens=1)
        return raised.value.status_code, ErrorResponse.model_validate(raised.value.body).error.type

    assert refusal("wrong") == (401, "authentication_error")
    assert refusal("secret", "other") == (404, "not_found_error")
    filling = {"prompt": [5], "n": 8, "max_tokens": 599, "ignore_eos": True, "stream": True}
    engine = guarded_server.engine
    engine.suspend()
    try:
        connection = guarded_server.send("/v1/completions", filling)
        response = connection.getresponse()
        assert refusal("secret") == (503, "overloaded_error")
    finally:
        engine.resume()
    response.close()
    connection.close()
    wait_for(lambda: guarded_server.call("/v1/completions", {"prompt": [5], "n": 8})[0] == 200)
