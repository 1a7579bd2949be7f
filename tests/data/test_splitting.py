from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_camib.data.splitting import assign_splits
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
    labels, groups = [row % 2 for row in range(200)], [str(row // 3) for row in range(200)]
    first, again, other = (assign_splits(labels, fractions=FRACTIONS, groups=groups, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.none() | st.sampled_from("abcdef"), st.integers(0, 40)), max_size=40))
def test_groups_and_duplicates_stay_whole_and_no_part_is_empty(rows):
    rows = [*rows, (0, None, 100), (1, None, 101), (0, None, 102)]
    labels, groups, numbers = zip(*rows, strict=True)
    texts = [f"Text  {number}" if row % 2 else f"text {number} " for row, number in enumerate(numbers)]
    parts = assign_splits(labels, fractions=FRACTIONS, groups=groups, texts=texts)
    assert set(parts) == set(FRACTIONS)
    for keys in (groups, numbers):
        for key in set(keys) - {None}:
            assert len({part for part, other in zip(parts, keys, strict=True) if other == key}) == 1


def test_empty_texts_are_not_duplicates():
    assert Counter(assign_splits([0, 1] * 10, fractions=FRACTIONS, texts=[""] * 20))["test"] == 2


def test_too_few_groups_are_refused():
    with pytest.raises(InputError, match="leaves 2 to share out"):
        assign_splits([0, 1] * 10, fractions=FRACTIONS, groups=["a", "b"] * 10)


def test_fractions_must_add_up():
    with pytest.raises(InputError, match="add up to 1"):
        assign_splits([0, 1] * 10, fractions={"train": 0.8, "test": 0.1})
