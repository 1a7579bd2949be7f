"""Training against a nuisance. A group is a pair of class and domain; scores count as two classes, high and low."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_camib.example import Labels
from hf_camib.metrics import decide


def group_indices(targets: ArrayLike, domains: Sequence[str], labels: Labels) -> NDArray:
    targets = np.asarray(targets)
    classes = targets > np.median(targets) if labels.is_regression else targets
    pairs = np.stack([classes, np.unique(domains, return_inverse=True)[1]], axis=1)
    return np.unique(pairs, axis=0, return_inverse=True)[1]


def balancing_weights(indices: ArrayLike, count: int = 0) -> NDArray:
    """A weight for each class or group, so that all get the same total and the mean over examples stays 1."""
    sizes = np.bincount(np.asarray(indices), minlength=count)
    return sizes.sum() / (np.count_nonzero(sizes) * sizes.clip(min=1))


def group_metrics(outputs: ArrayLike, targets: ArrayLike, domains: Sequence[str], labels: Labels) -> dict[str, float]:
    groups, answers = group_indices(targets, domains, labels), decide(outputs, labels)
    values = np.abs(answers - np.asarray(targets)) if labels.is_regression else answers == np.asarray(targets)
    means = np.bincount(groups, weights=values) / np.bincount(groups)
    name, worst = ("mae", means.max()) if labels.is_regression else ("accuracy", means.min())
    return {f"worst_group_{name}": float(worst), f"mean_group_{name}": float(means.mean())}
