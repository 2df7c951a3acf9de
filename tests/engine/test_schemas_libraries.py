"""Schemas as pydantic and zod emit them, and what a random model writes under them."""

import json
import random
from pathlib import Path

import jsonschema
import pydantic
import pytest

from byte_walks import Language
from octavo import LLM, SamplingParams, StructuredOutputsParams
from pydantic_types import LOOSE, STRICT, Cat, Colour, Dog, random_model
from tiny_chat import save_tiny_chat_model

# Written by zod 3.25 with zod-to-json-schema 3.25, and by zod 4.6, for `z.object({v: ...})`.
ZOD = json.loads((Path(__file__).parents[1] / "zod_schemas.json").read_text())
FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])


def successes(schema, rng, count):
    """The texts of the answers that succeed. Any other must have repeated an item of a set."""
    language = Language(schema)
    oracle = jsonschema.validators.validator_for(schema)(schema, format_checker=FORMATS)
    texts = []
    for _ in range(count):
        text, problem = language.draw(rng)
        assert (problem is None) == oracle.is_valid(json.loads(text)), (schema, text, problem)
        assert problem is None or "uniqueItems" in json.dumps(schema)
        texts += [] if problem else [text]
    return texts


@pytest.mark.parametrize("index", range(len(STRICT + LOOSE)))
def test_each_of_pydantics_types(index):
    model = pydantic.create_model("Model", value=((STRICT + LOOSE)[index], ...))
    texts = successes(model.model_json_schema(), random.Random(index), 5)
    assert len(texts) == 5
    for text in texts if index < len(STRICT) else ():
        model.model_validate_json(text)


@pytest.mark.parametrize("is_strict", [True, False])
def test_random_pydantic_models(is_strict):
    rng, num_successes = random.Random(0), 0
    for _ in range(40):
        model = random_model(rng, STRICT if is_strict else STRICT + LOOSE)
        for text in successes(model.model_json_schema(), rng, 3):
            num_successes += 1
            if is_strict:
                model.model_validate_json(text)
    assert num_successes > 105


@pytest.mark.parametrize("name", ZOD)
def test_each_of_zods_types(name):
    assert len(successes(ZOD[name], random.Random(0), 6)) > 3


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Path, "/tmp/a b.txt"),
        (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
        (pydantic.HttpUrl, "https://me@example.com:80/a/b%20c?d=e&f#g"),
        (pydantic.EmailStr, "first.last+tag@mail.example.com"),
        (pydantic.AwareDatetime, "2024-02-29T23:59:59.123+01:00"),
        (pydantic.IPvAnyAddress, "2001:db8::ff00:42:8329"),
        (set[str], ["b", "a"]),
        (dict[Colour, int], {"green": 1, "red": 2}),
        (pydantic.conint(ge=-(2**63), le=2**63 - 1), -(2**63)),
        (pydantic.confloat(gt=0.1, lt=0.25), 0.2),
        (Cat | Dog, {"kind": "dog"}),
    ],
)
def test_ordinary_values_are_not_shut_out(annotation, value):
    assert Language(pydantic.TypeAdapter(annotation).json_schema()).allows(value)


def test_a_model_with_random_weights(tmp_path):
    llm = LLM(save_tiny_chat_model(tmp_path), dtype="float32", num_gpu_blocks_override=64)
    closers = {llm.get_tokenizer().convert_tokens_to_ids(each): 5.0 for each in '"]},'}

    def choices(schema, n):
        outputs = StructuredOutputsParams(json=schema)
        params = SamplingParams(
            n=n, seed=0, max_tokens=250, logit_bias=closers, structured_outputs=outputs
        )
        return llm.generate("Hello", params, use_tqdm=False)[0].outputs

    rng, num_successes = random.Random(1), 0
    for _ in range(4):
        model = random_model(rng, STRICT)
        for choice in choices(model.model_json_schema(), 4):
            if choice.finish_reason == "stop":
                jsonschema.validate(json.loads(choice.text), model.model_json_schema())
                model.model_validate_json(choice.text)
                num_successes += 1
    assert num_successes >= 8

    pairs = {"type": "array", "minItems": 2, "maxItems": 2, "uniqueItems": True}
    answers = choices(pairs | {"items": {"type": "string", "pattern": "^[ab]$"}}, 16)
    assert {each.finish_reason for each in answers} == {"stop", "error"}
    for each in answers:
        assert (each.finish_reason == "stop") == ("a" in each.text and "b" in each.text)
