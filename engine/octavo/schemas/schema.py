"""Reads a JSON Schema of any draft into linked nodes, and refuses what cannot be enforced."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

# With "number" split in two, every value has exactly one kind.
KINDS = frozenset({"null", "boolean", "integer", "fraction", "string", "array", "object"})
NUMBERS = frozenset({"integer", "fraction"})
UNLIMITED = 2**31 - 1  # for lengths and counts: the most that llguidance can repeat something

_KINDS_BY_TYPE = {name: {name} for name in KINDS - {"fraction"}} | {"number": set(NUMBERS)}
_KINDS_BY_CLASS = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_UNSUPPORTED = frozenset(
    {"if", "contains", "dependencies", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedItems", "$dynamicRef", "$recursiveRef"}
)
_JSON_NAMES = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}


class SchemaError(ValueError):
    """`place` is the tool and the property at fault, or empty for the whole of an answer."""

    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"{place}: {problem}" if place else problem)


@dataclass(eq=False, repr=False)
class Schema:
    """The defaults allow any value."""

    place: str = ""
    kinds: frozenset[str] = KINDS
    values: dict[Hashable, Any] | None = None  # `enum` and `const`, by their `identity`

    all_of: list["Schema"] = field(default_factory=list)  # with the target of `$ref`
    any_of: list["Schema"] | None = None
    one_of: list["Schema"] | None = None
    excluded: "Schema | None" = None

    lower_bounds: list[tuple[float, bool]] = field(default_factory=list)  # and whether exclusive
    upper_bounds: list[tuple[float, bool]] = field(default_factory=list)
    multiple_of: float | None = None

    min_length: int = 0
    max_length: int = UNLIMITED
    pattern: str | None = None
    format: str | None = None

    prefix_items: list["Schema"] = field(default_factory=list)
    items: "Schema | None" = None
    min_items: int = 0
    max_items: int = UNLIMITED
    unique_items: bool = False

    properties: dict[str, "Schema"] = field(default_factory=dict)
    pattern_properties: dict[str, "Schema"] = field(default_factory=dict)
    additional_properties: "Schema | None" = None
    unevaluated_properties: "Schema | None" = None
    property_names: "Schema | None" = None
    required: list[str] = field(default_factory=list)
    min_properties: int = 0
    max_properties: int = UNLIMITED

    @property
    def parts(self) -> list["Schema"]:
        """The schemas that describe the same value as this one."""
        return [*self.all_of, *(self.any_of or ()), *(self.one_of or ())]

    @cached_property
    def family(self) -> set["Schema"]:
        """This schema, its parts, and theirs."""
        return {self}.union(*(part.family for part in self.parts))

    def for_item(self, index: int) -> "Schema | None":
        return self.prefix_items[index] if index < len(self.prefix_items) else self.items

    def for_property(self, name: str | None, matches: Callable[[str], bool]) -> list["Schema"]:
        """What a property must fit, given which patterns its name `matches`."""
        found = [each for pattern, each in self.pattern_properties.items() if matches(pattern)]
        if name in self.properties:
            return [self.properties[name], *found]
        return found or ([self.additional_properties] if self.additional_properties else [])


def kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    return _KINDS_BY_CLASS.get(type(value), "null")


def identity(value: Any) -> Hashable:
    """Equal for equal JSON values: 1 is 1.0 but not true, and the order of keys does not count."""
    if isinstance(value, list):
        return tuple(map(identity, value))
    if isinstance(value, dict):
        return frozenset((key, identity(each)) for key, each in value.items())
    return bytes([value]) if isinstance(value, bool) else value


def read_schema(document: dict[str, Any]) -> list[Schema]:
    """The root, then every schema that it leads to.

    For messages, the keys `x-tool` and `x-property` may say what the document describes.
    """
    return _Reader(document).read()


class _Reader:
    def __init__(self, document: dict[str, Any]) -> None:
        self._document = document
        self._tool = document.get("x-tool")
        self._schemas: dict[int, Schema] = {}  # by the id of their source
        self._unread: deque[tuple[Schema, dict[str, Any], str]] = deque()
        self._bases: dict[int, str] = {}  # the URI against which each source's `$ref` is resolved
        self._named: dict[str, Any] = {"": document}
        self._find_names(document, "")

    def read(self) -> list[Schema]:
        self._schema(self._document, str(self._document.get("x-property", "")))
        while self._unread:
            schema, source, path = self._unread.popleft()
            try:
                if unsupported := _UNSUPPORTED & source.keys():
                    raise ValueError(f"the keyword `{min(unsupported)}` is not supported.")
                _read_values(schema, source)
                _read_limits(schema, source)
                self._read_parts(schema, source, path)
                self._read_items(schema, source, f"{path}[]")
                self._read_properties(schema, source, f"{path}." if path else "")
            except ValueError as error:
                raise SchemaError(schema.place, str(error)) from None
        schemas = list(self._schemas.values())
        _refuse_cycles(schemas)
        return schemas

    def _schema(self, source: Any, path: str) -> Schema:
        """It is filled in later, so a schema may refer to itself."""
        if known := self._schemas.get(id(source)):
            return known
        names = [f"tool {self._tool!r:.100}"] if self._tool else []
        names += [f"property {path[-200:]!r}"] if path else []
        place = ", ".join(names)
        if isinstance(source, bool):
            return Schema(place, KINDS if source else frozenset())
        if not isinstance(source, dict):
            raise SchemaError(place, f"a schema must be an object or a boolean: {source!r:.40}.")
        schema = self._schemas[id(source)] = Schema(place)
        self._unread.append((schema, source, path))
        return schema

    def _one(self, source: dict[str, Any], keyword: str, path: str) -> Schema | None:
        return self._schema(source[keyword], path) if keyword in source else None

    def _several(self, source: dict[str, Any], keyword: str, path: str) -> list[Schema] | None:
        sources = _get(source, keyword, list)
        return None if sources is None else [self._schema(each, path) for each in sources]

    def _read_parts(self, schema: Schema, source: dict[str, Any], path: str) -> None:
        schema.all_of = self._several(source, "allOf", path) or []
        if (reference := _get(source, "$ref", str)) is not None:
            schema.all_of.insert(0, self._schema(self._resolve(reference, source), path))
        schema.any_of = self._several(source, "anyOf", path)
        schema.one_of = self._several(source, "oneOf", path)
        schema.excluded = self._one(source, "not", path)

    def _read_items(self, schema: Schema, source: dict[str, Any], path: str) -> None:
        is_old_tuple = isinstance(source.get("items"), list)
        first, rest = ("items", "additionalItems") if is_old_tuple else ("prefixItems", "items")
        schema.prefix_items = self._several(source, first, path) or []
        schema.items = self._one(source, rest, path)
        schema.unique_items = bool(_get(source, "uniqueItems", bool))

    def _read_properties(self, schema: Schema, source: dict[str, Any], prefix: str) -> None:
        for name, each in (_get(source, "properties", dict) or {}).items():
            schema.properties[name] = self._schema(each, prefix + name)
        for pattern, each in (_get(source, "patternProperties", dict) or {}).items():
            schema.pattern_properties[pattern] = self._schema(each, f"{prefix}*")
        schema.additional_properties = self._one(source, "additionalProperties", f"{prefix}*")
        schema.unevaluated_properties = self._one(source, "unevaluatedProperties", f"{prefix}*")
        schema.property_names = self._one(source, "propertyNames", f"{prefix}*")
        # Before draft 4 a property said `required: true` of itself, and some tools still do.
        if not isinstance(source.get("required"), bool):
            schema.required = list(_get(source, "required", list) or ())
        if not all(isinstance(name, str) for name in schema.required):
            raise ValueError("`required` must hold the names of properties.")
        match source:
            # pydantic needs the tag of a tagged union even where the tag has a default.
            case {"discriminator": {"propertyName": str(tag)}}:
                schema.required.append(tag)

    def _find_names(self, source: Any, base: str) -> None:
        if isinstance(source, dict):
            if isinstance(name := source.get("$id"), str):
                self._named.setdefault(uri := _join(base, name).removesuffix("#"), source)
                base = urldefrag(uri).url
            if isinstance(name := source.get("$anchor"), str):
                self._named.setdefault(f"{base}#{name}", source)
            self._bases[id(source)] = base
            source = list(source.values())
        for each in source if isinstance(source, list) else ():
            self._find_names(each, base)

    def _resolve(self, reference: str, source: dict[str, Any]) -> Any:
        uri = _join(self._bases[id(source)], reference)
        document, _, pointer = uri.partition("#")
        try:
            if pointer and not pointer.startswith("/"):
                return self._named[uri]
            target = self._named[document]
            for step in unquote(pointer).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"`$ref` {reference!r:.200} names no part of this schema.") from None
        return target


def _join(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def _get(source: dict[str, Any], keyword: str, expected: type) -> Any:
    value = source.get(keyword)
    if value is not None and not isinstance(value, expected):
        raise ValueError(f"`{keyword}` must be {_JSON_NAMES[expected]}, not {value!r:.40}.")
    return value


def _read_values(schema: Schema, source: dict[str, Any]) -> None:
    if (names := source.get("type")) is not None:
        names = names if isinstance(names, list) else [names]
        for name in names:
            if str(name) not in _KINDS_BY_TYPE:
                raise ValueError(f"{name!r:.40} is not a JSON type.")
        schema.kinds = frozenset().union(*(_KINDS_BY_TYPE[name] for name in names))
        if source.get("nullable") is True:  # OpenAPI's way
            schema.kinds |= {"null"}
    if (values := _get(source, "enum", list)) is not None:
        schema.values = {identity(value): value for value in values}
    if "const" in source:
        key = identity(source["const"])
        is_listed = schema.values is None or key in schema.values
        schema.values = {key: source["const"]} if is_listed else {}


def _read_limits(schema: Schema, source: dict[str, Any]) -> None:
    schema.lower_bounds = _bounds(source, "minimum", "exclusiveMinimum", "ge", "gt")
    schema.upper_bounds = _bounds(source, "maximum", "exclusiveMaximum", "le", "lt")
    schema.multiple_of = _number(source, "multipleOf")
    if schema.multiple_of is not None and not 0 < schema.multiple_of < math.inf:
        raise ValueError("`multipleOf` must be above 0.")
    schema.min_length, schema.max_length = _counts(source, "minLength", "maxLength")
    schema.min_items, schema.max_items = _counts(source, "minItems", "maxItems")
    schema.min_properties, schema.max_properties = _counts(source, "minProperties", "maxProperties")
    schema.pattern = _get(source, "pattern", str)
    if schema.values is None:
        schema.format = _get(source, "format", str) or _get(source, "contentEncoding", str)


def _number(source: dict[str, Any], keyword: str) -> float | None:
    value = source.get(keyword)
    if value is not None and (type(value) not in (int, float) or value != value):
        raise ValueError(f"`{keyword}` must be a number, not {value!r:.40}.")
    return value


def _bounds(
    source: dict[str, Any], inclusive: str, exclusive: str, *pydantic_names: str
) -> list[tuple[float, bool]]:
    """On a union, pydantic writes the inclusive and the exclusive bound under its own names."""
    if isinstance(source.get(exclusive), bool):  # as in draft 4
        bounds = [(_number(source, inclusive), source[exclusive])]
    else:
        bounds = [(_number(source, inclusive), False), (_number(source, exclusive), True)]
    for word, flag in zip(pydantic_names, (False, True), strict=True):
        bounds += [(source[word], flag)] if type(source.get(word)) in (int, float) else []
    return [(bound, flag) for bound, flag in bounds if bound is not None]


def _counts(source: dict[str, Any], lowest: str, highest: str) -> tuple[int, int]:
    least, most = _number(source, lowest) or 0, _number(source, highest)
    most = UNLIMITED if most is None else most
    if least < 0 or most < 0:
        raise ValueError(f"`{lowest}` and `{highest}` must not be negative.")
    return math.ceil(min(least, UNLIMITED)), math.floor(min(most, UNLIMITED))


def _refuse_cycles(schemas: Iterable[Schema]) -> None:
    """A schema may contain itself, but it may not be a part of itself."""
    is_finished: dict[Schema, bool] = {}

    def visit(schema: Schema) -> None:
        if schema not in is_finished:
            is_finished[schema] = False
            for part in schema.parts + ([schema.excluded] if schema.excluded else []):
                visit(part)
            is_finished[schema] = True
        elif not is_finished[schema]:
            raise SchemaError(schema.place, "its `$ref`s lead in a circle.")

    for schema in schemas:
        visit(schema)
