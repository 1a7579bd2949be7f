"""Frames on their own clock to one row a word."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def average_over_words(frames: ArrayLike, frame_times: ArrayLike, word_times: ArrayLike) -> NDArray[np.float32]:
    """Average the frames that overlap each word, weighted by the overlap, leaving out non-finite values.

    `frames` is (frames, width); `frame_times` and `word_times` hold a start and an end a row. Returns (words, width).
    A word of no duration takes the frame that it falls in. A value with nothing to average is NaN.
    """
    frame_spans = np.asarray(frame_times, dtype=np.float64).reshape(-1, 2)
    order = np.argsort(frame_spans[:, 0], kind="stable")
    values, (starts, ends) = np.asarray(frames, dtype=np.float32), frame_spans[order].T
    latest_end = np.maximum.accumulate(ends)
    word_spans = np.asarray(word_times, dtype=np.float64).reshape(-1, 2)
    means = np.full((len(word_spans), values.shape[1]), np.nan, dtype=np.float32)
    for mean, (start, end) in zip(means, word_spans, strict=True):
        end = max(end, start + 1e-6)
        near = slice(np.searchsorted(latest_end, start, side="right"), np.searchsorted(starts, end))
        overlap = (np.minimum(ends[near], end) - np.maximum(starts[near], start)).clip(min=0)
        rows = values[order[near]]
        finite = np.isfinite(rows)
        weight = overlap @ finite
        np.divide(overlap @ np.where(finite, rows, 0), weight, out=mean, where=weight > 0, casting="unsafe")
    return means
