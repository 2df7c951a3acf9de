"""Says why a value does not fit a schema, within a limit of time.

The `jsonschema` library has no such limit, and one pattern or nest of unions could hold it forever.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache, partial
from itertools import starmap, takewhile
from time import thread_time
from typing import TYPE_CHECKING, Any

from octavo.schemas.formats import FORMAT_PATTERNS
from octavo.schemas.patterns import parse_pattern, python_source
from octavo.schemas.schema import Schema, identity, kind_of

if TYPE_CHECKING:
    import regex


@lru_cache(maxsize=256)
def compile_pattern(pattern: str) -> "regex.Pattern[str]":
    import regex

    try:
        return regex.compile(python_source(parse_pattern(pattern)), regex.V1, cache_pattern=False)
    except regex.error as error:
        raise ValueError(f"the pattern {pattern!r:.100} is malformed: {error}.") from None


def pattern_of(schema: Schema) -> str | None:
    """A schema's own pattern overrules its format, which it may contradict."""
    return FORMAT_PATTERNS.get(schema.format or "") if schema.pattern is None else schema.pattern


class Validator:
    """Raises `TimeoutError` once the thread's CPU clock has passed `deadline`."""

    def __init__(self, deadline: float = math.inf) -> None:
        self._deadline = deadline

    def fits(self, schema: Schema, value: Any) -> bool:
        return self.problem(schema, value) is None

    def fits_plainly(self, schema: Schema, value: Any) -> bool:
        """Whatever `allOf`, `anyOf`, `oneOf`, `not` and `$ref` say."""
        return self._plain_problem(schema, value) is None

    def matches(self, text: str, pattern: str) -> bool:
        time_left = self._time_left()
        timeout = None if time_left == math.inf else time_left
        return compile_pattern(pattern).search(text, timeout=timeout) is not None

    def problem(self, schema: Schema, value: Any) -> str | None:
        return self._plain_problem(schema, value) or self._problem_with_parts(schema, value)

    def _plain_problem(self, schema: Schema, value: Any) -> str | None:
        self._time_left()
        if keyword := self._broken_keyword(schema, value):
            return _describe(schema, keyword)
        if isinstance(value, list):
            items = ((schema.for_item(index), item) for index, item in enumerate(value))
            return self._first_problem((each, item) for each, item in items if each)
        if isinstance(value, dict):
            return self._first_problem(self._members(schema, value))
        return None

    def _problem_with_parts(self, schema: Schema, value: Any) -> str | None:
        if schema.any_of is not None:
            # The branch of the right type has the most telling problem.
            likely = [each for each in schema.any_of if kind_of(value) in each.kinds]
            problems = list(takewhile(bool, (self.problem(each, value) for each in likely)))
            if len(problems) == len(likely):
                return problems[0] if len(problems) == 1 else _describe(schema, "anyOf")
        if schema.one_of is not None and sum(self.fits(s, value) for s in schema.one_of) != 1:
            return _describe(schema, "oneOf")
        if schema.excluded and self.fits(schema.excluded, value):
            return _describe(schema, "not")
        return self._first_problem((part, value) for part in schema.all_of)

    def _first_problem(self, pairs: Iterable[tuple[Schema, Any]]) -> str | None:
        return next(filter(None, starmap(self.problem, pairs)), None)

    def _time_left(self) -> float:
        if (time_left := self._deadline - thread_time()) <= 0:
            raise TimeoutError
        return time_left

    def _broken_keyword(self, schema: Schema, value: Any) -> str | None:
        kind = kind_of(value)
        if kind not in schema.kinds:
            return "type"
        if schema.values is not None and identity(value) not in schema.values:
            return "enum"
        match kind:
            case "integer" | "fraction":
                return _broken_by_number(schema, value)
            case "string" if not schema.min_length <= len(value) <= schema.max_length:
                return "minLength or maxLength"
            case "string" if (pattern := pattern_of(schema)) and not self.matches(value, pattern):
                return "pattern" if schema.pattern else "format"
            case "array" if not schema.min_items <= len(value) <= schema.max_items:
                return "minItems or maxItems"
            case "array" if schema.unique_items and len(set(map(identity, value))) < len(value):
                return "uniqueItems"
            case "object" if not schema.min_properties <= len(value) <= schema.max_properties:
                return "minProperties or maxProperties"
            case "object" if not value.keys() >= set(schema.required):
                return "required"
        return None

    def _members(self, schema: Schema, value: dict[str, Any]) -> list[tuple[Schema, Any]]:
        members = [(schema.property_names, name) for name in value] if schema.property_names else []
        parts = self._fitting_parts(schema, value) if schema.unevaluated_properties else set()
        for name, member in value.items():
            matches = partial(self.matches, name)
            members += [(each, member) for each in schema.for_property(name, matches)]
            if schema.unevaluated_properties and not any(
                each.for_property(name, matches) or (each in parts and each.unevaluated_properties)
                for each in (schema, *parts)
            ):
                members.append((schema.unevaluated_properties, member))
        return members

    def _fitting_parts(self, schema: Schema, value: Any) -> set[Schema]:
        """At any depth. Nothing inside a part that fails counts as evaluated."""
        parts = {part for part in schema.parts if self.fits(part, value)}
        return parts.union(*(self._fitting_parts(part, value) for part in parts))


def _describe(schema: Schema, keyword: str) -> str:
    return f"{schema.place or 'the value'} does not satisfy {keyword}"


def _broken_by_number(schema: Schema, value: float) -> str | None:
    for bound, is_exclusive in schema.lower_bounds:
        if value < bound or (is_exclusive and value == bound):
            return "minimum"
    for bound, is_exclusive in schema.upper_bounds:
        if value > bound or (is_exclusive and value == bound):
            return "maximum"
    if (divisor := schema.multiple_of) and (
        abs(value) == math.inf or Fraction(repr(value)) % Fraction(repr(divisor))
    ):
        return "multipleOf"
    return None
