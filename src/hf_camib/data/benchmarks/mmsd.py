"""MMSD's text lists, and MMSD2.0 as JSON or as the Hub's Parquet files."""

import ast
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hf_camib.data.benchmarks.layout import (
    BenchmarkCopy,
    Request,
    Rows,
    as_class,
    as_text,
    existing_files,
    files_by_split,
    layout_errors,
    media_by_id,
)
from hf_camib.data.corpus import Tally
from hf_camib.data.parsing import SPLIT_NAMES
from hf_camib.data.tables.records import read_records
from hf_camib.example import Example

# Cai et al. (2019) leave out posts that name their own label or depend on a link.
FILTERED_WORDS = {"sarcasm", "sarcastic", "reposting", "<url>", "joke", "jokes", "humour", "humor", "irony", "ironic"}
FILTERED_WORDS |= {"exgag"}
LISTS = {"train.txt": "train", "valid2.txt": "validation", "test2.txt": "test"}
HUB_FOLDERS = {"mmsd": "mmsd-v1", "mmsd2": "mmsd-v2"}
JSON_FOLDERS = {"mmsd": "text_json_clean", "mmsd2": "text_json_final"}  # "clean" is the original, despite its name.


def find_lists(folder: Path, request: Request) -> Iterator[BenchmarkCopy]:
    yield from _copy({path: LISTS[path.name] for path in existing_files(folder, *LISTS)}, folder)


def find_json(folder: Path, request: Request) -> Iterator[BenchmarkCopy]:
    if folder.name == JSON_FOLDERS[request.name] or folder.name not in JSON_FOLDERS.values():
        yield from _copy(files_by_split(folder, "{}.json"), folder)


def find_parquet(folder: Path, request: Request) -> Iterator[BenchmarkCopy]:
    if folder.name == HUB_FOLDERS[request.name] or not folder.name.startswith("mmsd-"):
        shards = {
            path: split for name, split in SPLIT_NAMES.items() for path in sorted(folder.glob(f"{name}-*.parquet"))
        }
        yield from _copy(shards, folder)


def _copy(splits: Mapping[Path, str], folder: Path) -> Iterator[BenchmarkCopy]:
    if splits:
        pictures = media_by_id(".jpg", folder / "dataset_image", folder.parent / "dataset_image")
        yield BenchmarkCopy(list(splits), partial(_read, splits, pictures), media=pictures)


def _read(splits: Mapping[Path, str], pictures: Mapping[str, str], tally: Tally) -> Rows:
    for path, split in splits.items():
        with layout_errors(path, "MMSD"):
            for post in _listed_posts(path, tally) if path.suffix == ".txt" else _table_posts(path):
                yield split, {"image": pictures.get(post["id"]), **post}


def _post(name: Any, text: Any, label: Any) -> Example:
    if not isinstance(name, int | str):
        raise ValueError(f"the id {name} has been through a float, which loses its last digits")
    return {"id": str(name), "text": as_text(text), "label": as_class(label)}


def _listed_posts(path: Path, tally: Tally) -> Iterator[Example]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            with layout_errors(path, "MMSD", number):
                name, text, *labels = ast.literal_eval(line.strip())
                post = _post(name, text, labels[-1])  # The first of two labels comes from the hashtag.
            if FILTERED_WORDS.isdisjoint(text.split()):
                yield post
            else:
                tally.dropped("MMSD's word filter")


def _table_posts(path: Path) -> Iterator[Example]:
    for number, row in read_records(path):
        with layout_errors(path, "MMSD2.0", number):
            if path.suffix == ".json":
                yield _post(row["image_id"], row["text"], row["label"])
            else:
                yield {**_post(row["id"], row["text"], row["label"]), "image": row["image"]}
