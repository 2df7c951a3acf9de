"""Writes the grammar of one schema."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

from octavo.schemas import containers
from octavo.schemas.containers import Member, Rules
from octavo.schemas.scalars import Scalars, spelling
from octavo.schemas.schema import KINDS, NUMBERS, UNLIMITED, Schema, SchemaError
from octavo.schemas.shapes import Schemas, Shape, Shapes
from octavo.schemas.terminals import Terminals, literal
from octavo.schemas.validation import Validator

MAX_OPTIONAL_PROPERTIES = 2_000  # in one object: the parser considers them all after each comma
_MAX_OVERLAPPING_PATTERNS = 4  # with more `patternProperties`, a key may match only one


@dataclass(frozen=True)
class Style:
    is_compact: bool = False  # no space after a comma or a colon
    is_closed: bool = False  # an object that lists properties has no others unless it says so


class GrammarWriter:
    """Its private methods return an expression, or None where no value fits."""

    def __init__(self, style: Style) -> None:
        self._style = style
        self._shapes = Shapes()
        self._terminals = Terminals()
        self._scalars = Scalars(self._shapes, self._terminals)
        self._rules = Rules()
        self._names: dict[Schemas, str | None] = {}
        self._reused: set[Schemas] = set()
        self._are_containers_exact = True
        self._dead_end = ""  # the place of the latest schema that no value fits

    @property
    def is_exact(self) -> bool:
        """Whether all that the written grammar allows fits the schema."""
        return self._are_containers_exact and self._scalars.is_exact

    def write(self, root: Schema) -> tuple[str, str]:
        """The name of the rule for a value that fits `root`, and all the definitions."""
        if (name := self._value((root,))) is None:
            raise SchemaError(self._dead_end, "no value satisfies the schema.")
        # One optional space after each separator and none elsewhere: a model cannot loop on them.
        space = "" if self._style.is_compact else " ?"
        rules = "\n".join([*self._rules.lines, f"COMMA: /,{space}/", f"COLON: /:{space}/"])
        return name, f"{rules}\n{self._terminals.definitions(rules)}"

    def _value(self, schemas: Schemas) -> str | None:
        schemas = tuple(dict.fromkeys(map(_target, schemas)))
        if schemas in self._names:
            self._reused.add(schemas)
            return self._names[schemas]
        place = schemas[-1].place if schemas else ""
        name = self._names[schemas] = self._rules.new_name()
        try:
            options = self._options(self._shapes.of(schemas), place)
        except SchemaError:
            raise
        except ValueError as error:
            raise SchemaError(place, str(error)) from None
        if options:
            self._rules.define(name, options)
            return name
        if schemas in self._reused:  # Rules inside it already refer to its name.
            raise SchemaError(self._dead_end, "no value satisfies the schema.")
        self._names[schemas] = None
        return None

    def _options(self, shapes: list[Shape], place: str) -> list[str]:
        constants: list[Any] = []
        options: list[str | None] = []
        blamed = place
        for shape in shapes:
            if shape.values is not None:
                constants += shape.values
                continue
            constants += shape.fitting([None, True, False])
            if "string" in shape.kinds:
                options.append(self._scalars.string(shape))
            if shape.kinds & NUMBERS:
                options.append(self._scalars.number(shape))
            for kind, write in (("array", self._array), ("object", self._object)):
                if kind in shape.kinds:
                    self._dead_end = place
                    options.append(write(shape))
                    blamed = self._dead_end
        self._dead_end = blamed
        options += [self._constant(each) for each in constants if isinstance(each, list | dict)]
        # One terminal, because the parser would have to consider each alternative of a rule.
        if scalars := [each for each in constants if not isinstance(each, list | dict)]:
            options.append(self._terminals.name(" | ".join(map(self._constant, scalars))))
        return list(dict.fromkeys(filter(None, options)))

    def _constant(self, value: Any) -> str:
        if isinstance(value, list):
            return f'"[" {" COMMA ".join(map(self._constant, value))} "]"'
        if isinstance(value, dict):
            members = (f"{self._constant(key)} COLON {self._constant(value[key])}" for key in value)
            return f'"{{" {" COMMA ".join(members)} "}}"'
        return literal(spelling(value))

    def _array(self, shape: Shape) -> str | None:
        least, most = _counts([(each.min_items, each.max_items) for each in shape.schemas])
        for rival in self._scalars.rivals(shape, ["array"]):
            fewest, longest = _counts([(each.min_items, each.max_items) for each in rival.schemas])
            if most < fewest or least > longest:
                continue
            if self._shapes.are_disjoint(shape.for_item(0), rival.for_item(0)):
                least = max(least, fewest == 0)  # only the empty array could fit both
            elif shape.kinds == KINDS or not (
                rival.excluded or any(map(_limits_arrays, rival.schemas))
            ):
                return None
            else:
                self._are_containers_exact = False
        num_first = max((len(each.prefix_items) for each in shape.schemas), default=0)
        first: list[str] = []
        while len(first) < min(num_first, most):
            if item := self._value(shape.for_item(len(first))):
                first.append(item)
            else:
                most = len(first)
        other = self._value(shape.for_item(num_first)) if most > num_first else None
        most = most if other else len(first)
        if least > most:
            return None
        closing = '"]"'
        if most > 1 and any(each.unique_items for each in shape.schemas):
            if not first and (values := self._shapes.few_values(shape.for_item(0))):
                items = list(map(self._constant, values))
                fits = least <= len(items)
                return containers.set_of(self._rules, "[]", items, least, most) if fits else None
            self._are_containers_exact = False
            kinds = {kind for each in self._shapes.of(shape.for_item(0)) for kind in each.kinds}
            if other and not first and not kinds & {"array", "object"}:
                other = containers.captured(self._rules, other)
                closing = containers.captured(self._rules, closing)
        return f'"[" {containers.sequence(self._rules, first, other, least, most)} {closing}'

    def _object(self, shape: Shape) -> str | None:
        if (presence := self._telling_apart(shape)) is None:
            return None
        least, most = _counts([(s.min_properties, s.max_properties) for s in shape.schemas])
        names = tuple(each.property_names for each in shape.schemas if each.property_names)
        # A few keys, such as an enum's, are listed too, since listed keys cannot repeat.
        keys = self._shapes.few_values(names) or ()
        listed = shape.listed | {key: None for key in keys if isinstance(key, str)}
        members = []
        for name in listed:
            is_allowed = presence.get(name, True) and all(Validator().fits(s, name) for s in names)
            if is_allowed and (value := self._value(shape.for_property(name))):
                members.append(Member(f"{self._constant(name)} COLON {value}", name in presence))
            elif presence.get(name):
                return None
        other = self._other_member(shape, names, [*listed, *presence])

        num_required = sum(member.is_required for member in members)
        if max(least, num_required) > min(most, UNLIMITED if other else len(members)):
            return None
        if len(members) - num_required > MAX_OPTIONAL_PROPERTIES:
            raise ValueError(f"an object may have {MAX_OPTIONAL_PROPERTIES:,} optional properties.")
        if other and least > num_required + 1:  # other keys can repeat
            self._are_containers_exact = False
        if not most:
            return '"{" "}"'
        if members and not shape.listed:  # a dictionary's keys have no order
            expressions = [member.expression for member in members]
            return containers.set_of(self._rules, "{}", expressions, least, most)
        return containers.object_of(self._rules, members, other, least, most)

    def _other_member(self, shape: Shape, names: Schemas, taken: list[str]) -> str | None:
        """Any property that is not listed."""
        schemas = shape.schemas
        patterns = list(dict.fromkeys(p for schema in schemas for p in schema.pattern_properties))
        has_properties = any(schema.properties for schema in schemas)
        is_closed = not any(s.additional_properties or s.unevaluated_properties for s in schemas)
        # pydantic writes a dictionary whose keys have a pattern without forbidding other keys.
        is_closed &= self._style.is_closed if has_properties else bool(patterns)
        most_matched = len(patterns) if len(patterns) <= _MAX_OVERLAPPING_PATTERNS else 1
        options = []
        for num_matched in range(is_closed, most_matched + 1):
            for matched in combinations(patterns, num_matched):
                missed = [pattern for pattern in patterns if pattern not in matched]
                value = self._value(shape.for_other_properties(matched))
                if value and (key := self._scalars.key(names, taken, matched, missed)):
                    options.append(f"{key} COLON {value}")
        return self._rules.add(options) if options else None

    def _telling_apart(self, shape: Shape) -> dict[str, bool] | None:
        """The properties that must be present or absent, so that no excluded shape fits."""
        presence = dict.fromkeys(shape.required, True)

        def differs(name: str, rival: Shape) -> bool:
            return self._shapes.are_disjoint(shape.for_property(name), rival.for_property(name))

        for rival in self._scalars.rivals(shape, ["object"]):
            decided = [name for name, is_present in presence.items() if is_present]
            if any(differs(name, rival) for name in [*decided, *rival.required]):
                continue
            tags = (n for n in shape.listed if n in rival.listed and presence.get(n, True))
            can_lack = [name for name in rival.required if not presence.get(name)]
            if unwanted := [n for n in can_lack if n in presence or n not in shape.listed]:
                presence[unwanted[0]] = False
            elif tag := next((name for name in tags if differs(name, rival)), None):
                presence[tag] = True
            elif can_lack:
                presence[can_lack[0]] = False
            elif not any(map(_limits_members, rival.schemas)) and not rival.excluded:
                return None
            else:
                self._are_containers_exact = False
        return presence


def _target(schema: Schema) -> Schema:
    """What a bare `$ref` stands for, so that all references to one definition share its rules."""
    while len(schema.all_of) == 1 and _settings(schema) == _NO_SETTINGS:
        schema = schema.all_of[0]
    return schema


def _settings(schema: Schema) -> list[Any]:
    return [getattr(schema, name) for name in _KEYWORDS]


_KEYWORDS = [name for name in Schema.__dataclass_fields__ if name not in ("place", "all_of")]
_NO_SETTINGS = _settings(Schema())


def _counts(ranges: list[tuple[int, int]]) -> tuple[int, int]:
    lows, highs = zip((0, UNLIMITED), *ranges, strict=True)
    return max(lows), min(highs)


def _limits_arrays(schema: Schema) -> bool:
    is_counted = (schema.min_items, schema.max_items) != (0, UNLIMITED)
    has_items = schema.items or schema.prefix_items or schema.unique_items
    return bool(is_counted or has_items or schema.values is not None)


def _limits_members(schema: Schema) -> bool:
    """In any way other than by `required`."""
    is_counted = (schema.min_properties, schema.max_properties) != (0, UNLIMITED)
    others = schema.additional_properties or schema.unevaluated_properties or schema.property_names
    has_members = schema.properties or schema.pattern_properties or others
    return bool(is_counted or has_members or schema.values is not None)
