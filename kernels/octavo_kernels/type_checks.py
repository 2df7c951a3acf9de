"""Refuses an argument that is not of the class that its annotation names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from functools import cache, wraps
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from octavo_kernels.launching import is_checked

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_NUMBERS = {
    bool: (int, np.bool_),
    int: (int, np.integer),
    float: (float, int, np.floating, np.integer),
}


def checks_classes(op: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For public ops. It covers the fields of records and the items of sequences too."""
    names = tuple(inspect.signature(op).parameters)

    @wraps(op)
    def checked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if is_checked():
            hints = _hints(op)
            for name, value in (*zip(names, args, strict=False), *kwargs.items()):
                if name in hints:
                    hints[name].check(name, value)
        return op(*args, **kwargs)

    return checked


def check_fields(record: Any, prefix: str = "") -> None:
    for name, hint in _hints(record.__class__).items():
        hint.check(prefix + name, getattr(record, name))


class _Hint:
    """An annotation, taken apart once so that each check is quick."""

    def __init__(self, annotation: Any) -> None:
        is_union = get_origin(annotation) in (Union, UnionType)
        self._options: list[tuple[Any, bool, list[_Hint]]] = []
        names = []
        for option in get_args(annotation) if is_union else (annotation,):
            kind, items = get_origin(option) or option, get_args(option)
            if kind is Literal:
                kind = type(items[0])
            is_record = is_dataclass(kind) or hasattr(kind, "_fields")
            has_items = kind in (tuple, Sequence) and ... not in items
            item_hints = [_Hint(item) for item in items] if has_items else []
            self._options.append((_NUMBERS.get(kind, kind), is_record, item_hints))
            names.append(_name(kind))
        self._wanted = " or ".join(names)

    def check(self, name: str, value: Any) -> None:
        for kind, is_record, item_hints in self._options:
            if not isinstance(value, kind):
                continue
            if is_record:
                check_fields(value, f"{name}.")
            elif item_hints:
                hints = item_hints if kind is tuple else item_hints * len(value)
                if len(value) != len(hints):
                    raise ValueError(f"{name} must have {len(hints)} items, not {len(value)}")
                for index, (hint, item) in enumerate(zip(hints, value, strict=True)):
                    hint.check(f"{name}[{index}]", item)
            return
        raise ValueError(f"{name} must be {self._wanted}, not {_name(type(value))}")


@cache
def _hints(owner: Any) -> dict[str, _Hint]:
    annotations = get_type_hints(owner).items()
    return {name: _Hint(each) for name, each in annotations if name != "return" and name[0] != "_"}


def _name(kind: type) -> str:
    return "None" if kind is NoneType else kind.__name__
