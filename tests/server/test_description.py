"""`/openapi.json` is true: of what is taken, of each answer and event, and of the key."""

import json
from typing import get_args

import pytest

from octavo_server.api.anthropic.answers import MessageEvent
from octavo_server.api.openai.responses.answers import ErrorEvent, ResponseEvent
from server.described import Description, events_in
from server.speaking import CITY, HELLO, TEXT_AND_CALLS, TOOLS, calling, saying

THINKS_AND_CALLS = saying(f"<think>Hm.</think>{TEXT_AND_CALLS}") | {"max_tokens": 300}
SCORED = {"prompt_logprobs": 2, "return_token_ids": True, "max_tokens": 3, "n": 2}
FUNCTION = {"type": "function", "name": "weather", "parameters": CITY}
BUILT_IN_CALLS = calling("shell", input="ls") + calling("tool_search", query="a")
OTHER_TOOLS = [{"type": "custom", "name": "shell"}, {"type": "tool_search", "execution": "client"}]
REQUESTS = {
    "/v1/completions": [{"prompt": "Hello", "echo": True, "logprobs": 2, **SCORED}],
    "/v1/chat/completions": [
        {"messages": HELLO, "logprobs": True, "top_logprobs": 2, **SCORED},
        {"messages": HELLO, "tools": TOOLS, **THINKS_AND_CALLS},
    ],
    "/v1/responses": [
        {"input": HELLO, "top_logprobs": 2, "max_output_tokens": 9, "reasoning": {"effort": "low"}},
        {"input": HELLO, "tools": [FUNCTION], **THINKS_AND_CALLS},
        {"input": HELLO, "tools": OTHER_TOOLS, "max_tokens": 300, **saying(BUILT_IN_CALLS)},
    ],
    "/v1/messages": [
        {"messages": HELLO, "tools": [{"name": "weather", "input_schema": CITY}]} | THINKS_AND_CALLS
    ],
}


@pytest.fixture(scope="module")
def description(server):
    return Description(server)


@pytest.mark.parametrize("path", REQUESTS)
def test_answers_and_events_fit_their_models(server, description, path):
    seen = set()
    for body in REQUESTS[path]:
        for stream in (False, True):
            options = {"stream": stream, "stream_options": {"include_usage": True}}
            status, answer = server.call(path, body | options)
            assert status == 200, answer
            assert description.misfit(path, status, answer) is None
        seen |= {event.get("type") for event in events_in(answer)}
        spoiled = "data: " + json.dumps(events_in(answer)[0] | {"unheard_of": 1})
        assert description.misfit(path, 200, spoiled)
    if union := {"/v1/responses": ResponseEvent, "/v1/messages": MessageEvent}.get(path):
        for model in get_args(get_args(union)[0]):
            kinds = set(get_args(model.model_fields["type"].annotation))
            assert kinds & seen or kinds == {"error"}, model


def test_a_stream_that_fails_fits_too(server, description):
    rules = {"guided_choice": ["aé"], "allowed_token_ids": server_tokens(server, "a")}
    for path, (body, *_) in REQUESTS.items():
        plain = {key: body[key] for key in body.keys() & {"prompt", "messages", "input"}}
        status, answer = server.call(path, plain | rules | {"stream": True})
        failures = [each for each in events_in(answer) if each.get("error")]
        assert (status, len(failures)) == (200, 1)
        assert description.misfit(path, status, answer) is None
        assert path != "/v1/responses" or ErrorEvent(**failures[0]).code == "invalid_prompt"


def server_tokens(server, text):
    return server.call("/tokenize", {"prompt": text, "add_special_tokens": False})[1]["tokens"]


def test_ranges_are_described_and_refused_fields_are_not(server, description):
    fields = description.body("/v1/chat/completions")["properties"]
    assert {"type": "number", "minimum": 0, "maximum": 2} in fields["temperature"]["anyOf"]
    assert description.resolve(fields["messages"]["items"])["required"] == ["role"]
    for name in ("use_beam_search", "logits_processors", "audio", "functions", "chat_template"):
        status, answer = server.call("/v1/chat/completions", {"messages": HELLO, name: ["x"]})
        assert (status, answer["error"]["message"]) == (400, f"{name} is not supported.")
        assert name not in fields


def test_the_key_is_asked_for_where_it_is_described(guarded_server):
    description = Description(guarded_server)
    for path, methods in description.paths.items():
        (operation,) = methods.values()
        status, answer = guarded_server.call(path, {} if "post" in methods else None, headers={})
        assert (status == 401) == ("security" in operation) and "422" not in operation["responses"]
        assert description.misfit(path, status, answer) is None


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"text": "a"}, "[0].type is required."),
        ({"type": "smell"}, "[0].type is 'smell', which is not supported."),
        ({"type": "text", "text": 5}, "[0].text must be a string."),
        ({"type": "thinking"}, "[0].thinking is required."),
        ({"type": "thinking", "thinking": "", "signature": 5}, "[0].signature must be a string."),
        (
            {"type": "tool_result", "tool_use_id": "a", "content": 5},
            "[0].content must be a string or a list.",
        ),
    ],
)
def test_an_error_inside_unions_names_its_place(server, block, message):
    body = {"messages": [{"role": "user", "content": [block]}]}
    error = server.call("/v1/messages", body)[1]["error"]
    assert error["message"] == f"messages[0].content{message}"


def test_a_tool_s_keys_reach_the_template_in_the_client_s_order(server, reference):
    tools = [{"function": {"parameters": CITY, "x": 1, "name": "weather"}, "type": "function"}]
    tokens = server.call("/tokenize", {"messages": HELLO, "tools": tools})[1]["tokens"]
    assert tokens == reference.chat_prompt(HELLO, tools=tools)
