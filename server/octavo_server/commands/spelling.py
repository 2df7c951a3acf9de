"""Rewrites vLLM's other ways to spell a flag into the one that the parser knows."""

import argparse
import json
import re
from collections.abc import Iterable
from typing import Any

_FLAG = re.compile(
    r"(?P<flag>--[\w-]+|-cc|-sc)(?:\.(?P<keys>[\w.-]+))?(?:=(?P<value>.*))?", re.DOTALL
)


def respell(words: Iterable[str]) -> list[str]:
    """`--a_b` becomes `--a-b`, and `--a.b 1 --a.c.d=x` becomes `--a={"b": 1, "c": {"d": "x"}}`."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(words)
    for word in rest:
        if not (match := _FLAG.fullmatch(word)):
            plain.append(word)
            continue
        flag, value = match["flag"].replace("_", "-"), match["value"]
        if not match["keys"]:
            plain.append(flag if value is None else f"{flag}={value}")
            continue
        if value is None and (value := next(rest, "--")).startswith("--"):
            raise argparse.ArgumentError(None, f"{word} needs a value")
        _set(objects.setdefault(flag, {}), match["keys"].split("."), value)
    return plain + [f"{flag}={json.dumps(content)}" for flag, content in objects.items()]


def _set(target: dict[str, Any], keys: list[str], text: str) -> None:
    for key in keys[:-1]:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    try:
        target[keys[-1]] = json.loads(text)
    except ValueError:
        target[keys[-1]] = text
