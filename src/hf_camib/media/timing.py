"""Times of rows and words."""

import difflib
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def equal_parts(start: float, end: float, count: int) -> NDArray[np.float64]:
    """The (count, 2) starts and ends of equal parts of a span."""
    edges = np.linspace(start, end, count + 1)
    return np.stack([edges[:-1], edges[1:]], axis=1)


def time_words(
    words: Sequence[str], heard: Sequence[str], heard_times: NDArray[np.float64], seconds: float
) -> NDArray[np.float64]:
    """(words, 2) times for a transcript, from the timed words that were heard in a clip of `seconds`.

    A word that was heard takes its time. The others share the time of what was heard in their place, or else the
    pause between their neighbours.
    """
    times = np.empty((len(words), 2))
    matcher = difflib.SequenceMatcher(a=_spellings(words), b=_spellings(heard), autojunk=False)
    for change, first, last, heard_first, heard_last in matcher.get_opcodes():
        if change == "equal":
            times[first:last] = heard_times[heard_first:heard_last]
        elif change == "replace":
            times[first:last] = equal_parts(heard_times[heard_first, 0], heard_times[heard_last - 1, 1], last - first)
        elif change == "delete":
            start = heard_times[heard_first - 1, 1] if heard_first else 0.0
            end = heard_times[heard_first, 0] if heard_first < len(heard) else seconds
            times[first:last] = equal_parts(start, max(start, end), last - first)
    # A word at the very end would have no frame to fall in.
    times[:, 0] = times[:, 0].clip(max=max(seconds - 0.05, 0))
    return times


def _spellings(words: Sequence[str]) -> list[str]:
    return [re.sub(r"\W", "", word.casefold()) for word in words]
