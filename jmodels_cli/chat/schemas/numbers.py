"""The numbers that a schema's bounds allow, and how they may be spelled."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from jmodels_cli.chat.json_schema import SchemaError

# A weak model can go on with digits for ever. These hold any 64-bit integer, and any double.
DIGITS = 20
_EXPONENT = r"[eE][+-]?0?[0-9]{1,2}"
ANY_NUMBER = (
    rf"-?(0|[1-9][0-9]{{0,{DIGITS - 1}}})(\.[0-9]{{1,{DIGITS}}})?({_EXPONENT})?"
    rf"|-?[0-9](\.[0-9]{{1,{DIGITS}}})?[eE][+-]?([12][0-9]{{2}}|30[0-7])"
)
# llguidance tests for multiples. It reads their bounds as doubles, and then as 64-bit integers.
_MOST_WHOLE_MULTIPLE = (1 << 63) - 1024
_DOUBLE_DIGITS = 15
# Past this, llguidance runs out of work when it looks for a multiple within a range.
_MOST_STEP_IN_RANGE = 5000
_MOST_STEP = 1 << 24
_MOST_LISTED = 1000
_MOST_LARGE_LISTED = 10_000  # Listing is the only way to keep a large step within a range.
_LOWS = {"minimum", "exclusiveMinimum"}
_HIGHS = {"maximum", "exclusiveMaximum"}

Bound = tuple[int | float, bool]  # It is a number, and whether that itself is ruled out.


def exact(number: float) -> Fraction:
    """Returns the number as it was written, so that 0.1 is a tenth."""
    return Fraction(repr(number))


def places_of(number: float) -> int:
    return max(0, -int(Decimal(repr(number)).as_tuple().exponent))


@dataclass(frozen=True)
class Numbers:
    low: Bound | None
    high: Bound | None
    steps: tuple[int | float, ...]
    is_integer: bool

    @staticmethod
    def of(parts: Iterable[Mapping[str, Any]]) -> "Numbers":
        """Returns the numbers that all of the schemas allow."""
        lows = []
        highs = []
        steps = []
        is_integer = False
        for part in parts:
            lows += [(part[k], k != "minimum") for k in part.keys() & _LOWS]
            highs += [(part[k], k != "maximum") for k in part.keys() & _HIGHS]
            steps += [part["multipleOf"]] if "multipleOf" in part else []
            is_integer |= "number" not in part.get("type", ["number"])
        high = min(highs, key=lambda bound: (bound[0], not bound[1]), default=None)
        return Numbers(max(lows, default=None), high, tuple(steps), is_integer)

    @property
    def step(self) -> Fraction | None:
        """Returns the least number that all are multiples of."""
        steps = list(map(exact, self.steps))
        if self.is_integer:
            steps.append(Fraction(1))
        if not steps:
            return None
        numerator = math.lcm(*(step.numerator for step in steps))
        return Fraction(numerator, math.gcd(*(step.denominator for step in steps)))

    def __contains__(self, number: float) -> bool:
        if self.low and (number < self.low[0] or (number, True) == self.low):
            return False
        if self.high and (number > self.high[0] or (number, True) == self.high):
            return False
        return self.step is None or exact(number) % self.step == 0

    @property
    def is_empty(self) -> bool:
        if not self.low or not self.high:
            return False
        if step := self.step:
            return _first_multiple(self.low, step) > -_first_multiple(_negated(self.high), step)
        return self.low[0] >= self.high[0] and self.low[0] not in self

    def branches(self) -> list[dict[str, Any]]:
        """Returns branches of a normal form. A `range` holds the least and the most, in units of
        the last of `places` decimal places. An `ending` is a regex for the number's last digits."""
        step = self.step
        low = self.low
        high = self.high
        given = [bound[0] for bound in (low, high) if bound]
        if step is None and not given:
            return [{"type": "number"}]
        if step is None:
            places = max([DIGITS, *(places_of(bound) + 1 for bound in given)])
            return self._range(DIGITS, 0) + self._range(DIGITS, places)
        kind = int if step.denominator == 1 else float
        if low and high and step != 1:
            first = _first_multiple(low, step)
            last = -_first_multiple(_negated(high), step)
            if last - first < (_MOST_LISTED if step <= _MOST_STEP_IN_RANGE else _MOST_LARGE_LISTED):
                values = [kind(count * step) for count in range(first, last + 1)]
                values = [value for value in values if value in self]
                return [{"type": "number", "enum": values}] if values else []
        places = places_of(kind(step))
        if (ending := _ending(step, places)) is None:
            return [self._multiples(step, places)]
        digits = max(_DOUBLE_DIGITS - places, 1) if places else DIGITS
        ranges = self._range(digits, places)
        whole = self._range(digits, 0) if places else []
        return whole + [branch | {"ending": ending} for branch in ranges]

    def _range(self, digits: int, places: int) -> list[dict[str, Any]]:
        """A side with no bound gets `digits` digits, or one more than the other side has."""
        given = [len(str(int(abs(bound[0])))) + 1 for bound in (self.low, self.high) if bound]
        most = 10 ** max([digits, *given]) - 1
        ends = self.low or (-most, False), _negated(self.high or (most, False))
        if places and max(end[0] for end in ends) >= sys.float_info.max:
            return []
        low, high = (_first_decimal(end, places) if places else _first_integer(end) for end in ends)
        branch = {"type": "number" if places else "integer", "places": places}
        return [branch | {"range": [low, -high]}] if low <= -high else []

    def _multiples(self, step: Fraction, places: int) -> dict[str, Any]:
        """Returns a schema for llguidance."""
        kind = float if places else int
        most = (10**_DOUBLE_DIGITS - 1) / 10**places if places else _MOST_WHOLE_MULTIPLE
        ends = []
        for bound in self.low, self.high and _negated(self.high):
            first = kind(step * _first_multiple(max(bound or (-most, False), (-most, False)), step))
            ends.append(kind(_first_double((first, False))))
        branch = {"type": "number" if places else "integer", "multipleOf": kind(step)}
        units = step * 10**places
        most_units = _MOST_STEP_IN_RANGE if self.low and self.high else _MOST_STEP
        if ends[0] > -ends[1] or units > most_units:
            raise SchemaError("a JSON schema's multipleOf cannot be enforced on such long numbers")
        if self.low or units <= _MOST_STEP_IN_RANGE:
            branch["minimum"] = ends[0]
        if self.high or units <= _MOST_STEP_IN_RANGE:
            branch["maximum"] = 0 - ends[1]
        return branch


def _ending(step: Fraction, places: int) -> str | None:
    """Returns a regex for the multiples of a step, if their last digits tell them from others."""
    units = int(step * 10**places)
    if units == 1:
        return ".*"
    width = places or next((count for count in range(DIGITS) if 10**count % units == 0), 0)
    if 10**width % units or 10**width // units > _MOST_LISTED:
        return None
    tails = range(0, 10**width, units)
    if places:
        return rf".*\.({'|'.join(f'{tail:0{width}}'.rstrip('0') or '0' for tail in tails)})0*"
    return "|".join(f".*{tail:0{width}}|{tail}" for tail in tails)


def _negated(bound: Bound) -> Bound:
    return -bound[0], bound[1]


def _first_multiple(low: Bound, step: Fraction) -> int:
    count = exact(low[0]) / step
    return math.floor(count) + 1 if low[1] else math.ceil(count)


def _first_integer(low: Bound) -> int:
    """A large double is not quite the number that was written, and readers take either."""
    bound = max(Fraction(low[0]), exact(low[0]))
    return math.floor(bound) + 1 if low[1] else math.ceil(bound)


def _first_double(low: Bound) -> float:
    bound, is_exclusive = low
    double = float(max(-sys.float_info.max, min(bound, sys.float_info.max)))
    is_outside = double < bound or (is_exclusive and double == bound)
    return math.nextafter(double, math.inf) if is_outside else double


def _first_decimal(low: Bound, places: int) -> int:
    """Most readers round a decimal to a double, and it must be within the bound then too."""
    return math.ceil(max(exact(_first_double(low)), exact(low[0])) * Fraction(10) ** places)
