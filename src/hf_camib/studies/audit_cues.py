"""What an audit tests: each property of an example that could give its label away, as a category for each example."""

import re
import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hf_camib.data.corpus import Corpus
from hf_camib.data.splitting import normalize_text
from hf_camib.example import MEDIA, STREAMS, Example, each_example, words_of
from hf_camib.media import describe
from hf_camib.runtime.errors import InputError, require_extra
from hf_camib.runtime.logging import logger

MAX_BINS = 32
MAX_PROBE_ROWS = 4000
RIDGE_PENALTIES = np.logspace(0, 5, 6)


@dataclass(frozen=True)
class Cue:
    kind: str
    name: str
    codes: NDArray  # (rows,) category indices.
    remedy: str


@dataclass
class Rows:
    """All splits of a corpus, with each file reduced to its header and each stream to one vector."""

    splits: NDArray
    targets: NDArray
    ids: list[str]
    texts: list[str]
    columns: dict[str, list[str | None]]
    files: dict[str, list[dict[str, Any]]]
    streams: dict[str, NDArray]

    @classmethod
    def read(cls, corpus: Corpus) -> "Rows":
        kept: list[tuple[Any, ...]] = []
        pooled, files = defaultdict[str, dict](dict), defaultdict[str, dict](dict)
        for split, examples in corpus.splits.items():
            for example in each_example(examples):
                for name in example.keys() & STREAMS:
                    frames = np.nan_to_num(np.asarray(example.get(name), dtype=np.float32), posinf=0, neginf=0)
                    pooled[name][len(kept)] = np.r_[frames.mean(axis=0), frames.std(axis=0)]
                for kind in example.keys() & MEDIA:
                    files[kind][len(kept)] = _header(example, kind)
                kept.append((split, example["label"], example["id"], " ".join(words_of(example))))
        splits, targets, ids, texts = map(list, zip(*kept, strict=True))
        rows, metadata = range(len(ids)), corpus.metadata()
        cells = [metadata.get(id, {}) for id in ids]
        columns = {name: [row.get(name) for row in cells] for name in sorted(set().union(*cells))}
        for kind, headers in files.items():
            if unread := [header["error"] for header in headers.values() if "error" in header]:
                logger.warning(
                    f"{len(unread):,} of {len(headers):,} {kind} files were not read. The first: {unread[0]}"
                )
        return cls(
            np.array(splits),
            np.array(targets),
            ids,
            texts,
            columns,
            {kind: [files[kind].get(row, {}) for row in rows] for kind in sorted(files)},
            {name: _stacked(pooled[name], len(ids)) for name in sorted(pooled)},
        )

    def inputs(self) -> dict[str, list[Hashable]]:
        """For each input, a key that is equal for rows that repeat it, and `None` where it is absent."""
        return {
            "text": [normalize_text(text) or None for text in self.texts],
            **{kind: [header.get("content") for header in headers] for kind, headers in self.files.items()},
            **{name: [row.tobytes() if row.any() else None for row in rows] for name, rows in self.streams.items()},
        }


def _header(example: Example, kind: str) -> dict[str, Any]:
    if kind != "image":
        require_extra("av", "media")
    try:
        header = describe(example.get(kind), kind)
    except InputError as error:
        return {"error": str(error), "format": "unread"}
    start, end = example.get("start"), example.get("end")
    seconds = header["seconds"] and (end or header["seconds"]) - (start or 0)
    return header | {"seconds": seconds, "content": (header["digest"], start, end)}


def _stacked(vectors: dict[int, NDArray], rows: int) -> NDArray:
    if len(widths := {len(vector) // 2 for vector in vectors.values()}) > 1:
        raise InputError(f"The rows of one stream are {min(widths)} and {max(widths)} wide. Give them all one width.")
    stacked = np.zeros((rows, 2 * widths.pop()), dtype=np.float32)
    stacked[list(vectors)] = list(vectors.values())
    return stacked


def column_cues(rows: Rows) -> Iterator[Cue]:
    """Columns, the order of the ids, and what a file's header or a text's length shows."""
    for name, cells in rows.columns.items():
        yield Cue("column", f"column {name!r}", categories(cells), f"--domain_column {shlex.quote(name)}")
        if len(set(cells)) > MAX_BINS:
            yield Cue("column", f"order of column {name!r}", _quantiles(cells), "--domain_column, with its ranges")
    yield Cue("column", "order of the ids", _quantiles(rows.ids), "--domain_column, with each row's source or period")
    lengths = [len(text.split()) for text in rows.texts]
    yield Cue("length", "length of the text", _quantiles(lengths), "--domain_column, with ranges of length")
    for kind, headers in rows.files.items():
        for key, name, group in (
            ("format", "format", categories),
            ("bytes", "size", _quantiles),
            ("seconds", "length", _quantiles),
        ):
            codes = group([header.get(key) for header in headers])
            yield Cue("file", f"{name} of the {kind} file", codes, f"--domain_column, with each file's {name}")


def stream_cues(rows: Rows, classes: NDArray, parts: NDArray, test_part: int) -> Iterator[Cue]:
    """The class that a linear probe reads from each stream, when fitted without the row's own part or the test rows."""
    order = np.random.default_rng(0).permutation(len(parts))
    for name, features in rows.streams.items():
        predicted = np.zeros_like(classes)
        for part in np.unique(parts):
            fitted = order[~np.isin(parts[order], [part, test_part])][:MAX_PROBE_ROWS]
            if len(set(classes[fitted])) > 1:
                probe = make_pipeline(StandardScaler(), RidgeClassifierCV(RIDGE_PENALTIES, class_weight="balanced"))
                predicted[parts == part] = probe.fit(features[fitted], classes[fitted]).predict(features[parts == part])
        others = [other for other in ("text", *rows.streams) if other != name and (other != "text" or any(rows.texts))]
        remedy = f"--modalities {' '.join(others)}" if others else "--domain_column, with what it may be reading"
        yield Cue("stream", f"{name} stream", predicted, remedy)


def categories(values: Sequence[Hashable]) -> NDArray:
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(value, len(indices)) for value in values])


def _quantiles(values: Sequence[Any]) -> NDArray:
    """Bins of about equal size, in natural order. Equal values share a bin, and absent ones have their own."""
    ranks = {value: rank for rank, value in enumerate(sorted(set(values) - {None}, key=_natural_order))}
    ranked = np.array([ranks.get(value, -1) for value in values])
    bins = int(np.clip(2 ** np.round(np.log2(np.sqrt(len(values)) / 3)), 2, MAX_BINS))
    return np.where(ranked < 0, bins, np.searchsorted(np.sort(ranked), ranked) * bins // len(values))


def _natural_order(value: Any) -> tuple[Any, ...]:
    """Numbers by size, and "clip9" before "clip10"."""
    with suppress(ValueError):
        if np.isfinite(number := float(value)):
            return (0, number, str(value))
    return (1, [(len(part) * part.isdigit(), part) for part in re.split(r"([0-9]+)", str(value))])
