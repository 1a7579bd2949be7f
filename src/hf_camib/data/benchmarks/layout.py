"""What each layout provides, a finder and a reader, and the checks and repairs that they share."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hf_camib.data.corpus import Reader, Tally
from hf_camib.data.parsing import SPLIT_NAMES
from hf_camib.example import STREAMS, Example
from hf_camib.runtime.errors import InputError

SPLIT_SEED = 0  # A benchmark's split must not move with the training seed.

Rows = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Request:
    name: str
    fold: int | None = None
    subset: str | None = None


@dataclass(frozen=True)
class BenchmarkCopy:
    """One copy of a benchmark."""

    files: Sequence[Path]  # All that `read` opens, the main file first.
    read: Reader
    media: Mapping[str, str] = field(default_factory=dict)  # The pictures or clips that are there, by row id.
    made_split: bool = False


Finder = Callable[[Path, Request], Iterable[BenchmarkCopy]]


def single_files(read: Callable[[Path, Request, Tally], Rows], *patterns: str) -> Finder:
    """The finder of a layout that is one file."""
    return lambda folder, request: (
        BenchmarkCopy([path], partial(read, path, request))
        for pattern in patterns
        for path in sorted(folder.glob(pattern))
        if path.is_file()
    )


def existing_files(folder: Path, *names: str) -> list[Path]:
    return [folder / name for name in names if (folder / name).is_file()]


def files_by_split(folder: Path, pattern: str) -> dict[Path, str]:
    """The files named by `pattern` with a split's name for `{}`, each with the split that it holds."""
    return {path: split for name, split in SPLIT_NAMES.items() for path in existing_files(folder, pattern.format(name))}


def media_by_id(suffix: str, *folders: Path) -> dict[str, str]:
    """The files of the first of `folders` that has any."""
    for folder in folders:
        if found := {path.stem: str(path) for path in sorted(folder.glob(f"*{suffix}"))}:
            return found
    return {}


Sentence = tuple[Sequence[str], Any, Any]  # Words, acoustic rows and visual rows.
_WRONG_SHAPE = (ArithmeticError, AttributeError, LookupError, OSError, RuntimeError, SyntaxError, TypeError, ValueError)


@contextmanager
def layout_errors(path: Path, layout: str, row: object = None) -> Iterator[None]:
    """Report content of the wrong shape as bad input, with its place."""
    try:
        yield
    except InputError:
        raise
    except _WRONG_SHAPE as error:
        place = path if row is None else f"{path}, row {row}"
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{place} is not in {layout}'s layout: {cause}. Use the file as it was published.") from error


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


def aligned_example(utterance: Sentence, context: Iterable[Sentence], source: str | None, tally: Tally) -> Example:
    """An utterance and the sentences before it, with exactly one feature row for each word."""
    earlier = [sentence for sentence in context if len(sentence[0])]
    words = [as_text(word) for word in utterance[0]]
    example: Any = {"text": " ".join(words), "words": words, "feature_source": source}
    example["context"] = [" ".join(sentence[0]) for sentence in earlier]
    sentences = [*earlier, utterance]
    for column, key in enumerate(STREAMS, 1):
        parts = [(len(each[0]), np.asarray(each[column])) for each in sentences if each[column] is not None]  # type: ignore[arg-type]
        dim = next((rows.shape[1] for _, rows in parts if rows.ndim == 2 and rows.shape[1]), None)
        if dim is None:
            if any(rows.size for _, rows in parts):
                raise ValueError(f"the {key} features are not one row a word")
            continue
        if any(count != len(rows) for count, rows in parts):
            tally.repaired(f"{key} rows did not match the words in number, and were stretched to fit")
        example[key] = np.concatenate([_stretched(rows, count, dim) for count, rows in parts])
    return example


def _stretched(rows: np.ndarray, count: int, dim: int) -> np.ndarray:
    if rows.size == 0:
        return np.full((count, dim), np.nan, np.float32)
    return rows if len(rows) == count else rows[((np.arange(count) + 0.5) * len(rows) / count).astype(int)]
