"""Whatever `--dataset` names, as a corpus or as a stream of rows."""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from hf_camib.data import parquet
from hf_camib.data.annealing import ShiftReport, shift_corpus
from hf_camib.data.arguments import DataArguments
from hf_camib.data.benchmarks import BENCHMARKS, load_benchmark_corpus
from hf_camib.data.corpus import Corpus
from hf_camib.data.demo import load_demo
from hf_camib.data.tables import Row, TableOptions, load_table_corpus
from hf_camib.example import Labels, each_example
from hf_camib.runtime.errors import InputError

_NAMED = ("demo", *BENCHMARKS)
_BENCHMARK_FLAGS = ("data_dir", "fold", "subset")
_TABLE_FLAGS = tuple(field.name for field in fields(TableOptions))


def load_corpus(data: DataArguments, task: str | None = None, known_labels: Labels | None = None) -> Corpus:
    if names_a_table(data):
        return load_table_corpus(data.dataset, data, task=task, known_labels=known_labels)
    if data.dataset in BENCHMARKS:
        corpus = load_benchmark_corpus(data.dataset, data.data_dir, fold=data.fold, subset=data.subset)
    else:
        corpus = load_demo() if data.dataset == "demo" else parquet.read_corpus(Path(data.dataset))
    if task and corpus.task not in (None, task):
        raise InputError(f"{corpus.name} is labelled for {corpus.task}, not {task}. Leave out --task.")
    return corpus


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
) -> ShiftReport:
    shifted, report = shift_corpus(load_corpus(data, task), seed=seed, keep_groups=keep_groups)
    if report.shift <= report.random_shift:
        raise InputError(
            f"No split was written, since the rows allow none that is more shifted than a random one. If they have "
            f"only a few groups, pass --ignore_groups.\n{report}"
        )
    parquet.write_corpus(shifted, folder, description=str(report))
    return report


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
