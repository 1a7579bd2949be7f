"""Numbers, times and split names as people write them, in a table or in Python."""

import math
import re
import unicodedata
from typing import Any

NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
THOUSANDS = re.compile(r"[+\N{MINUS SIGN}-]?[1-9]\d{0,2}[.,]\d{3}")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
CLOCK_TIME = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)")


def as_number(value: Any) -> float | None:
    """The finite number that a value spells, if any. A comma is a decimal mark."""
    text = unicodedata.normalize("NFKC", str(value)).strip().replace("\N{MINUS SIGN}", "-")
    if not NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return number if math.isfinite(number) else None


def parse_time(value: Any) -> float:
    """Seconds from a number or a clock time, such as `62.5`, `1:02.5` or `00:01:02,500`."""
    if clock := CLOCK_TIME.fullmatch(str(value).strip()):
        hours, minutes, seconds = (as_number(part) or 0.0 for part in clock.groups())
        return 3600 * hours + 60 * minutes + seconds
    number = as_number(value)
    if number is None or number < 0:
        raise ValueError("must be a time from the recording's start, such as 62.5 or 1:02.5")
    return number
