"""Rules that say which values a hyperparameter can take."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any


@dataclass(frozen=True)
class Rule:
    """A test of a value, and the words that finish "<name> must be ..."."""

    expected: str
    accepts: Callable[[Any], bool]

    def check(self, name: str, value: Any) -> None:
        if not self.accepts(value):
            raise ValueError(f"{name} must be {self.expected}, not {value!r}")

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(f"{self.expected} or {other.expected}", lambda value: self.accepts(value) or other.accepts(value))


def number(expected: str, accepts: Callable[[Any], bool]) -> Rule:
    """A finite real number that passes ``accepts``."""
    return Rule(
        expected, lambda x: isinstance(x, Real) and not isinstance(x, bool) and math.isfinite(x) and bool(accepts(x))
    )


def integer(minimum: int) -> Rule:
    return number(f"an integer of at least {minimum}", lambda x: isinstance(x, Integral) and int(x) >= minimum)


def one_of(*choices: Any) -> Rule:
    return Rule(" or ".join(map(repr, choices)), lambda value: value in choices)


NONE = Rule("None", lambda value: value is None)
FLAG = one_of(True, False)
SCHEDULE = Rule("a schedule", callable)
FINITE = number("a finite number", lambda x: True)
POSITIVE = number("a positive number", lambda x: x > 0)
NON_NEGATIVE = number("a number of at least 0", lambda x: x >= 0)
UNIT = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
OPEN_UNIT = number("a number strictly between 0 and 1", lambda x: 0 < x < 1)
BELOW_ONE = number("a number of at least 0 and below 1", lambda x: 0 <= x < 1)
POSITIVE_INT = integer(1)
NON_NEGATIVE_INT = integer(0)


@contextmanager
def suggesting(advice: str) -> Iterator[None]:
    """Add ``advice`` to the error with which SB3's constructor refuses an action space."""
    try:
        yield
    except AssertionError as error:
        if "as action spaces" in str(error):
            error.args = (f"{error}. {advice}",)
        raise
