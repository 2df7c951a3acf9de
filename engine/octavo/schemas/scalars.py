"""Terminals for the strings and numbers of a shape, less those that it excludes."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from octavo.schemas.formats import FORMAT_PATTERNS
from octavo.schemas.numbers import Numbers
from octavo.schemas.patterns import Reading
from octavo.schemas.schema import NUMBERS, UNLIMITED, kind_of
from octavo.schemas.shapes import Schemas, Shape, Shapes
from octavo.schemas.strings import ANY_TEXT, PatternWriter, text_of_length
from octavo.schemas.terminals import Terminals, has_text, literal

_QUOTE = literal('"')


def spelling(value: Any) -> str:
    """Raises `ValueError` for NaN and the infinities."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


class Scalars:
    """A method returns None where no value fits."""

    def __init__(self, shapes: Shapes, terminals: Terminals) -> None:
        self._shapes = shapes
        self._terminals = terminals
        self._patterns = PatternWriter(terminals)
        self._are_numbers_exact = True

    @property
    def is_exact(self) -> bool:
        return self._patterns.is_exact and self._are_numbers_exact

    def rivals(self, shape: Shape, kinds: Iterable[str]) -> list[Shape]:
        """The shapes that `not` or `oneOf` excludes from `shape`, if they have any of `kinds`."""
        shapes = (each for schema in shape.excluded for each in self._shapes.of((schema,)))
        return [each for each in shapes if not each.kinds.isdisjoint(kinds)]

    def string(self, shape: Shape) -> str | None:
        text = self._own_text(shape)
        return text and self._quoted(text)

    def key(
        self, names: Schemas, taken: Iterable[str], matched: Sequence[str], missed: Sequence[str]
    ) -> str | None:
        """For keys that fit `names`, are not `taken`, and match just the `matched` patterns."""
        shapes = [shape for shape in self._shapes.of(names) if "string" in shape.kinds]
        if not (options := list(filter(None, map(self._own_text, shapes)))):
            return None
        parts = [self._terminals.name(" | ".join(options))]
        parts += [self._patterns.text_matching(pattern, "narrow") for pattern in matched]
        parts += [f"~{self._patterns.text_matching(pattern, 'wide')}" for pattern in missed]
        if listed := self._listed_text(taken):
            parts.append(f"~{listed}")
        text = self._terminals.name(" & ".join(parts))
        is_plain = not (names or matched or missed)
        return self._quoted(text) if is_plain or self._has_text(text) else None

    def number(self, shape: Shape) -> str | None:
        numbers = Numbers.allowed_by(shape.schemas, shape.kinds & NUMBERS)
        rivals = [each for rival in self.rivals(shape, numbers.kinds) for each in _numbers(rival)]
        if numbers.is_empty:
            return None
        if rivals and (numbers.divisors or any(rival.divisors for rival in rivals)):
            self._are_numbers_exact = False
        if numbers.divisors:
            multiples = numbers.multiples()
            return multiples if has_text(f"start: {multiples}") else None
        parts = [numbers.to_write(may_have_exponent=not rivals)]
        parts += [f"~({rival.to_recognize()})" for rival in rivals if not rival.divisors]
        if rivals:  # a client would read -0 as 0, and round a long fraction
            parts += [r"~/-0(?:\.0*)?/", r"/[^.]*|.{1,16}/"]
        name = self._terminals.name(" & ".join(parts))
        return name if not rivals or self._terminals.has_text(name) else None

    def _quoted(self, text: str) -> str:
        return self._terminals.name(f"{_QUOTE} {text} {_QUOTE}")

    def _has_text(self, text: str) -> bool:
        return self._terminals.has_text(self._quoted(text))

    def _own_text(self, shape: Shape) -> str | None:
        rivals = (self._text(rival, "wide") for rival in self.rivals(shape, ["string"]))
        unwanted = [f"~{text}" for text in rivals if text]
        has_pattern = any(schema.pattern for schema in shape.schemas)
        is_plain = not (unwanted or has_pattern or any(schema.format for schema in shape.schemas))
        # A format gives way to a pattern that contradicts it, as zod's for local times does.
        for with_formats in (True, False) if has_pattern else (True,):
            if text := self._text(shape, "narrow", with_formats):
                text = self._terminals.name(" & ".join([text, *unwanted]))
                if is_plain or self._has_text(text):
                    return text
        return None

    def _text(self, shape: Shape, reading: Reading, with_formats: bool = True) -> str | None:
        if shape.values is not None:
            return self._listed_text(each for each in shape.values if isinstance(each, str))
        patterns = [schema.pattern for schema in shape.schemas]
        if with_formats:
            patterns += [FORMAT_PATTERNS.get(schema.format or "") for schema in shape.schemas]
        parts = [self._patterns.text_matching(each, reading) for each in patterns if each]
        least = max((schema.min_length for schema in shape.schemas), default=0)
        most = min((schema.max_length for schema in shape.schemas), default=UNLIMITED)
        if least > most:
            return None
        if (least, most) != (0, UNLIMITED):
            parts.append(text_of_length(least, most))
        return self._terminals.name(" & ".join(parts) or ANY_TEXT)

    def _listed_text(self, texts: Iterable[str]) -> str | None:
        options = " | ".join(literal(spelling(text)[1:-1]) for text in texts)
        return self._terminals.name(options) if options else None


def _numbers(shape: Shape) -> list[Numbers]:
    if shape.values is not None:
        return [Numbers(NUMBERS, each, each) for each in shape.values if kind_of(each) in NUMBERS]
    numbers = Numbers.allowed_by(shape.schemas, shape.kinds & NUMBERS)
    return [] if numbers.is_empty else [numbers]
