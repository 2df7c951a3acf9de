"""Rules for the brackets, separators and order of arrays and objects, given their members."""

from collections.abc import Sequence
from dataclasses import dataclass

from octavo.schemas.patterns import quantifier
from octavo.schemas.schema import UNLIMITED

SET_CAPTURE = "set"


@dataclass(frozen=True)
class Member:
    expression: str  # the key, the colon and the value
    is_required: bool


class Rules:
    """A parametric rule has a number `_`, which `%if` tests and `name::5` sets."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._num_names = 0

    def new_name(self) -> str:
        self._num_names += 1
        return f"r{self._num_names}"

    def define(self, name: str, options: Sequence[str]) -> None:
        self.lines.append(f"{name}: " + "\n  | ".join(options))

    def add(self, options: Sequence[str]) -> str:
        self.define(name := self.new_name(), options)
        return name


def sequence(rules: Rules, first: Sequence[str], other: str | None, least: int, most: int) -> str:
    """What stands between brackets: each of `first` in turn, then any number of `other`."""
    items = list(first)
    if other and most > len(first):
        items.append(_separated(other, least - len(first), _less(most, len(first))))
    if not items:
        return ""
    num_required = max(1, min(least, len(items)))
    optional = ""
    for item in reversed(items[num_required:]):
        optional = rules.add([f"COMMA {item} {optional}"]) + "?"
    body = f"{' COMMA '.join(items[:num_required])} {optional}"
    return body if least else f"({body})?"


def captured(rules: Rules, expression: str) -> str:
    """For `octavo.constraints.repeats`, which learns from it where an array of unique items is."""
    name = rules.new_name()
    rules.define(f'{name}[capture="{SET_CAPTURE}"]', [expression])
    return name


def set_of(rules: Rules, brackets: str, items: Sequence[str], least: int, most: int) -> str:
    """Any of `items` in any order, and none twice. A bit of the parameter marks each one used."""
    opening, closing = (f'"{bracket}"' for bracket in brackets)
    item, after = rules.new_name(), rules.new_name()
    rules.define(
        f"{item}::_",
        [f"{each} {after}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(items)],
    )
    ending = f"{closing} %if bit_count_ge(_, {least})"
    more = f"COMMA {item}::_ %if bit_count_lt(_, {min(most, len(items))})"
    rules.define(f"{after}::_", [ending, more])
    return f"{opening} {item}::0" if least else f"{opening} ({item}::0 | {closing})"


def object_of(
    rules: Rules, members: Sequence[Member], other: str | None, least: int, most: int
) -> str:
    """It has `members` in order, then any number of `other`, and `least` to `most` in all."""
    num_required = sum(member.is_required for member in members)
    if num_required == len(members):
        first = [member.expression for member in members]
        return f'"{{" {sequence(rules, first, other, max(least, len(first)), most)} "}}"'
    is_counted = least > max(num_required, 1) or most < (UNLIMITED if other else len(members))
    low, high = (least, most) if is_counted else (0, UNLIMITED)
    # There is a rule for each number of members so far, up to the last number that matters. Its
    # parameter is the index of the first member that may still come. A rule for each index would
    # do the same, but would nest deeper than llguidance can compile.
    last_count = min(low if high == UNLIMITED else high - 1, len(members))
    names = [rules.new_name() for _ in range(last_count + 1)]
    for count, name in enumerate(names):
        # One for each count: llguidance panics if a cycle of rules closes on `after::5`.
        after = rules.new_name()
        options, earliest, num_owed = [], 0, num_required
        for index, member in enumerate(members):
            num_owed -= member.is_required
            can_reach_least = other or count + len(members) - index >= low
            if can_reach_least and count + 1 + num_owed <= high:
                condition = f"and(ge(_, {earliest}), le(_, {index}))"
                options.append(f"{member.expression} {after}::{index + 1} %if {condition}")
            earliest = index + 1 if member.is_required else earliest
        if other:
            others = rules.add([_separated(other, low - count, _less(high, count))])
            options.append(f'{others} "}}" %if ge(_, {earliest})')
        endings = [f'"}}" %if ge(_, {earliest})'] if count + 1 >= low else []
        if count + 1 < high:
            following = names[min(count + 1, last_count)]
            endings.append(f"COMMA {following}::_ %if lt(_, {len(members) + bool(other)})")
        rules.define(f"{name}::_", options)
        rules.define(f"{after}::_", endings)
    return f'"{{" {names[0]}::0' if least or num_required else f'"{{" ({names[0]}::0 | "}}")'


def _less(most: int, amount: int) -> int:
    return most if most == UNLIMITED else most - amount


def _separated(item: str, least: int, most: int) -> str:
    """At least one `item`."""
    if most == 1:
        return item
    repeat = quantifier(max(least - 1, 0), None if most == UNLIMITED else most - 1)
    return f"{item} (COMMA {item}){repeat}"
