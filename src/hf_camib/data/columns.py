"""Examples to Arrow columns, for data whose columns and widths are known only after its last row."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Array2D, ClassLabel, Features, Image, List, Value
from datasets.table import table_cast

from hf_camib.example import MEDIA, STREAMS, Example, Labels, has, has_lone_surrogate
from hf_camib.runtime.errors import InputError

MATRIX_TYPES = dict.fromkeys(STREAMS, "float32") | {"word_times": "float64"}
_TEXTS = ("id", "text", "words", "context", "group", "feature_source")


class Columns:
    """The columns that the rows so far have needed."""

    def __init__(self, labels: Labels) -> None:
        label = Value("float64") if labels.is_regression else ClassLabel(names=list(labels.names))
        self._kinds = dict.fromkeys(Example.__annotations__, Value("string"))
        self._kinds.update(words=List(Value("string")), context=List(Value("string")), label=label)
        self._kinds.update(start=Value("float64"), end=Value("float64"))
        self._used: set[str] = set()

    @property
    def features(self) -> Features:
        return Features({key: kind for key, kind in self._kinds.items() if key in self._used})

    def admit(self, example: Mapping[str, Any]) -> dict[str, Any]:
        """Note an example's columns, and return what it holds in the types that they store."""
        row = {key: example[key] for key in self._kinds if has(example, key)}
        for key in row.keys() & _TEXTS:
            pieces = row[key] if isinstance(self._kinds[key], List) and not isinstance(row[key], str) else [row[key]]
            if not all(isinstance(piece, str) for piece in pieces) or has_lone_surrogate("".join(pieces)):
                raise InputError(f"Row {row['id']!r}: {key} must be text of whole characters, not {row[key]!r:.60}.")
        for key in row.keys() & MATRIX_TYPES:
            row[key] = self._matrix(key, row[key], row["id"])
        for key in row.keys() & MEDIA:
            if isinstance(row[key], Path):
                row[key] = str(row[key])
            elif key == "image" and not isinstance(row[key], str):
                self._kinds[key] = Image(decode=False)
                row[key] = Image().encode_example(row[key])
        self._used.update(row)
        return row

    def _matrix(self, key: str, value: Any, row_id: str) -> np.ndarray:
        try:
            with np.errstate(over="ignore"):
                matrix = np.ascontiguousarray(value, dtype=MATRIX_TYPES[key])
        except (TypeError, ValueError) as error:
            raise InputError(f"Row {row_id!r}: {key} must be rows of numbers, all of one width.") from error
        if matrix.ndim != 2 or matrix.shape[1] == 0:
            raise InputError(f"Row {row_id!r}: {key} must have the shape (rows, width), but has {matrix.shape}.")
        if key not in self._used:
            self._kinds[key] = Array2D((None, matrix.shape[1]), MATRIX_TYPES[key])
        if matrix.shape[1] != (width := self._kinds[key].shape[1]):
            raise InputError(
                f"Row {row_id!r}: {key} is {matrix.shape[1]} wide, but earlier rows are {width} wide. "
                "Make every row's features with the same extractor."
            )
        return matrix

    def table(self, rows: Sequence[Mapping[str, Any]]) -> pa.Table:
        """Admitted rows as a table of the columns known so far."""
        return pa.table({key: _column(kind, [row.get(key) for row in rows]) for key, kind in self.features.items()})

    def complete(self, table: pa.Table) -> pa.Table:
        """Give an earlier table the columns that only later rows needed."""
        for key, kind in self.features.items():
            if key not in table.column_names:
                table = table.append_column(key, _column(kind, [None] * len(table)))
        return table_cast(table, self.features.arrow_schema)


def _column(kind: Any, values: list[Any]) -> pa.Array:
    if isinstance(kind, Image):
        values = [{"bytes": None, "path": value} if isinstance(value, str) else value for value in values]
    if not isinstance(kind, Array2D):
        return pa.array(values, Features(column=kind).type.field(0).type)
    # One flat buffer with offsets: the stock encoder, which goes a row at a time, is many times slower.
    width = kind.shape[1]
    matrices = [np.empty((0, width), kind.dtype) if value is None else value for value in values]
    flat = np.concatenate(matrices).ravel()
    rows = pa.ListArray.from_arrays(np.arange(0, flat.size + 1, width, dtype=np.int32), flat)
    ends = np.cumsum([0, *map(len, matrices)], dtype=np.int32)
    return pa.ExtensionArray.from_storage(kind(), pa.ListArray.from_arrays(ends, rows))


def add_to_digest(digest: xxhash.xxh3_128, row: Mapping[str, Any]) -> None:
    """Hash an admitted row. A media file counts by its name, so that moving the data changes nothing."""
    plain = dict(row)
    for key, value in row.items():
        if key in MATRIX_TYPES:
            digest.update(value.data)
            plain[key] = value.shape
        elif key in MEDIA and isinstance(value, str):
            plain[key] = Path(value).name
        elif key in MEDIA:
            digest.update(value["bytes"] or b"")
            plain[key] = Path(value["path"] or "").name
    digest.update(repr(plain).encode())
