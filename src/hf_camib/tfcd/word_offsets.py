"""An offset for each common word: how far, on a new domain, the model's answers miss in the rows that hold it."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import regex
from numpy.typing import NDArray

from hf_camib.processing.shortcut_words import WORD, fold

MIN_TEXTS = 3
MAX_WORDS = 256
PENALTY = 8.0  # The ridge's. A word keeps half of its estimate once it is in about a hundred sentences.
MIN_CURVATURE = 0.1  # Near certainty, the log loss is so flat that one step would overshoot.
_WORD_OR_MARK = regex.compile(rf"{WORD.pattern}|[^\w\s]")

Bag = tuple[str, ...]  # The keys of a text's distinct words and marks.


class _Fit(NamedTuple):
    features: NDArray  # (texts, features)
    estimator: NDArray  # (features, texts): takes what is to be predicted to the weights.


@dataclass(frozen=True)
class WordOffsets:
    keys: str  # Each word's hash, joined by spaces: one line of a config file.
    weights: tuple[float, ...]  # (words + 2, classes), flattened. The last rows are for a constant and the length.
    lengths: tuple[int, ...]  # The shortest and the longest bag that they were fitted on.

    def __call__(self, texts: Iterable[str]) -> NDArray:
        """(texts, classes), to add to the logits."""
        features = _features(list(map(_bag, texts)), self.keys.split(), *self.lengths)
        return features @ np.reshape(self.weights, (features.shape[1], -1))

    @classmethod
    def fit(cls, texts: Iterable[str], logits: NDArray, targets: NDArray) -> Self | None:
        """One step of a ridge-penalised logistic fit, or `None` unless it helps on texts that are left out.

        The text's length is held fixed. Or the words would add up to a measure of it, and length is a common shortcut.
        """
        from scipy.special import softmax

        probabilities, classes = softmax(logits, axis=1), logits.shape[1]
        copies = defaultdict(list)  # They count once, or a text's copies would vouch for it when it is left out.
        for text, error in zip(texts, np.eye(classes)[targets] - probabilities, strict=True):
            copies[_bag(text)].append(error)
        bags = [bag for bag in copies if bag]
        counts = Counter(key for bag in bags for key in bag)
        if not (keys := [key for key, count in counts.most_common(MAX_WORDS) if count >= MIN_TEXTS]):
            return None
        errors = np.array([sum(copies[bag]) / len(copies[bag]) for bag in bags])
        lengths = min(map(len, bags)), max(map(len, bags))

        words, controls = np.split(_features(bags, keys, *lengths), [len(keys)], axis=1)
        by_length = _Fit(controls, np.linalg.pinv(controls))
        explained = by_length.estimator @ words
        words = words - controls @ explained
        by_words = _Fit(words, np.linalg.solve(words.T @ words + PENALTY * np.eye(len(keys)), words.T))
        if _left_out_error(errors, by_length, by_words) >= _left_out_error(errors, by_length) - 1e-9:
            return None
        curvature = max(np.mean(probabilities * (1 - probabilities)) * classes / (classes - 1), MIN_CURVATURE / classes)
        offsets = by_words.estimator @ errors / curvature
        return cls(" ".join(keys), tuple(np.r_[offsets, -explained @ offsets].round(4).ravel().tolist()), lengths)


def _left_out_error(errors: NDArray, *fits: _Fit) -> float:
    """The leave-one-out squared error of fits whose features are orthogonal to each other's."""
    residuals = errors - sum(fit.features @ (fit.estimator @ errors) for fit in fits)
    leverages = sum(np.sum(fit.features * fit.estimator.T, axis=1, keepdims=True) for fit in fits)
    return float(np.square(residuals / np.maximum(1 - leverages, 1e-9)).sum())


def _bag(text: str) -> Bag:
    """Hashes, so that a published calibration does not spell out the words of private rows."""
    words = set(_WORD_OR_MARK.findall(fold(text)))
    return tuple(sorted(f"{zlib.crc32(word.encode(errors='replace')):08x}" for word in words))


def _features(bags: Sequence[Bag], keys: Sequence[str], shortest: int, longest: int) -> NDArray:
    """Which of the words each text holds, and then a constant and its length.

    They fade for a text that is shorter or longer than any in the fit, where the length would no longer cancel out.
    """
    columns = {key: column for column, key in enumerate(keys)}
    features = np.zeros((len(bags), len(keys) + 2))
    for row, bag in zip(features, bags, strict=True):
        if bag:
            row[[columns[key] for key in bag if key in columns]] = len(bag) ** -0.5
            row[-2:] = 1, np.log1p(len(bag))
            row *= min(len(bag) / shortest, longest / len(bag), 1) ** 2
    return features
