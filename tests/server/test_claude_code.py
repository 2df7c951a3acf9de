"""Requests in the shapes that Claude Code sends."""

import itertools
import json
import re

import pytest

from server.speaking import CITY, HELLO, calling, events_of, saying, shown_to_model
from tiny_chat import CONTEXT

SEARCH = {"name": "ToolSearch", "description": "Loads tools.", "input_schema": CITY}
PLACEHOLDER = {"name": "Placeholder", "input_schema": {"type": "object"}, "defer_loading": True}
WEATHER = {"name": "weather", "input_schema": CITY, "defer_loading": True}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {**IMAGE["source"], "media_type": "application/pdf"}}
REFERENCE = {"type": "tool_reference", "tool_name": "weather"}
CALL = {
    "role": "assistant",
    "content": [{"type": "tool_use", "id": "1", "name": "ToolSearch", "input": {}}],
}
_STAMPS = itertools.count()


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def result(*content, call_id="1"):
    block = {"type": "tool_result", "tool_use_id": call_id, "content": list(content)}
    return {"role": "user", "content": [block]}


def request(messages, **fields):
    header = f"x-anthropic-billing-header: cc_version=2.1; cch={next(_STAMPS)};"
    return {
        "model": "tiny",
        "messages": messages,
        "system": [text(header), text("You are an agent. " * 30)],
        "tools": [SEARCH, PLACEHOLDER],
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "someone"},
        "thinking_token_budget": 8,
        **fields,
    }


@pytest.fixture
def post(server):
    return lambda messages, **fields: server.call(
        "/v1/messages?beta=true", request(messages, **fields)
    )


def shown(messages, **fields):
    return shown_to_model("/v1/messages", request(messages, **fields))


def test_a_session_loads_a_tool_and_keeps_its_prefix(post):
    messages = [*HELLO, {"role": "system", "content": [text("# Environment")]}]
    turns = [
        ("ToolSearch", [SEARCH, PLACEHOLDER], [REFERENCE]),
        ("weather", [WEATHER, SEARCH, PLACEHOLDER], [IMAGE, PDF]),
        ("weather", [WEATHER, SEARCH, PLACEHOLDER], [text("rain")]),
    ]
    num_earlier = 0
    for name, tools, content in turns:
        status, answer = post(messages, tools=tools, **saying(calling(name, city="Oslo")))
        assert status == 200, answer
        call, usage = answer["content"][-1], answer["usage"]
        assert (call["name"], call["input"]) == (name, {"city": "Oslo"})
        assert usage["cache_read_input_tokens"] > num_earlier - 80
        num_earlier = usage["input_tokens"] + usage["cache_read_input_tokens"]
        messages += [{"role": "assistant", "content": answer["content"]}]
        messages += [result(*content, call_id=call["id"])]
    assert num_earlier > 500

    conversation = shown(messages, tools=tools)
    assert [tool["function"]["name"] for tool in conversation.tools] == ["ToolSearch"]
    loaded, media, _ = (m["content"] for m in conversation.messages if m["role"] == "tool")
    assert json.dumps(CITY, ensure_ascii=False) in loaded
    assert re.findall(r"\[(\w+) left out", str(media)) == ["image", "PDF"]


def test_the_billing_header_is_dropped_in_each_form(server):
    header, plain = "x-anthropic-billing-header: cch=1;", {"role": "system", "content": "Be brief."}
    expected = server.call("/tokenize", {"messages": [plain, *HELLO]})[1]["tokens"]
    for system in ([text(header), text("Be brief.")], f"{header}\n\nBe brief."):
        assert shown(HELLO, system=system).messages[0] == plain
        through_gateway = {"messages": [plain | {"content": system}, *HELLO]}
        assert server.call("/tokenize", through_gateway)[1]["tokens"] == expected
    assert shown(HELLO, system=[text(header)]).messages == HELLO


def test_omitted_thinking_comes_back_with_its_signature(post):
    fields = {"thinking_token_budget": 12, **saying("Yes")}
    thought = post(HELLO, thinking={"type": "adaptive"}, **fields)[1]["content"][0]["thinking"]
    block = post(HELLO, **fields)[1]["content"][0]
    deltas = [e["delta"] for e in events_of(post(HELLO, stream=True, **fields)[1]) if "delta" in e]
    assert deltas[0] == {"type": "signature_delta", "signature": block["signature"]}

    def reasoning(block):
        earlier = CALL | {"content": [block, *CALL["content"]]}
        return shown([*HELLO, earlier, result()]).messages[2].get("reasoning")

    assert (block["thinking"], reasoning(block)) == ("", thought)
    for foreign in ("EqQBCkYIBRgC", block["signature"] + "é"):
        assert reasoning(block | {"signature": foreign}) is None


def test_long_omitted_thinking_keeps_the_stream_alive(post):
    fields = {"thinking_token_budget": 400, "bad_words": ["</think>"], "ignore_eos": True}
    events = events_of(post(HELLO, stream=True, max_tokens=300, **fields)[1])
    assert {"type": "ping"} in events


def test_a_definition_is_written_once_however_often_it_is_referred_to():
    messages = [*HELLO, CALL, result(*[REFERENCE] * 50, REFERENCE | {"tool_name": "gone"})]
    content = shown(messages, tools=[SEARCH, WEATHER]).messages[-1]["content"]
    assert (content.count("Zürich"), content.endswith("gone is not available.")) == (1, True)


def test_only_the_tools_of_the_moment_can_be_forced(post):
    def change(kind, name):
        return {"type": kind, "tool": {"type": "tool_reference", "name": name}}

    changes = [change("tool_removal", "ToolSearch"), change("tool_addition", "weather")]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    fields = {"tools": [SEARCH, WEATHER, PLACEHOLDER], "tool_choice": choice}
    answer = post([*HELLO, {"role": "system", "content": changes}], **fields)[1]
    assert answer["content"][-1]["name"] == "weather"
    answer = post(HELLO, **fields | {"tool_choice": {"type": "tool", "name": "weather"}})[1]
    assert answer["content"][-1]["name"] == "weather"


def test_a_system_turn_may_be_cleared_or_only_set_the_effort():
    passing = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    effort = {"role": "system", "output_config": {"effort": "low"}}
    assert shown([*HELLO, passing]).messages[-1]["content"] == "Hurry."
    later = shown([*HELLO, passing, CALL, result(), effort], system=None)
    assert [message["role"] for message in later.messages] == ["user", "assistant", "tool"]
    assert later.template_kwargs["reasoning_effort"] == "low"


def test_a_summary_takes_the_place_of_what_came_before():
    compacted = {"role": "assistant", "content": [{"type": "compaction", "content": "We met."}]}
    system, user = shown([*HELLO, compacted, {"role": "user", "content": "Go on."}]).messages
    assert system["content"].startswith("You are an agent.")
    assert user["content"] == "The conversation so far:\nWe met.\nGo on."


def test_a_server_tools_result_is_shown_without_its_bytes():
    page = {
        "type": "web_fetch_result",
        "url": "a.example",
        "content": PDF,
        "encrypted_index": "AAAA",
    }
    blocks = [
        {"type": "server_tool_use", "id": "1", "name": "web_fetch", "input": {"url": "a.example"}},
        {"type": "web_fetch_tool_result", "tool_use_id": "1", "content": page},
        text("It is a PDF."),
    ]
    _, _, call, fetched, words, _ = shown([*HELLO, CALL | {"content": blocks}, *HELLO]).messages
    assert (call["tool_calls"][0]["id"], words["content"]) == ("1", "It is a PDF.")
    assert ("a.example" in fetched["content"], "AAAA" in fetched["content"]) == (True, False)


@pytest.mark.parametrize(("block", "kind"), [(IMAGE, "image"), (PDF, "PDF")])
def test_pasted_media_are_refused_in_the_words_at_which_claude_code_drops_them(post, block, kind):
    status, answer = post([{"role": "user", "content": [block, text("What is this?")]}])
    assert (status, f"Could not process {kind}" in answer["error"]["message"]) == (400, True)


def test_an_overflow_has_the_words_at_which_claude_code_compacts(post):
    status, answer = post([{"role": "user", "content": "word " * CONTEXT}], stream=True)
    words = re.fullmatch(
        r"prompt is too long: (\d+) tokens > (\d+) maximum", answer["error"]["message"]
    )
    assert (status, int(words[2])) == (400, CONTEXT)
    assert int(words[1]) > CONTEXT
