"""MUStARD: its text, folds, clips and feature files, and HKT's features under the same folds."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hf_camib.data.benchmarks.layout import (
    SPLIT_SEED,
    BenchmarkCopy,
    Finder,
    Request,
    Rows,
    as_class,
    as_text,
    existing_files,
    layout_errors,
    media_by_id,
)
from hf_camib.data.corpus import Tally
from hf_camib.data.pickles import load_pickle
from hf_camib.data.splitting import Links, assign_splits, normalize_text
from hf_camib.runtime.errors import InputError

TEXT, FOLDS, AUDIO = "sarcasm_data.json", "split_indices.p", "audio_features.p"
VISUAL = "features/utterances_final/resnet_pool5.hdf5"
HELD_OUT_SHOW = "FRIENDS"
FRACTIONS = {"train": 0.85, "validation": 0.15}


def find(folder: Path, request: Request) -> Iterator[BenchmarkCopy]:
    if existing_files(folder, TEXT):
        clips = media_by_id(".mp4", folder / "utterances_final", folder / "videos" / "utterances_final")
        files = existing_files(folder, TEXT, FOLDS, AUDIO, VISUAL)
        yield BenchmarkCopy(files, partial(_read, folder, clips, request), media=clips, made_split=True)


def under_folds(find_hkt: Finder, folder: Path, request: Request) -> Iterator[BenchmarkCopy]:
    """HKT's file keeps its own split unless another is asked for."""
    for copy in find_hkt(folder, request):
        files = [*copy.files, *existing_files(folder, TEXT, FOLDS)]
        is_asked = request.fold is not None or request.subset is not None
        yield BenchmarkCopy(files, partial(_read_hkt, copy, request), made_split=True) if is_asked else copy


def _read(folder: Path, clips: Mapping[str, str], request: Request, tally: Tally) -> Rows:
    import h5py

    rows = _split_text(folder, request)
    audio = load_pickle(folder / AUDIO) if existing_files(folder, AUDIO) else {}
    with ExitStack() as stack:
        with layout_errors(folder / VISUAL, "MUStARD"):
            visual = stack.enter_context(h5py.File(folder / VISUAL)) if existing_files(folder, VISUAL) else {}
        for name, (split, example) in rows.items():
            with layout_errors(folder, "MUStARD", name):
                acoustic = np.asarray(audio[name]).T if name in audio else None  # Stored features first.
                frames = visual[name][()] if name in visual else None
            if acoustic is not None or frames is not None:
                example = {**example, "acoustic": acoustic, "visual": frames, "feature_source": "mustard"}
            yield split, {**example, "video": clips.get(name)}


def _read_hkt(copy: BenchmarkCopy, request: Request, tally: Tally) -> Rows:
    path = copy.files[0]
    if not existing_files(path.parent, TEXT):
        raise InputError(
            f"{path} has one fixed split. For --fold or --subset, put MUStARD's {TEXT} and {FOLDS} beside it."
        )
    rows = _split_text(path.parent, request)
    for _, example in copy.read(tally):
        if example["id"] not in rows:
            raise InputError(f"{path} has the id {example['id']!r} twice, or {TEXT} lacks it. Use published files.")
        split, original = rows.pop(example["id"])
        yield split, {**example, "group": original["group"], "metadata": original["metadata"]}
    tally.dropped(f"not in {path.name}", len(rows))


def _split_text(folder: Path, request: Request) -> dict[str, tuple[str, Any]]:
    with layout_errors(folder / TEXT, "MUStARD"):
        examples = [
            _example(folder / TEXT, name, row) for name, row in json.loads((folder / TEXT).read_bytes()).items()
        ]
    if request.subset:
        tested = {place for place, example in enumerate(examples) if example["group"] == HELD_OUT_SHOW}
    else:
        tested = _fold_positions(folder / FOLDS, request.fold or 0, len(examples))
    rest = [example for place, example in enumerate(examples) if place not in tested]
    labels, links = [one["label"] for one in rest], [Links(text=normalize_text(one["text"])) for one in rest]
    drawn = iter(assign_splits(labels, links, fractions=FRACTIONS, seed=SPLIT_SEED))
    return {row["id"]: ("test" if place in tested else next(drawn), row) for place, row in enumerate(examples)}


def _example(path: Path, name: str, row: Mapping[str, Any]) -> dict[str, Any]:
    with layout_errors(path, "MUStARD", name):
        text, context = as_text(row["utterance"]), [as_text(sentence) for sentence in row["context"]]
        example = {"id": name, "text": text, "context": context, "label": as_class(row["sarcasm"])}
        metadata = {key: as_text(row[key]) for key in ("speaker", "show") if key in row}
        return example | {"group": row["show"], "metadata": metadata}


def _fold_positions(path: Path, fold: int, count: int) -> set[int]:
    """A fold's test rows, as positions in the JSON file's order."""
    if not path.is_file():
        raise InputError(
            f"MUStARD's folds need {path}. Get it from data/ in https://github.com/soujanyaporia/MUStARD, "
            "or pass --subset speaker_independent."
        )
    with layout_errors(path, "MUStARD"):
        train, test = (np.asarray(part).tolist() for part in load_pickle(path)[fold])
        if sorted(train + test) != list(range(count)):
            raise ValueError(f"fold {fold} does not share out the {count} rows of {TEXT}")
    return set(test)
