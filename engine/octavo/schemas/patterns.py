"""Parses a schema's regular expression.

JSON Schema prescribes JavaScript's syntax, but pydantic passes on Rust's or Python's. This reads
the first, and those additions of the others that do not contradict it.
"""

import re
import sys
from dataclasses import dataclass, replace
from typing import Literal

# The dialects disagree about what a digit, a word character, a space and a dot are. The narrow
# reading has what they all match, and the wide one what any of them does.
Reading = Literal["narrow", "wide"]
OPPOSITE: dict[Reading, Reading] = {"narrow": "wide", "wide": "narrow"}

_SHORTHANDS = {
    "d": ("[0-9]", r"\p{Nd}"),
    "w": (r"[0-9A-Za-z\x5F]", r"[\p{Alphabetic}\p{M}\p{N}\p{Pc}\u200C\u200D]"),
    "s": (r"[\x09-\x0D\x20]", r"[\p{White_Space}\x1C-\x1F\uFEFF]"),
}
_CONTROLS = {"a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_SURROGATES = range(0xD800, 0xE000)
_SHORT_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True)
class Characters:
    """One character of a set. Each reading is in a syntax that Rust and `regex` share."""

    narrow: str
    wide: str
    standard: str  # with digits and word characters in ASCII, as JSON Schema prescribes
    ignores_case: bool = False

    @classmethod
    def plain(cls, source: str) -> "Characters":
        return cls(source, source, source)

    def source(self, reading: Reading) -> str:
        return self.narrow if reading == "narrow" else self.wide

    def negated(self) -> "Characters":
        return Characters(f"[^{self.wide}]", f"[^{self.narrow}]", f"[^{self.standard}]")


@dataclass(frozen=True)
class Group:
    alternatives: tuple[tuple["Node", ...], ...]
    captures: bool = False


@dataclass(frozen=True)
class Repeat:
    node: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class Lookaround:
    group: Group
    operator: str  # "=", "!", "<=" or "<!"


@dataclass(frozen=True)
class Anchor:
    symbol: str  # "^", "$", "b" or "B"


@dataclass(frozen=True)
class Backreference:
    number: int
    group: Group
    ignores_case: bool = False


Node = Characters | Group | Repeat | Lookaround | Anchor | Backreference
ANY = Characters.plain(r"[\x00-\U0010FFFF]")
_DOT = Characters(r"[^\x0A\x0D\u2028\u2029]", r"[^\x0A]", r"[^\x0A\x0D\u2028\u2029]")


def parse_pattern(pattern: str) -> Group:
    """Raises `ValueError` if it is malformed."""
    return _Parser(pattern).parse()


def python_source(node: Node) -> str:
    """For the `regex` module's version 1."""
    match node:
        case Characters(standard=source, ignores_case=ignores_case):
            return f"(?i:{source})" if ignores_case else source
        case Group(alternatives, captures):
            body = "|".join("".join(map(python_source, each)) for each in alternatives)
            return f"({body})" if captures else f"(?:{body})"
        case Repeat(inner, least, most):
            return f"(?:{python_source(inner)}){quantifier(least, most)}"
        case Lookaround(group, operator):
            return f"(?{operator}{python_source(group)})"
        case Anchor(symbol):
            return {"^": r"\A", "$": r"\Z"}.get(symbol, rf"(?a:\{symbol})")
        case Backreference(number, ignores_case=ignores_case):
            return rf"(?i:\g<{number}>)" if ignores_case else rf"\g<{number}>"


def quantifier(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._position = 0
        self._flags: set[str] = set()
        self._num_groups = 0
        self._references: dict[str, Backreference] = {}  # by number and by name

    def parse(self) -> Group:
        group = self._alternatives()
        if self._position < len(self._pattern):
            raise self._error("a `)` closes nothing")
        return group

    def _take(self, expression: str) -> re.Match[str] | None:
        if found := re.compile(expression, re.DOTALL).match(self._pattern, self._position):
            self._position = found.end()
        return found

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"the pattern {self._pattern!r:.100} is malformed: {problem}.")

    def _alternatives(self, captures: bool = False) -> Group:
        alternatives: list[list[Node]] = [[]]
        while self._position < len(self._pattern) and not self._take(r"(?=\))"):
            if self._take(r"\|"):
                alternatives.append([])
            elif flags := self._take(r"\(\?([imsuxU]*)(?:-([imsuxU]+))?\)"):
                self._set_flags(flags)
            elif not ("x" in self._flags and self._take(r"\s+|#[^\n]*")):
                alternatives[-1].append(self._repeated(self._atom()))
        return Group(tuple(map(tuple, alternatives)), captures)

    def _set_flags(self, flags: re.Match[str]) -> None:
        self._flags = (self._flags | set(flags[1])) - set(flags[2] or "")

    def _repeated(self, node: Node) -> Node:
        while found := self._take(r"(?:([*+?])|\{([0-9]+)(,?)([0-9]*)\})\??"):
            symbol, least, comma, most = found.groups()
            if symbol:
                node = Repeat(node, *_SHORT_COUNTS[symbol])
            elif most and int(most) < int(least):
                raise self._error(f"{found[0]} counts backwards")
            else:
                node = Repeat(node, int(least), None if comma and not most else int(most or least))
        return node

    def _atom(self) -> Node:
        if self._take(r"\("):
            return self._group()
        if anchor := self._take(r"[$^]|\\[AzZbB]"):
            symbol = anchor[0][-1]
            return Anchor({"A": "^", "z": "$", "Z": "$"}.get(symbol, symbol))
        if reference := self._take(r"\\([1-9][0-9]?)|\\k<(\w+)>"):
            return self._reference(reference[1] or reference[2])
        if self._take(r"[*+?]"):
            raise self._error("a repetition follows nothing")
        if self._take(r"\."):
            return ANY if "s" in self._flags else _DOT
        found = self._class() if self._take(r"\[") else self._character()
        found = _span(found, found) if isinstance(found, int) else found
        return replace(found, ignores_case="i" in self._flags)

    def _reference(self, name: str) -> Backreference:
        if name not in self._references:
            raise self._error(f"no group {name} comes before its reference")
        return replace(self._references[name], ignores_case="i" in self._flags)

    def _group(self) -> Node:
        outer_flags = self._flags
        node: Node
        if look := self._take(r"\?(<?[=!])"):
            node = Lookaround(self._alternatives(), look[1])
        elif flags := self._take(r"\?([imsuxU]*)(?:-([imsuxU]+))?:"):
            self._set_flags(flags)
            node = self._alternatives()
        elif reference := self._take(r"\?P=(\w+)"):
            node = self._reference(reference[1])
        else:
            name = self._take(r"\?P?<(\w+)>")
            number = self._num_groups = self._num_groups + 1
            node = self._alternatives(captures=True)
            for key in (str(number), name[1]) if name else (str(number),):
                self._references[key] = Backreference(number, node)
        if not self._take(r"\)"):
            raise self._error("a `(` is never closed")
        self._flags = outer_flags
        return node

    def _class(self) -> Characters:
        is_negated = self._take(r"\^")
        members: list[Characters] = []
        # In Python and Rust a leading `]` is a member. In JavaScript `[^]` is any character.
        if self._take(r"\](?=[^\[\]]*\])"):
            members.append(_span(ord("]"), ord("]")))
        while not self._take(r"\]"):
            members += self._class_members()
        if not set(members).isdisjoint(map(Characters.negated, members)):  # as in `[\s\S]`
            members = [ANY]
        members = members or [ANY.negated()]
        union = Characters(
            f"[{''.join(each.narrow for each in members)}]",
            f"[{''.join(each.wide for each in members)}]",
            f"[{''.join(each.standard for each in members)}]",
        )
        return union.negated() if is_negated else union

    def _class_members(self) -> list[Characters]:
        if posix := self._take(r"\[:\^?[a-z]+:\]"):
            return [Characters.plain(rf"[{posix[0]}&&[\x00-\x7F]]")]
        found = [self._character()]
        if self._take(r"-(?!\])"):
            first, last = found[0], self._character()
            if isinstance(first, int) and isinstance(last, int):
                if first > last:
                    raise self._error("a range runs backwards")
                return [_span(first, last)]
            found += [ord("-"), last]  # as in `[\w-.]`
        return [_span(each, each) if isinstance(each, int) else each for each in found]

    def _character(self) -> int | Characters:
        """A code point, or the set that an escape stands for."""
        if plain := self._take(r"[^\\]"):
            return ord(plain[0])
        if shorthand := self._take(r"\\([dwsDWS])"):
            narrow, wide = _SHORTHANDS[shorthand[1].lower()]
            found = Characters(narrow, wide, narrow)
            return found.negated() if shorthand[1].isupper() else found
        if category := self._take(r"\\[pP](?:\{[A-Za-z0-9_= ]+\}|[A-Z])"):
            return Characters.plain(category[0])
        if pair := self._take(r"(?i)\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})"):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        digit = "[0-9a-fA-F]"
        if code := self._take(rf"\\(x{digit}{{2}}|u{digit}{{4}}|U{digit}{{8}}|[ux]\{{{digit}+\}})"):
            return min(int(code[1][1:].strip("{}"), 16), sys.maxunicode)
        if octal := self._take(r"\\([0-3][0-7]{2}|0[0-7]?)"):
            return int(octal[1], 8)
        if control := self._take(r"\\c([A-Za-z])"):
            return ord(control[1]) % 32
        if escaped := self._take(r"\\(.)"):
            return _CONTROLS.get(escaped[1], ord(escaped[1]))
        raise self._error("it ends inside a `[` or after a backslash")


def _span(first: int, last: int) -> Characters:
    """Without surrogates, which UTF-8 cannot hold."""
    first = _SURROGATES.stop if first in _SURROGATES else first
    last = _SURROGATES.start - 1 if last in _SURROGATES else last
    if first > last:
        return ANY.negated()
    source = _escaped(first) if first == last else f"[{_escaped(first)}-{_escaped(last)}]"
    return Characters.plain(source)


def _escaped(code: int) -> str:
    if code < 128:
        return chr(code) if chr(code).isalnum() else rf"\x{code:02X}"
    return rf"\U{code:08X}"
