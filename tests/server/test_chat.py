"""`/v1/chat/completions` through the official client. Grammars make the random model speak."""

import json
import re
import subprocess

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from server.serving import OCTAVO
from server.speaking import CALLS, CITY, HELLO, TEXT_AND_CALLS, TOOLS, Trip, saying

THINKING = {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 12}


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    """The first choice, read whole or put together by the client's own stream helper."""

    def call(messages=HELLO, extra=None, **fields):
        fields = {"model": "tiny", "messages": messages, "max_tokens": 300, **fields}
        fields["extra_body"] = extra
        if request.param == "whole":
            return client.chat.completions.create(**fields).choices[0]
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(stream=True, **fields):
            assert chunk.object == "chat.completion.chunk"
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    return call


def test_an_answer_is_that_of_transformers(chat, reference):
    expected = reference.greedy(reference.chat_prompt(HELLO), 20)
    choice = chat(max_completion_tokens=20, extra={"ignore_eos": True})
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert choice.message.content == reference.text(expected)


def test_logprobs_have_alternatives_and_bytes(chat, reference):
    choice = chat(logprobs=True, top_logprobs=3, extra={"guided_choice": ["é🙂!"]})
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).startswith("é🙂!".encode())
    expected = reference.logprobs(reference.chat_prompt(HELLO))[-1].topk(3).values.tolist()
    assert [top.logprob for top in entries[0].top_logprobs] == pytest.approx(expected, abs=1e-3)


def test_the_final_message_can_be_continued(client, reference):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    extra = options | {"return_token_ids": True, "echo": True, "guided_choice": [" met"]}
    answer = client.chat.completions.create(model="tiny", messages=messages, extra_body=extra)
    assert answer.prompt_token_ids == reference.chat_prompt(messages, **options)
    assert answer.choices[0].message.content == "Well met"


def test_parse_returns_the_callers_class(client):
    answer = client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Trip, max_tokens=300
    )
    assert isinstance(answer.choices[0].message.parsed, Trip)


def test_the_stream_helper_parses_content_and_calls(client):
    fields = {"model": "tiny", "messages": HELLO, "max_tokens": 300}
    with client.chat.completions.stream(**fields, response_format=Trip) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Trip)
    fields |= {"tools": [openai.pydantic_function_tool(Trip)], "parallel_tool_calls": False}
    with client.chat.completions.stream(**fields, tool_choice="required") as stream:
        (done,) = [e for e in stream if e.type == "tool_calls.function.arguments.done"]
    assert isinstance(done.parsed_arguments, Trip)


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"guided_regex": r"[0-9]{3}-[a-z]{2}"}, r"[0-9]{3}-[a-z]{2}"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_grammar": 'root ::= "x" ("y" | "z")'}, "x[yz]"),
        ({"guided_json": CITY}, r'\{\s*"city"\s*:\s*"(Oslo|Zürich)"\s*\}'),
    ],
)
def test_constraints_hold(chat, extra, pattern):
    choice = chat(extra=extra, temperature=1, seed=1)
    assert re.fullmatch(pattern, choice.message.content)
    assert choice.finish_reason == "stop"


def test_a_tool_round_trip(chat, server, reference):
    choice = chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "time"}})
    (call,) = choice.message.tool_calls
    city = json.loads(call.function.arguments)["city"]
    assert (call.function.name, choice.finish_reason) == ("time", "tool_calls")
    assert city in ("Oslo", "Zürich")

    result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
    messages = [*HELLO, choice.message.model_dump(), result]
    tokens = server.call("/tokenize", {"messages": messages, "tools": TOOLS})[1]["tokens"]
    assert f"[time {city}]<|im_end|>\n<|im_start|>tool\nnoon" in reference.tokenizer.decode(tokens)
    assert chat(messages, {"guided_choice": ["Noon."]}, tools=TOOLS).message.content == "Noon."


def test_calls_are_found_among_content_unless_tool_choice_is_none(chat):
    choice = chat(tools=TOOLS, extra=saying(TEXT_AND_CALLS))
    found = [call.function for call in choice.message.tool_calls]
    assert [{"name": f.name, "arguments": json.loads(f.arguments)} for f in found] == CALLS
    assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")

    choice = chat(tools=TOOLS, tool_choice="none", extra=saying(TEXT_AND_CALLS))
    assert (choice.message.content, choice.finish_reason) == (TEXT_AND_CALLS, "stop")


def test_with_tools_and_a_json_format_the_model_chooses(chat, reference):
    def answer(opening):
        bias = {reference.tokenizer.vocab[opening]: 100}
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": [1]}}}
        fields = {"tools": TOOLS, "parallel_tool_calls": False, "logit_bias": bias}
        return chat(response_format=wanted, **fields).message

    (call,) = answer("<").tool_calls
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Zürich")
    message = answer("[")
    assert (message.content, message.tool_calls) == ("[1]", None)


def test_a_call_cut_short_reports_length(chat):
    assert chat(tools=TOOLS, tool_choice="required", max_tokens=30).finish_reason == "length"


def test_reasoning_comes_apart_from_a_constrained_answer(chat, reference):
    prompt = reference.chat_prompt(HELLO, enable_thinking=True)
    message = chat(extra=THINKING | {"guided_choice": ["Yes"]}).message
    assert message.content == "Yes"
    assert message.reasoning == message.reasoning_content
    assert message.reasoning.startswith(reference.text(reference.greedy(prompt, 4)).strip("\ufffd"))

    hidden = chat(extra=THINKING | {"guided_choice": ["Yes"], "include_reasoning": False}).message
    assert (hidden.content, getattr(hidden, "reasoning", None)) == ("Yes", None)


def test_the_terminal_client_keeps_the_conversation(server, reference):
    def printable(text):
        return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)

    def answer(messages):
        return server.call("/v1/chat/completions", {"messages": messages})[1]["choices"][0]

    first = answer(HELLO)["message"]
    second = answer([*HELLO, first, {"role": "user", "content": "More"}])["message"]
    command = [*OCTAVO, "chat", "--url", server.url]
    shown = subprocess.run(command, input=b"Hello there\nMore\n", capture_output=True).stdout
    assert f"> {printable(first['content'])}\n> {printable(second['content'])}\n" in shown.decode()


def test_the_chat_command_ends_quietly_if_its_reader_leaves(server):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*OCTAVO, "chat", "--url", server.url], **pipes) as chat:
        chat.stdout.close()
        assert (chat.communicate(b"Hello\n")[1], chat.returncode) == (b"", 141)
