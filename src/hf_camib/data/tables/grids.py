"""Tables that are a grid of cells with a header row somewhere near the top: CSV, TSV and workbooks."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from hf_camib.data.tables.columns import header_names, plain_name
from hf_camib.data.tables.options import TableOptions
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import logger

Record = tuple[int, dict[str, Any]]

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 20
MAX_CELL_CHARACTERS = 1 << 24
EXACT_IN_EXCEL = 1e15


def read_delimited(path: Path, options: TableOptions) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    with path.open(encoding=options.encoding, newline="") as file:
        top = list(islice(file, HEADER_SEARCH_ROWS))
        # The usual delimiter comes first, so that it wins when the header has a single column.
        delimiters = ("\t" if path.suffix.lower() == ".tsv" else "") + DELIMITERS
        places = [(index, delimiter) for index in range(len(top)) for delimiter in delimiters]
        headers = [next(csv.reader([top[index]], delimiter=mark, skipinitialspace=True)) for index, mark in places]
        if not places:
            return
        ranks = [_header_rank(header, index, options) for header, (index, _) in zip(headers, places, strict=True)]
        best = ranks.index(max(ranks))
        start, delimiter = places[best]
        spaced = len(headers[best]) > 1 and top[start].count(f"{delimiter} ") >= len(headers[best]) - 1
        quoting = csv.QUOTE_NONE if options.literal_quotes else csv.QUOTE_MINIMAL
        dialect = {"delimiter": delimiter, "skipinitialspace": spaced, "quoting": quoting, "strict": True}
        _note_title([[line] for line in top[:start]], path)
        yield from _name_cells(_split_lines(chain(top[start:], file), dialect, start + 1, path), start + 1, path)


def read_workbook(path: Path, options: TableOptions) -> Iterator[Record]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            if options.sheet is not None and options.sheet not in book.sheet_names:
                raise InputError(f"{path.name} has no sheet {options.sheet!r}. Its sheets are {book.sheet_names}.")
            names = book.sheet_names if options.sheet is None else [options.sheet]
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
                for name in names
            }
    except CalamineError as error:
        raise InputError(f"{path.name} cannot be read as a workbook ({error}). Save it again, or as CSV.") from error
    ranks = {
        name: max(_header_rank(row, index, options) for index, row in enumerate(rows[:HEADER_SEARCH_ROWS]))
        for name, rows in sheets.items()
        if rows
    }
    tables = [name for name, (known, *_) in ranks.items() if known] or list(ranks)
    if len(tables) > 1:
        raise InputError(f"{path.name} has a table on each of the sheets {tables}. Choose one with --sheet.")
    for name in tables:
        if len(ranks) > 1:
            logger.info(f"{path.name}: reading only the sheet {name!r}.")
        start = -ranks[name][2]
        _note_title(sheets[name][:start], path)
        yield from _name_cells(([_as_shown(cell) for cell in row] for row in sheets[name][start:]), start + 1, path)


def _header_rank(row: Sequence[Any], index: int, options: TableOptions) -> tuple[int, bool, int, int]:
    """The header is the row with the most known column names or, failing that, the first that is not blank."""
    known = len({plain_name(cell) for cell in row if len(str(cell)) < 200} & header_names(options))
    return known, not _is_blank(row), -index, len(row)


def _note_title(rows: Sequence[Sequence[Any]], path: Path) -> None:
    if count := sum(not _is_blank(row) for row in rows):
        logger.info(f"{path.name}: the header is row {len(rows) + 1}; skipped {count} above it as a title.")


def _split_lines(lines: Iterable[str], dialect: dict[str, Any], number: int, path: Path) -> Iterator[list[str]]:
    delimiter, warned = dialect["delimiter"], False
    taken: list[str] = []

    def take() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    try:
        for row in csv.reader(take(), **dialect):
            # Two stray quotation marks make a valid cell out of the rows between them.
            if len(taken) > 1 and len(row) > 1 and not warned:
                warned = all(line.count(delimiter) >= len(row) - 1 for line in taken if line.strip())
                if warned:
                    logger.warning(
                        f"{path.name}, row {number}: a quoted cell spans {len(taken)} lines that each look like a "
                        "whole row. If they are rows, balance the quotation marks or pass --literal_quotes."
                    )
            taken.clear()
            yield row
            number += 1
    except csv.Error as error:
        raise InputError(
            f"{path.name}, row {number}: a quotation mark is unbalanced or a cell is too long ({error}). Put quotes "
            "round the whole cell and double those inside it, or pass --literal_quotes if no cell is quoted."
        ) from error


def _name_cells(rows: Iterator[list[Any]], header_number: int, path: Path) -> Iterator[Record]:
    header = [str(cell).strip() for cell in next(rows, [])]
    while header and not header[-1]:
        header.pop()
    names = [name or f"column {index}" for index, name in enumerate(header, 1)]
    if len(set(names)) < len(names):
        raise InputError(f"{path.name} has two columns called {max(names, key=names.count)!r}. Rename one.")
    for number, row in enumerate(rows, header_number + 1):
        if _is_blank(row):
            continue
        if not _is_blank(row[len(names) :]):
            raise InputError(
                f"{path.name}, row {number} has more cells than the header's {len(names)}: {row!r:.200}. Put quotes "
                "round a cell that holds the separator, or give every column a name in a header row."
            )
        if len(names) > 1 and row[: len(names)] == header:
            logger.info(f"{path.name}, row {number}: skipped a repeat of the header.")
        else:
            yield number, dict(zip_longest(names, row[: len(names)], fillvalue=""))


def _is_blank(row: Sequence[Any]) -> bool:
    return not any(str(cell).strip() for cell in row)


def _as_shown(cell: Any) -> Any:
    """A workbook stores 7 as 7.0. Longer numbers stay floats, which marks that they have lost digits."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < EXACT_IN_EXCEL else cell
