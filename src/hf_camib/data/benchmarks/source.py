"""What a layout's module provides: a finder that looks at file names, and a reader that runs on a cache miss."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hf_camib.data.corpus import Reader

SPLIT_SEED = 0  # A benchmark's split must not move with the training seed.
SPLIT_NAMES = {"train": "train", "test": "test"} | dict.fromkeys(("dev", "val", "valid", "validation"), "validation")

Rows = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Request:
    name: str
    fold: int | None = None
    subset: str | None = None


@dataclass(frozen=True)
class Source:
    """One copy of a benchmark."""

    files: Sequence[Path]  # All that `read` opens, the main file first.
    read: Reader
    media: Mapping[str, str] = field(default_factory=dict)  # The pictures or clips that are there, by row id.
    made_split: bool = False


Finder = Callable[[Path, Request], Iterable[Source]]


def present(folder: Path, *names: str) -> list[Path]:
    return [folder / name for name in names if (folder / name).is_file()]


def files_by_split(folder: Path, pattern: str) -> dict[Path, str]:
    """The files named by `pattern` with a split's name for `{}`, each with the split that it holds."""
    return {path: split for name, split in SPLIT_NAMES.items() for path in present(folder, pattern.format(name))}


def media_by_id(suffix: str, *folders: Path) -> dict[str, str]:
    """The files of the first of `folders` that has any."""
    for folder in folders:
        if found := {path.stem: str(path) for path in sorted(folder.glob(f"*{suffix}"))}:
            return found
    return {}
