"""Whatever `--dataset` names, as a corpus or as a stream of rows."""

import re
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from hf_camib.data import parquet
from hf_camib.data.arguments import DataArguments
from hf_camib.data.benchmarks import BENCHMARKS, load_benchmark_corpus
from hf_camib.data.context import preceding_turns
from hf_camib.data.corpus import Corpus, Pin
from hf_camib.data.demo import load_demo
from hf_camib.data.tables import Row, TableOptions, load_table_corpus
from hf_camib.example import Labels, each_example
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import logger

SEGMENT_ID = re.compile(r"(.+)\[(\d+)\](?:#\d+)?")
_NAMED = ("demo", *BENCHMARKS)
_BENCHMARK_FLAGS = ("data_dir", "fold", "subset")
_SHARED_FLAGS = ("context_turns", "domain_column")
_TABLE_FLAGS = tuple(field.name for field in fields(TableOptions) if field.name not in _SHARED_FLAGS)


def load_corpus(
    data: DataArguments, task: str | None = None, known_labels: Labels | None = None, pin: Pin = None
) -> Corpus:
    """`known_labels` are a checkpoint's, kept if the data's fit them. A split that is drawn here follows `pin`."""
    if names_a_table(data):
        return load_table_corpus(data.dataset, data, task=task, known_labels=known_labels, pin=pin)
    if data.dataset in BENCHMARKS:
        corpus = load_benchmark_corpus(data.dataset, data.data_dir, fold=data.fold, subset=data.subset, pin=pin)
    else:
        corpus = load_demo() if data.dataset == "demo" else parquet.read_corpus(Path(data.dataset))
    if task and corpus.task not in (None, task):
        raise InputError(f"{corpus.name} is labelled for {corpus.task}, not {task}. Leave out --task.")
    if data.context_turns and (contexts := _segment_contexts(corpus, data.context_turns)):
        corpus = _with_column(corpus, "context", contexts)
    if data.domain_column:
        corpus = _with_column(corpus, "domain", _domains(corpus, data.domain_column))
    return corpus


def _segment_contexts(corpus: Corpus, turns: int) -> dict[str, Any]:
    """Contexts by id, for data whose ids number the segments of a video, as MOSI's and MOSEI's do."""
    contexts: dict[str, Any] = {}
    for rows in corpus.splits.values():
        ids = rows["id"][:]
        segments = [found for name in ids if (found := SEGMENT_ID.fullmatch(name))]
        if len(segments) < len(ids) or "context" in rows.column_names:
            reason = "has its own context" if "context" in rows.column_names else "does not number its segments"
            # No error, since a model that was trained with the flag brings it to any data that it is scored on.
            logger.warning(f"--context_turns does nothing here, since {corpus.name} {reason}.")
            return {}
        videos, order = [found[1] for found in segments], [int(found[2]) for found in segments]
        contexts.update(zip(ids, preceding_turns(rows["text"][:], videos, order, turns), strict=True))
    return contexts


def _domains(corpus: Corpus, column: str) -> dict[str, Any]:
    metadata = corpus.metadata()
    for rows in corpus.splits.values():
        for name in {"group", "domain"}.intersection(rows.column_names):
            for id_, value in zip(rows["id"][:], rows[name][:], strict=True):
                metadata[id_][name] = value
    offered = sorted({name for fields in metadata.values() for name in fields})
    if column not in offered:
        raise InputError(f"{corpus.name} has no {column!r} for --domain_column. It has {', '.join(offered) or 'none'}.")
    return {id_: fields.get(column) for id_, fields in metadata.items()}


def _with_column(corpus: Corpus, name: str, by_id: dict[str, Any]) -> Corpus:
    from datasets import List, Value

    kind = List(Value("string")) if name == "context" else Value("string")
    splits = {}
    for split, rows in corpus.splits.items():
        others = rows.remove_columns(name) if name in rows.column_names else rows
        splits[split] = others.add_column(name, [by_id[id_] for id_ in rows["id"][:]], feature=kind)
    return corpus.with_splits(splits, by_id)


def rows_of(corpus: Corpus, labels: Labels | None, split: str | None) -> Iterator[Row]:
    """The rows of one split, or all of them. `labels` are a model's, which the corpus must share."""
    if labels is not None and labels != corpus.labels:
        raise InputError(f"The model predicts {labels}, but {corpus.name} is labelled with {corpus.labels}.")
    for name in [split] if split else corpus.splits:
        for example in each_example(corpus.splits[name]):
            label = corpus.labels.decode(example["label"])
            cells = {"id": example["id"], "text": example.get("text"), "label": label}
            yield Row(cells=cells, example=example, where=f"{corpus.name}, row {example['id']}")


def write_shifted_split(
    data: DataArguments, folder: Path, seed: int, task: str | None = None, keep_groups: bool = True
) -> str:
    from hf_camib.data.annealing import shift_corpus

    if data.context_turns and not keep_groups:
        raise InputError("--context_turns needs whole dialogues in each split, so it cannot go with --ignore_groups.")
    shifted, report = shift_corpus(load_corpus(data, task), seed=seed, keep_groups=keep_groups)
    if report.shift <= report.random_shift:
        raise InputError(
            f"No split was written, since the rows allow none that is more shifted than a random one. If they have "
            f"only a few groups, pass --ignore_groups.\n{report}"
        )
    parquet.write_corpus(shifted, folder, description=str(report))
    return str(report)


def names_a_table(data: DataArguments) -> bool:
    """Also refuses a name that is nothing, and the flags that would do nothing for this kind of data."""
    name, path = data.dataset, Path(data.dataset)
    if name not in _NAMED and not path.exists() and "/" not in name and not path.suffix:
        raise InputError(f"Unknown dataset {name!r}. Give one of {', '.join(_NAMED)}, a path, or a Hub id.")
    is_table = name not in _NAMED and not parquet.is_converted(path)
    usable = _TABLE_FLAGS if is_table else _BENCHMARK_FLAGS if name in BENCHMARKS else ()
    defaults = DataArguments()
    for flag in (*_BENCHMARK_FLAGS, *_TABLE_FLAGS):
        if flag not in usable and getattr(data, flag) != getattr(defaults, flag):
            kind = "the benchmarks" if flag in _BENCHMARK_FLAGS else "tables"
            raise InputError(f"--{flag} is for {kind}, and does nothing for {name}. Leave it out.")
    return is_table
