"""Checks and repairs that every layout's rows go through."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hf_camib.data.corpus import Tally
from hf_camib.example import STREAMS, Example
from hf_camib.runtime.errors import InputError

Sentence = tuple[Sequence[str], Any, Any]  # Words, acoustic rows and visual rows.
_WRONG_SHAPE = (ArithmeticError, AttributeError, LookupError, OSError, RuntimeError, SyntaxError, TypeError, ValueError)


@contextmanager
def reading(path: Path, layout: str, row: object = None) -> Iterator[None]:
    """Report content of the wrong shape as bad input, with its place."""
    try:
        yield
    except InputError:
        raise
    except _WRONG_SHAPE as error:
        place = path if row is None else f"{path}, row {row}"
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{place} is not in {layout}'s layout: {cause}. Use the file as it was published.") from error


def load_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def as_text(value: Any) -> str:
    if not isinstance(value, str | bytes):
        raise TypeError(f"expected text, but found {value!r:.40}")
    return value.decode() if isinstance(value, bytes) else str(value)


def as_id(value: Any) -> str:
    return as_text(value) if isinstance(value, bytes) else str(value)


def as_score(value: Any) -> float:
    """A number, or an array's first entry. Going through text turns float32's -1.2 back into -1.2."""
    score = float(str(np.ravel(value)[0]).replace(",", ".") or "nan")
    if abs(score) > 3 and math.isfinite(score):
        raise ValueError(f"the score {score} is outside -3 to 3")
    return score


def as_class(value: Any) -> int:
    label = np.ravel(value)[0].item() if isinstance(value, np.ndarray) else value
    if label not in (0, 1):
        raise ValueError(f"the label {label!r} is neither 0 nor 1")
    return int(label)


def segment(video: str, index: int) -> Example:
    """The SDK's name for a video's segment, which every layout of MOSI and MOSEI is brought to."""
    return {"id": f"{video}[{index}]", "group": video}


def spoken(utterance: Sentence, context: Iterable[Sentence], source: str, tally: Tally) -> Example:
    """An utterance and the sentences before it, with exactly one feature row for each word."""
    earlier = [sentence for sentence in context if len(sentence[0])]
    words = [as_text(word) for word in utterance[0]]
    example: Example = {"text": " ".join(words), "words": words, "feature_source": source}
    example["context"] = [" ".join(sentence[0]) for sentence in earlier]
    sentences = [*earlier, utterance]
    for column, key in enumerate(STREAMS, 1):
        parts = [(len(each[0]), np.asarray(each[column])) for each in sentences if each[column] is not None]  # type: ignore[arg-type]
        width = next((rows.shape[1] for _, rows in parts if rows.ndim == 2 and rows.shape[1]), None)
        if width is None:
            if any(rows.size for _, rows in parts):
                raise ValueError(f"the {key} features are not one row a word")
            continue
        if any(count != len(rows) for count, rows in parts):
            tally.repaired(f"{key} rows did not match the words in number, and were stretched to fit")
        example[key] = np.concatenate([_stretched(rows, count, width) for count, rows in parts])  # type: ignore[literal-required]
    return example


def _stretched(rows: np.ndarray, count: int, width: int) -> np.ndarray:
    if rows.size == 0:
        return np.full((count, width), np.nan, np.float32)
    return rows if len(rows) == count else rows[((np.arange(count) + 0.5) * len(rows) / count).astype(int)]
