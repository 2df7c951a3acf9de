"""What each kind of structured output lets through, judged by other libraries."""

import json
import re

import jsonschema
import pytest
from transformers import AutoTokenizer

from grammar_walks import Walker, make_tokenizer
from octavo.constraints import StructuredOutputsConfig, StructuredOutputsParams, build_grammar
from octavo.constraints.lark import MAX_GRAMMAR_CHARS
from octavo.errors import InvalidRequest
from octavo.messages import TokenRules

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a", "é", 3, None]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
TREE = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]+$"},
        "child": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    },
    "required": ["code", "child"],
    "additionalProperties": False,
}
NUMBERS = {
    "$defs": {"step": {"type": "integer", "multipleOf": 5, "exclusiveMinimum": -20}},
    "type": "array",
    "prefixItems": [{"type": "number", "minimum": 0.5, "maximum": 2}],
    "items": {"$ref": "#/$defs/step"},
    "minItems": 2,
}


@pytest.fixture(scope="module")
def walker():
    return Walker(make_tokenizer())


def grammar_of(**fields):
    return build_grammar(StructuredOutputsParams(**fields))


def outputs(walker, count=20, **fields):
    rules = TokenRules(grammar=grammar_of(**fields))
    return [walker.walk(rules, seed) for seed in range(count)]


@pytest.mark.parametrize("schema", [PERSON, TREE, NUMBERS])
def test_json_fits_its_schema(walker, schema):
    texts = outputs(walker, json=schema)
    assert len(set(texts)) > 10
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.hub
def test_json_fits_its_schema_with_a_published_tokenizer():
    walker = Walker(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    for text in outputs(walker, count=2, json=PERSON):
        jsonschema.validate(json.loads(text), PERSON)


def optional_properties(count):
    properties = {f"field_{index}": {"type": "boolean"} for index in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def test_hundreds_of_optional_properties(walker):
    schema = optional_properties(520)
    answers = [json.loads(text) for text in outputs(walker, count=2, json=schema)]
    assert any(answers)
    for answer in answers:
        jsonschema.validate(answer, schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad", "problem"),
    [
        (
            {"properties": {"tags": {"uniqueItems": True}}},
            '{"tags": ["a", 1, true]}',
            '{"tags": [1, 1.0]}',
            "property 'tags' does not satisfy uniqueItems",
        ),
        ({"minProperties": 2}, '{"a": 1, "b": 1}', '{"a": 1, "a": 1}', "minProperties"),
        ({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, "4", "6", "oneOf"),
    ],
)
def test_what_no_grammar_can_hold_is_checked_at_the_end(walker, schema, good, bad, problem):
    grammar = grammar_of(json=schema)
    assert walker.finish(grammar, good).error is None
    assert problem in walker.finish(grammar, bad).error


@pytest.mark.parametrize(
    "items", [{"type": "string", "pattern": '^[a",]+$'}, {"type": "integer", "minimum": 1}]
)
def test_a_model_is_kept_from_repeating_an_item(walker, items):
    array = {"type": "array", "items": items, "minItems": 5, "maxItems": 5}
    unique = array | {"uniqueItems": True}
    schema = {
        "type": "array",
        "prefixItems": [unique, array, unique],
        "minItems": 3,
        "items": False,
    }
    narrow = [walker.token(character) for character in '[]", a12\\']
    rules = TokenRules(grammar=grammar_of(json=schema), allowed_token_ids=narrow)
    answers = [json.loads(walker.walk(rules, seed)) for seed in range(15)]
    for answer in answers:
        jsonschema.validate(answer, schema)
    assert any(len(set(plain)) < 5 for _, plain, _ in answers)


def test_every_tagged_value_is_checked(walker):
    structure = {"begin": "<a>", "schema": {"uniqueItems": True}, "end": "</a>"}
    grammar = grammar_of(structural_tag={"structures": [structure], "triggers": ["<a>"]})
    assert walker.finish(grammar, "x <a>[1, 2]</a> <a>[3]</a> y").error is None
    assert "uniqueItems" in walker.finish(grammar, "x <a>[1, 1]</a> <a>[3]</a> y").error


@pytest.mark.parametrize("by_operator", [False, True])
def test_settings(walker, by_operator):
    def grammar(**settings):
        schema = {"properties": {"a": {"type": "object"}}}
        if not by_operator:
            return grammar_of(json=schema, **settings)
        config = StructuredOutputsConfig.from_mapping({"backend": "guidance", **settings})
        return build_grammar(StructuredOutputsParams(json=schema), config=config)

    compact, closed = (
        grammar(disable_any_whitespace=True),
        grammar(disable_additional_properties=True),
    )
    assert walker.accepts(compact, '{"a":{},"b":1}')
    assert not walker.accepts(compact, '{"a": {}}')
    assert walker.accepts(closed, '{"a": {"b": 1}}')
    assert not walker.accepts(closed, '{"a": {}, "b": 1}')


def test_schema_may_be_a_string():
    assert grammar_of(json=json.dumps(PERSON)) == grammar_of(json=PERSON)


def test_json_object_is_an_object(walker):
    assert {type(json.loads(text)) for text in outputs(walker, json_object=True)} == {dict}


def test_whitespace_is_bounded_whatever_the_schema_asks(walker):
    grammar = grammar_of(json={"type": "object", "x-guidance": {"whitespace_flexible": True}})
    assert walker.accepts(grammar, '{"a": 1, "b":[2,3]}')
    for text in ['{"a":  1}', '{"a": 1,  "b": 2}', "{\n}", " {}", '{"a": 1 }']:
        assert not walker.accepts(grammar, text)


@pytest.mark.parametrize(
    "regex", [r"\d{3}-\w+\s?", r"^(yes|no)$", r"a/b\/[/\\]", "[à-ü]{2}\n\"'", r"(?i)ab.", ""]
)
def test_regex_matches_in_full(walker, regex):
    for text in outputs(walker, regex=regex):
        assert re.fullmatch(regex, text, re.ASCII)


def test_every_choice_and_nothing_else_comes_out(walker):
    choices = ["yes", "yes or no", 'a"\\\n', "😀", ".*", "\x7f\x01"]
    assert set(outputs(walker, count=80, choice=choices)) == set(choices)


def test_thousands_of_choices(walker):
    choices = [f"item {number}" for number in range(5_000)]
    assert set(outputs(walker, count=5, choice=choices)) <= set(choices)


def test_fixed_text_may_spell_an_added_token(walker):
    assert set(outputs(walker, choice=["a</think>b"])) == {"a</think>b"}


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= term ("+" term)*\nterm ::= [1-9] | "(" root ")"',
        'start: term ("+" term)*\nterm: /[1-9]/ | "(" start ")"',
    ],
)
def test_gbnf_and_lark(walker, grammar):
    rules = TokenRules(grammar=grammar_of(grammar=grammar))
    for seed in range(20):
        text = walker.walk(rules, seed, favorites=[")"])
        assert re.fullmatch(r"[1-9+()]+", text)
        assert eval(text) == sum(map(int, re.findall(r"\d", text)))


def test_gbnf_rules_may_overlap_what_follows_them(walker):
    grammar = grammar_of(grammar='root ::= word "s"\nword ::= [a-z]+')
    assert walker.accepts(grammar, "cats")
    assert not walker.accepts(grammar, "cat")


@pytest.mark.parametrize(
    ("trigger", "begin", "end"),
    [("<function=", "<function=f>", "</function>"), ("<tool_call>", "<tool_call>", "</tool_call>")],
)
def test_structural_tag_binds_after_its_trigger(walker, trigger, begin, end):
    structure = {"begin": begin, "schema": PERSON, "end": end}
    spec = {"type": "structural_tag", "structures": [structure], "triggers": [trigger]}
    params = StructuredOutputsParams(structural_tag=json.dumps(spec))
    grammar = build_grammar(params, walker.tokenizer.get_added_vocab())
    tagged = begin + '{"name": "Al", "age": 3}' + end
    assert walker.accepts(grammar, "plain text")
    assert walker.accepts(grammar, f"one {tagged} two {tagged}")
    assert not walker.accepts(grammar, f"one {begin}{{}}{end}")
    assert not walker.accepts(grammar, f"one {trigger}")


def nested(depth):
    schema = {"type": "integer"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def one_property(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def chain_of_references(length):
    links = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice"),
        ({"json": "{"}, "malformed"),
        ({"json": "[]"}, "JSON object"),
        ({"json": {"type": "thing"}}, "thing"),
        ({"json": {"contains": {}, "x-guidance": {"lenient": True}}}, "`contains`"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "no value satisfies"),
        ({"json": {"$ref": "https://example.com/schema.json"}}, "no part of this schema"),
        ({"json": {"anyOf": [{"$ref": "#"}]}}, "circle"),
        ({"json": {"items": {"properties": {"a": {"if": {}}}}}}, r"property '\[\].a': .*`if`"),
        ({"json": {"properties": {"a": {"pattern": "(b"}}}}, "property 'a': the pattern"),
        ({"json": {"properties": {"a": {"minLength": "1"}}}}, "property 'a': `minLength`"),
        ({"json": one_property({"type": "string", "pattern": "a^"})}, "property 'a': no value"),
        ({"json": one_property(optional_properties(2_001))}, "property 'a': .*2,000 optional"),
        ({"json": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json": {"const": "\ud800"}}, "surrogate"),
        ({"json": {"const": float("nan")}}, "cannot be enforced"),
        ({"json": {"description": "x" * MAX_GRAMMAR_CHARS}}, "too large"),
        ({"json": nested(100_000)}, "too deeply"),
        ({"json": chain_of_references(20_000)}, "too deep"),
        ({"regex": "(a"}, "invalid regex"),
        ({"regex": "(?=a)b"}, "invalid regex"),
        ({"choice": []}, "one or more strings"),
        ({"choice": ["a", 1]}, "one or more strings"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "start: missing"}, "missing"),
        ({"structural_tag": {"type": "structural_tag", "format": {}}}, "format"),
        ({"structural_tag": {"structures": [{}], "triggers": ["<"]}}, "begin"),
        ({"structural_tag": {"structures": [{}] * 2001, "triggers": ["<"]}}, "at most 2,000"),
        ({"structural_tag": {"structures": [{}], "triggers": ["<"] * 2001}}, "at most 2,000"),
    ],
)
def test_what_cannot_be_enforced_is_refused(fields, reason):
    with pytest.raises(InvalidRequest, match=reason) as refusal:
        grammar_of(**fields)
    assert refusal.value.param == "structured_outputs"
    assert len(str(refusal.value)) < 1_000
