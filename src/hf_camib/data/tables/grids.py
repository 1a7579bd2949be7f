"""Tables that are a grid of cells, usually with a header row near the top: CSV, TSV, text files and workbooks."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec, module_from_spec
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import IO, Any, NamedTuple

from hf_camib.data.tables.columns import header_names, is_data_row, plain_name
from hf_camib.data.tables.options import TableOptions
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import logger

Record = tuple[int, dict[str, Any]]

HEADER_SEARCH_ROWS = 20
MAX_CHARACTERS = 1 << 24  # Of a cell or a line.
EXACT_IN_EXCEL = 1e15

# An instance of the parser of our own, since `csv.field_size_limit` is a setting of the whole process.
_spec: Any = find_spec("_csv")
_csv = module_from_spec(_spec)
_spec.loader.exec_module(_csv)
_csv.field_size_limit(MAX_CHARACTERS)


def suffix_of(path: Path) -> str:
    """The suffix that gives a table's format: `.csv` for `rows.csv` and `rows.csv.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_lines(file: IO[bytes], path: Path, options: TableOptions) -> Iterator[str]:
    with io.TextIOWrapper(file, options.encoding, newline="") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_CHARACTERS:
                raise InputError(f"{path.name}, line {number} is over {MAX_CHARACTERS:,} characters long. Shorten it.")
            yield line


class _Header(NamedTuple):
    """A file's header row, as one delimiter cuts it."""

    delimiter: str
    start: int
    cells: list[str]
    known: set[str]
    is_regular: bool  # It has several cells, and each row below has as many.

    def rank(self) -> tuple[int, ...]:
        return len(self.known), -self.start, self.is_regular, 0 if self.is_regular else len(self.cells)


def _possible_headers(top: Sequence[str], delimiters: str, options: TableOptions) -> Iterator[_Header]:
    for delimiter in delimiters:
        rows = [next(_csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)) for line in top]
        if found := _find_header(rows, options):
            known, start = found
            widths = {len(row) for row in rows[start:] if not _is_blank(row)}
            yield _Header(delimiter, start, rows[start], known, is_regular=len(widths) == 1 and widths != {1})


def read_delimited(file: IO[bytes], path: Path, options: TableOptions) -> Iterator[Record]:
    lines = read_lines(file, path, options)
    top = list(islice(lines, HEADER_SEARCH_ROWS + 1))
    delimiters = ",;\t|" if suffix_of(path) == ".csv" else "\t,;|"  # Of equals, the first wins.
    header = max(_possible_headers(top, delimiters, options), key=_Header.rank, default=None)
    if header is None:
        return
    delimiter, start, first, known, is_regular = header
    has_columns = len(known) > 1 or known & {"text", plain_name(options.text_column)} or is_data_row(first, options)
    if suffix_of(path) == ".txt" and not has_columns and not (delimiter == "\t" and is_regular):
        texts = enumerate(chain(top, lines), 1)
        yield from ((number, {"text": line.rstrip("\r\n")}) for number, line in texts if line.strip())
        return
    spaced = len(first) > 1 and top[start].count(f"{delimiter} ") >= len(first) - 1
    quoting = csv.QUOTE_NONE if options.literal_quotes else csv.QUOTE_MINIMAL
    dialect = {"delimiter": delimiter, "skipinitialspace": spaced, "quoting": quoting, "strict": True}
    _note_title([[line] for line in top[:start]], path)
    yield from _name_cells(_split_lines(chain(top[start:], lines), dialect, start + 1, path), start + 1, path, options)


def read_workbook(file: IO[bytes], path: Path, options: TableOptions) -> Iterator[Record]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_filelike(file) as book:
            if options.sheet is not None and options.sheet not in book.sheet_names:
                raise InputError(f"{path.name} has no sheet {options.sheet!r}. Its sheets are {book.sheet_names}.")
            names = book.sheet_names if options.sheet is None else [options.sheet]
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
                for name in names
            }
    except CalamineError as error:
        raise InputError(f"{path.name} cannot be read as a workbook ({error}). Save it again, or as CSV.") from error
    headers = {name: header for name, rows in sheets.items() if (header := _find_header(rows, options))}
    tables = [name for name, (known, _) in headers.items() if known] or list(headers)
    if len(tables) > 1:
        raise InputError(f"{path.name} has a table on each of the sheets {tables}. Choose one with --sheet.")
    for name in tables:
        if len(headers) > 1:
            logger.info(f"{path.name}: reading only the sheet {name!r}.")
        start = headers[name][1]
        _note_title(sheets[name][:start], path)
        rows = ([_as_shown(cell) for cell in row] for row in sheets[name][start:])
        yield from _name_cells(rows, start + 1, path, options)


def _find_header(rows: Sequence[Sequence[Any]], options: TableOptions) -> tuple[set[str], int] | None:
    """The header's known column names and its place: the first row that is not blank, unless that is a title.

    A row of data may hold such names by chance, so a later row wins only if the rows above cannot be the table's own:
    they are narrower, or they are few and name no column while it stands out from them.
    """
    usual = header_names(options)
    filled = [(index, _trimmed(row)) for index, row in islice(enumerate(rows), HEADER_SEARCH_ROWS + 1)]
    filled = [(index, row) for index, row in filled if row]
    names = [{plain_name(cell) for cell in row if len(str(cell)) < 200} & usual for _, row in filled]
    best = 0
    for place, ((index, row), known) in enumerate(zip(filled[:-1], names, strict=False)):
        rivals = [names[above] for above in range(place) if len(filled[above][1]) >= len(row)]
        is_plain = len(known) == len(row) or (len(known) > 1 and not known.isdisjoint({"text", "label"}))
        stands_out = (is_plain or _is_blank(rows[index - 1])) and len(rivals) <= 3 * len(known) and not any(rivals)
        below = [len(rows[later]) >= min(len(row), 2) for later, _ in filled[place + 1 :]]
        has_columns_below = 3 * sum(below) >= len(below)  # Else one text merely holds this delimiter.
        if len(known) > len(names[best]) and has_columns_below and (stands_out or not rivals):
            best = place
    return (names[best], filled[best][0]) if filled else None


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
        for row in _csv.reader(take(), **dialect):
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
    except _csv.Error as error:
        raise InputError(
            f"{path.name}, row {number}: a quotation mark is unbalanced or a cell is too long ({error}). Put quotes "
            "round the whole cell and double those inside it, or pass --literal_quotes if no cell is quoted."
        ) from error


def _name_cells(rows: Iterator[list[Any]], start: int, path: Path, options: TableOptions) -> Iterator[Record]:
    first = next(rows, [])
    header = [str(cell).strip() for cell in _trimmed(first)]
    if is_data_row(first, options):
        header, rows, start = [""] * len(first), chain([first], rows), start - 1
    names = [name or f"column {index}" for index, name in enumerate(header, 1)]
    if len(set(names)) < len(names):
        raise InputError(f"{path.name} has two columns called {max(names, key=names.count)!r}. Rename one.")
    for number, row in enumerate(rows, start + 1):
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


def _trimmed(row: Sequence[Any]) -> Sequence[Any]:
    return row[: max((place for place, cell in enumerate(row, 1) if str(cell).strip()), default=0)]


def _is_blank(row: Sequence[Any]) -> bool:
    return not any(str(cell).strip() for cell in row)


def _as_shown(cell: Any) -> Any:
    """A workbook stores 7 as 7.0. Longer numbers stay floats, which marks that they have lost digits."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < EXACT_IN_EXCEL else cell
