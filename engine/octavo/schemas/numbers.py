"""Terminals for numbers between bounds. They compare digits, so bounds of any size are exact."""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from octavo.schemas.schema import NUMBERS, Schema

_WHOLE = "-?(?:0|[1-9][0-9]*)"
_ANY_FRACTION = r"(?:\.[0-9]+)?"
_EXPONENT = r"(?:[eE](?:-[0-9]{1,3}|\+?[0-2]?[0-9]{1,2}))?"  # or a float would be infinite
_FRACTIONS = {
    frozenset({"integer"}): r"(?:\.0+)?",
    frozenset({"fraction"}): r"\.[0-9]*[1-9][0-9]*",
    NUMBERS: _ANY_FRACTION,
}
_MAX_EXACT = 2**53 - 1  # llguidance keeps bounds as floats


@dataclass(frozen=True)
class Numbers:
    """The bounds are inclusive, and infinite where there are none."""

    kinds: frozenset[str]
    lowest: float = -math.inf
    highest: float = math.inf
    divisors: tuple[float, ...] = ()

    @classmethod
    def allowed_by(cls, schemas: Sequence[Schema], kinds: frozenset[str]) -> "Numbers":
        is_whole = "fraction" not in kinds
        lower = [_inclusive(*each, is_whole) for schema in schemas for each in schema.lower_bounds]
        upper = [
            -_inclusive(-bound, is_exclusive, is_whole)
            for schema in schemas
            for bound, is_exclusive in schema.upper_bounds
        ]
        divisors = tuple(schema.multiple_of for schema in schemas if schema.multiple_of)
        return cls(kinds, max(lower, default=-math.inf), min(upper, default=math.inf), divisors)

    @property
    def is_empty(self) -> bool:
        limit = _MAX_EXACT if self.divisors else sys.float_info.max
        return max(self.lowest, -limit) > min(self.highest, limit)

    @property
    def is_bounded(self) -> bool:
        return (self.lowest, self.highest) != (-math.inf, math.inf)

    def to_write(self, may_have_exponent: bool) -> str:
        """A terminal that ignores `divisors`. An integer has no decimal point."""
        if "fraction" not in self.kinds:
            return self._bounded(_WHOLE)
        if may_have_exponent and not self.is_bounded:
            return f"/{_WHOLE}{_ANY_FRACTION}{_EXPONENT}/"
        return self.to_recognize()

    def to_recognize(self) -> str:
        """A terminal for every spelling that has no exponent."""
        return self._bounded(_WHOLE + _FRACTIONS[self.kinds])

    def multiples(self) -> str:
        """An expression for a rule. Only llguidance's own JSON compiler can test divisibility."""
        schema: dict[str, object] = {"type": "number" if "fraction" in self.kinds else "integer"}
        if self.is_bounded:
            # Rounded to multiples, because llguidance cannot take a bound with hundreds of digits.
            step = Fraction(repr(self.divisors[0]))
            lowest, highest = (
                Fraction(repr(min(max(bound, -_MAX_EXACT), _MAX_EXACT)))
                for bound in (self.lowest, self.highest)
            )
            schema["minimum"] = float(math.ceil(lowest / step) * step)
            schema["maximum"] = float(math.floor(highest / step) * step)
        schema["allOf"] = [{"multipleOf": divisor} for divisor in self.divisors]
        return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})

    def _bounded(self, syntax: str) -> str:
        parts = [f"/{syntax}/"]
        if self.is_bounded:
            parts.append(r"~/-0(?:\.0*)?/")
        if 0 < self.lowest < math.inf:
            parts.append(f"~/-.*|{_below(self.lowest, or_equal=False)}/")
        elif self.lowest > -math.inf:
            parts.append(f"/[0-9].*|-{_below(-self.lowest, or_equal=True)}/")
        if -math.inf < self.highest < 0:
            parts.append(f"~/[0-9].*|-{_below(-self.highest, or_equal=False)}/")
        elif self.highest < math.inf:
            parts.append(f"/-.*|{_below(self.highest, or_equal=True)}/")
        return " & ".join(parts)


def _inclusive(lower_bound: float, is_exclusive: bool, is_whole: bool) -> float:
    if abs(lower_bound) == math.inf:
        return lower_bound
    if is_whole or abs(lower_bound) > sys.float_info.max:  # Such a bound has no next float.
        return math.floor(lower_bound) + 1 if is_exclusive else math.ceil(lower_bound)
    # A client reads a float, and would round anything nearer to the bound itself.
    return math.nextafter(lower_bound, math.inf) if is_exclusive else lower_bound


def _below(bound: float, or_equal: bool) -> str:
    """A regex for the unsigned decimal numbers below `bound`."""
    whole, _, fraction = f"{Decimal(repr(abs(bound))):f}".partition(".")
    fraction = fraction.rstrip("0")
    smaller = [f"[0-9]{{1,{len(whole) - 1}}}"] if len(whole) > 1 else []
    smaller += [
        f"{whole[:index]}[0-{int(digit) - 1}][0-9]{{{len(whole) - index - 1}}}"
        for index, digit in enumerate(whole)
        if digit != "0"
    ]
    options = [rf"(?:{'|'.join(smaller)})(?:\.[0-9]*)?"] if smaller else []

    endings = [f"{fraction}0*"] if or_equal else []
    for index, digit in enumerate(fraction):
        if digit != "0":
            same = fraction[:index]
            endings += [f"{same.rstrip('0')}0*", f"{same}[0-{int(digit) - 1}][0-9]*"]
    if endings:
        options.append(rf"{whole}(?:\.(?:{'|'.join(endings)}))?")
    return f"(?:{'|'.join(options)})"
