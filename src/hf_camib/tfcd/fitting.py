"""Ways to choose the correction's weights, each a pure function of stored outputs."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from hf_camib.tfcd.calibration import Correction, StoredOutputs
from hf_camib.tfcd.config import TFCDConfig

GRID = tuple(step / 10 for step in range(11))
NEGLIGIBLE_BETA = 0.05  # Half a step of the paper's grid: not worth a second pass over every input.
LOG_TEMPERATURE_SD = 0.5  # Without a prior, rows that are all right drive the temperature to zero.
RARE = 0.5  # A class is rare when it has less than this share of the largest class's rows.


def fit_corrections(stored: StoredOutputs, config: TFCDConfig) -> dict[str, Correction]:
    """No correction, a tuned threshold, the paper's grid and the shrunk fit, and fixed weights if any are given."""
    blank, scale = stored.blank_outputs, stored.labels.range
    midpoint = None if scale is None else float(sum(scale) / 2)
    label_bias = np.full(stored.outputs.shape[1], midpoint or 0.0) if blank is None else blank.mean(axis=0)
    none = Correction(label_bias=tuple(label_bias.tolist()), midpoint=midpoint)
    corrections = {
        "none": none,
        "threshold": replace(none, shift=tuple(_tuned_shift(stored).tolist())),
        "grid": _grid(stored, none, config),
        "shrunk": none if absent_classes(stored) else _shrunk(stored, none, config),
    }
    if config.method == "fixed":
        corrections["fixed"] = replace(none, alpha=float(config.alpha or 0), beta=float(config.beta or 0))
    return corrections


def absent_classes(stored: StoredOutputs) -> list[str]:
    """Classes with no row. The rows cannot show what a correction would cost them."""
    return [name for index, name in enumerate(stored.labels.names) if index not in stored.targets]


def _grid(stored: StoredOutputs, none: Correction, config: TFCDConfig) -> Correction:
    """Section 5.1: the best accuracy, or MAE, on the grid. A tie goes to the smallest correction."""

    def error(correction: Correction) -> float:
        outputs = correction.debias(stored.outputs, stored.word_outputs)
        if stored.labels.is_regression:
            return np.abs(outputs[:, 0] - stored.targets).mean()
        return np.mean(outputs.argmax(axis=1) != stored.targets)

    pairs = sorted(product(GRID if config.label_bias else [0.0], GRID if config.word_bias else [0.0]), key=sum)
    return min((replace(none, alpha=alpha, beta=beta) for alpha, beta in pairs), key=error)


def _tuned_shift(stored: StoredOutputs) -> NDArray:
    """The constant with the best MAE, or the best accuracy when each class's threshold is tuned in turn."""
    if stored.labels.is_regression:
        return np.median(stored.targets[:, None] - stored.outputs, axis=0)
    shift = np.zeros(stored.outputs.shape[1])
    for tuned in range(1, len(shift)):
        rivals = stored.outputs + shift
        rivals[:, tuned] = -np.inf
        # A row turns to the tuned class once the shift passes its gap, and so gains or loses a right answer.
        gaps, gap_of_row = np.unique(rivals.max(axis=1) - stored.outputs[:, tuned], return_inverse=True)
        gains = (stored.targets == tuned).astype(float) - (stored.targets == rivals.argmax(axis=1))
        totals = np.r_[0, np.bincount(gap_of_row, weights=gains).cumsum()]
        shifts = np.r_[gaps[0] - 1, (gaps[:-1] + gaps[1:]) / 2, gaps[-1] + 1]
        shifts[np.searchsorted(gaps, 0)] = 0
        shift[tuned] = min(shifts[totals == totals.max()], key=abs)
    return shift


def _shrunk(stored: StoredOutputs, none: Correction, config: TFCDConfig) -> Correction:
    """The most probable weights under a Gaussian prior centred on no correction."""
    is_regression = stored.labels.is_regression
    loss = _squared_loss(stored) if is_regression else _class_loss(stored)

    def corrected(weights: NDArray) -> Correction:
        alpha, beta, log_temperature = weights.tolist()
        return replace(none, alpha=alpha, beta=beta, temperature=float(np.exp(log_temperature)))

    def objective(weights: NDArray) -> float:
        prior = np.square(weights / [config.prior_sd, config.prior_sd, LOG_TEMPERATURE_SD]).sum() / 2
        return loss(corrected(weights).debias(stored.outputs, stored.word_outputs)) + prior

    def fit(word_bias: bool) -> Correction:
        alpha = (-2, 2) if config.label_bias else (0, 0)
        beta = (0, 1) if word_bias else (0, 0)
        log_temperature = (0, 0) if is_regression else (-5, 5)
        return corrected(_minimum(objective, [alpha, beta, log_temperature]))

    best = fit(config.word_bias)
    return fit(word_bias=False) if 0 < best.beta < NEGLIGIBLE_BETA else best


def _squared_loss(stored: StoredOutputs) -> Callable[[NDArray], float]:
    """In units of the model's own error, so that the prior weighs the same on any label scale."""
    variance = max(np.square(stored.outputs[:, 0] - stored.targets).mean(), 1e-12)
    return lambda outputs: np.square(outputs[:, 0] - stored.targets).sum() / (2 * variance)


def _class_loss(stored: StoredOutputs) -> Callable[[NDArray], float]:
    """Log loss that leaves the model its own stance on rare classes.

    Training with class weights takes a class's rarity out of the logits, on purpose, and plain log loss would put it
    back at the cost of that class's recall. So we estimate how much is missing and add that to the logits inside
    the loss only. The estimate may pass 1, or chance in a few rows would always count against the rare class.
    """
    rows = np.arange(len(stored.targets))
    counts = np.bincount(stored.targets)
    shares = counts / counts.max()
    rarity = np.where(shares < RARE, np.log(shares), 0)

    def log_loss(logits: NDArray) -> float:
        return np.sum(np.logaddexp.reduce(logits, axis=1) - logits[rows, stored.targets])

    def uncorrected(weights: NDArray) -> float:
        missing, log_temperature = weights
        prior = (log_temperature / LOG_TEMPERATURE_SD) ** 2 / 2
        return log_loss(stored.outputs / np.exp(log_temperature) + missing * rarity) + prior

    missing = _minimum(uncorrected, [(0, 3), (-5, 5)])[0] if rarity.any() else 0
    return lambda logits: log_loss(logits + missing * rarity)


def _minimum(objective: Callable[[NDArray], float], bounds: list[tuple[int, int]]) -> NDArray:
    from scipy.optimize import minimize

    return minimize(objective, np.zeros(len(bounds)), bounds=bounds, method="L-BFGS-B").x.astype(np.float64)
