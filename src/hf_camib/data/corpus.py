"""A data set ready to train on, with what a run records about it."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from hf_camib.example import Example, Labels

if TYPE_CHECKING:
    from datasets import DatasetDict

Pin = Callable[[Example], str | None] | None  # Names the split that a checkpoint's earlier runs gave an example.


@dataclass(frozen=True)
class Corpus:
    name: str  # A benchmark's name, a Hub id or a file's stem: never a local path, since cards show it.
    splits: "DatasetDict"  # "train", "validation" and "test", whose rows are examples with unique string ids.
    labels: Labels
    fingerprint: str  # Changes with the rows and their split, and not with where the files lie.
    task: str | None = None
    credit: str = ""  # Who made the data and on what terms, in a sentence or two for cards.
    made_split: bool = False  # The split was drawn by hf-camib, so a run saves its ids.
    selection: dict[str, Any] = field(default_factory=dict)  # A benchmark's fold or subset.
    drawn: tuple[str, ...] = ()  # The splits that this load drew.
    metadata_file: Path | None = field(default=None, compare=False)

    def with_splits(self, splits: Mapping[str, Any], *change: object, **fields: Any) -> "Corpus":
        """A copy with other splits, whose fingerprint also covers the `change` that made them."""
        from datasets import DatasetDict

        changed = xxhash.xxh3_64_hexdigest(repr([self.fingerprint, *change]).encode()) if change else self.fingerprint
        return replace(self, splits=DatasetDict(splits), fingerprint=changed, **fields)

    def metadata(self) -> dict[str, dict[str, str]]:
        """Each id's other columns, such as speaker or show. No model reads them."""
        return dict(map(json.loads, self.metadata_file.read_bytes().splitlines())) if self.metadata_file else {}


@dataclass
class Tally:
    """What a reader did to the rows. It is kept with the cache, and every load repeats it."""

    repairs: Counter[str] = field(default_factory=Counter)
    drops: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def repaired(self, reason: str, rows: int = 1) -> None:
        self.repairs[reason] += rows

    def dropped(self, reason: str, rows: int = 1) -> None:
        self.drops[reason] += rows

    def note(self, sentence: str) -> None:
        self.notes.append(sentence)

    def lines(self) -> list[str]:
        return self.notes + [
            f"{verb} {rows} {'row' if rows == 1 else 'rows'}: {reason}"
            for verb, counts in (("Repaired", self.repairs), ("Dropped", self.drops))
            for reason, rows in counts.items()
            if rows
        ]


# Yields a split's name and an example, which may also hold a dict of "metadata".
Reader = Callable[[Tally], Iterable[tuple[str, Any]]]
