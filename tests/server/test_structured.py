"""Schemas over HTTP and in every tool format, and the trials of new grammars."""

import json
import random

import jsonschema
import openai
import psutil
import pydantic
import pytest

from grammar_walks import Walker
from octavo.errors import InvalidRequest
from octavo.frontend.parsing import ChatFormat, Tool
from octavo.messages import TokenRules
from pydantic_types import STRICT, random_model
from server.serving import wait_for
from server.test_parsing_chat_format import FAVORITES, TOKENIZERS, calls_in

HELLO = [{"role": "user", "content": "Hello"}]
# The grammar allows only ["a", "a"], which the check then rejects.
TWINS = {"type": "array", "items": {"pattern": "^a$", "type": "string"}, "uniqueItems": True}
TWINS |= {"minItems": 2, "maxItems": 2}
DOOMED = {"type": "object", "properties": {"tags": TWINS}, "required": ["tags"]}
DOOMED |= {"additionalProperties": False}

each_format = pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "gemma4", "deepseek_v32"])


@each_format
def test_forced_calls_fit_pydantics_models(name):
    walker = Walker(TOKENIZERS["special"])
    chat_format = ChatFormat.recognize(None, walker.tokenizer, name)
    rng = random.Random(0)
    leaves = [each for each in STRICT if each is not pydantic.Base64Bytes]
    models = {f"f{index}": random_model(rng, leaves, depth=2) for index in range(6)}
    tools = [Tool(each, model.model_json_schema()) for each, model in models.items()]
    tools.append(Tool("wide", {"properties": {f"p{i}": {"type": "boolean"} for i in range(520)}}))
    rules = TokenRules(grammar=chat_format.tool_grammar(tools, parallel=False))
    for seed, tool in enumerate(tools * 2):
        text = walker.walk(rules, seed, [*FAVORITES, *[tool.name] * 8])
        ((called, arguments),) = calls_in(chat_format.parser_factory("", tools)(), text)
        jsonschema.validate(arguments, next(t.parameters for t in tools if t.name == called))


@each_format
def test_a_refusal_names_the_tool_and_the_property(name):
    chat_format = ChatFormat.recognize(None, TOKENIZERS["special"], name)
    inner = {"type": "object", "properties": {"days": {"contains": {}}}}
    tools = [Tool("now"), Tool("plan", {"properties": {"trip": inner}})]
    with pytest.raises(InvalidRequest, match=r"tool 'plan', property 'trip\.days'.*`contains`"):
        chat_format.tool_grammar(tools)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "x", "schema": DOOMED},
                }
            },
            "property 'tags' does not satisfy uniqueItems",
        ),
        (
            {
                "tools": [{"type": "function", "function": {"name": "tag", "parameters": DOOMED}}],
                "tool_choice": "required",
                "parallel_tool_calls": False,
            },
            "tool 'tag', property 'tags' does not satisfy uniqueItems",
        ),
    ],
)
def test_an_answer_that_breaks_its_schema_is_an_error(client, fields, message, stream):
    fields = fields | {"max_tokens": 200}
    with pytest.raises(openai.APIError, match=message):
        list(client.chat.completions.create(model="tiny", messages=HELLO, stream=stream, **fields))


def test_a_stop_string_does_not_pass_half_an_answer_for_a_whole_one(server):
    def ask(stop, **fields):
        request = {"prompt": [5], "guided_json": {"const": ["ab"]}, "stop": stop, **fields}
        (choice,) = server.call("/v1/completions", request)[1]["choices"]
        return choice["text"], choice["finish_reason"], choice["stop_reason"]

    assert ask("b") == ('["a', "length", "b")
    assert ask("]", include_stop_str_in_output=True) == ('["ab"]', "stop", "]")


def test_slow_grammars_delay_no_other_and_end_with_their_clients(server):
    def ask(word):
        answer = server.call("/v1/completions", {"prompt": [5], "guided_choice": [word]})[1]
        return answer["choices"][0]["text"]

    def trials():
        return [child for child in psutil.Process(server.process.pid).children() if child != engine]

    def hold_trials():
        # The server waits for a new child's `exec`, so one that stopped before it would stop both.
        started = server._children("trial.py")
        for trial in started:
            trial.suspend()
        return len(started) == len(connections)

    engine = server.engine
    assert ask("cached") == "cached"
    connections = []
    for index in range(9):
        schema = json.dumps({"const": f"held {index}"})
        connections.append(server.send("/v1/completions", {"prompt": [5], "guided_json": schema}))
        wait_for(hold_trials)
    assert [ask("cached"), ask("new")] == ["cached", "new"]
    for connection in connections:
        connection.close()
    wait_for(lambda: not trials())
