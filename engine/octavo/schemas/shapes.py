"""Multiplies unions and intersections out into shapes, which have neither."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from octavo.schemas.numbers import Numbers
from octavo.schemas.schema import KINDS, Schema, SchemaError, identity
from octavo.schemas.validation import Validator

Schemas = tuple[Schema, ...]  # a value must fit them all

MAX_FEW_VALUES = 63  # the most bits that llguidance can count in a rule's parameter
_MAX_SHAPES = 10_000  # for one value


@dataclass(frozen=True, eq=False)
class Shape:
    """The values that fit the plain keywords of all `schemas`, and none of `excluded`."""

    schemas: Schemas = ()
    excluded: Schemas = ()

    @cached_property
    def kinds(self) -> frozenset[str]:
        return KINDS.intersection(*(schema.kinds for schema in self.schemas))

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for schema in self.schemas for name in schema.required)

    @cached_property
    def listed(self) -> dict[str, None]:
        """The names of properties, in the order in which they are written."""
        names = dict.fromkeys(name for schema in self.schemas for name in schema.properties)
        return names | self.required

    @cached_property
    def values(self) -> list[Any] | None:
        """All that fit, if a schema lists them."""
        listing = next((each.values for each in self.schemas if each.values is not None), None)
        return None if listing is None else self.fitting(listing.values())

    def fitting(self, values: Iterable[Any]) -> list[Any]:
        validator = Validator()
        return [
            value
            for value in values
            if all(validator.fits_plainly(schema, value) for schema in self.schemas)
            and not any(validator.fits(schema, value) for schema in self.excluded)
        ]

    def for_item(self, index: int) -> Schemas:
        return tuple(filter(None, (schema.for_item(index) for schema in self.schemas)))

    def for_property(self, name: str) -> Schemas:
        return self._for_member(name, partial(Validator().matches, name))

    def for_other_properties(self, patterns: tuple[str, ...]) -> Schemas:
        """For names that are not listed, and match exactly these of the patterns."""
        return self._for_member(None, patterns.__contains__)

    def _for_member(self, name: str | None, matches: Callable[[str], bool]) -> Schemas:
        by_schema = {schema: schema.for_property(name, matches) for schema in self.schemas}
        found = [each for several in by_schema.values() for each in several]
        for schema in self.schemas:
            if schema.unevaluated_properties and not any(map(by_schema.get, schema.family)):
                found.append(schema.unevaluated_properties)
        return tuple(found)


class Shapes:
    """Remembers the shapes that it has found."""

    def __init__(self) -> None:
        self._known: dict[Schemas, list[Shape]] = {}

    def of(self, schemas: Schemas) -> list[Shape]:
        """A value fits all of `schemas` if it has any of these shapes."""
        if schemas not in self._known:
            shapes = [Shape()]
            for schema in schemas:
                shapes = _intersect(shapes, self._of_one(schema), schema)
            self._known[schemas] = shapes
        return self._known[schemas]

    def few_values(self, schemas: Schemas) -> list[Any] | None:
        """Every value that fits, unless there are more than `MAX_FEW_VALUES`."""
        found: dict[Hashable, Any] = {}
        for shape in self.of(schemas):
            if (values := _all_values(shape)) is None:
                return None
            found |= {identity(value): value for value in values}
        return list(found.values()) if len(found) <= MAX_FEW_VALUES else None

    def are_disjoint(self, ours: Schemas, theirs: Schemas) -> bool:
        """True only if their types or listed values show that no value fits both."""
        return all(
            not one.kinds & other.kinds
            or (one.values is not None and not other.fitting(one.values))
            or (other.values is not None and not one.fitting(other.values))
            for one in self.of(ours)
            for other in self.of(theirs)
        )

    def _of_one(self, schema: Schema) -> list[Shape]:
        if (schema,) in self._known:
            return self._known[schema,]
        shapes = [Shape((schema,), (schema.excluded,) if schema.excluded else ())]
        for part in schema.all_of:
            shapes = _intersect(shapes, self._of_one(part), schema)
        if schema.any_of is not None:
            options = [shape for part in schema.any_of for shape in self._of_one(part)]
            shapes = _intersect(shapes, options, schema)
        if schema.one_of is not None:
            shapes = _intersect(shapes, self._exactly_one(schema.one_of), schema)
        self._known[schema,] = shapes = [shape for shape in shapes if shape.kinds]
        return shapes

    def _exactly_one(self, parts: list[Schema]) -> list[Shape]:
        options = [shape for part in parts for shape in self._of_one(part)]
        # Most such unions are of constants or have a tag, and need not be compared pair by pair.
        tags = (
            tag
            for tag in (options[0].required if options else ())
            if all(_may_be_tag(tag, each) for each in options)
        )
        if _are_distinct(options) or any(
            _are_distinct([value for each in options for value in self.of(each.for_property(tag))])
            for tag in tags
        ):
            return options
        return [
            Shape(shape.schemas, (*shape.excluded, *parts[:index], *parts[index + 1 :]))
            for index, part in enumerate(parts)
            for shape in self._of_one(part)
        ]


def _may_be_tag(name: str, shape: Shape) -> bool:
    """Not if the property has a `oneOf`, which may be the very one that is being resolved."""
    if shape.kinds != {"object"} or name not in shape.required:
        return False
    return not any(each.one_of for schema in shape.for_property(name) for each in schema.family)


def _are_distinct(shapes: list[Shape]) -> bool:
    """Whether each lists its values, and no value is listed twice."""
    if any(shape.values is None for shape in shapes):
        return False
    values = [identity(value) for shape in shapes for value in shape.values or ()]
    return len(set(values)) == len(values)


def _intersect(ours: list[Shape], theirs: list[Shape], source: Schema) -> list[Shape]:
    if len(ours) * len(theirs) > _MAX_SHAPES:
        raise SchemaError(source.place, f"its unions have more than {_MAX_SHAPES:,} cases.")
    return [
        Shape(tuple(dict.fromkeys(one.schemas + other.schemas)), one.excluded + other.excluded)
        for one in ours
        for other in theirs
        if one.kinds & other.kinds
    ]


def _all_values(shape: Shape) -> list[Any] | None:
    if shape.values is not None:
        return shape.values
    if shape.kinds - {"null", "boolean", "integer"}:
        return None
    candidates: list[Any] = [None, True, False]
    if "integer" in shape.kinds:
        integers = Numbers.allowed_by(shape.schemas, frozenset({"integer"}))
        if not integers.is_empty:
            if integers.highest - integers.lowest >= MAX_FEW_VALUES:
                return None
            candidates += range(int(integers.lowest), int(integers.highest) + 1)
    return shape.fitting(candidates)
