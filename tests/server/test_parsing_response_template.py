"""The parser `hf`, against transformers' reading of the whole answer."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grammar_walks import SPECIAL, Walker, make_tokenizer
from octavo.errors import StartupError
from octavo.frontend.parsing import ChatFormat, Content, Reasoning
from octavo.messages import TokenRules
from server.splitting import NOW, TOOLS, Parsed, collect

pytest.importorskip("transformers.utils.chat_parsing.response_templates")

PROMPT = "<|turn|>me\n<idea>Old</idea>Hello<|end|><|turn|>you\nHi<|end|><|turn|>me\n"
FUNCTION = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
CALLS = {
    "json": {
        "open_pattern": r"<\|python_tag\|>(?P<name>\w+)",
        "close_pattern": r";|<\|end\|>",
        "content": "json",
        "transform": FUNCTION,
    },
    "lines": {
        "open_pattern": r"<do (?P<name>\w+)>",
        "close": "</do>",
        "content": "kv-lines",
        "transform": FUNCTION,
    },
}
WRITERS = {
    "json": lambda name, values: f"<|python_tag|>{name}{json.dumps(values)};",
    "lines": lambda name, values: "\n".join(
        [f"<do {name}>", *(f"{key}: {value}" for key, value in values.items()), "</do>"]
    ),
}
WORDS = st.text('ab é<"{', max_size=8)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={"city": WORDS | st.just("12"), "days": st.integers(-9, 99), "exact": st.booleans()},
)


@cache
def tokenizer_for(style):
    tokenizer = make_tokenizer(SPECIAL)
    fields = {
        "thinking": {"open": "<idea>", "close": "</idea>"},
        "tool_calls": {**CALLS[style], "repeats": True},
        "content": {"close": "<|end|>"},
    }
    tokenizer.response_template = {"start_anchor": "<|turn|>me\n", "fields": fields}
    return tokenizer


def read(style, pieces, prompt=PROMPT, tools=TOOLS):
    return collect(
        ChatFormat.recognize("", tokenizer_for(style)).parser_factory(prompt, tools)(), pieces
    )


@pytest.mark.parametrize("style", CALLS)
@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(WORDS, WORDS, st.lists(ARGUMENTS, max_size=2), st.booleans())
def test_an_answer_is_read_as_transformers_reads_it(style, thought, content, calls, is_open):
    prompt, start = (PROMPT + "<idea>", "") if is_open else (PROMPT, "<idea>")
    text = f"{start}{thought}</idea>{content}" + "".join(
        WRITERS[style]("weather", values) for values in calls
    )
    schemas = [{"name": tool.name, "parameters": tool.parameters} for tool in TOOLS]
    expected = tokenizer_for(style).parse_response(text, prefix=prompt, tools=schemas)
    parsed = read(style, [text], prompt)
    assert read(style, text, prompt) == parsed
    assert parsed.reasoning.rstrip() == expected.get("thinking", "")
    assert parsed.content.rstrip() == expected.get("content", "")
    assert [{"name": name, "arguments": json.loads(source)} for name, source in parsed.calls] == [
        call["function"] for call in expected.get("tool_calls", [])
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|python_tag|>now{}", Parsed("", [NOW])),
        ("<|python_tag|>now{oops};<|python_tag|>now{};", Parsed("{oops}", [NOW])),
        ('<|python_tag|>now{"a": NaN};', Parsed('{"a": NaN}')),
        ("<|python_tag|>now[1];", Parsed("[1]")),
        ("<idea>Hm", Parsed(reasoning="Hm")),
    ],
)
def test_an_answer_that_is_broken_or_ends_early(text, expected):
    assert read("json", [text]) == read("json", text) == expected


def test_calls_are_text_without_tools_and_a_prefill_is_not_repeated():
    assert read("lines", " is <do now></do>", PROMPT + "It", []) == Parsed(" is <do now></do>")


def test_a_forced_call_follows_the_templates_think_block():
    walker = Walker(tokenizer_for("json"))
    chat_format = ChatFormat.recognize("", walker.tokenizer, "hf", "hf")
    rules = TokenRules(grammar=chat_format.tool_grammar(TOOLS[1:], parallel=False))
    prompt = PROMPT + "<idea>"
    text = walker.walk(chat_format.with_thinking(rules, prompt, budget=3), 0)
    parsed = collect(chat_format.parser_factory(prompt, TOOLS, has_grammar=True)(), text)
    assert parsed.reasoning and not parsed.content
    assert [(name, json.loads(source)) for name, source in parsed.calls] == [("now", {})]


def test_a_known_or_named_format_goes_first():
    tokenizer, text = tokenizer_for("lines"), "<idea>a</idea>b"

    def events(*names):
        parser = ChatFormat.recognize("[TOOL_CALLS]", tokenizer, *names).parser_factory(PROMPT)()
        return parser.feed(text) + parser.finish()

    assert events() == events("hermes") == [Content(text)]
    assert events("hf") == events("hermes", "hf") == [Reasoning("a"), Content("b")]


def test_a_template_without_calls_leaves_them_to_the_chat_templates_format():
    tokenizer = make_tokenizer()
    fields = {"thinking": {"open": "<idea>", "close": "</idea>"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "<|turn|>me\n", "fields": fields}
    parser = ChatFormat.recognize("[TOOL_CALLS]", tokenizer, None, "hf").parser_factory(
        PROMPT, TOOLS
    )()
    assert collect(parser, "<idea>a</idea>[TOOL_CALLS]now{}") == Parsed("", [NOW], "a")
    with pytest.raises(StartupError, match="describes no tool_calls"):
        ChatFormat.recognize("[TOOL_CALLS]", tokenizer, "hf")


@pytest.mark.parametrize("template", [None, {"fields": {}}, {"version": 9}])
def test_a_missing_or_bad_template_is_refused_only_if_asked_for(template):
    tokenizer = make_tokenizer()
    tokenizer.response_template = template
    assert ChatFormat.recognize("", tokenizer).parser_factory("")().feed("Hi") == [Content("Hi")]
    with pytest.raises(StartupError, match=r"response_template.*leave the flag out"):
        ChatFormat.recognize("", tokenizer, "hf")
