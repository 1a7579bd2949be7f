from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_camib.runtime.batching import in_length_order, windows
from hf_camib.runtime.errors import InputError


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 40)), st.integers(1, 6), st.integers(1, 90))
def test_batches_keep_their_limits_and_results_keep_their_order(lengths, max_rows, max_tokens):
    batches = []

    def run(batch):
        batches.append([lengths[row] for row in batch])
        return [-row for row in batch]

    rows = range(len(lengths))
    assert in_length_order(rows, lengths, run, max_rows=max_rows, max_tokens=max_tokens) == [-row for row in rows]
    assert [length for batch in batches for length in batch] == sorted(lengths, reverse=True)
    for batch in batches:
        assert len(batch) == 1 or (1 < len(batch) <= max_rows and len(batch) * max(batch) <= max_tokens)


def test_batches_are_as_full_as_the_limits_allow():
    sizes = in_length_order("abcdef", [2, 10, 2, 2, 10, 2], lambda b: [len(b)] * len(b), max_rows=3, max_tokens=20)
    assert sizes == [3, 2, 3, 3, 2, 1]


def test_a_run_that_loses_a_row_is_an_error():
    with pytest.raises(ValueError, match="shorter"):
        in_length_order("ab", [1, 1], lambda batch: batch[1:], max_rows=2, max_tokens=9)


def test_a_size_of_zero_is_refused():
    with pytest.raises(InputError, match="at least 1"):
        in_length_order("ab", [1, 1], list, max_rows=0, max_tokens=9)
    with pytest.raises(InputError, match="at least 1"):
        next(windows("ab", 0))


def test_windows_are_lazy_and_keep_the_remainder():
    assert list(windows(range(5), 2)) == [[0, 1], [2, 3], [4]]
    assert list(windows([], 2)) == []
    endless = count()
    assert next(windows(endless, 3)) == [0, 1, 2]
    assert next(endless) == 3


def test_a_window_of_large_examples_is_bounded_by_their_size():
    long, short = {"text": "word " * 20_000}, {"text": "word", "context": ["a b"], "visual": np.zeros((9, 35))}
    sizes = [len(window) for window in windows([long] * 1024)]
    assert sum(sizes) == 1024 and max(sizes) * 100_000 < 4_000_000
    assert [len(window) for window in windows([short] * 1024)] == [1024]
