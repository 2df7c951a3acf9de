"""Values of the `openai` and `anthropic` clients' request types, made from the types themselves."""

import itertools
import types
from collections.abc import Iterable
from typing import Annotated, Literal, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

_PLAIN = {str: "some text", int: 1, float: 1.5, bool: False, object: {"type": "object"}}
_MAX_DEPTH = 9  # some types are recursive


def field_type(holder, name):
    return get_type_hints(holder)[name]


def members(kind):
    """The `TypedDict`s in a union, or in a list of a union."""
    if is_typeddict(kind):
        return [kind]
    return [member for argument in get_args(kind) for member in members(argument)]


def samples_by(key, kind):
    """The samples of each member of a union, by the values that its field `key` may have."""
    found = {}
    for member in members(kind):
        if key in (hints := get_type_hints(member)):
            for tag in samples(hints[key]):
                found.setdefault(tag, []).extend(each | {key: tag} for each in samples(member))
    return found


def samples(kind, depth=0):
    """Among them is every member of every union, however deep. An object also comes bare."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Required, Annotated):
        return samples(arguments[0], depth)
    if origin is Literal:
        return list(arguments)
    if origin in (Union, types.UnionType):
        return [sample for member in arguments for sample in samples(member, depth)]
    if is_typeddict(kind):
        return _objects(kind, depth) if depth < _MAX_DEPTH else []
    if origin is dict:
        return [{"type": "object"}]
    if isinstance(origin, type) and issubclass(origin, Iterable) and arguments != (bytes,):
        return [[sample] for sample in samples(arguments[0], depth)]
    return [_PLAIN[kind]] if kind in _PLAIN else []


def _objects(kind, depth):
    hints = get_type_hints(kind, include_extras=True)
    fields = {name: found for name, hint in hints.items() if (found := samples(hint, depth + 1))}
    bare = {name: fields[name][0] for name in fields if get_origin(hints[name]) is Required}
    rows = zip(*map(itertools.cycle, fields.values()), strict=False)
    count = max(map(len, fields.values()), default=0)
    return [bare, *(dict(zip(fields, row, strict=True)) for row in itertools.islice(rows, count))]
