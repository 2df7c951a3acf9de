"""Terminals for the text between a JSON string's quotes.

Each character has the one spelling that `json.dumps` gives it. So two strings are equal only if
they are spelled alike, and Lark's `&` and `~` on spellings are the same as on the strings.
"""

import json
from collections.abc import Sequence
from functools import cache, partial
from itertools import takewhile

from octavo.schemas import patterns
from octavo.schemas.patterns import OPPOSITE, Node, Reading
from octavo.schemas.schema import UNLIMITED
from octavo.schemas.terminals import Terminals

_NEEDS_ESCAPE = [*map(chr, range(32)), '"', "\\"]
_UNESCAPED = r'[^"\\\x00-\x1F]'
# llguidance allows whole slices of the vocabulary at once under a repetition of this form.
_CHARACTER = rf'(?:{_UNESCAPED}|\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f]))'
_EMPTY = '""'
ANY_TEXT = f"/{_CHARACTER}*/"


def text_of_length(least: int, most: int) -> str:
    return f"/{_CHARACTER}{patterns.quantifier(least, None if most == UNLIMITED else most)}/"


class PatternWriter:
    """Lookbehind, `\\b`, backreferences and lookahead in a loop are left to the final check."""

    def __init__(self, terminals: Terminals) -> None:
        self.is_exact = True
        self._terminals = terminals
        self._written: dict[tuple[str, Reading], str] = {}

    def text_matching(self, pattern: str, reading: Reading) -> str:
        """A terminal for the texts in which `pattern` is found."""
        if (pattern, reading) not in self._written:
            nodes = [patterns.parse_pattern(pattern)]
            options = [self._sequence(nodes, ANY_TEXT, reading, at_start=True)]
            if later := self._sequence(nodes, ANY_TEXT, reading, at_start=False):
                options.append(f"{ANY_TEXT} {later}")
            self._written[pattern, reading] = self._either(options) or "/[a&&b]/"
        return self._written[pattern, reading]

    def _either(self, options: Sequence[str | None]) -> str | None:
        possible = [each for each in options if each]
        return self._terminals.name(" | ".join(possible)) if possible else None

    def _sequence(
        self, nodes: Sequence[Node], rest: str, reading: Reading, at_start: bool
    ) -> str | None:
        """`nodes` and then `rest`, or None if they cannot match here."""
        num_leading = 0
        while num_leading < len(nodes) and _has_no_width(nodes[num_leading]):
            num_leading += 1
        whole = self._from_the_end(nodes, rest, reading, num_leading if at_start else -1)
        optional = list(takewhile(_may_be_empty, nodes[num_leading:]))
        later = nodes[num_leading + len(optional) :]
        if not (at_start and optional and any(map(_has_caret, later))):
            return whole
        # A `^` also matches after parts that have matched nothing.
        skipping = self._sequence([*nodes[:num_leading], *later], rest, reading, at_start)
        return self._either([whole, skipping])

    def _from_the_end(
        self, nodes: Sequence[Node], rest: str, reading: Reading, last_at_start: int
    ) -> str | None:
        """A lookahead is an intersection with all that follows it, so that is written first."""
        plain: list[str] = []
        for index, node in reversed(list(enumerate(nodes))):
            if not _needs_context(node):
                plain.append(self._regex(node, reading))
                continue
            is_first = index <= last_at_start
            joined = self._before(node, self._prefixed(plain, rest), reading, is_first)
            if joined is None:
                return None
            plain, rest = [], joined
        return self._prefixed(plain, rest)

    def _prefixed(self, reversed_regexes: list[str], rest: str) -> str:
        regex = "".join(reversed(reversed_regexes))
        return self._terminals.name(f"/{regex}/ {rest}") if regex else rest

    def _before(self, node: Node, rest: str, reading: Reading, at_start: bool) -> str | None:
        name = self._terminals.name
        match node:
            case patterns.Anchor("^"):
                return rest if at_start else None
            case patterns.Anchor():
                return _EMPTY if rest in (ANY_TEXT, _EMPTY) else name(f"{_EMPTY} & {rest}")
            case patterns.Group(alternatives):
                options = [self._sequence(each, rest, reading, at_start) for each in alternatives]
                return self._either(options)
            case patterns.Repeat(inner, least):
                once = self._before(inner, rest, reading, at_start)
                return self._either([once, None if least else rest])
            case patterns.Lookaround(group, "="):
                ahead = self._sequence([group], ANY_TEXT, reading, at_start)
                return ahead and name(f"{ahead} & {rest}")
            case patterns.Lookaround(group):
                ahead = self._sequence([group], ANY_TEXT, OPPOSITE[reading], at_start)
                return name(f"{rest} & ~{ahead}") if ahead else rest
        raise AssertionError(node)

    def _regex(self, node: Node, reading: Reading, ignores_case: bool = False) -> str:
        write = partial(self._regex, reading=reading, ignores_case=ignores_case)
        match node:
            case patterns.Characters():
                return _spelled(node.source(reading), node.ignores_case or ignores_case)
            case patterns.Group(alternatives):
                return f"(?:{'|'.join(''.join(map(write, each)) for each in alternatives)})"
            case patterns.Repeat(inner, least, most):
                return f"(?:{write(inner)}){patterns.quantifier(least, most)}"
        self.is_exact = False
        if isinstance(node, patterns.Backreference):
            return write(node.group, ignores_case=node.ignores_case or ignores_case)
        return ""


def _has_no_width(node: Node) -> bool:
    return isinstance(node, patterns.Anchor | patterns.Lookaround)


def _may_be_empty(node: Node) -> bool:
    match node:
        case patterns.Repeat(inner, least):
            return not _needs_context(node) and (not least or _may_be_empty(inner))
        case patterns.Group(alternatives):
            is_optional = any(all(map(_may_be_empty, each)) for each in alternatives)
            return is_optional and not _needs_context(node)
    return False


def _has_caret(node: Node) -> bool:
    match node:
        case patterns.Group(alternatives):
            return any(_has_caret(inner) for each in alternatives for inner in each)
        case patterns.Repeat(inner) | patterns.Lookaround(inner):
            return _has_caret(inner)
    return node == patterns.Anchor("^")


def _needs_context(node: Node) -> bool:
    """Whether it holds an anchor or a lookahead that an intersection can express."""
    match node:
        case patterns.Anchor("^" | "$") | patterns.Lookaround(operator="=" | "!"):
            return True
        case patterns.Group(alternatives):
            return any(_needs_context(inner) for each in alternatives for inner in each)
        case patterns.Repeat(inner, most=1):
            return _needs_context(inner)
    return False


@cache
def _spelled(characters: str, ignores_case: bool) -> str:
    """A regex for one of `characters` as JSON spells it."""
    if characters == patterns.ANY.narrow:
        return _CHARACTER
    escapes = []
    if not characters.isalnum():
        import regex

        try:
            members = regex.compile(characters, regex.V1).findall("".join(_NEEDS_ESCAPE))
        except regex.error as error:
            raise ValueError(f"a pattern has an unknown class of characters: {error}.") from None
        escapes = [json.dumps(each)[1:-1].replace("\\", r"\x5C") for each in members]
    options = [f"[{characters}&&{_UNESCAPED}]" if escapes else characters]
    options[0] = f"(?i:{options[0]})" if ignores_case else options[0]
    return f"(?:{'|'.join(options + escapes)})" if escapes else options[0]
