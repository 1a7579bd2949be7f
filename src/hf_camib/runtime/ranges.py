"""The values that a numeric setting may take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from hf_camib.runtime.errors import InputError


@dataclass(frozen=True)
class Range:
    description: str
    low: float = 0
    high: float = math.inf
    closed: tuple[bool, bool] = (True, False)
    kind: type = Real

    def __contains__(self, value: Any) -> bool:
        ends = [end for end, closed in zip((self.low, self.high), self.closed, strict=True) if closed]
        return isinstance(value, self.kind) and (self.low < value < self.high or value in ends)  # type: ignore[operator]


POSITIVE = Range("a number above 0", closed=(False, False))
NON_NEGATIVE = Range("a number from 0 up")
COUNT = Range("a whole number from 0 up", kind=Integral)
POSITIVE_COUNT = Range("a whole number from 1 up", low=1, kind=Integral)
DROPOUT_RATE = Range("at least 0 and below 1", high=1)
FRACTION = Range("above 0 and at most 1", high=1, closed=(False, True))


def check_ranges(values: Mapping[str, Any], ranges: Mapping[str, Range], prefix: str = "") -> None:
    """Check those of `values` that `ranges` names. `prefix` is "--" for flags."""
    for name, allowed in ranges.items():
        if name in values and values[name] not in allowed:
            raise InputError(f"{prefix}{name} must be {allowed.description}, but is {values[name]!r}.")
