"""Reads data for a trained model as its run did, and keeps the rows that it has met out of held-out scores."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

from hf_camib.data.arguments import DataArguments
from hf_camib.data.benchmarks import BENCHMARKS
from hf_camib.data.loading import load_corpus, names_a_table, rows_of
from hf_camib.data.manifest import SPLIT_FILE, Manifest, row_key
from hf_camib.data.parquet import is_converted
from hf_camib.data.tables import MissingSplitError, Row, UnlabelledError, column_names, read_rows
from hf_camib.data.tables.columns import plain_name
from hf_camib.data.tables.records import read_records
from hf_camib.example import MEDIA, Example, Labels, each_example
from hf_camib.runtime import fingerprint
from hf_camib.runtime.errors import InputError

_LOCATION = ("dataset", "data_dir")


def manifest_of(model: Any) -> Manifest:
    """The manifest of a model that was trained in this process, or else the one in its folder."""
    if not hasattr(model, "manifest"):
        model.manifest = Manifest.from_pretrained(model.name_or_path)
    # Weights that have changed since their run were trained on rows that it does not list.
    return replace(model.manifest, complete=False) if fingerprint.is_stale(model) else model.manifest


def recording_calibration(model: Any, examples: Iterable[Example]) -> Iterator[Example]:
    """Pass the examples on, and then note them in the model's manifest."""
    keys = []
    for example in examples:
        keys.append(row_key(example))
        yield example
    model.manifest = manifest_of(model).with_calibration(keys)


def rows_for(model: Any, data: DataArguments, split: str | None, labels: Labels | None = None) -> Iterator[Row]:
    """All rows, or those that may count as `split`. They are labelled only if the model's `labels` are given."""
    manifest, record = manifest_of(model), getattr(model.config, "record", None) or {}
    options = manifest.options or record.get("settings", {})
    is_same = options.get("dataset") in (data.dataset, Path(data.dataset).stem, Path(data.dataset).resolve().name)
    if split and is_same and "train" not in manifest.rows and record.get("data", {}).get("made_split"):
        manifest = _redrawn(model, _as_trained(DataArguments(dataset=data.dataset), options, is_same)) or manifest
    data = _as_trained(data, options, is_same)
    if names_a_table(data):
        rows = _table_rows(data, labels, split, was_drawn=split in manifest.drawn)
    else:
        rows = rows_of(load_corpus(data), labels, split)
    if split is None:
        return rows
    known = _keys_under_the_runs_columns(data, options, manifest)
    return manifest.select(rows, split, lambda row: known.get(row.where) or row_key(row.example))


def _keys_under_the_runs_columns(data: DataArguments, options: Mapping[str, Any], manifest: Manifest) -> dict[str, str]:
    """A training row is still one when it is read from another column, such as that of a cleaned text."""
    columns: dict[str, Any] = {name: options.get(name) for name in (f"{role}_column" for role in ("text", *MEDIA))}
    if manifest.rows and any(getattr(data, name) not in (None, column) for name, column in columns.items()):
        with suppress(InputError):  # Then the table lacks the run's columns.
            keys = ((row.where, row_key(row.example)) for row in read_rows(data.dataset, replace(data, **columns)))
            return {where: key for where, key in keys if manifest.split_of(key)}
    return {}


def _as_trained(data: DataArguments, options: Mapping[str, Any], is_same: bool) -> DataArguments:
    """Fill in the flags that the run had and the user left out. Other data gets only those that can apply to it."""
    unset = [one.name for one in fields(data) if getattr(data, one.name) == one.default and one.name not in _LOCATION]
    kept = {name: options[name] for name in unset if options.get(name) is not None}
    selection = {name: kept.pop(name, None) for name in ("fold", "subset")}
    general = {name: kept.pop(name) for name in kept.keys() & {"context_turns"}}
    if names_a_table(data):
        columns = {name: kept.pop(name) for name in list(kept) if name.endswith("_column")}
        data = replace(data, **kept) if is_same else data
        names = {"", *map(plain_name, column_names(data.dataset, data) if columns else ())}
        names |= {column for column in columns.values() if is_same and column.isdecimal()}  # A table with no header.
        general |= {name: column for name, column in columns.items() if plain_name(column) in names}
    elif is_same and data.dataset in BENCHMARKS and selection.keys() <= {*unset}:
        general |= {} if data.data_dir and is_converted(data.data_dir) else selection
    return replace(data, **general)


def _table_rows(data: DataArguments, labels: Labels | None, split: str | None, was_drawn: bool) -> Iterator[Row]:
    """A split that the table lacks, and that the run drew, lies among the table's training rows."""
    rows = read_rows(data.dataset, data, labels=labels, split=split)
    try:
        return chain([next(rows)], rows)
    except (MissingSplitError, UnlabelledError):
        if not was_drawn:
            raise
    return read_rows(data.dataset, data, labels=labels, split="train")


def _redrawn(model: Any, data: DataArguments) -> Manifest | None:
    """For a checkpoint with no manifest, given the very table that its run drew a split from."""
    record, listed = model.config.record, Path(model.name_or_path, SPLIT_FILE)
    with suppress(InputError, FileNotFoundError):  # Then it is another table of the same name.
        corpus = load_corpus(data, model.config.task, model.config.labels)
        splits = {name: list(each_example(part)) for name, part in corpus.splits.items()}
        if corpus.fingerprint != record["data"]["fingerprint"]:
            # An earlier release drew other splits, and listed them by id.
            by_id = {example["id"]: example for part in splits.values() for example in part}
            ids = {row["id"].removeprefix("'"): row["split"] for _, row in read_records(listed)}
            if not ids.keys() <= by_id.keys():
                return None
            splits = {name: [by_id[id_] for id_, split in ids.items() if split == name] for name in splits}
        rows = {name: list(map(row_key, part)) for name, part in splits.items()}
        return Manifest(rows, drawn=tuple(corpus.drawn), complete="model_name_or_path" not in record["settings"])
    return None
