"""`/v1/responses` through the official client."""

import itertools
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from server.speaking import (
    AFTER_CALLS,
    CALLS,
    HELLO,
    TEXT_AND_CALLS,
    TOOLS,
    Trip,
    events_of,
    saying,
)
from tiny_chat import CONTEXT

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(params=["whole", "streamed"])
def respond(request, client):
    """Checks every answer against the client's types, which the client itself does not."""

    def call(input=HELLO, extra=None, **fields):
        fields = {"model": "tiny", "input": input, "max_output_tokens": 300, **fields}
        if request.param == "whole":
            answer = client.responses.create(**fields, extra_body=extra)
        else:
            with client.responses.stream(**fields, extra_body=extra) as stream:
                answer = list(stream)[-1].response
        return Response.model_validate(answer.to_dict(warnings=False))

    return call


def test_an_answer_is_that_of_transformers(respond, reference):
    prompt = reference.chat_prompt([{"role": "system", "content": "Be brief."}, *HELLO])
    extra = {"ignore_eos": True}
    answer = respond("Hello there", extra, instructions="Be brief.", max_output_tokens=20)
    assert answer.output_text == reference.text(reference.greedy(prompt, 20))
    assert (answer.status, answer.output[0].status) == ("incomplete", "incomplete")
    assert answer.incomplete_details.reason == "max_output_tokens"
    assert (answer.usage.input_tokens, answer.usage.output_tokens) == (len(prompt), 20)


def test_a_tool_round_trip(respond, reference):
    first = respond(extra=saying(TEXT_AND_CALLS), tools=FUNCTIONS)
    message, *calls = first.output
    assert (first.status, message.content[0].text) == ("completed", "Let me look.")
    assert [{"name": c.name, "arguments": json.loads(c.arguments)} for c in calls] == CALLS

    outputs = ["rain", [{"type": "input_text", "text": "Error: no data"}]]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(calls, outputs, strict=True)
    ]
    earlier = [item.model_dump() for item in first.output]  # with its nulls
    items = [{"role": "developer", "content": "Be brief."}, *HELLO, *earlier, *results]
    second = respond(items, {"ignore_eos": True}, tools=FUNCTIONS, max_output_tokens=8)
    prompt = reference.chat_prompt(AFTER_CALLS, tools=TOOLS)
    assert second.usage.input_tokens == len(prompt)
    assert second.output_text == reference.text(reference.greedy(prompt, 8))


def test_a_named_tool_is_called_and_may_be_cut_short(respond):
    fields = {"tools": FUNCTIONS, "tool_choice": {"type": "function", "name": "time"}}
    whole = respond(**fields)
    assert [(call.name, call.status) for call in whole.output] == [("time", "completed")]
    cut = respond(**fields, max_output_tokens=whole.usage.output_tokens - 3)
    assert (cut.status, cut.output[0].status) == ("incomplete", "incomplete")


def test_parse_and_the_stream_helper_return_the_callers_class(client):
    fields = {"model": "tiny", "input": "Hello", "text_format": Trip, "max_output_tokens": 300}
    parsed = client.responses.parse(**fields).output_parsed
    assert isinstance(parsed, Trip)
    with client.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed == parsed


def test_reasoning_is_an_item_that_can_be_sent_back(respond):
    answer = respond(
        extra=saying("Yes") | {"thinking_token_budget": 12}, reasoning={"effort": "low"}
    )
    assert [item.type for item in answer.output] == ["reasoning", "message"]
    assert answer.output_text == "Yes"
    assert 0 < answer.usage.output_tokens_details.reasoning_tokens <= 13
    items = [*HELLO, *(item.model_dump() for item in answer.output), *HELLO]
    assert respond(items, saying("No")).output_text == "No"


def test_logprobs_cover_the_text(respond):
    answer = respond(extra=saying("é🙂!"), include=["message.output_text.logprobs"], top_logprobs=2)
    entries = answer.output[0].content[0].logprobs
    assert b"".join(bytes(entry.bytes) for entry in entries) == "é🙂!".encode()
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_automatic_truncation_shortens_the_answer(respond):
    answer = respond(extra=saying("Yes"), max_output_tokens=CONTEXT, truncation="auto")
    assert answer.output_text == "Yes"


def test_the_events_come_in_order_and_add_up(server):
    body = {"input": "Hello", "tools": FUNCTIONS, "stream": True, "max_output_tokens": 300}
    body |= {"reasoning": {"effort": "low"}, "thinking_token_budget": 8, **saying(TEXT_AND_CALLS)}
    raw = events_of(server.call("/v1/responses", body)[1])
    events = [EVENT.validate_python(event) for event in raw]
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def item(name, has_part):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [
        kind.removeprefix("response.") for kind, _ in itertools.groupby(e.type for e in events)
    ] == [
        "created",
        "in_progress",
        *item("reasoning_text", True),
        *item("output_text", True),
        *item("function_call_arguments", False) * 2,
        "completed",
    ]
    for index, final in enumerate(events[-1].response.output):
        deltas = [e for e in events if e.type.endswith(".delta") and e.output_index == index]
        text = final.arguments if final.type == "function_call" else final.content[0].text
        assert "".join(event.delta for event in deltas) == text
        assert {event.item_id for event in deltas} == {final.id}


def test_a_failure_ends_the_stream_and_the_client_raises(server, client):
    body = {"input": "Hello", "stream": True}
    dead_end = saying("a!") | {"bad_words": ["!"]}
    *_, error, failed = events_of(server.call("/v1/responses", body | dead_end)[1])
    assert EVENT.validate_python(error).type == "error"
    assert EVENT.validate_python(failed).response.status == "failed"
    with pytest.raises(openai.APIError, match=error["message"]):
        list(client.responses.create(**body, extra_body=dead_end))
