"""UR-FUNNY version 2: its own pickles, and the JSON copy of its text."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hf_camib.data.benchmarks.layout import (
    BenchmarkCopy,
    Request,
    Rows,
    aligned_example,
    as_class,
    as_text,
    existing_files,
    files_by_split,
    layout_errors,
)
from hf_camib.data.corpus import Tally
from hf_camib.data.parsing import SPLIT_NAMES
from hf_camib.data.pickles import load_pickle
from hf_camib.example import Example
from hf_camib.runtime.errors import InputError

REQUIRED = ("data_folds.pkl", "language_sdk.pkl", "humor_label_sdk.pkl")
FEATURES = ("covarep_features_sdk.pkl", "openface_features_sdk.pkl")


def find_pickles(folder: Path, request: Request) -> Iterator[BenchmarkCopy]:
    if existing_files(folder, *REQUIRED[:2]):
        yield BenchmarkCopy(existing_files(folder, *REQUIRED, *FEATURES), partial(_read_pickles, folder))


def find_json(folder: Path, request: Request) -> Iterator[BenchmarkCopy]:
    if splits := files_by_split(folder, "urfunny_dataset_{}.json"):
        yield BenchmarkCopy(list(splits), partial(_read_json, splits))


def _read_json(splits: Mapping[Path, str], tally: Tally) -> Rows:
    for path, split in splits.items():
        with layout_errors(path, "UR-FUNNY"):
            rows = json.loads(path.read_bytes()).items()
        for name, row in rows:
            with layout_errors(path, "UR-FUNNY", name):
                *context, text = (" ".join(words) for words in _sentences(row))
                example: Example = {"id": name, "text": text, "label": as_class(row["label"])}
            yield split, {**example, "context": [sentence for sentence in context if sentence]}


def _read_pickles(folder: Path, tally: Tally) -> Rows:
    if missing := [name for name in REQUIRED if not existing_files(folder, name)]:
        is_first_version = existing_files(folder, "word_embedding_indexes_sdk.pkl")
        reason = (
            "is UR-FUNNY version 1, which has other ids and no words" if is_first_version else f"lacks {missing[0]}"
        )
        raise InputError(f"{folder} {reason}. Use version 2's files, or leave out --data_dir to download HKT's.")
    folds, language, labels = (load_pickle(folder / name) for name in REQUIRED)
    streams = [load_pickle(folder / name) if existing_files(folder, name) else None for name in FEATURES]
    with layout_errors(folder / REQUIRED[0], "UR-FUNNY"):
        # The other files also hold ids that are in no fold.
        places = [(SPLIT_NAMES[fold], name) for fold, names in folds.items() for name in names]
    for split, name in places:
        with layout_errors(folder, "UR-FUNNY", name):
            sentences = _sentences(language[name])
            acoustic, visual = (
                [None] * len(sentences)
                if stream is None
                else [*stream[name]["context_features"], stream[name]["punchline_features"]]
                for stream in streams
            )
            *context, punchline = zip(sentences, acoustic, visual, strict=True)
            example = aligned_example(punchline, context, "ur_funny" if any(streams) else None, tally)
            example.update({"id": str(name), "label": as_class(labels[name])})
        yield split, example


def _sentences(row: Mapping[str, Any]) -> list[list[str]]:
    """The words of each context sentence and then of the punchline. Copies hold a sentence as text or as a list."""
    sentences = [*row["context_sentences"], row["punchline_sentence"]]
    return [(one if isinstance(one, str) else " ".join(map(as_text, one))).split() for one in sentences]
