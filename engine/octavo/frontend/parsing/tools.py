"""A function that the model may call, and what its schema says about its arguments."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from octavo.constraints.lark import MAX_GRAMMAR_CHARS

# Keywords that describe a value without limiting it.
ANNOTATIONS = frozenset({"title", "description", "default", "examples", "$schema", "$comment"})
_DEFINITIONS = frozenset({"$defs", "definitions"})
_OUTSIDE_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_PLAIN_OBJECT = frozenset({"type", "properties", "required", "additionalProperties"})
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class Tool:
    """`parameters` is a JSON Schema as the client sent it, so any part of it may be malformed."""

    name: str
    parameters: dict[str, Any] | None = None

    @cached_property
    def listed_parameters(self) -> dict[str, Any] | None:
        """Each parameter's schema, if the tool's schema is no more than a list of them."""
        schema = self.parameters or {"properties": {}}
        properties, required = schema.get("properties"), schema.get("required", [])
        is_plain = (
            schema.keys() <= _PLAIN_OBJECT | ANNOTATIONS | _DEFINITIONS
            and schema.get("type", "object") == "object"
            and schema.get("additionalProperties", False) is False
            and isinstance(properties, dict)
            and isinstance(required, list)
            and all(isinstance(name, str) and name in properties for name in required)
        )
        return properties if is_plain else None

    @property
    def arguments_schema(self) -> dict[str, Any]:
        """What a forced call must fit. Parameters that the tool does not list are of no use.

        `x-tool` and `x-property` let a refusal of the schema say whose it is.
        """
        schema = {"type": "object", **(self.parameters or {}), "x-tool": self.name}
        if self.listed_parameters is not None:
            schema["additionalProperties"] = False
        return schema

    def requires(self, parameter: str) -> bool:
        """Only for one of `listed_parameters`."""
        return parameter in self._required

    def standalone(self, parameter: str, schema: Any) -> dict[str, Any] | None:
        """A parameter's `schema` with what it refers to; None if it cannot stand alone."""
        if not isinstance(schema, dict) or self._definitions is None:
            return None
        definitions = self._definitions if _has_reference(schema) else {}
        return schema | definitions | {"x-tool": self.name[:100], "x-property": parameter}

    def types_of(self, parameter: str) -> set[str]:
        """The JSON types that a parameter may have; empty if the schema does not say."""
        properties = (self.parameters or {}).get("properties")
        pending = [properties.get(parameter)] if isinstance(properties, dict) else []
        types: set[str] = set()
        followed: set[str] = set()
        while pending:
            match pending.pop():
                case {"type": str(name)}:
                    types.add(name)
                case {"type": list(names)}:
                    types.update(map(str, names))
                case {"enum": list(values)}:
                    types.update(map(json_type, values))
                case {"const": value}:
                    types.add(json_type(value))
                case {"anyOf": list(parts)} | {"oneOf": list(parts)} | {"allOf": list(parts)}:
                    pending += parts
                case {"$ref": str(reference)} if reference not in followed:
                    followed.add(reference)
                    pending.append(self._resolve(reference))
        return types

    @cached_property
    def _required(self) -> frozenset[str]:
        return frozenset((self.parameters or {}).get("required", []))

    @cached_property
    def _definitions(self) -> dict[str, Any] | None:
        """Each parameter with a reference needs a copy of these.

        None if a reference points elsewhere, or if the copies would not fit in a grammar.
        """
        whole = self.parameters or {}
        if _OUTSIDE_REFERENCE.search(json.dumps(whole)):
            return None
        definitions = {key: whole[key] for key in _DEFINITIONS if key in whole}
        num_copies = sum(map(_has_reference, (self.listed_parameters or {}).values()))
        num_chars = num_copies * len(json.dumps(definitions, ensure_ascii=False))
        return definitions if num_chars <= MAX_GRAMMAR_CHARS else None

    def _resolve(self, reference: str) -> Any:
        target: Any = self.parameters
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return target


def json_type(value: object) -> str:
    return _JSON_TYPES[type(value)]


def _has_reference(schema: Any) -> bool:
    return '"$ref"' in json.dumps(schema)
