"""Finds the rows that a checkpoint held out, when it is given the data that it was trained on."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

from hf_camib.data.arguments import DataArguments
from hf_camib.data.benchmarks import BENCHMARKS
from hf_camib.data.loading import load_corpus, rows_of, stream_rows
from hf_camib.data.tables import Row, TableOptions
from hf_camib.messages import InputError, logger
from hf_camib.model.configuration import CamibConfig


def rows_for(config: CamibConfig, data: DataArguments, split: str | None, labelled: bool) -> Iterator[Row]:
    """The rows of `split`. Where the run chose a fold or drew its own split, they are that run's."""
    labels, record = config.labels if labelled else None, config.record
    names = (data.dataset, Path(data.dataset).stem, Path(data.dataset).resolve().name)
    if record is None or split is None or record["data"]["name"] not in names:
        return stream_rows(data, labels, split)
    settings = record["settings"]
    if data.dataset in BENCHMARKS:
        if data.fold is None and data.subset is None:
            data = replace(data, fold=settings.get("fold"), subset=settings.get("subset"))
    elif record["data"]["made_split"]:
        as_trained = {field.name: settings[field.name] for field in fields(TableOptions) if field.name in settings}
        with suppress(InputError):  # Then it is another table of the same name.
            corpus = load_corpus(replace(data, **as_trained), config.task, config.labels)
            if corpus.fingerprint == record["data"]["fingerprint"]:
                logger.info(f"The model was trained on {corpus.name}, so only that run's {split} rows are read.")
                return rows_of(corpus, labels, split)
    return stream_rows(data, labels, split)
