"""Finds the rows that a checkpoint held out, when it is given the data that it was trained on."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hf_camib.data.arguments import DataArguments
from hf_camib.data.benchmarks import BENCHMARKS
from hf_camib.data.loading import load_corpus, names_a_table, rows_of
from hf_camib.data.parquet import is_converted
from hf_camib.data.tables import Row, TableOptions, read_rows
from hf_camib.data.tables.sources import open_source
from hf_camib.model.configuration import CamibConfig
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.flags import pick
from hf_camib.runtime.logging import logger


def rows_for(config: CamibConfig, data: DataArguments, split: str | None, labelled: bool) -> Iterator[Row]:
    """The rows of `split`, or all rows. Where the run chose a fold or drew its own split, they are that run's."""
    labels, record = config.labels if labelled else None, config.record if split else None
    if names_a_table(data):
        if record and split and (drawn := _drawn_rows(config, record, data, split, labelled)):
            typed = {name: value for name, value in vars(data).items() if value != getattr(DataArguments, name)}
            options = replace(data, **_table_options(record) | typed)
            return read_rows(data.dataset, options, labels=labels, split="train", places=drawn)
        return read_rows(data.dataset, data, labels=labels, split=split)
    is_chosen = data.fold is not None or data.subset is not None or (data.data_dir and is_converted(data.data_dir))
    if record and record["data"]["name"] == data.dataset and data.dataset in BENCHMARKS and not is_chosen:
        data = replace(data, fold=record["settings"].get("fold"), subset=record["settings"].get("subset"))
    corpus = load_corpus(data)
    if record and record["data"]["name"] == corpus.name and record["data"]["fingerprint"] != corpus.fingerprint:
        logger.warning(
            f"The model was trained on another copy or split of {corpus.name}, and may have seen these rows."
        )
    return rows_of(corpus, labels, split)


def _table_options(record: dict[str, Any]) -> dict[str, Any]:
    return asdict(pick(TableOptions, record["settings"]))


def _drawn_rows(
    config: CamibConfig, record: dict[str, Any], data: DataArguments, split: str, labelled: bool
) -> set[str] | None:
    """Which of this table's training rows the run drew for `split`, if it did."""
    names = (data.dataset, Path(data.dataset).stem, Path(data.dataset).resolve().name)
    if not record["data"]["made_split"] or record["data"]["name"] not in names:
        return None
    as_trained = DataArguments(dataset=data.dataset, **_table_options(record))
    with suppress(InputError):  # Then it is another table of the same name.
        if (
            not labelled
            and split == "test"
            and any(one.split == split for one in open_source(data.dataset, data).tables)
        ):
            return None  # A test file with no labels is there to be predicted.
        corpus = load_corpus(as_trained, config.task, config.labels)
        if corpus.fingerprint == record["data"]["fingerprint"] and split in corpus.drawn:
            logger.info(f"The model was trained on {corpus.name}, so only that run's {split} rows are read.")
            return corpus.drawn[split]
    return None
