"""The one pass over a source that training, prediction, evaluation and calibration share."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path, PureWindowsPath
from typing import Any

from hf_camib.data.context import preceding_turns
from hf_camib.data.parsing import SPLIT_NAMES, THOUSANDS, as_number
from hf_camib.data.tables.cells import is_empty, to_example
from hf_camib.data.tables.columns import CONTENT_ROLES, UnlabelledError, find_columns, plain_name
from hf_camib.data.tables.grids import Record
from hf_camib.data.tables.labels import LabelKey, LabelMapper, read_label
from hf_camib.data.tables.options import TableOptions
from hf_camib.data.tables.sources import Table, TableSet, open_source
from hf_camib.example import Example, Labels, media_kind, words_of
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import logger

# Rows of JSON may each leave keys out, so the columns are chosen from this many.
COLUMN_SAMPLE_ROWS = 100
# Three words, which few names or dates have, or a run of Thai, Japanese or Chinese, which have no spaces.
SENTENCE = re.compile(r"[^\W\d]\S{0,30} \S{1,30} [^\W\d]|[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{6}")
MARKS = {",": "comma", ".": "point"}


@dataclass(frozen=True)
class Row:
    cells: dict[str, Any]  # The user's own columns, untouched.
    example: Example
    where: str  # Such as "rows.csv, row 7".


@dataclass(frozen=True)
class Entry(Row):
    """A row whose label is still as the table has it."""

    default_id: str  # From its position, which blank lines and titles do not change.
    split: str | None
    label: Any
    class_names: Sequence[str]
    columns: Mapping[str, str]  # Each role's column.


def _is_blank(example: Example) -> bool:
    return not (example.get("text") or example.keys() & CONTENT_ROLES - {"text"})


class MissingSplitError(InputError):
    """The source has no rows of the split that was asked for."""


def read_rows(
    source: str, options: TableOptions, *, labels: Labels | None = None, split: str | None = None
) -> Iterator[Row]:
    """Stream the rows of a file, a folder or a data set on the Hub.

    With a model's `labels`, each example has its class index or score; without, label columns are not read.
    With `split`, a source that has splits gives only that one's rows.
    """
    wanted = None if split is None else _split_named(split, "--split")
    ignored = {"label", "domain", "group"} if labels is None else set()
    ignored |= {"split"} if wanted is None else set()
    ignored -= {"group", "split"} if options.context_turns else set()
    opened = open_source(source, options)
    tables = [one for one in opened.tables if wanted in (None, one.split) or not _splits_by_table(opened, options)]
    entries = (entry for table in tables for entry in read_entries(opened, table, options, ignored))
    entries = (entry for entry in entries if wanted is None or entry.split in (None, wanted))
    if (first := next(entries, None)) is None:
        raise MissingSplitError(f"{opened.name} has no {wanted} rows.")
    rows = chain([first], entries)
    yield from rows if labels is None else _labelled(rows, labels, options, opened.name)


def _labelled(entries: Iterable[Entry], labels: Labels, options: TableOptions, name: str) -> Iterator[Row]:
    mapper, left_out = LabelMapper(labels, options.positive_label), LeftOut()
    keyed = ((entry, key) for entry in entries if (key := left_out.label_of(entry)) is not None)
    # An unlabelled test file often has -1 throughout, so such rows wait until another label shows.
    waiting = []
    for entry, key in keyed:
        waiting.append((entry, key))
        if key != -1 or "-1" in labels.names:
            break
    else:
        if len(waiting) != 1:
            raise UnlabelledError(
                f"{name} has no labels for these rows: each is empty or -1. `predict` can score them."
            )
    mapper.check_column(waiting[0][0].columns["label"])
    for entry, key in chain(waiting, keyed):
        entry.example["label"] = mapper(key, entry.where)
        yield entry
    left_out.report()


class LeftOut:
    """The rows that cannot be trained or scored on, by what they lack."""

    def __init__(self) -> None:
        self.places: dict[str, list[str]] = defaultdict(list)

    def label_of(self, entry: Entry) -> LabelKey | None:
        key = None if _is_blank(entry.example) else read_label(entry.label, entry.where)
        if key is None:
            self.places["text or media" if _is_blank(entry.example) else "label"].append(entry.where)
        return key

    def report(self) -> None:
        for lack, places in self.places.items():
            first = "; ".join(places[:3]) + "; ..." * (len(places) > 3)
            logger.warning(f"Left out {len(places)} {'rows' if len(places) > 1 else 'row'} with no {lack}: {first}")


def column_names(source: str, options: TableOptions) -> list[str]:
    """The columns of the source's first table."""
    records = islice(open_source(source, options).tables[0].records(), COLUMN_SAMPLE_ROWS)
    return list(dict.fromkeys(name for _, cells in records for name in cells))


def _splits_by_table(source: TableSet, options: TableOptions) -> bool:
    """Whether the tables' names give the split. A lone table called `train` may still have a split column."""
    return not options.split_column and len({table.split for table in source.tables}) > 1


def read_entries(
    source: TableSet, table: Table, options: TableOptions, ignored: Collection[str] = ()
) -> Iterator[Entry]:
    entries = _checking_decimal_marks(_entries(source, table, options, ignored))
    return _with_context(list(entries), options.context_turns, table.name) if options.context_turns else entries


def _with_context(entries: list[Entry], turns: int, name: str) -> Iterator[Entry]:
    """Rows follow their start times, else their turn numbers, else the file. A row's own context is kept."""
    examples = [entry.example for entry in entries]
    for example in examples:
        if isinstance(recording := example.get("video") or example.get("audio"), str) and "start" in example:
            example.setdefault("group", recording)
    dialogues = [(entry.split, group) if (group := entry.example.get("group")) else None for entry in entries]
    starts = [example.get("start") for example in examples]
    numbers = [as_number(entry.cells.get(entry.columns.get("turn", ""))) for entry in entries]
    order: Any = next(keys for keys in (starts, numbers, range(len(entries))) if None not in keys)
    texts = [example.get("text") or " ".join(words_of(example)) for example in examples]
    for example, context in zip(examples, preceding_turns(texts, dialogues, order, turns), strict=True):
        if context:
            example.setdefault("context", context)
    if not any("context" in example for example in examples):
        logger.warning(f"{name}: no row has an earlier text in its dialogue. Name the dialogues with --group_column.")
    return iter(entries)


def _entries(source: TableSet, table: Table, options: TableOptions, ignored: Collection[str]) -> Iterator[Entry]:
    records = table.records()
    sample = list(islice(records, COLUMN_SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{table.name} has no rows.")
    ignored = {*ignored, *(["split"] if _splits_by_table(source, options) else [])}
    names = dict.fromkeys(name for _, cells in sample for name in cells)
    # In the folders that `datasets` lays out, metadata.csv gives each row's file.
    kinds = filter(None, (media_kind(str(cells.get("file_name")).strip()) for _, cells in sample))
    kind = next(kinds, None) if Path(table.name).name.startswith("metadata.") else None
    if kind and getattr(options, f"{kind}_column") is None:
        options = replace(options, **{f"{kind}_column": "file_name"})  # type: ignore[arg-type]
    columns = find_columns(names, options, table.name, ignored)
    if options.text_column is None and not columns.keys() & {"text", "words", "audio", "video"}:
        _refuse_unread_text([name for name in names if name not in columns.values()], sample, table.name)
    logger.info(_column_summary(table.name, columns, names))
    class_names = table.class_names().get(columns.get("label", ""), ())
    prefix = "row" if len(source.tables) == 1 else plain_name(table.name.removeprefix(source.name + " "))
    for position, (number, cells) in enumerate(chain(sample, records), 1):
        where = f"{table.name}, row {number}"
        if not cells.keys() <= names.keys():
            names |= dict.fromkeys(cells)
            found = find_columns(names, options, where, ignored)
            if found.keys() - columns.keys():
                columns = found | columns
                logger.info(_column_summary(where, columns, names))
        example = to_example(cells, columns, table.folder, where)
        default_id = f"{prefix}-{position}"
        example.setdefault("id", default_id)
        label: Any = cells.get(columns["label"]) if "label" in columns else None
        if class_names and not isinstance(label, str):
            label = class_names[label] if label in range(len(class_names)) else None
        split = table.split
        if "split" in columns:
            is_unused = _is_blank(example) or ("label" in columns and is_empty(label))
            if not (is_unused and is_empty(cells.get(columns["split"]))):
                split = _split_named(cells.get(columns["split"]), where)
        elif kind and split is None:
            folders = PureWindowsPath(str(cells.get("file_name")).lower()).parent.parts  # Either slash separates.
            split = next(filter(None, map(SPLIT_NAMES.get, folders)), None)
        yield Entry(cells, example, where, default_id, split, label, class_names, columns)


def _refuse_unread_text(unread: Iterable[str], sample: Sequence[Record], where: str) -> None:
    """Pictures and features need no text, but a column of sentences under an unusual name is probably theirs."""
    for name in unread:
        texts = [cell for _, cells in sample if isinstance(cell := cells.get(name), str) and cell.strip()]
        if 2 * sum(bool(SENTENCE.search(text)) for text in texts) > len(texts):
            raise InputError(
                f"{where} has no text column by a usual name, but {name!r} holds text. "
                f"Pass --text_column {name!r} to read it, or --text_column '' to go without."
            )


def _checking_decimal_marks(entries: Iterable[Entry]) -> Iterator[Entry]:
    """`1,250` is 1.25 only where a number such as `0,5` shows that commas mark decimals; `1.250` is then in doubt."""
    doubtful: dict[str, str] = {}
    decimal_marks = set()
    for entry in entries:
        for cell in (entry.cells.get(entry.columns[role]) for role in entry.columns.keys() & {"label", "start", "end"}):
            if isinstance(cell, str) and (mark := re.search("[.,]", cell)) and as_number(cell) is not None:
                if THOUSANDS.fullmatch(cell.strip()):
                    doubtful.setdefault(mark[0], f"{entry.where}: the {MARKS[mark[0]]} in {cell!r}")
                else:
                    decimal_marks.add(mark[0])
        yield entry
    for unclear in doubtful.keys() - (decimal_marks or {"."}):
        raise InputError(f"{doubtful[unclear]} could mark thousands or decimals. Write it as in 1250 or as in 1.25.")


def _split_named(cell: Any, where: str) -> str:
    split = SPLIT_NAMES.get(plain_name(cell))
    if split is None:
        raise InputError(
            f"{where}: the split must be train, validation or test, not {cell!r:.40}. "
            "If a column only looks like a split, pass --split_column '' to ignore it."
        )
    return split


def _column_summary(where: str, columns: Mapping[str, str], names: Collection[str]) -> str:
    used = ", ".join(role if column == role else f"{role} from {column!r}" for role, column in columns.items())
    unused = ", ".join(repr(name) for name in names if name not in columns.values())
    return f"{where}: reading {used}." + (f" Not used: {unused}." if unused else "")
