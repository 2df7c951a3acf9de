"""Collects a grammar's terminals, and asks llguidance whether any text fits one."""

import json
import re
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLTokenizer


_NAME = re.compile(r"\bT_[0-9]+")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def has_text(grammar: str) -> bool:
    """For a grammar of one terminal. Raises `ValueError` with what llguidance objects to."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    error = matcher.get_error()
    if error and "NoExtension" not in error and "Unsatisfiable" not in error:
        raise ValueError(error)
    return not error


@cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


class Terminals:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._definitions: dict[str, str] = {}
        self._has_text: dict[str, bool] = {}

    def name(self, expression: str) -> str:
        """Equal expressions get the same name."""
        if expression not in self._names:
            name = self._names[expression] = f"T_{len(self._names)}"
            self._definitions[name] = expression
        return self._names[expression]

    def has_text(self, name: str) -> bool:
        if name not in self._has_text:
            self._has_text[name] = has_text(f"start: {name}\n{self.definitions(name)}")
        return self._has_text[name]

    def definitions(self, text: str) -> str:
        """Of the terminals that `text` needs."""
        needed: dict[str, str] = {}
        texts = [text]
        while texts:
            for name in _NAME.findall(texts.pop()):
                if name in self._definitions and name not in needed:
                    texts.append(needed.setdefault(name, self._definitions[name]))
        return "\n".join(f"{name}: {expression}" for name, expression in needed.items())
