"""From a benchmark's name and a path, or none, to its splits as published or to a corpus to train on."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hf_camib.data.benchmarks.catalogue import BENCHMARKS
from hf_camib.data.benchmarks.layout import SPLIT_SEED, BenchmarkCopy, Finder, Request, Rows
from hf_camib.data.corpus import Corpus, Pin, Tally
from hf_camib.data.parquet import is_converted, read_corpus
from hf_camib.data.splitting import Links, assign_splits, normalize_text
from hf_camib.example import SPLITS, each_example
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import logger

if TYPE_CHECKING:
    from datasets import DatasetDict

HELD_OUT_FRACTION = 0.15
COUNT_TOLERANCE = 0.05  # Published copies differ by a few rows.

DataDir = str | os.PathLike[str] | None


def load_benchmark(
    name: str, data_dir: DataDir = None, *, fold: int | None = None, subset: str | None = None
) -> "DatasetDict":
    """Load the splits of a benchmark that `data_dir` holds, or download them.

    `data_dir` is a folder, or one file of the layout to read. `fold` (0 to 4) and `subset="speaker_independent"` split
    MUStARD; `subset` is "2class" or "7class" for `mosi_ood`.
    """
    return _load(Request(name, fold, subset), data_dir).splits


def load_benchmark_corpus(
    name: str, data_dir: DataDir = None, *, fold: int | None = None, subset: str | None = None, pin: Pin = None
) -> Corpus:
    """As `load_benchmark`, but with exactly train, validation and test: one that is absent is cut from another."""
    corpus = _load(Request(name, fold, subset), data_dir)
    if not corpus.splits.keys() >= set(SPLITS):
        corpus = _draw_missing_splits(corpus, pin)
    return corpus.with_splits({split: corpus.splits[split] for split in SPLITS})


def _load(request: Request, data_dir: DataDir) -> Corpus:
    from hf_camib.data.builder import build_corpus

    _check(request)
    name, benchmark = request.name, BENCHMARKS[request.name]
    path = None if data_dir is None else Path(os.path.abspath(Path(data_dir).expanduser()))  # noqa: PTH100
    if path is not None and is_converted(path):
        return _load_converted(request, path)
    copy = _locate(request, path)
    read, options = partial(_usable_rows, copy), {**asdict(request), "media": copy.media}
    selection = {key: value for key, value in asdict(request).items() if key != "name" and value is not None}
    fields = {"task": benchmark.task, "credit": benchmark.credit, "made_split": copy.made_split, "selection": selection}
    corpus = build_corpus(name, read, labels=benchmark.labels, files=copy.files, options=options, **fields)
    rows = sum(corpus.splits.num_rows.values())
    if benchmark.rows and abs(rows / benchmark.rows - 1) > COUNT_TOLERANCE:
        logger.warning(f"This copy has {rows} rows and {name} has {benchmark.rows}, so scores will not be comparable.")
    return corpus


def _check(request: Request) -> None:
    name, fold, subset = request.name, request.fold, request.subset
    if name not in BENCHMARKS:
        raise InputError(f"There is no benchmark {name!r}. Choose from {', '.join(BENCHMARKS)}.")
    folds, subsets = BENCHMARKS[name].folds, BENCHMARKS[name].subsets
    if fold is not None and fold not in range(folds):
        raise InputError(f"--fold {fold} does not apply: {name} has {f'folds 0 to {folds - 1}' if folds else 'none'}.")
    if subset is not None and subset not in subsets:
        raise InputError(f"--subset {subset} does not apply: {name} has {' and '.join(subsets) or 'none'}.")
    if fold is not None and subset is not None:
        raise InputError(f"--subset {subset} is one fixed split, so it takes no --fold.")


def _load_converted(request: Request, folder: Path) -> Corpus:
    if request != Request(request.name):
        raise InputError(f"{folder} was converted with its split fixed, so --fold and --subset do not apply.")
    corpus = read_corpus(folder)
    if corpus.name != request.name:
        raise InputError(f"{folder} holds {corpus.name}, not {request.name}. Pass the folder as --dataset.")
    return corpus


def _usable_rows(copy: BenchmarkCopy, tally: Tally) -> Rows:
    seen: Counter[str] = Counter()
    for split, example in copy.read(tally):
        if not example["text"].strip():
            tally.dropped("no words")
        elif not math.isfinite(example["label"]):
            tally.dropped("no score")
        else:
            seen[example["id"]] += 1
            if (count := seen[example["id"]]) > 1:
                tally.repaired("the id was used before, and gets a suffix such as #2")
                example["id"] += f"#{count}"
            videos = {"video_id": example["group"]} if "group" in example else {}
            yield split, {"metadata": videos, **example}


def _draw_missing_splits(corpus: Corpus, pin: Pin) -> Corpus:
    """Share out the training rows or, failing those, the validation rows."""
    source = next((split for split in ("train", "validation") if split in corpus.splits), None)
    if source is None:
        raise InputError(f"This copy of {corpus.name} has only test rows, which are never trained on. Add the others.")
    rows = corpus.splits[source]
    held_out = {split: HELD_OUT_FRACTION for split in SPLITS[1:] if split == source or split not in corpus.splits}
    fractions = {"train": 1 - sum(held_out.values()), **held_out}
    groups = rows["group"][:] if "group" in rows.column_names else None
    # Short utterances such as "okay" recur, and would chain most videos into one block.
    links = [Links(group) for group in groups] if groups else [Links(text=normalize_text(one)) for one in rows["text"]]
    pinned = [pin(example) for example in each_example(rows)] if pin else None
    names = assign_splits(rows["label"][:], links, fractions=fractions, seed=SPLIT_SEED, pinned=pinned)
    drawn = {split: rows.select([row for row, name in enumerate(names) if name == split]) for split in fractions}
    logger.warning(
        f"This copy of {corpus.name} has only {' and '.join(corpus.splits)} rows, so its {source} rows were split "
        f"{'by group ' if groups else ''}into {', '.join(f'{len(part)} {split}' for split, part in drawn.items())}."
    )
    splits = {**corpus.splits, **drawn}
    ids = (splits[split]["id"][:] for split in SPLITS)
    return corpus.with_splits(splits, *ids, made_split=True, drawn=tuple(drawn))


def _locate(request: Request, path: Path | None) -> BenchmarkCopy:
    benchmark = BENCHMARKS[request.name]
    if path is None:
        if not benchmark.downloads:
            raise InputError(
                f"{request.name} has no direct address. Get it from {benchmark.home} and pass its folder as --data_dir."
            )
        path, *_ = [download.fetch(request.name) for download in benchmark.downloads]
    if not path.exists():
        raise InputError(f"--data_dir {path} does not exist.")
    copy = _holding_file(path, request) if path.is_file() else _best_in_folder(path, request)
    if copy is None:
        raise InputError(
            f"Found no {request.name} data at {path}. Expected {benchmark.expects}. Get them from {benchmark.home}."
        )
    return copy


def _holding_file(path: Path, request: Request) -> BenchmarkCopy | None:
    """The layout that the file belongs to; one that it leads comes before one that only consults it."""
    benchmark = BENCHMARKS[request.name]
    named = [copy for find in benchmark.finders for copy in find(path.parent, request) if path in copy.files]
    renamed = [copy for find in benchmark.last_resorts for copy in find(path.parent, request)]
    leading = [copy for copy in named or renamed if copy.files[0] == path]
    return next(iter(leading or named), None)


def _best_in_folder(root: Path, request: Request) -> BenchmarkCopy | None:
    benchmark = BENCHMARKS[request.name]
    if copies := _search(root, benchmark.finders, request, depth=2):
        best = copies[0][1]
        rivals = [copy for rank, copy in copies if rank == copies[0][0]]
        is_ambiguous = len({copy.files[0].parent for copy in rivals}) > 1
    elif copies := _search(root, benchmark.last_resorts, request, depth=0):
        best, rivals = copies[0][1], [copy for _, copy in copies]
        is_ambiguous = len(rivals) > 1
    else:
        return None
    if is_ambiguous:
        raise InputError(f"{root} holds several candidates: {_names(rivals, root)}. Pass one file as --data_dir.")
    if others := [copy for _, copy in copies if copy.files[0] not in best.files]:
        logger.info(f"Reading {_names([best], root)}. To read {_names(others, root)}, pass it as --data_dir.")
    return best


def _search(
    root: Path, finders: Sequence[Finder], request: Request, depth: int
) -> list[tuple[tuple[int, int], BenchmarkCopy]]:
    """Every copy down to `depth`, ranked by layout and then by nearness."""
    sibling = BENCHMARKS[request.name].sibling
    folders = [root, *(folder for level in range(1, depth + 1) for folder in sorted(root.glob("*/" * level)))]
    folders = [folder for folder in folders if os.access(folder, os.R_OK | os.X_OK)]
    found = []
    for rank, find in enumerate(finders):
        for copy in (copy for folder in folders for copy in find(folder, request)):
            place = copy.files[0].relative_to(root)
            is_siblings = sibling and any(sibling in part.lower() for part in place.parts)
            if not is_siblings and not any(part.startswith((".", "__MACOSX")) for part in place.parts):
                found.append(((rank, len(place.parts)), copy))
    return sorted(found, key=lambda entry: entry[0])


def _names(copies: Sequence[BenchmarkCopy], root: Path) -> str:
    return " or ".join(str(copy.files[0].relative_to(root)) for copy in copies)
