"""Each format's text is parsed to the same answer wherever it is split."""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import json
import random
import re
from dataclasses import dataclass, field
from functools import cache

import pytest

from grammar_walks import SPECIAL, make_tokenizer
from octavo_server.parsing import Arguments, CallStart, ChatFormat, Content, Reasoning, Tool
from server import markup
from server.markup import ANALYSIS, FINAL, NEXT

TOKENIZER = make_tokenizer(SPECIAL[:1])
MARKED = make_tokenizer([*SPECIAL, *markup.TOKENS])  # in which markers are special tokens
REASONING_PARSERS = {"openai": "openai_gptoss", "gemma4": "gemma4"}
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "ratio": {"type": "number"},
    "exact": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "zip": {"$ref": "#/$defs/zip"},
    "extra": {"type": ["object", "array"]},
}
TOOLS = [
    Tool("weather", {"properties": PROPERTIES, "$defs": {"zip": {"enum": ["10115"]}}}),
    Tool("now"),
]
OSLO = ("weather", '{"city": "Oslo"}')
NOW = ("now", "{}")
OSLO_JSON = '{"name": "weather", "arguments": {"city": "Oslo"}}'
NOW_JSON = '{"name": "now", "arguments": {}}'


@dataclass
class Parsed:
    content: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)
    reasoning: str = ""
    is_cut_short: bool = False


@cache
def chat_format(name, tokenizer):
    return ChatFormat.recognize(None, tokenizer, name, REASONING_PARSERS.get(name, "qwen3"))


def new_parser(name, prompt="", tools=TOOLS, tokenizer=TOKENIZER, **options):
    return chat_format(name, tokenizer).parser(prompt, tools, **options)


def parse(name, pieces, **options):
    parser = new_parser(name, **options)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish()
    parsed = Parsed(is_cut_short=parser.is_cut_short)
    for event in events:
        match event:
            case CallStart(index, call_id, function):
                assert index == len(parsed.calls) and re.fullmatch("[a-zA-Z0-9]{9}", call_id)
                parsed.calls.append((function, ""))
            case Arguments(index, text) if text:
                assert index == len(parsed.calls) - 1
                parsed.calls[index] = (parsed.calls[index][0], parsed.calls[index][1] + text)
            case Content(text) if text:
                parsed.content += text
            case Reasoning(text) if text:
                parsed.reasoning += text
            case _:
                pytest.fail(f"{event} is empty")
    assert parser.num_calls == len(parsed.calls)
    return parsed


def check(name, text, expected, **options):
    assert parse(name, text, **options) == expected
    for split in range(len(text) + 1):
        assert parse(name, [text[:split], text[split:]], **options) == expected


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
        ("ratio", "2", 2),
        ("ratio", "NaN", "NaN"),
        ("exact", "True", True),
        ("note", "null", None),
        ("note", "7", "7"),
        ("note", '"a"', '"a"'),
        ("zip", "10115", "10115"),
        ("extra", '{"a": [1, false]}', {"a": [1, False]}),
        ("extra", "{'a': [1, False]}", {"a": [1, False]}),
        ("extra", "{1, 2}", "{1, 2}"),
        ("unlisted", "[1]", [1]),
    ],
)
def test_qwen_xml_types_values_by_the_schema(parameter, text, value):
    arguments = json.dumps({parameter: value})
    expected = Parsed("Ok.", [("weather", arguments), NOW])
    check("qwen3_xml", f"Ok.\n{xml('weather', **{parameter: text})}\n{xml('now')}", expected)


@pytest.mark.parametrize("name", sorted(markup.WRITERS.keys() - {"openai", "glm4"}))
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
    check("gemma4", text, Parsed("", [NOW], "call:a{}"), is_forced=True, tokenizer=MARKED)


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


def test_glm():
    text = f"\nOn it.<|assistant|>weather \n{OSLO[1]}<|assistant|>now\n{{}}"
    check("glm4", text, Parsed("\nOn it.", [OSLO, NOW]), tokenizer=MARKED)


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
    for _ in range(200):
        values = {"city": "".join(rng.choices(FRAGMENTS, k=6)), "days": rng.randint(-9, 99)}
        parsed = parse(name, shatter(WRITERS[name](values), rng))
        assert [json.loads(arguments) for _, arguments in parsed.calls] == [values]
        assert not parsed.content and not parsed.is_cut_short


@pytest.mark.parametrize("name", WRITERS)
def test_any_text_parses_the_same_in_pieces(name):
    rng = random.Random(0)
    fragments = fragments_of(name)
    for _ in range(600):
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
