"""A data set ready to train on, with what a run records about it."""

from dataclasses import dataclass, field
from typing import Any

from datasets import DatasetDict

from hf_camib.example import Labels


@dataclass(frozen=True)
class Corpus:
    name: str  # A benchmark's name, a Hub id or a file's stem: never a local path, since cards show it.
    splits: DatasetDict  # "train", "validation" and "test", whose rows are examples with unique string ids.
    labels: Labels
    fingerprint: str  # Changes with the rows and their split, and not with where the files lie.
    task: str | None = None
    credit: str = ""  # Who made the data and on what terms, in a sentence or two for cards.
    made_split: bool = False  # The split was drawn here, so a run saves its ids.
    selection: dict[str, Any] = field(default_factory=dict)  # A benchmark's fold or subset.
    # Where a table's training rows went when a part was cut from them: each part's rows, by their place in the file.
    drawn: dict[str, set[str]] = field(default_factory=dict)
