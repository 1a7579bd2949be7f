"""Training against a nuisance. A group is a pair of class and domain; scores count as two classes, high and low."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_camib.example import Labels
from hf_camib.metrics import decide


def group_indices(targets: ArrayLike, domains: Sequence[str], labels: Labels) -> NDArray:
    classes = targets = np.asarray(targets)
    if labels.is_regression:
        classes = (targets > np.median(targets)) | (targets == targets.max())  # The median may be the top rating.
    pairs = np.stack([classes, np.unique(domains, return_inverse=True)[1]], axis=1)
    return np.unique(pairs, axis=0, return_inverse=True)[1]


def balancing_weights(indices: ArrayLike, count: int = 0) -> NDArray:
    """A weight for each class or group, so that all get the same total and the mean over examples stays 1."""
    sizes = np.bincount(np.asarray(indices), minlength=count)
    return sizes.sum() / (np.count_nonzero(sizes) * sizes.clip(min=1))


def balancing_inputs(targets: ArrayLike, domains: Sequence[str], labels: Labels) -> list[dict[str, Any]]:
    """What each training row gives the loss, so that leaning on its domain gains the model nothing.

    Classes get logit adjustment: the log of each class's share of the domain's other rows, with one row added to each.
    Weights aim at the same model, but do nothing once it has memorised the rare groups. Scores have only weights.
    """
    if labels.is_regression:
        groups = group_indices(targets, domains, labels)
        return [{"weight": weight} for weight in balancing_weights(groups)[groups].tolist()]
    classes, indices = np.eye(len(labels.names))[np.asarray(targets)], np.unique(domains, return_inverse=True)[1]
    counts = np.ones((indices.max() + 1, len(labels.names)))
    np.add.at(counts, indices, classes)
    others = counts[indices] - classes
    return [{"log_prior": row} for row in np.log(others / others.sum(axis=1, keepdims=True)).tolist()]


def group_metrics(outputs: ArrayLike, targets: ArrayLike, domains: Sequence[str], labels: Labels) -> dict[str, float]:
    groups, answers = group_indices(targets, domains, labels), decide(outputs, labels)
    values = np.abs(answers - np.asarray(targets)) if labels.is_regression else answers == np.asarray(targets)
    means = np.bincount(groups, weights=values) / np.bincount(groups)
    name, worst = ("mae", means.max()) if labels.is_regression else ("accuracy", means.min())
    return {f"worst_group_{name}": float(worst), f"mean_group_{name}": float(means.mean())}
