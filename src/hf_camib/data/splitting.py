"""Seeded, stratified splits that keep groups and duplicate texts together."""

import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from hf_camib.example import MEDIA
from hf_camib.runtime.errors import InputError

SCORE_BINS = 10
MAX_TRIES = 30
ROWS_TO_TRY = 100_000


def assign_splits(
    labels: Sequence[float],
    *,
    fractions: Mapping[str, float],
    groups: Sequence[str | None] | None = None,
    texts: Sequence[str] | None = None,
    files: Sequence[str] | None = None,
    seed: int = 0,
) -> list[str]:
    """Name a part for each row, so that each part gets about its fraction of every class or band of scores."""
    if not fractions or min(fractions.values()) <= 0 or abs(sum(fractions.values()) - 1) > 1e-6:
        raise InputError(f"The fractions of a split must be positive and add up to 1, but are {dict(fractions)}.")
    if seed < 0:
        raise InputError(f"A split's seed must not be negative, but is {seed}.")
    blocks = find_blocks(len(labels), groups, texts, files)
    if len(blocks) < len(fractions):
        raise InputError(
            f"Cannot split {len(labels)} rows into {', '.join(fractions)}: rows that share a group, text or file "
            f"stay together, which leaves {len(blocks)} to share out. Add rows, use finer groups or give the split."
        )
    strata, rng = stratify(labels), np.random.default_rng(seed)
    # A few large groups seldom balance at the first try, and with so few, more tries are cheap.
    tries = 1 if len(blocks) == len(labels) else max(1, min(MAX_TRIES, ROWS_TO_TRY // len(labels)))
    draws = (_draw([blocks[index] for index in rng.permutation(len(blocks))], strata, fractions) for _ in range(tries))
    return min(draws, key=lambda parts: _imbalance(np.array(parts), np.array(strata), fractions))


def find_blocks(count: int, *links: Sequence[str | None] | None) -> list[list[int]]:
    """Gather the rows that a split must not separate: those that share a value of any link, also by a chain."""
    parents = list(range(count))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for keys in links:
        if keys is None:
            continue
        first_rows: dict[str, int] = {}
        for row, key in zip(range(count), map(plain_text, keys), strict=True):
            if key:
                parents[root(row)] = root(first_rows.setdefault(key, row))
    blocks: dict[int, list[int]] = {}
    for row in range(count):
        blocks.setdefault(root(row), []).append(row)
    return list(blocks.values())


def files_of(example: Mapping[str, Any]) -> str:
    """Equal for rows that show the same picture, or the same span of a recording."""
    values = [example[key] for key in MEDIA if example.get(key) is not None]
    names = [value if isinstance(value, str) else xxhash.xxh3_64_hexdigest(repr(value).encode()) for value in values]
    return repr([names, example.get("start"), example.get("end")]) if names else ""


def stratify(labels: Sequence[float]) -> list[int]:
    """Number each row's class or, for scores, its quantile bin."""
    values = np.asarray(labels, dtype=float)
    distinct, classes = np.unique(values, return_inverse=True)
    if len(distinct) <= SCORE_BINS or np.array_equal(distinct, np.arange(len(distinct))):
        return classes.tolist()
    return np.searchsorted(np.quantile(values, np.arange(1, SCORE_BINS) / SCORE_BINS), values).tolist()


def plain_text(text: str | None) -> str:
    return " ".join(unicodedata.normalize("NFKC", "" if text is None else str(text)).casefold().split())


def _draw(blocks: list[list[int]], strata: list[int], fractions: Mapping[str, float]) -> list[str]:
    stratum_sizes = Counter(strata)
    # Large blocks go first, while small ones can still make up for them; a rare class starts in the largest part.
    blocks.sort(key=lambda rows: (-len(rows).bit_length(), stratum_sizes[strata[rows[0]]], strata[rows[0]]))
    parts = _share_out(blocks, strata, fractions)
    for members in parts.values():
        if not members:
            members.append(max(parts.values(), key=len).pop())
    names = {row: name for name, members in parts.items() for rows in members for row in rows}
    return [names[row] for row in range(len(strata))]


def _imbalance(parts: np.ndarray, strata: np.ndarray, fractions: Mapping[str, float]) -> float:
    """How far the parts' cumulative label counts are from their shares, which covers their sizes and mean scores."""
    whole = np.bincount(strata).cumsum()
    return sum(
        np.square(np.bincount(strata[parts == name], minlength=len(whole)).cumsum() / fraction - whole).sum()
        for name, fraction in fractions.items()
    )


def _share_out(
    blocks: list[list[int]], strata: list[int], fractions: Mapping[str, float]
) -> dict[str, list[list[int]]]:
    """Give each block to the part where it adds least to the chi-squared gap from the wanted counts."""
    parts: dict[str, list[list[int]]] = {name: [] for name in fractions}
    held: dict[str, Counter[int | None]] = {name: Counter() for name in fractions}
    for rows in blocks:
        counts: Counter[int | None] = Counter(strata[row] for row in rows)
        counts[None] = len(rows)  # The part's size counts as one more stratum.
        costs = {
            name: sum(count * (2 * held[name][key] + count) for key, count in counts.items()) / fraction
            for name, fraction in fractions.items()
        }
        best = min(costs, key=costs.__getitem__)
        parts[best].append(rows)
        held[best].update(counts)
    return parts
