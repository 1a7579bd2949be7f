from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_camib.data.splitting import Links, assign_splits, links_of, normalize_text
from hf_camib.runtime.errors import InputError

FRACTIONS = {"train": 0.8, "validation": 0.1, "test": 0.1}


def test_each_class_is_shared_out_by_the_fractions():
    labels = [0] * 900 + [1] * 80 + [2] * 20
    counts = Counter(zip(assign_splits(labels, fractions=FRACTIONS), labels, strict=True))
    for part, fraction in FRACTIONS.items():
        for label, size in enumerate((900, 80, 20)):
            assert counts[part, label] == pytest.approx(fraction * size, abs=1)


def test_scores_are_stratified_more_tightly_than_chance():
    scores = np.random.default_rng(0).normal(size=1000)
    for seed in range(5):
        parts = np.array(assign_splits(scores, fractions=FRACTIONS, seed=seed))
        assert abs(scores[parts == "test"].mean() - scores.mean()) < 0.06  # Chance has a spread of 0.1.


def test_the_seed_alone_decides():
    labels, links = [row % 2 for row in range(200)], [Links(str(row // 3)) for row in range(200)]
    first, again, other = (assign_splits(labels, links, fractions=FRACTIONS, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.none() | st.sampled_from("abcdef"), st.integers(0, 40)), max_size=40))
def test_groups_and_duplicates_stay_whole_and_no_part_is_empty(rows):
    rows = [*rows, (0, None, 100), (1, None, 101), (0, None, 102)]
    labels, groups, numbers = zip(*rows, strict=True)
    texts = [f"A  long text, {number}" if row % 2 else f"a long text {number} " for row, number in enumerate(numbers)]
    links = [links_of({"group": group, "text": text}) for group, text in zip(groups, texts, strict=True)]
    parts = assign_splits(labels, links, fractions=FRACTIONS)
    assert set(parts) == set(FRACTIONS)
    for keys in (groups, numbers):
        for key in set(keys) - {None}:
            assert len({part for part, other in zip(parts, keys, strict=True) if other == key}) == 1


def test_empty_texts_are_not_duplicates():
    assert Counter(assign_splits([0, 1] * 10, [links_of({"text": ""})] * 20, fractions=FRACTIONS))["test"] == 2


def test_too_few_groups_are_refused():
    with pytest.raises(InputError, match="leaves 2 to share out"):
        assign_splits([0, 1] * 10, [Links("a"), Links("b")] * 10, fractions=FRACTIONS)


def test_fractions_must_add_up():
    with pytest.raises(InputError, match="add up to 1"):
        assign_splits([0, 1] * 10, fractions={"train": 0.8, "test": 0.1})


def drawn(examples, **settings):
    labels = [row % 2 for row in range(len(examples))]
    return assign_splits(labels, list(map(links_of, examples)), fractions=FRACTIONS, **settings)


@pytest.mark.parametrize(
    "copy",
    ["Its FINE & dry!", "RT @ann: it’s fine &amp; dry… https://t.co/x1", "RT it's fine, dry", "@bob its #fine dry"],
)
def test_near_duplicates_have_one_key(copy):
    assert normalize_text(copy) == "its fine dry"


def test_texts_that_differ_in_words_or_emoji_have_their_own_keys():
    texts = ["fine", "fine 🙄", "not fine", "art fine", "?!", "...", "@ann", "a@b.org", "a@c.org", "कि", "का"]
    assert len(set(map(normalize_text, texts))) == len(texts)


def test_recordings_stay_whole_when_there_are_enough():
    parts = drawn([{"audio": f"{row // 6}.wav", "start": row % 6, "end": row % 6 + 1} for row in range(120)])
    assert Counter(parts) == {"train": 96, "validation": 12, "test": 12}
    assert all(len(set(parts[row : row + 6])) == 1 for row in range(0, 120, 6))


def test_of_few_recordings_overlapping_spans_stay_together():
    # In each ten seconds, the second span lies within the first, and the third overlaps the first alone.
    spans = [(start + low, start + high) for start in range(0, 300, 10) for low, high in ((0, 6), (1, 2), (5, 10))]
    parts = drawn([{"video": "talk.mp4", "start": start, "end": end} for start, end in spans])
    assert Counter(parts) == {"train": 72, "validation": 9, "test": 9}
    assert all(len(set(parts[row : row + 3])) == 1 for row in range(0, 90, 3))


@pytest.mark.parametrize("text", [None, "Kids are talking by the door"])
def test_copies_of_a_row_of_features_stay_together(text):
    parts = drawn([{"text": text, "acoustic": [[row // 4, 1.0]]} for row in range(80)])
    assert Counter(parts) == {"train": 64, "validation": 8, "test": 8}
    assert all(len(set(parts[row : row + 4])) == 1 for row in range(0, 80, 4))


@pytest.mark.parametrize(("text", "frames"), [("Okay.", 0), ("Kids are talking by the door", 1)])
def test_a_stock_phrase_or_a_script_does_not_chain_the_speakers(text, frames):
    parts = drawn([{"group": str(row // 4), "text": text, "visual": [[row]] * frames} for row in range(80)])
    assert Counter(parts) == {"train": 64, "validation": 8, "test": 8}
    assert all(len(set(parts[row : row + 4])) == 1 for row in range(0, 80, 4))


def test_pinned_rows_keep_their_part_and_take_their_copies_along():
    examples = [{"text": f"text {row}"} for row in range(100)] + [{"text": "RT text 3"}, {"text": "Text 4!"}]
    parts = drawn(examples, pinned=["train"] * 60 + ["test"] * 5 + [None] * 36 + ["test"])
    assert parts[:65] + parts[100:] == ["train"] * 60 + ["test"] * 5 + ["train"] * 2
    assert [parts.count("validation"), parts.count("test")] == pytest.approx([10.2, 10.2], abs=1)
    with pytest.raises(InputError, match="has seen keep their split"):
        drawn(examples, pinned=["train"] * 102)
