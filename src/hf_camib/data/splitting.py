"""Seeded, stratified splits that keep related rows together: a group, a recording, a picture or a text."""

import html
import math
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex
import xxhash

from hf_camib.example import STREAMS, has, words_of
from hf_camib.runtime.digests import media_digest
from hf_camib.runtime.errors import InputError

SCORE_BINS = 10
MAX_TRIES = 30
ROWS_TO_TRY = 100_000
ENOUGH_BLOCKS = 10  # So that a tenth of them can be held out.
STOCK_PHRASE_WORDS = 3
TWEET_MARKUP = regex.compile(r"https?://\S+|\bwww\.\S+|(?<!\w)@\w+|<user>|<url>")


class Links(NamedTuple):
    """The keys that tie a row to others in a drawn split. An empty one ties nothing."""

    group: str = ""
    text: str = ""
    picture: str = ""
    recording: str = ""
    start: float = 0.0
    end: float = math.inf
    features: str = ""  # With the text, since rows that merely lack a face may all hold the same zeros.


def normalize_text(text: str | None) -> str:
    """Equal for texts that differ only in case, spacing, punctuation, links, mentions or a retweet mark."""
    folded = unicodedata.normalize("NFKC", html.unescape(text or "")).casefold()
    words = regex.sub(r"\p{P}", " ", regex.sub("['\u2019]", "", TWEET_MARKUP.sub(" ", folded))).split()
    start = next((index for index, word in enumerate(words) if word != "rt"), len(words))
    return " ".join(words[start:] or folded.split())


def links_of(example: Any) -> Links:
    text = normalize_text(" ".join(words_of(example)))
    features = b"".join(np.asarray(example[stream], float).tobytes() for stream in STREAMS if has(example, stream))
    return Links(
        group=(example.get("group") or "").casefold(),
        text=text,
        picture=media_digest(example.get("image") or ""),
        recording=media_digest(example.get("video") or example.get("audio") or ""),
        start=example.get("start") or 0.0,
        end=example.get("end") or math.inf,
        features=xxhash.xxh3_128_hexdigest(text.encode() + features) if features else "",
    )


def assign_splits(
    labels: Sequence[float],
    links: Sequence[Links] | None = None,
    *,
    fractions: Mapping[str, float],
    seed: int = 0,
    pinned: Sequence[str | None] | None = None,
) -> list[str]:
    """Name a part for each row, so that each part gets about its fraction of every class or band of scores.

    `pinned` names the part that a row must go to. Of linked rows that disagree, the first part in `fractions` wins.
    """
    if not fractions or min(fractions.values()) <= 0 or abs(sum(fractions.values()) - 1) > 1e-6:
        raise InputError(f"The fractions of a split must be positive and add up to 1, but are {dict(fractions)}.")
    if seed < 0:
        raise InputError(f"A split's seed must not be negative, but is {seed}.")
    settled: dict[str, list[list[int]]] = {name: [] for name in fractions}
    free: list[list[int]] = []
    for rows in find_blocks(links or [Links()] * len(labels)):
        pins = {pinned[row] for row in rows} if pinned else set()
        next((blocks for name, blocks in settled.items() if name in pins), free).append(rows)
    if len(free) < sum(not blocks for blocks in settled.values()):
        earlier = " and rows that the model has seen keep their split," * any(settled.values())
        raise InputError(
            f"Cannot split {len(labels)} rows into {', '.join(fractions)}: rows that share a group, text or file stay "
            f"together,{earlier} which leaves {len(free)} to share out. Add rows, use finer groups or give the split."
        )
    strata, rng = stratify(labels), np.random.default_rng(seed)
    # A few large groups seldom balance at the first try, and with so few, more tries are cheap.
    tries = 1 if len(free) == len(labels) else max(1, min(MAX_TRIES, ROWS_TO_TRY // len(labels)))
    draws = (_draw([free[i] for i in rng.permutation(len(free))], settled, strata, fractions) for _ in range(tries))
    return min(draws, key=lambda parts: _imbalance(np.array(parts), np.array(strata), fractions))


def find_blocks(links: Sequence[Links]) -> list[list[int]]:
    """Gather the rows that a split must not separate, also those that are linked through others."""
    keys = [[row.group for row in links], [row.picture for row in links], [row.features for row in links]]
    recordings = _recording_keys(links)
    blocks = _connected(*keys, recordings, [row.text for row in links])
    if len(blocks) < ENOUGH_BLOCKS or max(map(len, blocks)) > len(links) / 2:
        # A script, or a stock phrase such as "okay", chains the groups and recordings that it recurs in.
        blocks = _connected(*keys, recordings, ["" if _may_recur(row) else row.text for row in links])
    return blocks


def _may_recur(row: Links) -> bool:
    return bool(row.recording or row.features or (row.group and row.text.count(" ") < STOCK_PHRASE_WORDS))


def _recording_keys(links: Sequence[Links]) -> Sequence[Hashable]:
    """Each row's recording or, when there are too few to hold some out, its run of overlapping spans."""
    keys: list[Hashable] = [row.recording for row in links]
    if len(set(keys) - {""}) >= ENOUGH_BLOCKS:
        return keys
    recording, start, end = "", 0.0, 0.0
    for index, row in sorted(enumerate(links), key=lambda pair: (pair[1].recording, pair[1].start)):
        if row.recording != recording or row.start >= end:
            recording, start, end = row.recording, row.start, row.end
        end = max(end, row.end)
        keys[index] = recording and (recording, start)
    return keys


def _connected(*columns: Sequence[Hashable]) -> list[list[int]]:
    from scipy.cluster.hierarchy import DisjointSet

    sets = DisjointSet(range(len(columns[0])))
    for keys in columns:
        first_rows: dict[Hashable, int] = {}
        for row, key in enumerate(keys):
            if key:
                sets.merge(row, first_rows.setdefault(key, row))
    return sorted(map(sorted, sets.subsets()))


def stratify(labels: Sequence[float]) -> list[int]:
    """Number each row's class or, for scores, its quantile bin."""
    values = np.asarray(labels, dtype=float)
    distinct, classes = np.unique(values, return_inverse=True)
    if len(distinct) <= SCORE_BINS or np.array_equal(distinct, np.arange(len(distinct))):
        return classes.tolist()
    return np.searchsorted(np.quantile(values, np.arange(1, SCORE_BINS) / SCORE_BINS), values).tolist()


def _draw(
    free: list[list[int]], settled: Mapping[str, list[list[int]]], strata: list[int], fractions: Mapping[str, float]
) -> list[str]:
    """Give each free block to the part where it adds least to the chi-squared gap from the wanted counts."""

    def count(rows: Iterable[int]) -> Counter[int | None]:
        return Counter(key for row in rows for key in (strata[row], None))  # A part's size is one more stratum.

    sizes = Counter(strata)
    # Large blocks go first, while small ones can still make up for them; a rare class starts in the largest part.
    free.sort(key=lambda rows: (-len(rows).bit_length(), sizes[strata[rows[0]]], strata[rows[0]]))
    held = {name: count(row for rows in blocks for row in rows) for name, blocks in settled.items()}
    drawn: dict[str, list[list[int]]] = {name: [] for name in fractions}
    for rows in free:
        counts = count(rows)
        costs = {
            name: sum(added * (2 * held[name][key] + added) for key, added in counts.items()) / fraction
            for name, fraction in fractions.items()
        }
        best = min(costs, key=costs.__getitem__)
        drawn[best].append(rows)
        held[best].update(counts)
    for name, blocks in drawn.items():
        if not blocks and not settled[name]:
            blocks.append(drawn[max(drawn, key=lambda part: len(drawn[part]) - (not settled[part]))].pop())
    names = {row: name for name in fractions for rows in (*settled[name], *drawn[name]) for row in rows}
    return [names[row] for row in range(len(strata))]


def _imbalance(parts: np.ndarray, strata: np.ndarray, fractions: Mapping[str, float]) -> float:
    """How far the parts' cumulative label counts are from their shares, which covers their sizes and mean scores."""
    whole = np.bincount(strata).cumsum()
    return sum(
        np.square(np.bincount(strata[parts == name], minlength=len(whole)).cumsum() / fraction - whole).sum()
        for name, fraction in fractions.items()
    )
