"""A row's cells as an example."""

import io
import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from hf_camib.data.inline_media import array_and_rate, array_to_image, array_to_wav, read_data_url
from hf_camib.data.parsing import parse_time
from hf_camib.data.tables.grids import EXACT_IN_EXCEL, MAX_CHARACTERS
from hf_camib.example import MEDIA, STREAMS, Example, has, has_lone_surrogate
from hf_camib.runtime.errors import InputError

URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return not has({"cell": cell}, "cell")


def to_example(cells: Mapping[str, Any], columns: Mapping[str, str], folder: Path | None, where: str) -> Example:
    """Read every role but the label, the split and the turn. Relative media paths start from `folder`."""
    example: dict[str, Any] = {}
    for role, column in columns.items():
        cell = cells.get(column)
        if role in ("label", "split", "turn") or is_empty(cell):
            continue
        try:
            if role in MEDIA:
                example[role] = _media(role, cell, folder)
            elif role != "words" or "text" not in columns or _as_list(cell) is not None:  # Else a word count, say.
                example[role] = CONVERTERS.get(role, _text)(cell)
        except InputError as error:
            raise InputError(f"{where}: in the column {column!r}, {error}") from error
        except ValueError as error:
            raise InputError(f"{where}: {cell!r:.60} in the column {column!r} {error}.") from error
    if example.get("end", math.inf) <= example.get("start", 0):
        raise InputError(f"{where}: the end ({example['end']:g} s) must come after the start.")
    if "text" in columns and not example.keys() & {"text", "words", "audio", "video"}:
        example["text"] = ""
    return cast(Example, example)


def _text(cell: Any) -> str:
    if isinstance(cell, list | dict | bytes):
        raise ValueError("must be one piece of text")
    if len(str(cell)) > MAX_CHARACTERS:
        raise ValueError(f"is over {MAX_CHARACTERS:,} characters long. Shorten it")
    text = str(cell).strip().replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " ")
    if has_lone_surrogate(text):
        raise ValueError("holds half of an emoji or other character. Remove it")
    return text


def _name(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        if abs(cell) >= EXACT_IN_EXCEL:
            raise ValueError("was stored as a number, which loses its last digits. Store the column as text")
        cell = int(cell)
    return _text(cell)


def _as_list(cell: Any) -> list[Any] | None:
    """A list, also when a delimited file holds it as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        try:
            return json.loads(cell)
        except (json.JSONDecodeError, RecursionError):
            return None
    return cell if isinstance(cell, list) else None


def _strings(cell: Any, split: Callable[[str], list[str]]) -> list[str]:
    """The cell's list, or else the pieces of its text."""
    items = _as_list(cell)
    if items is None:
        return split(_text(cell))
    if not all(isinstance(item, str) for item in items):
        raise ValueError("must be a list of strings")
    return items


def _matrix(cell: Any) -> Any:
    try:
        matrix = cell if isinstance(cell, np.ndarray) else np.array(_as_list(cell), dtype=float)
    except (OverflowError, TypeError, ValueError):
        matrix = np.empty(())
    if matrix.ndim != 2 and matrix.shape != (0,):
        raise ValueError("must be rows of numbers, all of one width, such as [[0.1, 0.2], [0.3, 0.4]]")
    return matrix


def _media(role: str, cell: Any, folder: Path | None) -> str | bytes:
    """A path, a URL or a file's bytes, which is all that a cache or a converted folder has to store."""
    if role != "image" and (sound := array_and_rate(cell)):
        return array_to_wav(*sound)
    if role == "image" and isinstance(cell, list | np.ndarray):
        array_to_image(cell).save(file := io.BytesIO(), "PNG")
        return file.getvalue()
    if isinstance(cell, dict):  # How `datasets` stores a file.
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str):
        arrays = "an array of pixels" if role == "image" else "an 'array' with its 'sampling_rate'"
        raise ValueError(f"must be a file's path, a URL, or {arrays}")
    place = cell.strip()
    if place.lower().startswith("data:"):
        return read_data_url(place)
    return place if folder is None or URL.match(place) else str(folder / place.replace("\\", "/"))


CONVERTERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("id", "group", "domain"), _name),
    **dict.fromkeys(("start", "end"), parse_time),
    **dict.fromkeys((*STREAMS, "word_times"), _matrix),
    "words": lambda cell: _strings(cell, str.split),
    "context": lambda cell: _strings(cell, lambda text: [text]),
}
