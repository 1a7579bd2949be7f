"""Pickles that list one tuple an utterance (MAG-BERT, ITHP, MIB, MISA, CLUE, HKT), or bundle every split."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hf_camib.data.benchmarks.layout import (
    BenchmarkCopy,
    Request,
    Rows,
    aligned_example,
    as_class,
    as_id,
    as_score,
    as_text,
    existing_files,
    files_by_split,
    layout_errors,
)
from hf_camib.data.benchmarks.mmsa import read_mmsa_split
from hf_camib.data.corpus import Tally
from hf_camib.data.parsing import SPLIT_NAMES
from hf_camib.data.pickles import load_pickle
from hf_camib.example import Example
from hf_camib.runtime.errors import InputError

HKT_BENCHMARKS = ("ur_funny", "mustard")
CLUE_FOLDERS = {"2class": "split_dataset_2", "7class": "split_dataset_7classes_1"}


def find_misa(folder: Path, request: Request) -> Iterator[BenchmarkCopy]:
    splits = files_by_split(folder, "{}.pkl")
    if splits and not existing_files(folder, "test_OOD.pkl"):
        yield BenchmarkCopy(list(splits), partial(_read_split_files, splits))


def find_clue(folder: Path, request: Request) -> Iterator[BenchmarkCopy]:
    if not existing_files(folder, "test_OOD.pkl"):
        return
    if folder.name.startswith("split_dataset") and folder.name != CLUE_FOLDERS[request.subset or "2class"]:
        return
    splits = {folder / "test_OOD.pkl": "test"}
    splits |= {path: split for path, split in files_by_split(folder, "{}.pkl").items() if split != "test"}
    yield BenchmarkCopy(
        [*splits, *existing_files(folder, "test_IID.pkl")], partial(_read_clue, splits, folder / "test_IID.pkl")
    )


def _read_split_files(splits: Mapping[Path, str], tally: Tally) -> Rows:
    for path, split in splits.items():
        yield from _sentiment_rows(load_pickle(path), path, split, tally)


def _read_clue(splits: Mapping[Path, str], iid_path: Path, tally: Tally) -> Rows:
    ood_ids = set()
    for split, example in _read_split_files(splits, tally):
        if split == "test":
            ood_ids.add(example["id"])
        yield split, example
    if iid_path.is_file():
        iid = list(_read_split_files({iid_path: "test_iid"}, tally))
        if {example["id"] for _, example in iid} == ood_ids:
            tally.note("test_IID.pkl and test_OOD.pkl hold the same rows, so the test set may not be shifted at all.")
            tally.dropped("test_IID.pkl repeats test_OOD.pkl", len(iid))
        else:
            yield from iid


def _sentiment_rows(rows: Sequence[Any], path: Path, split: str, tally: Tally) -> Rows:
    if not isinstance(rows, list | tuple):
        raise InputError(f"{path} should hold a list of utterances, but holds a {type(rows).__name__}.")
    for number, row in enumerate(rows, 1):
        with layout_errors(path, "MAG-BERT or MISA", f"{number} of {split}"):
            features, label, name = row
            if len(features) == 4:
                (_, visual, acoustic, words), source = features, "misa"
            else:
                (words, visual, acoustic), source = features, "mag_bert"
            example = aligned_example((words, acoustic, visual), [], source, tally)
            example.update({"id": as_id(name), "label": as_score(label)})
            if isinstance(name, str | bytes):
                example["group"] = example["id"].partition("[")[0]
        yield split, example


def _hkt_rows(rows: Sequence[Any], path: Path, split: str, tally: Tally) -> Rows:
    for number, row in enumerate(rows, 1):
        with layout_errors(path, "HKT", f"{number} of {split}"):
            (text, visual, acoustic, _), (sentences, context_visual, context_acoustic, _), name, label = row
            context = [sentence for sentence in map(as_text, sentences) if sentence.strip()]
            before = (" ".join(context).split(), context_acoustic, context_visual)
            example: Example = aligned_example((as_text(text).split(), acoustic, visual), [before], "hkt", tally)
            example.update({"id": as_id(name), "context": context, "label": as_class(label)})
        yield split, example


def read_bundle(path: Path, request: Request, tally: Tally) -> Rows:
    """A bundle's name says little, so its layout is told from its content."""
    content = load_pickle(path)
    if not isinstance(content, dict) or not content.keys() & SPLIT_NAMES.keys():
        raise InputError(
            f"{path} is in no known layout of {request.name}: expected a dict with train, dev or valid, and test. "
            "Files that hold one split each must be called train.pkl, dev.pkl and test.pkl."
        )
    for key in list(content):
        if key not in SPLIT_NAMES:
            tally.note(f"{key!r} in {path.name} is not a split, and is left out.")
            continue
        part, split = content.pop(key), SPLIT_NAMES[key]
        with layout_errors(path, request.name):
            if isinstance(part, dict) and "text_bert" not in part:
                owner = "HKT's" if request.name in HKT_BENCHMARKS else "MAG-BERT's"
                raise InputError(
                    f"{path} holds word vectors but no words, as MultiBench's files do, so it cannot feed a text "
                    f"encoder. Use {owner} {request.name}.pkl, which is downloaded when you leave out --data_dir."
                )
            is_hkt = not isinstance(part, dict) and len(part) > 0 and len(part[0]) == 4
            if len(part) > 0 and is_hkt != (request.name in HKT_BENCHMARKS):
                holds = "humour or sarcasm labels" if is_hkt else "sentiment scores"
                raise InputError(f"{path} is in a layout for {holds}, so it is not {request.name}. Check --dataset.")
            if isinstance(part, dict):
                yield from read_mmsa_split(part, path, split, request)
            else:
                yield from (_hkt_rows if is_hkt else _sentiment_rows)(part, path, split, tally)
