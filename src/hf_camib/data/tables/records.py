"""Files as numbered rows of named cells, whatever their format."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hf_camib.data import arrow
from hf_camib.data.tables.grids import Record, read_delimited, read_workbook
from hf_camib.data.tables.options import TableOptions
from hf_camib.runtime.errors import InputError


def read_records(path: Path, options: TableOptions | None = None) -> Iterator[Record]:
    """Yield each row's number and cells. Cells of CSV and TSV files stay strings, exactly as typed.

    The number is a spreadsheet's row number, a JSON Lines file's line, or else the row's position from 1.
    """
    options = options or TableOptions()
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"{path.name} is not a table that can be read. Save it as one of {', '.join(READERS)}.")
    try:
        "".encode(options.encoding)
    except LookupError as error:
        raise InputError(f"--encoding {options.encoding} is unknown. Try utf-8, cp1252 or utf-16.") from error
    try:
        yield from reader(path, options)
    except UnicodeError as error:
        raise InputError(
            f"{path.name} is not {options.encoding.removesuffix('-sig').upper()} text. Save it as UTF-8, or name its "
            "encoding: --encoding cp1252 for Excel's plain CSV, --encoding utf-16 for its Unicode Text."
        ) from error
    except RecursionError as error:
        raise InputError(f"{path.name} nests its lists too deeply to be a table.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def _read_json_lines(path: Path, options: TableOptions) -> Iterator[Record]:
    with path.open(encoding=options.encoding) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    yield number, _as_cells(json.loads(line), path, number)
                except json.JSONDecodeError as error:
                    raise InputError(
                        f"{path.name}, row {number} is not valid JSON ({error.msg}, column {error.colno}). "
                        "Each line must hold one whole object; a list of them goes in a .json file."
                    ) from error


def _read_json(path: Path, options: TableOptions) -> Iterator[Record]:
    try:
        document = json.loads(path.read_text(encoding=options.encoding))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":  # `Dataset.to_json` writes JSON Lines under this suffix.
            raise InputError(f"{path.name}, line {error.lineno} is not valid JSON: {error.msg}.") from error
        yield from _read_json_lines(path, options)
        return
    for number, row in enumerate(_json_rows(document, path), 1):
        yield number, _as_cells(row, path, number)


def _json_rows(document: Any, path: Path) -> Iterable[Any]:
    if isinstance(document, list):
        return document
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        if len(lists) == 1 and all(isinstance(row, dict) for row in lists[0]):
            return lists[0]
        if isinstance(document.get("text"), str):
            return [document]
    raise InputError(
        f'{path.name} must hold one list of rows, such as [{{"text": "...", "label": 1}}]. '
        'From pandas, write it with to_json(orient="records").'
    )


def _as_cells(row: Any, path: Path, number: int) -> dict[str, Any]:
    if isinstance(row, str):
        return {"text": row}
    if not isinstance(row, dict):
        raise InputError(f'{path.name}, row {number} must be an object such as {{"text": "..."}}, not {row!r:.40}.')
    return row


def _read_parquet(path: Path, options: TableOptions) -> Iterator[Record]:
    return enumerate(arrow.parquet_rows(path), 1)


READERS = {
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    ".json": _read_json,
    **dict.fromkeys((".jsonl", ".ndjson"), _read_json_lines),
    ".parquet": _read_parquet,
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_workbook),
}
