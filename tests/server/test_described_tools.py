"""Tools under a chat template that knows none."""

import json

import pytest

from chat_templates import PLAIN
from octavo import LLM, SamplingParams
from server.serving import SMALL, Server
from server.speaking import AFTER_CALLS, TOOLS


def test_the_server_and_llm_describe_tools_alike(model_folder):
    with Server(model_folder, *SMALL, "--chat-template", PLAIN) as server:
        server.ready()

        def prompt(**fields):
            body = {"messages": AFTER_CALLS, "max_tokens": 1, "return_token_ids": True, **fields}
            return server.call("/v1/chat/completions", body)[1]["prompt_token_ids"]

        served = prompt(tools=TOOLS)
        assert prompt(tools=TOOLS, tool_choice="none") == prompt() != served
    llm = LLM(str(model_folder), dtype="float32", num_gpu_blocks_override=64, enforce_eager=True)
    params = SamplingParams(max_tokens=1)
    (output,) = llm.chat(AFTER_CALLS, params, tools=TOOLS, chat_template=PLAIN, use_tqdm=False)
    assert output.prompt_token_ids == served
    for text in ('{"name": "time", "parameters": {', "Let me look.", '"Zürich"}}]', "no data"):
        assert text in output.prompt


@pytest.mark.hub
@pytest.mark.gpu  # on a CPU it takes minutes and 8 GiB
def test_trained_smollm2_completes_a_round_trip():
    with Server("HuggingFaceTB/SmolLM2-1.7B-Instruct", "--num-gpu-blocks-override=64") as server:
        for streams in (False, True):
            complete_a_round_trip(server.ready().client, streams)


def complete_a_round_trip(client, streams):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {"name": "get_weather", "description": "The weather in a city", "parameters": city}
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    request = {
        "model": client.models.list().data[0].id,
        "tools": [{"type": "function", "function": weather}],
        "temperature": 0,
        "max_tokens": 48,
    }

    def answer():
        if not streams:
            return client.chat.completions.create(messages=messages, **request).choices[0]
        with client.chat.completions.stream(messages=messages, **request) as stream:
            return stream.until_done().current_completion_snapshot.choices[0]

    first = answer()
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
    messages += [first.message, result]
    second = answer()
    assert second.finish_reason == "stop" and "17" in second.message.content
