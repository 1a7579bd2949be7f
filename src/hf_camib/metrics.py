"""The metrics of the CaMIB paper's Appendix E, and the usual ones for classes, all as fractions.

A metric that the rows leave undefined, such as the correlation of a constant, is left out of the result.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_camib.example import SENTIMENT_SCORES, Labels
from hf_camib.runtime.errors import InputError

CONFIDENCE_BINS = 15


def score(outputs: ArrayLike, targets: ArrayLike, labels: Labels) -> dict[str, float]:
    """Every metric that applies to `outputs`: (rows, classes) logits, or (rows, 1) scores."""
    if labels.range is not None:
        return regression_metrics(decide(outputs, labels), targets, labels.range)
    return classification_metrics(probabilities(outputs), targets)


def decide(outputs: ArrayLike, labels: Labels) -> NDArray:
    """The answer for each row: a class index or a score."""
    outputs = np.asarray(outputs, dtype=np.float64)
    return outputs[:, 0] if labels.is_regression else outputs.argmax(axis=1)


def probabilities(outputs: ArrayLike) -> NDArray:
    """The softmax of (rows, classes) logits."""
    logits = np.asarray(outputs, dtype=np.float64)
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def baseline_outputs(train_targets: ArrayLike, rows: int, labels: Labels) -> NDArray:
    """The outputs of a model that ignores its input: the training mean, or the log of each class's share."""
    if labels.is_regression:
        return np.full((rows, 1), np.asarray(train_targets, dtype=np.float64).mean())
    counts = np.bincount(np.asarray(train_targets, dtype=np.int64), minlength=len(labels.names))
    shares = np.maximum(counts / counts.sum(), np.finfo(np.float64).tiny)
    return np.tile(np.log(shares), (rows, 1))


def regression_metrics(
    predictions: ArrayLike, targets: ArrayLike, label_range: tuple[float, float] | None = SENTIMENT_SCORES.range
) -> dict[str, float]:
    """Eq. 49 to 53. Acc2 and F1 need a scale centred on zero, and Acc7 the scale from -3 to 3.

    `has0` metrics split the rows into negative and non-negative; `non0` ones leave out rows labelled zero.
    """
    predicted, true = _checked(np.ravel(predictions), targets)
    metrics: dict[str, float] = {}
    if label_range is None or label_range[0] != -label_range[1]:
        return _closeness(predicted, true)
    if tuple(label_range) == SENTIMENT_SCORES.range:
        # Published results clip and round, although Appendix E speaks of seven equal intervals.
        metrics["acc7"] = float(np.mean(predicted.clip(-3, 3).round() == true.clip(-3, 3).round()))
    metrics |= _polarity(predicted >= 0, true >= 0, "_has0") | _closeness(predicted, true)
    if (polar := true != 0).any():
        predicted, true = predicted[polar], true[polar]
        metrics |= _polarity(predicted > 0, true > 0, "_non0") | _closeness(predicted, true, "_non0")
    return metrics


def classification_metrics(probabilities: ArrayLike, targets: ArrayLike) -> dict[str, float]:
    """Metrics of (rows, classes) probabilities. Of two classes, precision, recall and `f1` are the second's."""
    shares, true = _checked(probabilities, targets)
    classes = shares.shape[1]
    if not np.isin(true, np.arange(classes)).all():
        raise InputError(f"Labels must be class indices from 0 to {classes - 1}.")
    predicted = shares.argmax(axis=1)
    correct = predicted == true
    hits, called, support = _counts(predicted, true, classes)
    metrics = {"accuracy": float(correct.mean())}
    if classes == 2:
        totals = {"precision": called[1], "recall": support[1], "f1": (called[1] + support[1]) / 2}
        metrics |= {name: float(hits[1] / total) for name, total in totals.items() if total}
    macro, weighted = _mean_f1(hits, called, support)
    return metrics | {"f1_macro": macro, "f1_weighted": weighted, "ece": _ece(shares.max(axis=1), correct)}


def _checked(outputs: ArrayLike, targets: ArrayLike) -> tuple[NDArray, NDArray]:
    outputs, targets = np.asarray(outputs, dtype=np.float64), np.asarray(targets, dtype=np.float64).ravel()
    if len(outputs) != len(targets) or not len(targets):
        raise InputError(f"Scoring needs rows with one label each, but got {len(outputs)} and {len(targets)} labels.")
    if not np.isfinite(targets).all():
        raise InputError("Some labels are missing or not finite. Score only the labelled rows.")
    if not np.isfinite(outputs).all():
        raise InputError("Some of the model's outputs are not finite. If training diverged, lower the learning rate.")
    return outputs, targets


def _polarity(predicted: NDArray, true: NDArray, suffix: str) -> dict[str, float]:
    _, weighted = _mean_f1(*_counts(predicted, true, 2))
    return {f"acc2{suffix}": float(np.mean(predicted == true)), f"f1{suffix}": weighted}


def _closeness(predicted: NDArray, true: NDArray, suffix: str = "") -> dict[str, float]:
    metrics = {f"mae{suffix}": float(np.abs(predicted - true).mean())}
    if predicted.std() > 1e-12 and true.std() > 1e-12:
        metrics[f"corr{suffix}"] = float(np.corrcoef(predicted, true)[0, 1])
    return metrics


def _counts(predicted: NDArray, true: NDArray, classes: int) -> tuple[NDArray, NDArray, NDArray]:
    """For each class: its right predictions, all its predictions, and its rows."""
    predicted, true = predicted.astype(np.int64), true.astype(np.int64)
    hits, called, support = (np.bincount(one, minlength=classes) for one in (true[predicted == true], predicted, true))
    return hits, called, support


def _mean_f1(hits: NDArray, called: NDArray, support: NDArray) -> tuple[float, float]:
    """Macro and weighted F1, over the classes that occur as a label or a prediction."""
    seen = called + support > 0
    f1 = 2 * hits[seen] / (called + support)[seen]
    return float(f1.mean()), float(np.average(f1, weights=support[seen]))


def _ece(confidence: NDArray, correct: NDArray) -> float:
    """Expected calibration error: the mean gap between confidence and accuracy, over bins of equal width."""
    bins = np.ceil(confidence * CONFIDENCE_BINS).astype(np.int64)
    return float(np.abs(np.bincount(bins, weights=confidence - correct)).sum() / len(correct))
