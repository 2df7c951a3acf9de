"""Reads the values of flags, in the forms that vLLM takes."""

import argparse
import json
import re
from collections.abc import Callable
from functools import wraps
from typing import Any

_MULTIPLIERS = {
    letter: base**power
    for letters, base in (("kmgt", 1000), ("KMGT", 1024))
    for power, letter in enumerate(letters, 1)
}


class Names(argparse.Action):
    """Takes several words, or one JSON list."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        try:
            lists = [json_value(word) if word.startswith("[") else [word] for word in values]
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        setattr(namespace, self.dest, [str(name) for names in lists for name in names])


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON ({error})") from None


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json_value(text), dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value


def or_none(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """vLLM takes `None` for a flag that is off by default."""

    @wraps(read, updated=())  # argparse's message has its name
    def read_optional(text: str) -> Any:
        return None if text in ("", "None") else read(text)

    return read_optional


def limits(text: str) -> dict[str, Any]:
    """JSON, or `image=4,video=0` as older versions of vLLM spelled it."""
    if re.fullmatch(r"\w+=\d+(, *\w+=\d+)*", text):
        return {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", text)}
    return json_object(text)


def count(text: str) -> int:
    match = re.fullmatch(r"(\d+)|(\d+(?:\.\d+)?)([kKmMgGtT])", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 8192, 32k or 32K")
    return int(match[1]) if match[1] else round(float(match[2]) * _MULTIPLIERS[match[3]])


def context_length(text: str) -> int | None:
    return None if text in ("auto", "-1") else count(text)
