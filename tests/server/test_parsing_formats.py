"""Each format's text is parsed to the same answer wherever it is split."""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import json
import random
import re

import pytest

from octavo.frontend.chat.call_formats import call_writer
from octavo.frontend.parsing import Arguments, Content
from octavo.frontend.parsing.recognition import TOOL_PARSERS
from server import markup
from server.markup import ANALYSIS, FINAL, NEXT
from server.splitting import MARKED, NOW, OSLO, TOKENIZER, TOOLS, Parsed, check, new_parser, parse

OSLO_JSON = '{"name": "weather", "arguments": {"city": "Oslo"}}'
NOW_JSON = '{"name": "now", "arguments": {}}'


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(name, **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return tagged(f"<function={name}>\n{body}</function>")


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", "<think>\nHm.\n\nSo.\n</think>\n\nYes.\n", Parsed("Yes.\n", reasoning="Hm.\n\nSo.")),
        ("", "<think>\n\n</think>\n\n  Yes", Parsed("  Yes")),
        ("", "<think>a </thin", Parsed(reasoning="a </thin")),
        ("", "\n<thing> <think>a</think>", Parsed("\n<thing> <think>a</think>")),
        ("", "<thi", Parsed("<thi")),
        ("user: <think>?\nassistant:", "Yes", Parsed("Yes")),
        ("assistant\n<think>\n", "Hm.</think>Yes</think>", Parsed("Yes</think>", reasoning="Hm.")),
        ("assistant\n<think>\n", "<think>Hm.", Parsed(reasoning="Hm.")),
        ("<think>\n\n</think>\n\n", "<think>a", Parsed("<think>a")),
    ],
)
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_thinking(prompt, text, expected, tools):
    check("hermes", text, expected, prompt=prompt, tools=tools)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"On it.\n\n{tagged(OSLO_JSON)}\n{tagged(NOW_JSON)}\n", Parsed("On it.", [OSLO, NOW])),
        (f"{tagged(NOW_JSON)}\nDone.", Parsed("Done.", [NOW])),
        (f"<think>{tagged('x')}</think>{tagged(NOW_JSON)}", Parsed("", [NOW], tagged("x"))),
        (tagged('{"arguments": {"city": "Oslo"}, "id": 1, "name": "weather"}'), Parsed("", [OSLO])),
        (tagged('{\n  "name": "now",\n  "arguments": {},\n  "id": [1]\n}'), Parsed("", [NOW])),
        (tagged(json.dumps({"name": "weather", "arguments": OSLO[1]})), Parsed("", [OSLO])),
        (tagged('{"name": "now", "arguments": null}'), Parsed("", [NOW])),
        (tagged('{"name": "other" }'), Parsed("", [("other", "{}")])),
        (tagged(f"{OSLO_JSON}\n{NOW_JSON}"), Parsed("", [OSLO, NOW])),
        (f"<tool_call>[{OSLO_JSON}]</tool_call>", Parsed("", [OSLO])),
        (tagged(f"[ {OSLO_JSON} , {NOW_JSON}, ]"), Parsed("", [OSLO, NOW])),
        (f"<tool_call>[{NOW_JSON}</tool_call>", Parsed("", [NOW])),
        (f"<tool_call>[{NOW_JSON}]</tool_c", Parsed("", [NOW])),
        ("<tool_call>[]</tool_call>No need.", Parsed("No need.")),
        ("<tool_call>[1, 2]</tool_call>", Parsed("<tool_call>[1, 2]</tool_call>")),
        (f"<tool_call>{OSLO_JSON}<tool_call>{NOW_JSON}", Parsed("", [OSLO, NOW])),
        (f"Use <tool_call> so: {tagged(NOW_JSON)}", Parsed("Use <tool_call> so:", [NOW])),
        (
            tagged('{"name": "now", "arguments": {"a": [1}'),
            Parsed("", [("now", '{"a": [1}\n')], is_cut_short=True),
        ),
    ],
)
def test_hermes(text, expected):
    check("hermes", text, expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"name": "weather", "parameters": {"city": "Oslo"}}', Parsed("", [OSLO])),
        ('\n{"type": "function", "name": "now", "parameters": {}}', Parsed("", [NOW])),
        (f"<|python_tag|>{OSLO_JSON}; {NOW_JSON}", Parsed("", [OSLO, NOW])),
        (f"Wait. <|python_tag|>{NOW_JSON}", Parsed("Wait.", [NOW])),
    ],
)
def test_llama(text, expected):
    check("llama3_json", text, expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"[TOOL_CALLS] [{OSLO_JSON}, {NOW_JSON}]", Parsed("", [OSLO, NOW])),
        ('Ok[TOOL_CALLS][{"name": "now", "arguments": {}, "id": "a"}]', Parsed("Ok", [NOW])),
        (f"[TOOL_CALLS]weather[ARGS]{OSLO[1]}[TOOL_CALLS]now[ARGS]{{}}", Parsed("", [OSLO, NOW])),
        ("[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}", Parsed("", [NOW])),
        ("[TOOL_CALLS]now{}", Parsed("", [NOW])),
    ],
)
def test_mistral(text, expected):
    check("mistral", text, expected)


@pytest.mark.parametrize(
    ("parameter", "text", "value"),
    [
        ("city", "12", "12"),
        ("city", '\n  a "b"\\\n</param\n', '\n  a "b"\\\n</param\n'),
        ("city", "", ""),
        ("days", "12", 12),
        ("days", "soon", "soon"),
        ("days", "1,000", "1,000"),
        ("days", "1_000", 1000),
        ("ratio", "2", 2),
        pytest.param("ratio", "9" * 310 + "+1j", "9" * 310 + "+1j", id="overflow"),
        ("ratio", "NaN", "NaN"),
        ("exact", "True", True),
        ("note", "null", None),
        ("note", "7", "7"),
        ("note", '"a"', '"a"'),
        ("zip", "10115", "10115"),
        ("extra", '{"a": [1, false]}', {"a": [1, False]}),
        ("extra", "{'a': [1, False]}", {"a": [1, False]}),
        ("extra", "{1, 2}", "{1, 2}"),
        ("extra", "1, 2", [1, 2]),
        ("unlisted", "[1]", [1]),
        ("unlisted", "(1, None)", [1, None]),
        ("unlisted", "False", False),
        ("unlisted", "0x10", "0x10"),
        ("unlisted", "1,5", "1,5"),
        ("unlisted", "12 #4", "12 #4"),
    ],
)
def test_qwen_xml_types_values_by_the_schema(parameter, text, value):
    arguments = json.dumps({parameter: value})
    expected = Parsed("Ok.", [("weather", arguments), NOW])
    check("qwen3_xml", f"Ok.\n{xml('weather', **{parameter: text})}\n{xml('now')}", expected)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "a < b <tool <tool_call"),
        ("hermes", " text and space \n"),
        ("hermes", tagged("not json")),
        ("hermes", tagged('{"city": "Oslo"}')),
        ("hermes", tagged('{"name": 3}')),
        ("hermes", '<tool_call>{"name": "wea'),
        ("qwen3_xml", "<tool_call>\n<function=a\nb"),
        ("llama3_json", '{"name": "Ada", "parameters": {}}'),
        ("llama3_json", '{"name": "now", "age": 3}'),
        ("llama3_json", f"Write {OSLO_JSON}"),
        ("llama3_json", "<|python_tag|>print(1)"),
        ("gemma4", "<|tool_call>call:now<tool_call|> <|tool_call>now{}"),
        ("deepseek_v31", "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>now {}"),
        ("deepseek_v4", '<｜DSML｜tool_calls><｜DSML｜invoke name="">'),
        ("glm4", "now\nor never"),
        ("glm47", "<tool_call>now or never"),
        ("kimi_k2", "<|tool_calls_section_begin|><|tool_call_begin|>functions.now:0 {}"),
        ("minimax_m2", "<minimax:tool_call><invoke>"),
        ("phi4_mini_json", "[] import functools; functools[0]"),
        ("phi4_mini_json", '[{"name": "Ada", "arguments": {}}]'),
        ("pythonic", "[later(a=1)]"),
        ("pythonic", "[now(1), now()]"),
        ("pythonic", "Write [now()]"),
        ("lfm2", "[now()]"),
        ("glm4", "later\n{}"),
        ("openai", "  json and other text with no header"),
        ("mistral", "[TOOL] [TOOL_CALLS] is a token [TOOL_CALLS][1]"),
    ],
)
def test_text_that_only_looks_like_a_call_is_kept(name, text):
    check(name, text, Parsed(text))


def test_calls_are_text_without_tools():
    check("hermes", tagged(NOW_JSON), Parsed(tagged(NOW_JSON)), tools=[])


def test_only_the_first_call_is_kept_unless_parallel():
    text = tagged(OSLO_JSON) + tagged(NOW_JSON) + '<tool_call>{"name": "now", "arguments": {'
    check("hermes", text, Parsed("", [OSLO]), parallel=False)


WRITERS = {
    "hermes": lambda values: tagged(json.dumps({"name": "weather", "arguments": values})),
    "llama3_json": lambda values: json.dumps({"name": "weather", "parameters": values}),
    "mistral": lambda values: f"[TOOL_CALLS]weather[ARGS]{json.dumps(values)}",
    "qwen3_xml": lambda values: xml("weather", **values),
    **{
        name: lambda values, write=write: write([("weather", values)])
        for name, write in markup.WRITERS.items()
    },
}
FRAGMENTS = [
    *'{}[]",:;\\<> \né😀',
    *["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "[TOOL_CALLS]"],
    *["[ARGS]", "<function=now>", "</function>", "<parameter=city>", "<parameter=days>", "null"],
    *['{"name": "now"', '"arguments":', NOW_JSON, "now", "1"],
]


def fragments_of(name):
    """The pieces of a format's own markup, and some that belong to others."""
    text = WRITERS[name]({"city": "a", "days": [1]}) + "</parameter>"
    text += {"openai": ANALYSIS + NEXT + FINAL, "gemma4": "<|channel><channel|>"}.get(name, "")
    own = re.findall(r"<[^<>]*>|[^<]+", text)
    return FRAGMENTS + own * 3


def shatter(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 20)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize("name", WRITERS)
def test_arguments_survive_whatever_they_hold(name):
    rng = random.Random(0)
    for _ in range(100):
        values = {"city": "".join(rng.choices(FRAGMENTS, k=6)), "days": rng.randint(-9, 99)}
        parsed = parse(name, shatter(WRITERS[name](values), rng))
        assert [json.loads(arguments) for _, arguments in parsed.calls] == [values]
        assert not parsed.content and not parsed.is_cut_short


@pytest.mark.parametrize("name", WRITERS)
def test_any_text_parses_the_same_in_pieces(name):
    rng = random.Random(0)
    fragments = fragments_of(name)
    for _ in range(400):
        text = "".join(rng.choices(fragments, k=rng.randint(0, 12)))
        tokenizer = rng.choice([TOKENIZER, MARKED])
        options = {"tokenizer": tokenizer, "prompt": markup.ASSISTANT}
        whole = parse(name, [text], **options)
        assert parse(name, shatter(text, rng), **options) == whole
        if tokenizer is MARKED:
            kept = tokenizer.convert_ids_to_tokens(new_parser(name, **options).special_token_ids)
            assert not any(token in whole.content or token in whole.reasoning for token in kept)
        elif not (whole.calls or name == "openai" or re.search(r"<think>|<\|channel>", text)):
            assert whole.content == text


@pytest.mark.parametrize("name", WRITERS)
def test_a_call_is_cut_short_exactly_while_its_arguments_are_not_whole(name):
    values = {"city": "Oslo", "days": 12}
    text = WRITERS[name](values)
    for length in range(len(text) + 1):
        parsed = parse(name, [text[:length]])
        if parsed.calls:
            assert parsed.is_cut_short == (parsed.calls[0][1] != json.dumps(values))
            assert not parsed.content
        elif name == "openai" and length >= len("<|channel|>"):
            assert parsed == Parsed()  # a header is never content
        else:
            assert parsed == Parsed(text[:length])


@pytest.mark.parametrize("name", WRITERS)
def test_text_and_string_arguments_are_passed_on_as_they_arrive(name):
    assert new_parser(name).feed("Hello") == [Content("Hello")]
    parser = new_parser(name)
    parser.feed(WRITERS[name]({"city": "Oslo"}).partition("slo")[0])
    assert parser.feed("sl") == [Arguments(0, "sl")]


@pytest.mark.parametrize("template", ["", "<tool_call>"])
@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_calls_that_are_written_into_a_prompt_are_in_the_form_that_is_read(name, template):
    arguments = {"city": 'Zü "rich"', "days": 2, "exact": False, "extra": {"a": ["b", None]}}
    calls = [("weather", arguments), ("now", {})]
    parsed = parse(name, [call_writer(template, name)(calls)])
    assert [(function, json.loads(text)) for function, text in parsed.calls] == calls
    assert not parsed.content
