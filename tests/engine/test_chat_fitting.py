"""No history is refused or loses text, and what a template shows whole is left to it."""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import copy
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

import chat_templates as templates
from chat_templates import TEMPLATES, histories
from octavo.errors import InvalidRequest
from octavo.frontend.chat import Conversation, fitting, render_chat
from octavo.frontend.tokenizer import Tokenizer
from tiny_chat import byte_level_tokenizer

TOKENIZER = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=byte_level_tokenizer()))
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The sky"}}]


def turns(*roles):
    """Each message says its role's initial and its index."""
    return [{"role": role, "content": f"{role[0]}{index}"} for index, role in enumerate(roles)]


def calling(*ids, arguments='{"city": "Oslo"}', content=None):
    function = {"name": "weather", "arguments": arguments}
    calls = [{"id": id_, "type": "function", "function": function} for id_ in ids]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


ASK = turns("user")
ROUND = [*ASK, calling("a"), result("a", "rain")]


def render(template, messages, tools=None, may_call=True, **fields):
    conversation = Conversation(messages=messages, tools=tools, **fields)
    return render_chat(TOKENIZER, conversation, template, may_call=may_call)


def by_transformers(template, messages, tools=None):
    """Messages are given in the form that transformers documents."""
    messages = copy.deepcopy(messages)
    for message in messages:
        if isinstance(message["content"], list):
            message["content"] = "\n".join(part["text"] for part in message["content"])
        message["content"] = message["content"] or ""
        message["role"] = message["role"].replace("developer", "system")
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            assert isinstance(call["function"]["arguments"], dict)
    return TOKENIZER.pretrained.apply_chat_template(
        messages, tools or None, chat_template=template, add_generation_prompt=True, tokenize=False
    )


@settings(max_examples=50)
@given(histories())
def test_every_history_is_shown_whole_under_every_template(history):
    messages, tools, words = history
    before = copy.deepcopy(history)
    for name, template in TEMPLATES.items():
        prompt = render(template, messages, tools)
        assert [word for word in words if word not in prompt] == [], name
        assert history == before


@settings(max_examples=200)
@given(histories())
def test_what_transformers_shows_whole_is_unchanged(history):
    messages, tools, words = history
    # The others have dialects, which reorder results for every conversation.
    for name in TEMPLATES.keys() - {"HARMONY", "LAST_SYSTEM"}:
        try:
            expected = by_transformers(TEMPLATES[name], messages, tools)
        except Exception:
            continue
        if all(word in expected for word in words):
            assert render(TEMPLATES[name], messages, tools) == expected, name


@settings(max_examples=6)
@given(histories(), st.lists(st.integers(0, 99), min_size=20, max_size=30))
def test_a_long_history_gets_the_repairs_that_trying_all_of_it_would_find(history, picks):
    messages, tools, _ = history
    stretches = [messages[:2], messages[2:], [{"role": "user", "content": "More."}]]
    messages = [message for pick in picks for message in stretches[pick % 3]]
    for name, template in TEMPLATES.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fitting, "LONG_HISTORY", 0)
            prompt = render(template, messages, tools)
            patch.setattr(fitting, "LONG_HISTORY", len(messages))
            assert prompt == render(template, messages, tools), name


def test_a_long_history_is_rendered_once(monkeypatch):
    apply, lengths = TOKENIZER.pretrained.apply_chat_template, []

    def counting(messages, **options):
        lengths.append(len(messages))
        return apply(messages, **options)

    monkeypatch.setattr(TOKENIZER.pretrained, "apply_chat_template", counting)
    messages = [*ASK, *[calling("a", "b", content="So."), result("a", "1"), result("b", "2")] * 300]
    assert render(templates.STRICT, messages, TOOLS).count("So.") == 300
    assert sum(length > 50 for length in lengths) == 1


def test_tools_calls_and_results_are_written_out_for_a_template_that_knows_none():
    messages = [*turns("system", "user"), calling("a", "b"), result("b", "```"), result("a", "A")]
    system, *rest = render(templates.PLAIN, messages, TOOLS).split("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\ns0\n\n")
    assert json.dumps(TOOLS) in system and '<tool_call>[{"name": ' in system
    call = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    assert rest == [
        "<|im_start|>user\nu1",
        f"<|im_start|>assistant\n<tool_call>[{call}, {call}]</tool_call>",
        "<|im_start|>user\nweather returned:\n```\nA\n```\n\nweather returned:\n````\n```\n````\n\n"
        "Use this to answer me in plain text, unless you need another call.",
        "<|im_start|>assistant",
    ]


def test_only_what_a_template_leaves_out_is_written_and_in_its_own_format():
    described, history = render(templates.NO_TOOLS, ROUND, TOOLS).split("<user>")
    assert "<｜tool▁call▁begin｜>function_name<｜tool▁sep｜>" in described
    assert "<user>" + history == by_transformers(templates.NO_TOOLS, ROUND)
    prompt = render(templates.NO_CALLS, ROUND, TOOLS)
    assert prompt.startswith(by_transformers(templates.NO_CALLS, ASK, TOOLS) + '<tool_call>\n{"')


def test_a_repair_of_the_turns_leaves_the_tools_as_they_came():
    schema = {"required": [], "properties": {}, "type": "object"}
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"parameters": schema}}]
    assert json.dumps(tools) in render(templates.NO_CALLS, ROUND, tools)


def test_tools_that_may_not_be_called_are_not_described():
    assert render(templates.PLAIN, ROUND, TOOLS, may_call=False) == render(templates.PLAIN, ROUND)


def test_documents_are_shown_once():
    documents = [{"title": "Rivers", "text": "The Nile is long."}]
    for template in (templates.PLAIN, "{{ documents }}" + templates.PLAIN):
        assert render(template, ASK, documents=documents).count("The Nile is long.") == 1


@pytest.mark.parametrize(
    ("name", "roles", "expected"),
    [
        ("SYSTEM_FIRST", "user system", "<system>s1<user>u0"),
        ("SYSTEM_FIRST", "system developer user user", "<system>s0\n\nd1<user>u2<user>u3"),
        ("SYSTEM_FIRST", "user assistant system", "<user>u0<assistant>a1<user>s2"),
        ("SYSTEM_FIRST", "system", "<system>s0<user>"),
        ("LAST_SYSTEM", "system developer user", "s0\n\nd1<｜User｜>u2"),
        ("TWO_ROLES", "system user user", "<user>s0\n\nu1\n\nu2"),
        ("TWO_ROLES", "assistant assistant user", "<user><assistant>a0\n\na1<user>u2"),
    ],
)
def test_turns_are_changed_no_more_than_the_template_needs(name, roles, expected):
    prompt = render(TEMPLATES[name], turns(*roles.split()))
    assert re.sub("<(assistant|｜Assistant｜)>$", "", prompt) == expected


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {"STRICT"}))
def test_an_agents_prompt_only_grows(name):
    """So the prefix stays cached. Mistral's templates move the system message themselves."""
    messages, prompt = turns("system", "user", "system"), ""
    for index in range(3):
        earlier, prompt = prompt, render(TEMPLATES[name], messages, TOOLS)
        assert prompt.startswith(earlier)
        note = {"role": "system", "content": f"Note {index}"}
        messages = [*messages, calling(f"call_{index}"), result(f"call_{index}", "rain"), note]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("null", ""),
        ("[]", ""),
        (" ", ""),
        ('{"text":"a rather lo', '<parameter=invalid_arguments>{"text":"a rather lo'),
        ("[1]", "<parameter=invalid_arguments>[1]"),
        ('{"text": "\\ud83d"}', "<parameter=text>\ufffd"),
        ({"city": "Oslo"}, "<parameter=city>Oslo"),
    ],
)
def test_arguments_of_any_kind_come_back_as_a_call(arguments, shown):
    prompt = render(templates.SYSTEM_FIRST, [*ASK, calling("a", arguments=arguments)])
    assert prompt.endswith(f"<function=weather>{shown}<assistant>")


def test_ids_are_shortened_alike_in_calls_and_results():
    ids = ["call_0123456789_a", "call_0123456789_b", "abcdefghi"]
    messages = [*ASK, calling(*ids), *(result(id_, "rain") for id_ in ids)]
    prompt = render(templates.STRICT, messages)
    shown = re.findall(r"\[TOOL_CALLS\](\w+)", prompt)
    assert shown == re.findall(r"\[RESULT\](\w+)", prompt)
    assert len(set(shown)) == 3 and shown[2] == "abcdefghi"


def test_each_result_follows_its_own_call_under_a_one_call_template():
    asking = calling("a", "b", "c")
    for call in asking["tool_calls"]:
        call["function"] = {"name": "f_" + call["id"]}
    for template in (templates.ONE_CALL, templates.HARMONY):
        prompt = render(template, [*ASK, asking, result("c", "r_c"), result("b", "r_b")])
        assert re.findall(r"(?<!\.)[fr]_[abc]", prompt) == ["f_a", "f_b", "r_b", "f_c", "r_c"]


def test_harmony_keeps_commentary_and_later_instructions_in_place():
    messages = [*ASK, calling("a", content="Wait."), result("a", "rain")]
    messages += [{"role": "assistant", "content": "<|channel|>final<|message|>Wet."}]
    prompt = render(templates.HARMONY, [*messages, {"role": "developer", "content": "Be brief."}])
    assert "u0<|start|>assistant<|channel|>commentary<|message|>Wait.<|start|>" in prompt
    assert prompt.endswith("Wet.<|start|>developer<|message|>Be brief.<|start|>assistant")


def test_older_and_custom_calls_and_refusals_are_shown():
    custom = {"id": "a", "type": "custom", "custom": {"name": "patch", "input": "+1"}}
    messages = [
        *ASK,
        {"role": "assistant", "function_call": {"name": "now", "arguments": "{}"}},
        {"role": "function", "name": "now", "content": "noon"},
        {"role": "assistant", "tool_calls": [custom]},
        {"role": "assistant", "content": None, "refusal": "No."},
    ]
    assert render(templates.SYSTEM_FIRST, messages) == (
        "<user>u0<assistant><tool_call><function=now><tool>noon"
        "<assistant><tool_call><function=patch><parameter=input>+1<assistant>No.<assistant>"
    )


@pytest.mark.parametrize(
    ("taken", "wanted", "given"),
    [
        ("low medium xhigh", "high", "xhigh"),
        ("low medium xhigh", "medium", "medium"),
        ("low medium xhigh", "none", "low"),
        ("none high", "minimal", "high"),
        ("none high", "none", "none"),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_takes(taken, wanted, given):
    choice = f"reasoning_effort if reasoning_effort in {taken.split()} else raise_exception('no')"
    template = f"{{{{ {choice} }}}} {templates.PLAIN}"
    prompt = render(template, ASK, template_kwargs={"reasoning_effort": wanted})
    assert prompt.startswith(given + "<|im_start|>")


def test_a_repaired_conversation_can_be_continued():
    messages = turns("system", "user", "assistant")
    fields = {"add_generation_prompt": False, "continue_final_message": True}
    assert render(templates.TWO_ROLES, messages, **fields) == "<user>s0\n\nu1<assistant>a2"


def test_a_role_outside_the_api_is_the_templates_to_show_or_is_refused():
    messages = turns("user", "critic")
    assert "critic\nc1" in render(templates.PLAIN, messages, TOOLS)
    with pytest.raises(InvalidRequest, match="no place for the role 'critic'"):
        render(templates.THREE_ROLES, messages)


def test_a_template_that_no_repair_satisfies_has_the_last_word():
    assert render("{{ messages[-1].content }}", turns("user", "assistant", "user")) == "u2"
    with pytest.raises(InvalidRequest, match="refused messages: never"):
        render('{{ raise_exception("never") }}', ROUND, TOOLS)
