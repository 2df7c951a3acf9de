"""Recognizing a model's format, and forcing calls that the parser then reads."""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import json
import re

import jsonschema
import pytest

from grammar_walks import ADDED, SPECIAL, Walker, make_tokenizer
from octavo.constraints import lark
from octavo.errors import InvalidRequest, StartupError
from octavo.frontend.parsing import Arguments, CallStart, ChatFormat, Content, Reasoning, Tool
from octavo.frontend.parsing.recognition import TOOL_PARSERS
from octavo.messages import TokenRules
from server import markup

TOKENIZER = make_tokenizer()
MARKED = make_tokenizer([*SPECIAL, *markup.TOKENS])
TOKENIZERS = {
    "with markers": TOKENIZER,
    "special": MARKED,
    "added": make_tokenizer(SPECIAL, [*ADDED, *markup.TOKENS]),
    "before [ARGS]": make_tokenizer(SPECIAL[:-1], ADDED),
    "without markers": make_tokenizer(SPECIAL[:1], []),
}
TOOLS = [
    Tool("now"),
    Tool(
        "weather",
        {
            "type": "object",
            "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
            "properties": {
                "city": {"type": "string", "description": "Where"},
                "unit": {"type": "string", "enum": ["C", "1"]},
                "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
                "hour": {"type": ["integer", "null"]},
                "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            },
            "required": ["city", "days"],
        },
    ),
    Tool("dial", {"properties": {"code": {"type": "string", "pattern": "^[0-9]{3}$"}}}),
]
FAVORITES = ["\n</parameter>", '<|"|>', "</｜DSML｜parameter>", "</arg_value>", ")", "'"]
FAVORITES += ["</ifm|arg_value>"]
NOW = [("now", {})]


def calls_in(parser, text):
    calls = []
    for event in parser.feed(text) + parser.finish():
        assert not isinstance(event, Content), text
        if isinstance(event, CallStart):
            calls.append([event.name, ""])
        elif isinstance(event, Arguments):
            calls[-1][1] += event.text
    assert not parser.is_cut_short
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("'<tool_call>' + call | tojson", '<tool_call>{"name": "now"}</tool_call>'),
        ("<tool_call><function=f><parameter=p>", "<tool_call><function=now></function>"),
        ("<|start_header_id|>ipython<|end_header_id|>", '{"name": "now", "parameters": {}}'),
        ("[AVAILABLE_TOOLS] [TOOL_CALLS]", "[TOOL_CALLS]now[ARGS]{}"),
        ("<|channel|>final<|message|>", markup.harmony(NOW)),
        ("<|tool_call>call:", markup.gemma(NOW)),
        ("<｜tool▁sep｜> ```json", markup.WRITERS["deepseek_v3"](NOW)),
        ("<｜tool▁sep｜>", markup.WRITERS["deepseek_v31"](NOW)),
        ("message.tool_calls <｜DSML｜function_calls>", markup.WRITERS["deepseek_v32"](NOW)),
        ("<｜DSML｜tool_calls>", markup.WRITERS["deepseek_v4"](NOW)),
        ("[gMASK] message.metadata", markup.glm(NOW)),
        ("<tool_call><arg_key>", markup.WRITERS["glm45"](NOW)),
        ("<minimax:tool_call>", markup.minimax(NOW)),
        ("<ifm|tool_call><ifm|arg_key>", markup.k2_horizon(NOW)),
        ("tool_declare<|im_middle|>", markup.kimi(NOW)),
        ("<|start_header_id|>ipython [func_name1(a=1)]", "[now()]"),
        ("<|tool_call_start|>", markup.WRITERS["lfm2"](NOW)),
        ("</functions> <function_calls>", markup.WRITERS["olmo3"](NOW)),
        ("<|tool|><|/tool|>", markup.phi(NOW)),
        ("functools[", markup.phi(NOW)),
        ("<seed:tool_call><function=", "<seed:tool_call><function=now></function>"),
        ("{{ messages }}", '<tool_call>{"name": "now"}</tool_call>'),
    ],
)
def test_the_template_tells_the_format(template, text):
    parser = ChatFormat.recognize(template, TOKENIZER).parser_factory("", TOOLS)()
    assert calls_in(parser, text) == [("now", {})]


@pytest.mark.parametrize(
    ("template", "name", "text", "expected"),
    [
        ("split('</think>')", None, "<think>a</think>b", [Reasoning("a"), Content("b")]),
        ("[THINK]", None, "[THINK]a[/THINK]b", [Reasoning("a"), Content("b")]),
        ("[THINK]", "deepseek_r1", "<think>a</think>b", [Reasoning("a"), Content("b")]),
        ("<|channel>", None, "<|channel>thought\na<channel|>b", [Reasoning("a"), Content("b")]),
        ("", "openai_gptoss", f"{markup.ANALYSIS}a<|end|>b", [Reasoning("a"), Content("b")]),
        ("", "nemotron_v3", "<think>a</think>b", [Reasoning("a"), Content("b")]),
        ("</seed:think>", None, "<seed:think>a</seed:think>b", [Reasoning("a"), Content("b")]),
        ("<ifm|think>", None, "<ifm|think>a</ifm|think>b", [Reasoning("a"), Content("b")]),
        ("", None, "<think>a</think>b", [Content("<think>a</think>b")]),
    ],
)
def test_the_template_or_a_name_tells_the_think_tags(template, name, text, expected):
    assert (
        ChatFormat.recognize(template, TOKENIZER, None, name).parser_factory("")().feed(text)
        == expected
    )


def test_a_parsers_name_overrides_the_template_and_must_be_known():
    parser = ChatFormat.recognize("<tool_call>", TOKENIZER, "mistral").parser_factory("", TOOLS)()
    assert calls_in(parser, "[TOOL_CALLS]now{}") == [("now", {})]
    with pytest.raises(StartupError, match=r"--tool-call-parser.*hermes"):
        ChatFormat.recognize("", TOKENIZER, "unknown")
    with pytest.raises(StartupError, match="both calls and reasoning"):
        ChatFormat.recognize("<|channel|><|message|>", TOKENIZER, None, "qwen3")


def test_special_tokens_are_kept_only_when_a_marker_is_one():
    mistral = ChatFormat.recognize("[TOOL_CALLS]", TOKENIZER)
    qwen = ChatFormat.recognize("<tool_call><think>", TOKENIZER)
    kept = mistral.parser_factory("", TOOLS)().special_token_ids
    assert set(TOKENIZER.convert_ids_to_tokens(kept)) == {"[TOOL_CALLS]", "[ARGS]"}
    assert not mistral.parser_factory("")().special_token_ids
    assert not qwen.parser_factory("", TOOLS)().special_token_ids


each_format = pytest.mark.parametrize(
    ("name", "vocabulary"),
    [
        ("hermes", "with markers"),
        (None, "without markers"),
        ("qwen3_xml", "with markers"),
        ("llama3_json", "with markers"),
        ("mistral", "with markers"),
        ("mistral", "before [ARGS]"),
        ("mistral", "without markers"),
        ("openai", "special"),
        ("gemma4", "special"),
        ("gemma4", "without markers"),
        ("deepseek_v3", "added"),
        ("deepseek_v31", "added"),
        ("deepseek_v32", "special"),
        ("deepseek_v4", "added"),
        ("glm4", "special"),
        ("glm45", "added"),
        ("glm47", "special"),
        ("minimax_m2", "added"),
        ("k2_horizon", "added"),
        ("kimi_k2", "special"),
        ("pythonic", "without markers"),
        ("lfm2", "special"),
        ("olmo3", "without markers"),
        ("phi4_mini_json", "added"),
        ("seed_oss", "without markers"),
    ],
)


@each_format
def test_forced_calls_fit_their_tools(name, vocabulary):
    walker = Walker(TOKENIZERS[vocabulary])
    chat_format = ChatFormat.recognize(None, walker.tokenizer, name)
    rules = TokenRules(grammar=chat_format.tool_grammar(TOOLS))
    schemas = {tool.name: tool.parameters or {"maxProperties": 0} for tool in TOOLS}
    called, most_calls = set(), 0
    may_repeat = name not in ("llama3_json", "openai")
    for seed in range(60):
        text = walker.walk(rules, seed, [*FAVORITES, *[TOOLS[seed % 3].name] * 4])
        calls = calls_in(chat_format.parser_factory("", TOOLS)(), text)
        assert calls
        for function, arguments in calls:
            jsonschema.validate(arguments, schemas[function])
            called.add(function)
        most_calls = max(most_calls, len(calls))
        if seed >= 5 and called == schemas.keys() and (most_calls > 1 or not may_repeat):
            break
    assert called == schemas.keys()
    assert (most_calls > 1) == may_repeat

    rules = TokenRules(grammar=chat_format.tool_grammar(TOOLS[:1], parallel=False))
    for seed in range(4):
        assert calls_in(chat_format.parser_factory("", TOOLS)(), walker.walk(rules, seed)) == NOW


@each_format
def test_beside_a_json_format_the_model_may_still_call(name, vocabulary):
    walker = Walker(TOKENIZERS[vocabulary])
    chat_format = ChatFormat.recognize(None, walker.tokenizer, name)
    # It opens as Llama's calls do.
    schema = {"properties": {"name": {"const": "Oslo"}}, "required": ["name"], "type": "object"}
    own = f"start: {lark.json_value(schema | {'additionalProperties': False})}"
    prompt, lead = ("<|end|>", markup.ASSISTANT + markup.FINAL) if name == "openai" else ("", "")
    grammar = chat_format.content_grammar(own, prompt, TOOLS)
    assert walker.accepts(grammar, lead + '{"name": "Oslo"}')
    assert not walker.accepts(grammar, lead + '{"name": "Rome"}')
    texts = (walker.walk(TokenRules(grammar=grammar), seed, FAVORITES) for seed in range(20))
    text = next(text for text in texts if not text.endswith('"Oslo"}'))
    assert calls_in(chat_format.parser_factory("", TOOLS)(), text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'),
        ("llama3_json", '{"name": "now", "parameters": {}}'),
        ("mistral", "[TOOL_CALLS]now[ARGS]{}"),
        ("pythonic", r"[weather(city='it\'s', days=[1]), now()]"),
        (
            "qwen3_xml",
            "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
            "<parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
def test_a_forced_call_is_written_as_the_model_would_write_it(name, text):
    grammar = ChatFormat.recognize(None, TOKENIZER, name).tool_grammar(TOOLS)
    assert Walker(TOKENIZER).accepts(grammar, text)


@pytest.mark.parametrize("name", markup.WRITERS)
def test_a_forced_call_may_leave_out_only_what_is_optional(name):
    walker = Walker(TOKENIZERS["added"])
    grammar = ChatFormat.recognize(None, walker.tokenizer, name).tool_grammar(TOOLS)

    def accepts(function, **values):
        lead = markup.ASSISTANT if name == "openai" else ""
        return walker.accepts(grammar, lead + markup.WRITERS[name]([(function, values)]))

    assert accepts("now")
    # A bare string could not be held to a pattern, so these formats force JSON for it.
    assert accepts("dial") == (name not in ("glm45", "glm47", "k2_horizon", "minimax_m2"))
    assert accepts("weather", city='a "</b>\n', days=[1], note=None)
    assert accepts("weather", city="", days=[], hour=3)
    assert not accepts("weather", days=[1])
    assert not accepts("weather", city="Oslo")
    assert not accepts("weather", city="Oslo", days=[8])


def wide_tool(width, parameter):
    properties = {f"p{index}": parameter for index in range(width)}
    definitions = {"level": {"type": "integer", "maximum": 3, "description": "x" * 100 * width}}
    return Tool("f" * width, {"properties": properties, "$defs": definitions})


@pytest.mark.parametrize("parameter", [{"type": "integer"}, {"$ref": "#/$defs/level"}])
@pytest.mark.parametrize("name", markup.WRITERS)
def test_a_forced_call_takes_work_in_proportion_to_its_tool(name, parameter, monkeypatch):
    tool, written, dumps = wide_tool(300, parameter), [], json.dumps
    size = len(dumps(tool.parameters))
    monkeypatch.setattr(
        json, "dumps", lambda *a, **k: written.append(dumps(*a, **k)) or written[-1]
    )
    TOOL_PARSERS[name]({}).grammar([tool], parallel=True)
    assert 0 < sum(map(len, written)) < 10 * size


def test_a_tool_with_many_references_is_forced_as_json():
    tool, walker = wide_tool(120, {"$ref": "#/$defs/level"}), Walker(TOKENIZER)
    grammar = ChatFormat.recognize(None, TOKENIZER, "qwen3_xml").tool_grammar([tool])
    for level in (3, 4):
        call = json.dumps({"name": tool.name, "arguments": {"p7": level}})
        assert walker.accepts(grammar, f"<tool_call>\n{call}\n</tool_call>") == (level == 3)


@pytest.mark.parametrize("name", sorted(markup.WRITERS.keys() - {"phi4_mini_json"}))
def test_a_name_that_a_format_cannot_write_is_refused(name):
    with pytest.raises(InvalidRequest, match="cannot call a tool named"):
        ChatFormat.recognize(None, MARKED, name).tool_grammar([Tool("a\nb")])


@pytest.mark.parametrize("prompt", [markup.ASSISTANT, f"{markup.ASSISTANT}{markup.FINAL}It is"])
def test_a_grammar_binds_only_harmonys_final_channel(prompt):
    walker = Walker(MARKED)
    chat_format = ChatFormat.recognize(None, MARKED, "openai")
    prompt = chat_format.before_rules(prompt)
    grammar = chat_format.content_grammar('start: "yes" | "no" start', prompt)
    rules = chat_format.with_thinking(TokenRules(grammar=grammar), prompt, budget=9)
    kinds = set()
    for seed in range(10):
        parser = chat_format.parser_factory(prompt)()
        events = parser.feed(walker.walk(rules, seed, [markup.FINAL])) + parser.finish()
        assert re.fullmatch("(no)*yes", "".join(e.text for e in events if isinstance(e, Content)))
        kinds |= set(map(type, events))
    assert (Reasoning in kinds) == (markup.FINAL not in prompt)


@pytest.mark.parametrize("prompt", ["assistant\n", "assistant\n<think>\n"])
def test_a_model_thinks_within_its_budget_before_a_named_call(prompt):
    walker = Walker(TOKENIZER)
    chat_format = ChatFormat.recognize("<tool_call><think>", TOKENIZER)
    rules = TokenRules(grammar=chat_format.tool_grammar(TOOLS[:1], parallel=False))
    rules = chat_format.with_thinking(rules, prompt, budget=5)
    texts = [walker.walk(rules, seed) for seed in range(10)]
    assert any("</think>" in text for text in texts)
    for text in texts:
        assert calls_in(chat_format.parser_factory(prompt, TOOLS)(), text) == [("now", {})]


def test_a_grammar_binds_what_follows_any_of_k2_horizon_s_end_tags():
    walker, prompt = Walker(TOKENIZERS["added"]), "assistant\n<ifm|think_fast>\n"
    chat_format = ChatFormat.recognize("<ifm|tool_call><ifm|think>", walker.tokenizer)
    rules = TokenRules(grammar=chat_format.tool_grammar(TOOLS[:1], parallel=False))
    for budget, end in (0, "</ifm|think_fast>"), (50, "</ifm|think>"):
        text = walker.walk(chat_format.with_thinking(rules, prompt, budget), 0, ["</ifm|think>"])
        assert re.search(r"</ifm\|think\w*>", text)[0] == end
        assert calls_in(chat_format.parser_factory(prompt, TOOLS, has_grammar=True)(), text) == NOW


def test_thinking_adds_no_rules_where_none_are_needed():
    chat_format = ChatFormat.recognize("<think>", TOKENIZER)
    rules = TokenRules(grammar='start: "a"')
    assert chat_format.with_thinking(None, "<think>") is None
    assert chat_format.with_thinking(rules, "<think>\n\n</think>\n\n", budget=5) == rules


@pytest.mark.parametrize(
    "tools",
    [
        [],
        [Tool("")],
        [Tool("f", {"type": "string"})],
        [Tool("f", {"properties": {"a": {"type": "array", "contains": {}}}})],
        [Tool("f", {"properties": {"a": 3}})],
        [Tool("f", {"properties": [], "required": 3})],
    ],
)
def test_tools_that_cannot_be_forced_are_refused(tools):
    with pytest.raises(InvalidRequest) as refusal:
        ChatFormat.recognize(None, TOKENIZER, "qwen3_xml").tool_grammar(tools)
    assert refusal.value.param == "tools"
