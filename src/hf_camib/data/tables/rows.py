"""The one pass over a source that training, prediction, evaluation and calibration share."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from hf_camib.data.context import preceding_turns
from hf_camib.data.parsing import SPLIT_NAMES, as_number
from hf_camib.data.tables.cells import is_empty, to_example
from hf_camib.data.tables.columns import UnlabelledError, find_columns, plain_name
from hf_camib.data.tables.labels import LabelMapper, read_label
from hf_camib.data.tables.options import TableOptions
from hf_camib.data.tables.sources import Table, TableSet, open_source
from hf_camib.example import MEDIA, STREAMS, Example, Labels, words_of
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import logger

# Rows of JSON may each leave keys out, so the columns are chosen from this many.
COLUMN_SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Row:
    cells: dict[str, Any]  # The user's own columns, untouched.
    example: Example
    where: str  # Such as "rows.csv, row 7".


@dataclass(frozen=True)
class Entry:
    """A row whose label is still as the table has it."""

    row: Row
    split: str | None
    label: Any
    label_column: str
    class_names: Sequence[str]
    is_blank: bool  # It has no text, features or media.
    columns: Mapping[str, str]  # Each role's column.


class MissingSplitError(InputError):
    """The source has no rows of the split that was asked for."""


def read_rows(
    source: str,
    options: TableOptions,
    *,
    labels: Labels | None = None,
    split: str | None = None,
    places: Collection[str] | None = None,
) -> Iterator[Row]:
    """Stream the rows of a file, a folder or a data set on the Hub.

    With a model's `labels`, each example has its class index or score; without, label columns are not read.
    With `split`, a source that has splits gives only that one's rows. `places` keeps rows by their `where`.
    """
    wanted = None if split is None else _split_named(split, "--split")
    mapper = None if labels is None else LabelMapper(labels, options.positive_label)
    ignored = {"label", "domain", "group"} if mapper is None else set()
    ignored |= {"split"} if wanted is None else set()
    ignored -= {"group", "split"} if options.context_turns else set()
    opened, count = open_source(source, options), 0
    for table in opened.tables:
        if wanted and table.split != wanted and splits_by_table(opened, options):
            continue
        for entry in read_entries(opened, table, options, ignored):
            if (wanted and entry.split not in (None, wanted)) or (places and entry.row.where not in places):
                continue
            if mapper is not None:
                if entry.is_blank:
                    logger.warning(f"{entry.row.where}: left out, since it has no text or media.")
                    continue
                if count == 0:
                    mapper.check_column(entry.label_column)
                entry.row.example["label"] = mapper(read_label(entry.label, entry.row.where), entry.row.where)
            count += 1
            yield entry.row
    if count == 0:
        raise (MissingSplitError if wanted else InputError)(f"{opened.name} has no {wanted or 'usable'} rows.")


def column_names(source: str, options: TableOptions) -> list[str]:
    """The columns of the source's first table."""
    records = islice(open_source(source, options).tables[0].records(), COLUMN_SAMPLE_ROWS)
    return list(dict.fromkeys(name for _, cells in records for name in cells))


def splits_by_table(source: TableSet, options: TableOptions) -> bool:
    """Whether the tables' names give the split. A lone table called `train` may still have a split column."""
    return not options.split_column and len({table.split for table in source.tables}) > 1


def read_entries(
    source: TableSet, table: Table, options: TableOptions, ignored: Collection[str] = ()
) -> Iterator[Entry]:
    entries = _entries(source, table, options, ignored)
    return _with_context(list(entries), options.context_turns, table.name) if options.context_turns else entries


def _with_context(entries: list[Entry], turns: int, name: str) -> Iterator[Entry]:
    """Rows follow their start times, else their turn numbers, else the file. A row's own context is kept."""
    examples = [entry.row.example for entry in entries]
    for example in examples:
        if isinstance(recording := example.get("video") or example.get("audio"), str) and "start" in example:
            example.setdefault("group", recording)
    dialogues = [(entry.split, group) if (group := entry.row.example.get("group")) else None for entry in entries]
    starts = [example.get("start") for example in examples]
    numbers = [as_number(entry.row.cells.get(entry.columns.get("turn", ""))) for entry in entries]
    order: Any = next(keys for keys in (starts, numbers, range(len(entries))) if None not in keys)
    texts = [example.get("text") or " ".join(words_of(example)) for example in examples]
    for example, context in zip(examples, preceding_turns(texts, dialogues, order, turns), strict=True):
        if context:
            example.setdefault("context", context)
    if not any("context" in example for example in examples):
        logger.warning(f"{name}: no row has an earlier text in its dialogue. Name the dialogues with --group_column.")
    return iter(entries)


def _entries(source: TableSet, table: Table, options: TableOptions, ignored: Collection[str]) -> Iterator[Entry]:
    """Yield a table's rows. One that has no id gets its position, which blank lines and titles do not change."""
    records = table.records()
    sample = list(islice(records, COLUMN_SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{table.name} has no rows.")
    ignored = {*ignored, *(["split"] if splits_by_table(source, options) else [])}
    names = dict.fromkeys(name for _, cells in sample for name in cells)
    columns = find_columns(names, options, table.name, ignored)
    logger.info(_understood(table.name, columns, names))
    label_column = columns.get("label", "")
    class_names = table.class_names().get(label_column, ())
    if class_names and all(cells[label_column] == -1 for _, cells in sample):
        raise UnlabelledError(f"{table.name} has no labels: they are all -1.")
    prefix = "row" if len(source.tables) == 1 else plain_name(table.name.removeprefix(source.name + " "))
    for position, (number, cells) in enumerate(chain(sample, records), 1):
        where = f"{table.name}, row {number}"
        if not cells.keys() <= names.keys():
            names |= dict.fromkeys(cells)
            found = find_columns(names, options, where, ignored)
            if found.keys() - columns.keys():
                columns = found | columns
                logger.info(_understood(where, columns, names))
        example = to_example(cells, columns, table.path.parent if table.path else None, where)
        example.setdefault("id", f"{prefix}-{position}")
        is_blank = not (example.get("text") or example.keys() & {"words", *STREAMS, *MEDIA})
        split = table.split
        if "split" in columns and not (is_blank and is_empty(cells.get(columns["split"]))):
            split = _split_named(cells.get(columns["split"]), where)
        label: Any = cells.get(label_column) if label_column else None
        if class_names:
            label = class_names[label] if label in range(len(class_names)) else None
        yield Entry(Row(cells, example, where), split, label, label_column, class_names, is_blank, columns)


def _split_named(cell: Any, where: str) -> str:
    split = SPLIT_NAMES.get(plain_name(cell))
    if split is None:
        raise InputError(
            f"{where}: the split must be train, validation or test, not {cell!r:.40}. "
            "If a column only looks like a split, pass --split_column '' to ignore it."
        )
    return split


def _understood(where: str, columns: Mapping[str, str], names: Collection[str]) -> str:
    used = ", ".join(role if column == role else f"{role} from {column!r}" for role, column in columns.items())
    unused = ", ".join(repr(name) for name in names if name not in columns.values())
    return f"{where}: reading {used}." + (f" Not used: {unused}." if unused else "")
