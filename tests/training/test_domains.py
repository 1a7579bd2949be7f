"""What training is told about each row's domain."""

import numpy as np
import pytest

from hf_camib.example import Labels
from hf_camib.training.domains import balancing_inputs


def test_a_rows_prior_counts_its_domains_other_rows_and_never_its_own_label():
    rows = balancing_inputs([0, 0, 0, 1, 2], ["a", "a", "a", "a", "alone"], Labels(names=("x", "y", "z")))
    expected = np.array([[3 / 6, 2 / 6, 1 / 6]] * 3 + [[4 / 6, 1 / 6, 1 / 6], [1 / 3] * 3])
    assert np.exp([row["log_prior"] for row in rows]) == pytest.approx(expected)


def test_high_and_low_scores_in_each_domain_get_the_same_total_weight():
    rows = balancing_inputs([1, 1, 2, 4, 2, 5, 5, 4], list("aaaabbbb"), Labels(range=(1, 5)))
    assert [row["weight"] for row in rows] == pytest.approx([2 / 3] * 3 + [2, 2] + [2 / 3] * 3)


def test_scores_are_still_two_classes_when_most_are_the_highest():
    rows = balancing_inputs([5, 5, 5, 1], list("aaaa"), Labels(range=(1, 5)))
    assert [row["weight"] for row in rows] == pytest.approx([2 / 3] * 3 + [2])
