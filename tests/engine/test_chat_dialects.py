"""Conversations reach each family's template in the shape that it expects."""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import copy
import json

import pytest

from octavo.errors import InvalidRequest, StartupError
from octavo.frontend.chat import Conversation, render_chat
from octavo.frontend.tokenizer import Tokenizer
from octavo.loading.checkpoint import Checkpoint
from tiny_chat import byte_level_tokenizer, save_tokenizer

NOW = {"name": "now"}
TOOLS = [{"type": "function", "function": NOW}]
CALLS = [
    {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Zürich", "days": [1]}'}},
    {"id": "b", "function": {"name": "now", "arguments": "{}"}},
]
# The results come in the other order than the calls.
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "reasoning": "Old.", "content": "Hello"},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "b", "content": '{"hour": 9}'},
    {"role": "tool", "tool_call_id": "a", "content": "rain"},
]
ENCODER = """
raise SystemExit("this file must not be run")
TOOLS_TEMPLATE = "Use {dsml_token} on {tool_schemas}.\\n"
REASONING_EFFORT_PROMPTS: dict = {"low": "", "max": ("Think " "hard. ")}
"""
BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
INVOKES = """
<｜DSML｜invoke name="weather">
<｜DSML｜parameter name="city" string="true">Zürich</｜DSML｜parameter>
<｜DSML｜parameter name="days" string="false">[1]</｜DSML｜parameter>
</｜DSML｜invoke>
<｜DSML｜invoke name="now">

</｜DSML｜invoke>
"""


@pytest.fixture
def load(tmp_path):
    def load(model_type="llama", encoder=ENCODER, template=None):
        save_tokenizer(byte_level_tokenizer(), tmp_path)
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        # Apart from the tokenizer, for which transformers would import the model's code.
        model = tmp_path / "model"
        (model / "encoding").mkdir(parents=True)
        (model / "config.json").write_text(json.dumps({"model_type": model_type}))
        (tmp_path / "config.json").write_text("{}")
        if encoder:
            (model / "encoding" / "encoding_dsv4.py").write_text(encoder)
        return Tokenizer.load(Checkpoint.open(str(model)), str(tmp_path))

    return load


def render(tokenizer, messages=MESSAGES, tools=None, template=None, **variables):
    before = copy.deepcopy((messages, tools))
    conversation = Conversation(messages=messages, tools=tools, template_kwargs=variables)
    prompt = render_chat(tokenizer, conversation, template)
    assert (messages, tools) == before
    return prompt


def seen_by(tokenizer, sign, messages=MESSAGES, **variables):
    """What a template that has `sign` in it is given."""
    values = "[messages, tools, reasoning_effort | default(0), thinking | default(0)]"
    template = f"{sign}{{{{ {values} | tojson }}}}"
    return json.loads(render(tokenizer, messages, TOOLS, template, **variables).removeprefix(sign))


def test_harmony_gets_one_system_message_and_each_call_beside_its_result(load):
    late = [*MESSAGES[:2], {"role": "developer", "content": "In French."}, *MESSAGES[2:]]
    messages, tools, effort, _ = seen_by(
        load(), "<|channel|>analysis", late, reasoning_effort="max"
    )
    assert messages[0] == {"role": "system", "content": "Be brief.\n\nIn French."}
    first, rain, second, hour = messages[4:]
    assert (first["thinking"], first["content"]) == ("Hm.\n\nWait.", "")
    assert [call["id"] for turn in (first, second) for call in turn["tool_calls"]] == ["a", "b"]
    assert (rain["content"], hour["content"]) == ("rain", {"hour": 9})
    assert (tools[0]["function"]["description"], effort) == ("", "high")


def test_glm_gets_calls_as_messages_and_results_as_observations(load):
    messages, *_ = seen_by(load(), "[gMASK] metadata")
    assert [(m["role"], m.get("metadata"), m["content"]) for m in messages[4:]] == [
        ("assistant", None, "Wait."),
        ("assistant", "weather", CALLS[0]["function"]["arguments"]),
        ("assistant", "now", "{}"),
        ("observation", None, "rain"),
        ("observation", None, '{"hour": 9}'),
    ]


def test_deepseek_v3_gets_arguments_as_text_and_its_own_switch(load):
    sign = "<｜Assistant｜> + tool['function']['arguments'] + "
    messages, _, _, thinking = seen_by(load(), sign, enable_thinking=True)
    assert messages[4]["tool_calls"] == [call | {"type": "function"} for call in CALLS]
    assert thinking is True


def test_deepseek_v32_keeps_reasoning_since_the_last_user_message(load):
    tokenizer = load("deepseek_v32")
    assert render(tokenizer, tools=TOOLS, enable_thinking=True) == (
        f'{BOS}Be brief.\n\nUse ｜DSML｜ on {{"name": "now"}}.\n'
        f"<｜User｜>Hi<｜Assistant｜></think>Hello{EOS}"
        "<｜User｜>Rain?<｜Assistant｜><think>Hm.</think>Wait."
        f"\n\n<｜DSML｜function_calls>{INVOKES}</｜DSML｜function_calls>{EOS}"
        '\n\n<function_results>\n<result>rain</result>\n<result>{"hour": 9}</result>'
        "\n</function_results>\n\n<think>"
    )
    assert render(tokenizer, MESSAGES[1:2]) == f"{BOS}<｜User｜>Hi<｜Assistant｜></think>"


def test_deepseek_v4_keeps_earlier_reasoning_only_with_tools(load):
    tokenizer = load("deepseek_v4")
    assert render(tokenizer, MESSAGES[1:], TOOLS, reasoning_effort="max") == (
        f'{BOS}Think hard. \n\nUse ｜DSML｜ on {{"name": "now"}}.\n'
        f"<｜User｜>Hi<｜Assistant｜><think>Old.</think>Hello{EOS}"
        "<｜User｜>Rain?<｜Assistant｜><think>Hm.</think>Wait."
        f"\n\n<｜DSML｜tool_calls>{INVOKES}</｜DSML｜tool_calls>{EOS}"
        '<｜User｜><tool_result>rain</tool_result>\n\n<tool_result>{"hour": 9}</tool_result>'
        "<｜Assistant｜><think>"
    )
    head = f"{BOS}Be brief.<｜User｜>Hi<｜Assistant｜></think>Hello"
    chat = f"{head}{EOS}<｜User｜>Rain?<｜Assistant｜>"
    assert render(tokenizer, MESSAGES[:4]) == chat + "<think>"
    assert render(tokenizer, MESSAGES[:4], enable_thinking=False) == chat + "</think>"
    continued = Conversation(
        messages=MESSAGES[:3],
        add_generation_prompt=False,
        continue_final_message=True,
        template_kwargs={"thinking": False},
    )
    assert render_chat(tokenizer, continued, None) == head
    with pytest.raises(InvalidRequest, match="no place for the role"):
        render(tokenizer, [{"role": "critic", "content": "No."}])


def test_deepseek_is_shown_its_tools_without_the_encoder_too(load):
    prompt = render(load("deepseek_v4", encoder=None), MESSAGES[:2], TOOLS)
    assert "<｜DSML｜tool_calls>" in prompt and json.dumps(NOW) in prompt


def test_a_broken_encoder_is_named(load):
    with pytest.raises(StartupError, match=r"encoding_dsv4\.py cannot be read"):
        load("deepseek_v4", encoder="def (")


def test_a_checkpoints_own_template_comes_first(load):
    assert render(load("deepseek_v32", template="own")) == "own"


def test_kimi_gets_ids_that_name_the_function_and_count_through_the_conversation(load):
    history = [*MESSAGES, MESSAGES[4], MESSAGES[5]]
    messages, _, _, thinking = seen_by(
        load(), "<|tool_call_argument_begin|>", history, enable_thinking=False
    )
    ids = ["functions.weather:0", "functions.now:1", "functions.weather:2", "functions.now:3"]
    assert [call["id"] for m in messages for call in m.get("tool_calls", [])] == ids
    results = [(m["tool_call_id"], m["content"]) for m in messages if m["role"] == "tool"]
    assert results == [(ids[0], "rain"), (ids[1], '{"hour": 9}'), (ids[3], '{"hour": 9}')]
    assert thinking is False


@pytest.mark.parametrize("start", [0, 1])
def test_phi_4_mini_gets_its_tools_in_the_system_message(load, start):
    template = (
        "{% for message in messages %}[{{ message.role }}]{{ message.content }}"
        "{% if message.tools %}{{ '<|tool|>' + message['tools'] + '<|/tool|>' }}{% endif %}"
        "{% endfor %}"
    )
    prompt = render(load(), MESSAGES[start:], TOOLS, template)
    assert prompt.startswith("[system]") and prompt.count("<|tool|>") == 1
    assert '<|tool|>[{"name": "now"}]<|/tool|>[user]Hi' in prompt
    assert '{"name": "now", "arguments": {}}]<|/tool_call|>' in prompt


def test_k2_horizon_gets_empty_reasoning_where_a_client_dropped_it(load):
    history = [*MESSAGES[1:4], {"role": "assistant", "content": "No."}, MESSAGES[1]]
    messages, *_ = seen_by(load(), "<|ifm|im_start|>", history)
    assert [m.get("reasoning_content") for m in messages] == [None, "Old.", None, "", None]
