"""A format made of special tokens, from the model to each protocol's client."""

import json
import shutil

import anthropic
import pytest
from tokenizers import Tokenizer

from server import markup
from server.serving import SMALL, Server
from server.speaking import CITY, HELLO, TOOLS, Trip

TEMPLATE = """\
{%- for message in messages %}<|start|>{{ message.role }}
{%- if message.thinking %}<|channel|>analysis<|message|>{{ message.thinking }}{% endif %}
{{- "<|message|>" ~ message.content }}<|end|>
{%- endfor %}<|start|>assistant"""
BUDGET = {"thinking_token_budget": 8}


@pytest.fixture(scope="module")
def harmony(model_folder, tmp_path_factory):
    folder = shutil.copytree(model_folder, tmp_path_factory.mktemp("harmony") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|end|>", *markup.TOKENS[:6]])
    tokenizer.save(str(folder / "tokenizer.json"))
    flags = ["--chat-template", TEMPLATE, "--served-model-name=tiny"]
    with Server(folder, *SMALL, *flags) as server:
        server.token = tokenizer.token_to_id
        yield server.ready()
        assert "Traceback" not in server.log


def chat(server, max_tokens=200, **options):
    completions = server.client.chat.completions
    return completions.create(model="tiny", messages=HELLO, max_tokens=max_tokens, **options)


def test_chat_has_reasoning_and_then_a_call(harmony):
    options = {"tools": TOOLS, "tool_choice": "required", "extra_body": BUDGET}
    whole = chat(harmony, **options)
    (choice,) = whole.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert choice.message.reasoning and "<|" not in choice.message.reasoning
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Zürich")
    (cut,) = chat(harmony, whole.usage.completion_tokens - 2, **options).choices
    assert cut.finish_reason == "length" and cut.message.tool_calls


def test_tools_that_the_template_leaves_out_are_offered_beside_json(harmony):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 1}}}
    (c,) = harmony.call("/tokenize", {"prompt": "c", "add_special_tokens": False})[1]["tokens"]
    options = {"tools": TOOLS, "extra_body": BUDGET, "logit_bias": {c: 100}}  # for `commentary`
    (choice,) = chat(harmony, response_format=wanted, **options).choices
    assert choice.finish_reason == "tool_calls"


def test_responses_has_reasoning_and_then_structured_output(harmony):
    response = harmony.client.responses.parse(
        model="tiny", input="Hi", text_format=Trip, max_output_tokens=200, extra_body=BUDGET
    )
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert isinstance(response.output_parsed, Trip)


def test_messages_streams_thinking_and_then_a_call(harmony):
    client = anthropic.Anthropic(base_url=harmony.url.removesuffix("/v1"), api_key="none")
    with client.messages.stream(
        model="tiny",
        max_tokens=200,
        messages=HELLO,
        tools=[{"name": "weather", "input_schema": CITY}],
        tool_choice={"type": "any"},
        thinking={"type": "enabled", "budget_tokens": 8},
    ) as stream:
        message = stream.get_final_message()
    assert [block.type for block in message.content] == ["thinking", "tool_use"]
    assert message.stop_reason == "tool_use"


@pytest.mark.parametrize(
    ("token", "finish_reason"),
    [
        ("<|call|>", "stop"),
        ("<|return|>", "stop"),
        ("<|message|>", "length"),
        ("<|im_start|>", "length"),
    ],
)
def test_special_tokens_stop_the_answer_or_are_left_out(harmony, token, finish_reason):
    (choice,) = chat(harmony, 3, logit_bias={harmony.token(token): 100}).choices
    assert choice.finish_reason == finish_reason
    assert not choice.message.content
