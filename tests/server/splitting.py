"""Parses a text in pieces, and checks that the answer is the same wherever it is split."""

import re
from dataclasses import dataclass, field
from functools import cache

import pytest

from grammar_walks import SPECIAL, make_tokenizer
from octavo.frontend.parsing import Arguments, CallStart, ChatFormat, Content, Reasoning, Tool
from server import markup

TOKENIZER = make_tokenizer(SPECIAL[:1])
MARKED = make_tokenizer([*SPECIAL, *markup.TOKENS])  # in which markers are special tokens
REASONING_PARSERS = {"openai": "openai_gptoss", "gemma4": "gemma4", "k2_horizon": "k2_horizon"}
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
    return chat_format(name, tokenizer).parser_factory(prompt, tools, **options)()


def parse(name, pieces, **options):
    return collect(new_parser(name, **options), pieces)


def collect(parser, pieces):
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
