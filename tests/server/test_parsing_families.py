"""Samples of what each family writes, well formed or not."""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import json

import pytest

from server import markup
from server.markup import ANALYSIS, FINAL, NEXT
from server.splitting import MARKED, NOW, OSLO, TOKENIZER, Parsed, check, parse


@pytest.mark.parametrize("name", sorted(markup.WRITERS.keys() - {"openai", "glm4", "pythonic"}))
def test_text_and_several_calls(name):
    values = {"extra": {"a b": [1.5, None, [], {}], "c": True}, "city": ' {"é"},\n', "days": -1}
    text = "On it.\n\n" + markup.WRITERS[name]([("weather", values), ("now", {})])
    check(name, text, Parsed("On it.", [("weather", json.dumps(values, ensure_ascii=False)), NOW]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ANALYSIS}Hm.{NEXT}{FINAL} Yes.\n", Parsed(" Yes.\n", reasoning="Hm.")),
        (f"{FINAL}Yes<|return|>", Parsed("Yes")),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", Parsed("{}")),
        ("<|channel|>final json<|message|>{}", Parsed("{}")),
        ("<|channel|>final Yes", Parsed("Yes")),
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}<|channel|>fin", Parsed(reasoning="a\nb")),
        (f"{ANALYSIS}a<|end|><|start|>assis", Parsed(reasoning="a")),
        (f"<|channel|>commentary<|message|>Wait.{NEXT}{FINAL}Yes", Parsed("Wait.\nYes")),
        (
            f"<|channel|>commentary<|message|>Wait.{NEXT}<|channel|>commentary "
            f"to=functions.weather <|constrain|>json<|message|>{OSLO[1]}<|call|>",
            Parsed("Wait.", [OSLO]),
        ),
        (" to=functions.now<|channel|>commentary json<|message|>{}", Parsed("", [NOW])),
        (
            f"{ANALYSIS}a{NEXT} to=now<|channel|>analysis code<|message|>{{}}",
            Parsed("", [NOW], "a"),
        ),
        ("<|channel|>commentary to=functions.now<|constrain|>json<|message|>{}", Parsed("", [NOW])),
        ("<|channel|>analysis to=python code<|message|>1 + 1", Parsed(reasoning="1 + 1")),
        (f"{ANALYSIS}a<|message|>b{NEXT}{FINAL}c<|constrain|>d", Parsed("cd", reasoning="ab")),
    ],
)
def test_harmony(text, expected):
    check("openai", text, expected, prompt=markup.ASSISTANT, tokenizer=MARKED)


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", f"{ANALYSIS}Hm.{NEXT}{FINAL}Yes", Parsed("Yes", reasoning="Hm.")),
        (ANALYSIS, f"Hm.{NEXT}{FINAL}Yes", Parsed("Yes", reasoning="Hm.")),
        (f"{FINAL}It", " is\n", Parsed(" is\n")),
        ("", "<|channel|>commentary to=functions.now json<|message|>{}", Parsed("{}")),
    ],
)
def test_harmony_without_tools(prompt, text, expected):
    check("openai", text, expected, prompt=markup.ASSISTANT + prompt, tools=[], tokenizer=MARKED)


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", "<|channel>thought\nHm.\n<channel|>Yes<channel|>", Parsed("Yes", reasoning="Hm.")),
        ("<|channel>thought\n", "thought so<channel|>Yes", Parsed("Yes", reasoning="thought so")),
        ("<|channel>thought\n<channel|>", "<|channel>thought\n<channel|>Yes", Parsed("Yes")),
        ("<|channel>thought\n", "Hm.<|tool_call>call:now{}<tool_call|>", Parsed("", [NOW], "Hm.")),
        ("", '<|tool_call>:weather{ <|"|>city<|"|> : Oslo, }', Parsed("", [OSLO])),
        ("", f"<|tool_call>call:weather{OSLO[1]}<tool_call|>", Parsed("", [OSLO])),
        ("", "<|tool_call>call:now{a:None}", Parsed("", [("now", '{"a": null}')])),
        ("", "<|tool_call>call:now{a:[1}", Parsed("", [("now", '{"a": [1, ')], is_cut_short=True)),
        ("", '<|tool_call>no <|"|>call', Parsed("no call")),
    ],
)
def test_gemma(prompt, text, expected):
    check("gemma4", text, expected, prompt=prompt, tokenizer=MARKED)


def test_only_the_end_tag_ends_a_thought_that_a_grammar_waits_for():
    text = "<|channel>thought\n<|tool_call>call:a{}<channel|><|tool_call>call:now{}"
    check("gemma4", text, Parsed("", [NOW], "call:a{}"), has_grammar=True, tokenizer=MARKED)


def test_arguments_may_be_nested_to_any_depth():
    nest = "[" * 3000 + "]" * 3000
    parsed = parse("gemma4", [f"<|tool_call>call:now{{a:{nest}}}"])
    assert parsed == Parsed("", [("now", f'{{"a": {nest}}}')])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('<｜DSML｜parameter name="days" string="true">1</｜DSML｜parameter>', '{"days": "1"}'),
        ('<｜DSML｜parameter name="a" string="false">True</｜DSML｜parameter>', '{"a": true}'),
        ('<｜DSML｜parameter name="a" string="false">NaN</｜DSML｜parameter>', '{"a": "NaN"}'),
        (OSLO[1], OSLO[1]),
    ],
)
def test_dsml_values_are_json_whatever_the_model_writes(body, arguments):
    text = f'<｜DSML｜tool_calls><｜DSML｜invoke name="weather">\n{body}\n</｜DSML｜invoke>'
    check("deepseek_v4", text, Parsed("", [("weather", arguments)]))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("glm47", f'<tool_call>{{"name": "weather", "arguments": {OSLO[1]}}}', Parsed("", [OSLO])),
        ("glm47", "<tool_call> so <tool_call>now\n</tool_call>", Parsed("<tool_call> so", [NOW])),
        ("glm45", "<think>Hm.\n<tool_call>now</tool_call>", Parsed("", [NOW], "Hm.")),
        ("kimi_k2", "<think>Hm." + markup.kimi([("now", {})]), Parsed("", [NOW], "Hm.")),
        ("kimi_k2", markup.kimi([("a.b:c", {})]), Parsed("", [("a.b:c", "{}")])),
        ("minimax_m2", "<think>Hm." + markup.minimax([("now", {})]), Parsed("", [NOW], "Hm.")),
        ("phi4_mini_json", ' [{"name": "now", "arguments": {}}]', Parsed("", [NOW])),
        ("phi4_mini_json", 'Ok. functools[{"name": "now"}]', Parsed("Ok.", [NOW])),
        ("pythonic", "Ok.<|python_start|>[now( )]<|python_end|>", Parsed("Ok.", [NOW])),
        ("pythonic", "[ now(),\n weather( city = 'Oslo', ), ] So", Parsed("So", [NOW, OSLO])),
        ("pythonic", "[weather(**{'city': 'Oslo'})]", Parsed("", [OSLO])),
        ("pythonic", '[weather(days="2")]', Parsed("", [("weather", '{"days": 2}')])),
        ("pythonic", "[now(a=1, 2)]", Parsed(")]", [("now", '{"a": 1')], is_cut_short=True)),
        ("pythonic", "[now(a='it's')]", Parsed("", [("now", '{"a": "it\'s"}')])),
        ("seed_oss", "<seed:tool_call><function=now></seed:tool_call>", Parsed("", [NOW])),
    ],
)
def test_variants_of_a_call(name, text, expected):
    check(name, text, expected)


@pytest.mark.parametrize("name", ["glm45", "glm47", "k2_horizon", "minimax_m2"])
def test_the_schema_types_bare_values(name):
    values = {"city": "12", "days": 12, "note": None, "zip": "10115", "exact": False}
    text = markup.WRITERS[name]([("weather", values)])
    check(name, text, Parsed("", [("weather", json.dumps(values))]), tokenizer=MARKED)


def test_glm():
    text = f"\nOn it.<|assistant|>weather \n{OSLO[1]}<|assistant|>now\n{{}}"
    check("glm4", text, Parsed("\nOn it.", [OSLO, NOW]), tokenizer=MARKED)


def ifm_call(body):
    return f"<ifm|tool_calls>\n<ifm|tool_call>{body}</ifm|tool_call>\n</ifm|tool_calls>"


def ifm_typed(key, kind, value):
    tags = zip(("key", "type", "value"), (key, kind, value), strict=True)
    return ifm_call("weather\n" + "".join(f"<ifm|arg_{t}>{x}</ifm|arg_{t}>\n" for t, x in tags))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ifm_call(f'{{"name": "weather", "arguments": {OSLO[1]}}}'), Parsed("", [OSLO])),
        (ifm_typed("city", "integer", "12"), Parsed("", [("weather", '{"city": "12"}')])),
        (ifm_typed("note", "string", "null"), Parsed("", [("weather", '{"note": "null"}')])),
        (ifm_typed("a", "string", "12"), Parsed("", [("weather", '{"a": "12"}')])),
        (ifm_typed("a", "array[integer]", "[1]"), Parsed("", [("weather", '{"a": [1]}')])),
        (ifm_call("now\n") + " Done.", Parsed("Done.", [NOW])),
        (ifm_call("now\n")[:-5], Parsed("", [NOW])),
        (ifm_call("no call"), Parsed(ifm_call("no call"))),
    ],
)
def test_k2_horizon_s_other_forms_of_a_call(text, expected):
    check("k2_horizon", text, expected)


@pytest.mark.parametrize("tokenizer", [TOKENIZER, MARKED])
@pytest.mark.parametrize("tag", ["ifm|think", "ifm|think_fast", "ifm|think_faster"])
def test_k2_horizon_thinks_in_the_block_that_the_prompt_opens(tag, tokenizer):
    opened, thought = f"assistant\n<{tag}>\n", Parsed("Yes", reasoning="Hm.")
    for prompt, text, expected in [
        (opened, f"Hm.\n</{tag}>Yes", thought),
        (opened, "Hm.</ifm|think>Yes", thought),
        (opened, "Hm." + ifm_call("now\n"), Parsed("", [NOW], "Hm.")),
        (f"{opened}</{tag}>\n", "Yes", Parsed("Yes")),
    ]:
        check("k2_horizon", text, expected, prompt=prompt, tokenizer=tokenizer)
