"""An offset for each common word: how far, on a new domain, the model's answers miss in the rows that hold it."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from hf_camib.processing.shortcut_words import WORD, fold

MIN_ROWS = 3
MAX_WORDS = 256
PENALTY = 8.0  # The ridge's. A word keeps half of its estimate once it is in about a hundred sentences.
MIN_CURVATURE = 0.1  # Near certainty, the log loss is so flat that one step would overshoot.
_WORD_OR_MARK = regex.compile(rf"{WORD.pattern}|[^\w\s]")


class _Fit(NamedTuple):
    features: NDArray  # (rows, features)
    estimator: NDArray  # (features, rows): takes what is to be predicted to the weights.


def fit_word_offsets(texts: Iterable[str], logits: NDArray, targets: NDArray) -> tuple[str, tuple[float, ...]]:
    """The words' keys, and the weights that `word_offsets` takes: one step of a ridge-penalised logistic fit.

    The text's length is held fixed. Or the words would add up to a measure of it, and length is a common shortcut.
    There are no offsets unless they help on rows that are left out.
    """
    from scipy.special import softmax

    bags = list(map(_keys, texts))
    counts = Counter(key for bag in bags for key in bag)
    keys = [key for key, count in counts.most_common(MAX_WORDS) if count >= MIN_ROWS]
    probabilities, classes = softmax(logits, axis=1), logits.shape[1]
    errors = np.eye(classes)[targets] - probabilities

    words, controls = np.split(_features(bags, keys), [len(keys)], axis=1)
    by_length = _Fit(controls, np.linalg.pinv(controls))
    explained = by_length.estimator @ words
    words = words - controls @ explained
    by_words = _Fit(words, np.linalg.solve(words.T @ words + PENALTY * np.eye(len(keys)), words.T))
    if _left_out_error(errors, by_length, by_words) >= _left_out_error(errors, by_length) - 1e-9:
        return "", ()
    curvature = max(np.mean(probabilities * (1 - probabilities)) * classes / (classes - 1), MIN_CURVATURE / classes)
    offsets = by_words.estimator @ errors / curvature
    return " ".join(keys), tuple(np.r_[offsets, -explained @ offsets].round(4).ravel().tolist())


def _left_out_error(errors: NDArray, *fits: _Fit) -> float:
    """The leave-one-out squared error of fits whose features are orthogonal to each other's."""
    residuals = errors - sum(fit.features @ (fit.estimator @ errors) for fit in fits)
    leverages = sum(np.sum(fit.features * fit.estimator.T, axis=1, keepdims=True) for fit in fits)
    return float(np.square(residuals / np.maximum(1 - leverages, 1e-9)).sum())


def word_offsets(texts: Iterable[str], keys: str, weights: Sequence[float]) -> NDArray:
    """(rows, classes), to add to the logits."""
    features = _features(list(map(_keys, texts)), keys.split())
    return features @ np.reshape(weights, (features.shape[1], -1))


def _keys(text: str) -> list[str]:
    """Hashes, so that a published calibration does not list the words of private rows."""
    return [
        f"{zlib.crc32(word.encode(errors='replace')):08x}" for word in dict.fromkeys(_WORD_OR_MARK.findall(fold(text)))
    ]


def _features(bags: list[list[str]], keys: list[str]) -> NDArray:
    """Which of the words each text holds, and then a constant and its length. All are zero for no text."""
    columns = {key: column for column, key in enumerate(keys)}
    features = np.zeros((len(bags), len(keys) + 2))
    for row, bag in zip(features, bags, strict=True):
        if bag:
            row[[columns[key] for key in bag if key in columns]] = len(bag) ** -0.5
            row[-2:] = 1, np.log1p(len(bag))
    return features
