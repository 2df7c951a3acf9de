"""A client's mistake gets a 4xx that names the field, and harms nobody else."""

import openai
import pytest

from octavo_server.api.body_limits import MAX_BODY_DEPTH
from server.described import Description
from tiny_chat import CONTEXT

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
GOOD = {
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 2},
    CHAT: {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2},
    RESPONSES: {"input": "Hello", "max_output_tokens": 2},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [5]},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"type": "function", "function": {"name": "weather"}}
BAD_CALL = {"function": {"arguments": "{}"}}
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "colour"}}}


@pytest.mark.parametrize(
    ("path", "change", "param"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt"),
        (COMPLETIONS, {"prompt": [[1], [512]]}, "prompt"),
        (COMPLETIONS, {"prompt": "word " * 2_000_000}, "prompt"),
        (COMPLETIONS, {"max_tokens": CONTEXT}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": "many"}, "max_tokens"),
        (COMPLETIONS, {"temperature": -1}, "temperature"),
        (COMPLETIONS, {"priority": 2**63}, "priority"),
        (COMPLETIONS, {"logit_bias": {"cat": 1}}, "logit_bias"),
        (COMPLETIONS, {"stream_options": {"include_usage": []}}, "stream_options.include_usage"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (COMPLETIONS, {"guided_regex": "("}, "guided_regex"),
        (COMPLETIONS, {"guided_regex": "a\\"}, "guided_regex"),
        (COMPLETIONS, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
        (
            COMPLETIONS,
            {"structured_outputs": {"structural_tag": '{"\\ud800": 1}'}},
            "structured_outputs",
        ),
        (
            COMPLETIONS,
            {"structured_outputs": {"json_object": True, "whitespace_pattern": "\n"}},
            "structured_outputs.whitespace_pattern",
        ),
        (CHAT, {"function_call": {"name": "weather"}}, "function_call"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "Hello"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "wizard", "content": "Hello"}]}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "tool_calls": [BAD_CALL]}]},
            "messages[0].tool_calls[0]",
        ),
        (CHAT, {"max_completion_tokens": CONTEXT}, "max_completion_tokens"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities[1]"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        (CHAT, {"response_format": BAD_SCHEMA}, "response_format"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0]"),
        (CHAT, {"tool_choice": "required"}, "tools"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"function": {"name": "x"}}}, "tool_choice"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"input": [{"content": "Hello"}]}, "input[0].role"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0].type"),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
        ),
        (RESPONSES, {"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "tools[0].type"),
        (RESPONSES, {"max_output_tokens": CONTEXT}, "max_output_tokens"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        (RESPONSES, {"text": {"format": BAD_SCHEMA | BAD_SCHEMA["json_schema"]}}, "text.format"),
        ("/tokenize", {"prompt": None}, "prompt"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_400_names_the_field_before_any_event(server, path, change, param):
    status, body = server.call(path, GOOD[path] | change | {"stream": True})
    error = body["error"]
    code = "context_length_exceeded" if "context length" in error["message"] else 400
    assert (status, error["code"], error["type"]) == (400, code, "invalid_request_error")
    assert error["param"] == param
    assert param in error["message"]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"{",
        b"[]",
        b"{}",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "guided_json": {"a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}}",
    ],
    ids=lambda content: repr(content[:40]),
)
def test_a_malformed_body_is_a_400(server, content):
    status, body = server.call(COMPLETIONS, content)
    assert (status, body["error"]["code"]) == (400, 400)


@pytest.mark.parametrize(("depth", "status"), [(MAX_BODY_DEPTH, 200), (MAX_BODY_DEPTH + 1, 400)])
def test_nesting_is_limited_and_brackets_in_text_do_not_count(server, depth, status):
    schema = {"description": '\\"[{' * 300 + "\\"}
    for _ in range(depth - 4):
        schema = {"items": schema}
    body = GOOD[RESPONSES] | {"text": {"format": {"type": "text", "schema": schema}}}
    assert server.call(RESPONSES, body)[0] == status


def test_null_means_absent(server):
    description = Description(server)
    for path, good in (GOOD | {"/v1/messages": GOOD[CHAT]}).items():
        schema = description.body(path)
        nulls = dict.fromkeys(schema["properties"]) | {"structured_outputs": {"json": None}}
        assert server.call(path, nulls | good)[0] == 200


def test_a_huge_body_is_refused_before_it_is_sent(server):
    assert server.call(COMPLETIONS, b"", {"content-length": str(2**30)})[0] == 413


def test_rules_that_allow_nothing_are_a_400_even_in_a_stream(server):
    rules = {"guided_choice": ["a"], "allowed_token_ids": [300], "stream": True}
    assert server.call(COMPLETIONS, GOOD[COMPLETIONS] | rules)[0] == 400


def test_unknown_models_and_routes(server, client):
    with pytest.raises(openai.NotFoundError, match="tiny"):
        client.completions.create(model="other", prompt="Hello")
    assert server.call("/v1/nothing")[1]["error"]["code"] == 404
    assert server.call(COMPLETIONS)[1]["error"]["code"] == 405
