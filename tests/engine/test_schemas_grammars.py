"""Grammars of random schemas, against `jsonschema`, `re` and exact arithmetic."""

import itertools
import json
import random
import re
from decimal import Decimal

import jsonschema
import pytest

from byte_walks import Language
from octavo.schemas.schema import SchemaError, read_schema
from octavo.schemas.validation import Validator

VALUES = [None, True, False, 0, 1, -2, 2.5, "", "a", "ab", "b", [], [1], ["a", "a"], {}, {"a": 1}]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_schema(rng, depth=0):
    def inner():
        return random_schema(rng, depth + 1)

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample("abc", rng.randint(1, 3))

    plain = {
        "enum": lambda: rng.sample(VALUES, 4),
        "minimum": lambda: rng.choice([-3, 0, 0.5]),
        "exclusiveMaximum": lambda: rng.choice([-1, 0, 2.5, 40]),
        "multipleOf": lambda: rng.choice([2, 3]),
        "pattern": lambda: rng.choice(["^a", "b", "^[ab]{1,2}$", "^(?!a)"]),
        "required": names,
        "uniqueItems": lambda: True,
        **dict.fromkeys(["minLength", "minItems", "minProperties"], lambda: rng.randint(0, 2)),
        **dict.fromkeys(["maxLength", "maxItems", "maxProperties"], lambda: rng.randint(0, 3)),
    }
    nested = {
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several),
        **dict.fromkeys(["not", "items", "additionalProperties", "propertyNames"], inner),
        "properties": lambda: {name: inner() for name in names()},
        "patternProperties": lambda: {pattern: inner() for pattern in rng.sample(["^a", "b"], 2)},
        "unevaluatedProperties": lambda: False,
    }
    makers = plain | nested if depth < 2 else plain
    schema = {key: makers[key]() for key in rng.sample(sorted(makers), rng.randint(0, 4 - depth))}
    return schema | ({"type": rng.sample(TYPES, 2)} if rng.random() < 0.6 else {})


@pytest.mark.parametrize("seed", range(4))
def test_an_answer_succeeds_exactly_if_it_fits(seed):
    rng = random.Random(seed)
    num_answers = 0
    for _ in range(50):
        schema = random_schema(rng)
        oracle = jsonschema.Draft202012Validator(schema)
        root = read_schema(schema)[0]
        for value in VALUES:
            assert Validator().fits(root, value) == oracle.is_valid(value), (schema, value)
        try:
            language = Language(schema)
        except SchemaError:
            continue
        for _ in range(5):
            text, problem = language.draw(rng)
            assert (problem is None) == oracle.is_valid(json.loads(text)), (schema, text)
            num_answers += problem is None
    assert num_answers > 150


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_bounds_are_exact(kind):
    rng = random.Random(0)
    points = [
        "0",
        "0.05",
        "0.1",
        "0.105",
        "0.2",
        "0.25",
        "1",
        "1.5",
        "9",
        "10",
        "19.99",
        "20",
        "100",
        "1005",
        "9223372036854775807",
    ]
    points += ["9223372036854775808", *(f"-{point}" for point in points[1:])]
    for _ in range(60):
        low, high = sorted(rng.sample(points, 2), key=Decimal)
        lower, upper = rng.choice(["minimum", "exclusiveMinimum"]), "maximum"
        upper = rng.choice([upper, "exclusiveMaximum"]) if len(high) < 10 else upper
        lower = lower if len(low) < 10 else "minimum"
        schema = {"type": kind, lower: json.loads(low), upper: json.loads(high)}
        oracle = jsonschema.Draft202012Validator(schema)
        expected = [point for point in points if oracle.is_valid(json.loads(point))]
        if expected:
            assert list(filter(Language(schema).accepts, points)) == expected, schema


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_bounds_past_the_largest_float(kind):
    huge = 10**400
    assert Language({"type": kind, "exclusiveMinimum": -huge, "exclusiveMaximum": huge}).allows(-4)
    assert not Language({"type": kind, "maximum": huge}).accepts(str(huge + 1))
    assert not Language({"type": kind, "exclusiveMaximum": huge}).accepts(str(huge))
    with pytest.raises(SchemaError, match="no value satisfies"):
        Language({"type": kind, "exclusiveMinimum": huge})


@pytest.mark.parametrize("high", [0.25, 1, 1.5, 100])
def test_multiples_between_exclusive_bounds(high):
    schema = {"type": "number", "multipleOf": 0.05, "exclusiveMinimum": 0, "exclusiveMaximum": high}
    language = Language(schema)
    for cents in range(-5, 200):
        expected = 0 < cents < high * 100 and cents % 5 == 0
        spellings = [f"{cents / 100:.2f}", f"{cents / 100:g}"]
        assert any(map(language.accepts, spellings)) == expected, cents


def random_pattern(rng, depth=0):
    def piece():
        atoms = ["a", "b", ".", "[^a]", r"\"", r"[\\a]", r"\s", r"\W"]
        if depth < 2 and rng.random() < 0.3:
            inner = random_pattern(rng, depth + 1)
            return rng.choice([f"(?={inner})", f"(?!{inner})", f"({inner})", f"(?:{inner})?"])
        return rng.choice(atoms) + rng.choice(["", "", "*", "+", "?", "{2}"])

    def alternative():
        start = "^" if depth == 0 and rng.random() < 0.6 else ""
        return start + "".join(piece() for _ in range(rng.randint(1, 3))) + rng.choice(["", "$"])

    return "|".join(alternative() for _ in range(rng.randint(1, 2)))


def test_patterns_are_exact():
    rng = random.Random(0)
    texts = ["".join(each) for n in range(4) for each in itertools.product('ab"\\\t', repeat=n)]
    for _ in range(100):
        pattern = random_pattern(rng)
        if expected := [text for text in texts if re.search(pattern, text)]:
            language = Language({"type": "string", "pattern": pattern})
            assert [text for text in texts if language.allows(text)] == expected, pattern


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[^[\]]{2}$", "ab", "a["),
        (r"^[\w-.]+\/$", "a-./", "a,/"),
        (r"^(?<year>\d{4})[^]\u00e9\x41{,2}$", "2020\néA{,2}", "2020\néAA"),
        (r"^\p{Lu}\ud83d\ude00\u{1F600}$", "É😀😀", "é😀😀"),
        (r"(?i)\Aab[[:digit:]]\z", "aB1", "aBc"),
        (r"^\012[\101-\103]$", "\nB", "\n1"),
        (r"^[]a]+[\s\S]$", "]a\u00a0", "b "),
        (r"^(a|b)\1$", "bb", "ab"),
        (r"(?i)^(a|b)\1$", "bB", "aB"),
        (r"^(a|b\n)(?i:\1)$", "b\nB\n", "AA"),
        (r"\bcat\b", "a cat.", "concat"),
        (r"(?<!a)b", "cb", "ab"),
        (r"^((?!ab).)*$", "ba", "cab"),
    ],
)
def test_the_syntax_of_javascript_rust_and_python(pattern, good, bad):
    language = Language({"type": "string", "pattern": pattern})
    assert language.allows(good)
    assert not language.allows(bad)


@pytest.mark.parametrize("has_others", [False, True])
def test_objects_have_exactly_the_right_properties(has_others):
    rng = random.Random(0)
    subsets = [keys for n in range(7) for keys in itertools.combinations("abcdxy", n)]
    objects = [dict.fromkeys(keys, 1) for keys in subsets]
    for _ in range(60):
        schema = {
            "type": "object",
            "properties": {name: {"const": 1} for name in "abcd"},
            "required": rng.sample("abcd", rng.randint(0, 4)),
            "additionalProperties": has_others,
            **rng.choice([{}, {"minProperties": rng.randint(1, 5)}]),
            **rng.choice([{}, {"maxProperties": rng.randint(0, 5)}]),
        }
        if expected := list(filter(jsonschema.Draft202012Validator(schema).is_valid, objects)):
            language = Language(schema)
            assert list(filter(language.allows, objects)) == expected, schema
            for _ in range(3):
                language.draw(rng)  # which fails at a dead end


def test_a_set_of_few_values_takes_any_order_and_no_repeat():
    schema = {"items": {"enum": [1, "b", None]}, "uniqueItems": True, "minItems": 1, "maxItems": 2}
    language = Language(schema)
    for n in range(4):
        for items in itertools.product([1, "b", None], repeat=n):
            assert language.accepts(json.dumps(items)) == (0 < n == len(set(items)) < 3)


def test_an_enums_keys_take_any_order_and_no_repeat():
    language = Language({"propertyNames": {"enum": ["a", "b"]}})
    assert language.accepts('{"b": 1, "a": 2}')
    assert not language.accepts('{"b": 1, "b": 2}')


def test_a_listed_key_cannot_return_under_another_spelling():
    language = Language({"properties": {"a": {"type": "integer"}}})
    assert language.accepts('{"a": 1, "b": "x"}')
    assert not language.accepts('{"a": 1, "\\u0061": "x"}')


def test_large_constants_are_not_rounded():
    language = Language({"enum": [2**53 + 1]})
    assert language.allows(2**53 + 1)
    assert not language.allows(2**53)


@pytest.mark.parametrize("reference", ["#/$defs/a%20b~1c", "#here", "other.json", "#/$defs/a b~1c"])
def test_references(reference):
    target = {"$anchor": "here", "const": 7}
    definitions = {"a b/c": target, "x": {"$id": "other.json", "const": 7}}
    root = {"$id": "https://example.com/root.json", "$defs": definitions, "$ref": reference}
    assert Language(root).draw(random.Random(0)) == ("7", None)


@pytest.mark.parametrize("pattern", [r"\s*^a", r"(b|)c?(^a|b)", r"(?!b) *^(a*)+^b?$", r"b+^a"])
def test_a_caret_matches_after_parts_that_are_empty(pattern):
    texts = ["", "a", "ab", " a", "ba", "ca", "b", "c"]
    others = Language({"type": "string", "not": {"pattern": pattern}})
    for text in texts:
        assert others.accepts(json.dumps(text)) == (re.search(pattern, text) is None), text


def test_a_tagged_union_may_hold_itself_before_its_tag():
    def node(tag):
        child = {"anyOf": [{"$ref": "#"}, {"type": "null"}]}
        properties = {"child": child, "tag": {"const": tag}}
        return {"type": "object", "properties": properties, "required": ["child", "tag"]}

    language = Language({"oneOf": [node("a"), node("b")]})
    assert language.accepts('{"child": {"child": null, "tag": "b"}, "tag": "a"}')
    assert not language.accepts('{"child": {"child": null, "tag": "c"}, "tag": "a"}')


@pytest.mark.parametrize(
    "parts",
    [
        {"anyOf": [{"allOf": [{"properties": {"a": {}}}], "required": ["b"]}, {}]},
        {"allOf": [{"unevaluatedProperties": {"type": "integer"}}]},
    ],
)
def test_only_parts_that_fit_evaluate_properties(parts):
    values = [{}, {"a": 1}, {"a": "x"}]
    schema = parts | {"unevaluatedProperties": False}
    root, oracle = read_schema(schema)[0], jsonschema.Draft202012Validator(schema)
    assert [Validator().fits(root, each) for each in values] == list(map(oracle.is_valid, values))


def test_validation_stops_at_its_deadline():
    root = read_schema({"pattern": r"^(a|aa)+\1b$"})[0]
    with pytest.raises(TimeoutError):
        Validator(deadline=0).fits(root, "a" * 100)
