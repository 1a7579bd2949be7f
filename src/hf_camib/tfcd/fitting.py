"""Ways to choose the correction's weights, each a pure function of stored outputs."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from hf_camib.tfcd.calibration import Correction, StoredOutputs
from hf_camib.tfcd.config import TFCDConfig
from hf_camib.tfcd.word_offsets import WordOffsets

GRID = tuple(step / 10 for step in range(11))
NEGLIGIBLE_BETA = 0.05  # Half a step of the paper's grid: not worth a second pass over every input.
LOG_TEMPERATURE_SD = 0.5  # Without a prior, rows that are all right drive the temperature to zero.
NEW_DOMAIN_SD = 2.0  # Nearly flat, for offsets and for a log temperature above zero: a model is overconfident there.
NEW_DOMAIN_P = 0.3  # Lenient, since the lean itself must then pass LEAN_P.
LEAN_P = 0.05
MATCHING_SWEEPS = 20
NOISE = 1e-4  # Outputs for one input differ by less than this from batch to batch.
RARE = 0.5  # A class is rare when it has less than this share of the largest class's rows.


def fit_corrections(stored: StoredOutputs, config: TFCDConfig) -> dict[str, Correction]:
    """No correction, a tuned threshold, the paper's grid and the shrunk fit, and fixed weights if any are given."""
    blank, scale = stored.blank_outputs, stored.labels.range
    midpoint = None if scale is None else float(sum(scale) / 2)
    label_bias = np.full(stored.outputs.shape[1], midpoint or 0.0) if blank is None else blank.mean(axis=0)
    none = Correction(label_bias=tuple(label_bias.tolist()), midpoint=midpoint)
    fixed = replace(none, alpha=float(config.alpha or 0), beta=float(config.beta or 0))
    if stored.word_outputs is not None and np.ptp(stored.word_outputs, axis=0).max() < NOISE:
        # A model that reads no text gives one answer to every counterfactual, and that is its label bias again.
        config = replace(config, word_bias=False, beta=None)
    return {
        "none": none,
        "threshold": replace(none, shift=tuple(_tuned_shift(stored).tolist())),
        "grid": _grid(stored, none, config),
        "shrunk": none if absent_classes(stored) else _shrunk(stored, none, config),
        **({"fixed": fixed} if config.method == "fixed" else {}),
    }


def fit_text_only(stored: StoredOutputs, config: TFCDConfig) -> Correction | None:
    """A correction for the same rows' text alone, on which a multimodal model has another lean and confidence."""
    text = stored.text_outputs
    if text is None or np.allclose(text, stored.outputs, atol=NOISE) or np.ptp(text, axis=0).max() < NOISE:
        return None  # The model reads only text, or none.
    return fit_corrections(replace(stored, outputs=text), config)[config.method]


def absent_classes(stored: StoredOutputs) -> list[str]:
    """Classes with no row. The rows cannot show what a correction would cost them."""
    return [name for index, name in enumerate(stored.labels.names) if index not in stored.targets]


def _grid(stored: StoredOutputs, none: Correction, config: TFCDConfig) -> Correction:
    """Section 5.1: the best accuracy, or MAE, on the grid. A tie goes to the smallest correction."""

    def error(correction: Correction) -> float:
        outputs = stored.debiased(correction)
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
    """The most probable weights under a prior of no correction, and on a new domain offsets for the lean they leave."""
    offsets = config.offsets and config.label_bias
    if stored.labels.is_regression:
        fitted, _ = _fit(stored, none, config, _squared_loss(stored))
        errors = stored.targets - stored.debiased(fitted)[:, 0]
        kept = _shrinkage(len(errors) * errors.mean() ** 2 / max(errors.var(), 1e-12), 1)
        return replace(fitted, shift=(float(kept * errors.mean()),)) if kept and offsets else fitted
    rarity = _rarity(stored.targets)
    # The stance may pass 1 here, or chance in a few rows would always count against the rare class.
    stance = _stance(stored, rarity)
    fitted, cost = _fit(stored, none, config, _log_loss(stored.targets, stance * rarity))
    if not offsets:
        return fitted
    if stance > 1:
        _, cost = _fit(stored, none, config, _log_loss(stored.targets, rarity))
    # The domain is new if free offsets and a free temperature explain the rows better than any intended stance does.
    free, free_cost = _fit(stored, none, config, _log_loss(stored.targets), offsets=True)
    if 2 * (cost - free_cost) < _critical_value(NEW_DOMAIN_P, len(rarity)):
        return fitted
    if (shift := _matching_shift(stored, free)) is not None:
        shift += fitted.alpha * np.array(none.label_bias)  # The offsets are what alpha leaves.
        fitted = replace(free, alpha=fitted.alpha, shift=tuple((shift - shift.mean()).tolist()))
    if stored.texts is None or not config.word_bias:
        return fitted
    return replace(fitted, word_offsets=WordOffsets.fit(stored.texts, stored.debiased(fitted), stored.targets))


def _fit(
    stored: StoredOutputs, none: Correction, config: TFCDConfig, loss: Callable[[NDArray], float], offsets: bool = False
) -> tuple[Correction, float]:
    """The correction with the least loss under Gaussian priors, and that cost. Free offsets take alpha's place."""
    shifts = stored.outputs.shape[1] * offsets

    def corrected(weights: NDArray) -> Correction:
        (alpha, beta), temperature = weights[:2].tolist(), float(np.exp(weights[2]))
        shift = tuple((weights[3:] * temperature).tolist())
        return replace(none, alpha=alpha, beta=beta, temperature=temperature, shift=shift)

    def objective(weights: NDArray) -> float:
        temperature_sd = NEW_DOMAIN_SD if offsets and weights[2] > 0 else LOG_TEMPERATURE_SD
        prior = np.square(weights / [config.prior_sd, config.prior_sd, temperature_sd, *[NEW_DOMAIN_SD] * shifts])
        return loss(stored.debiased(corrected(weights))) + prior.sum() / 2

    alpha = (-2, 2) if config.label_bias and not offsets else (0, 0)
    beta = (0, 1) if config.word_bias else (0, 0)
    log_temperature = (0, 0) if stored.labels.is_regression else (-5, 5)
    best = _minimum(objective, [alpha, beta, log_temperature, *[(-20, 20)] * shifts])
    if 0 < best[1] < NEGLIGIBLE_BETA:
        return _fit(stored, none, replace(config, word_bias=False, beta=None), loss, offsets)
    return corrected(best), objective(best)


def _matching_shift(stored: StoredOutputs, free: Correction) -> NDArray | None:
    """Offsets under which each class is predicted about as often as it occurs, or `None` if it already is.

    Log loss would do as well for a strong model, but a weak one's offsets are noisy, and never predict a rare class.
    """
    counts = np.bincount(stored.targets)
    classes, is_smaller = np.eye(len(counts)), counts.max() - counts > 2 * np.sqrt(counts.max() + counts)
    logits = stored.debiased(replace(free, shift=(), temperature=1.0))
    predicted, true = classes[logits.argmax(axis=1)], classes[stored.targets]
    called, shares = predicted.mean(axis=0), true.mean(axis=0)
    # To predict a smaller class less often than it occurs is no lean, down to the share that gives the best accuracy.
    least = np.minimum(shares, classes[(logits + free.shift).argmax(axis=1)].mean(axis=0))
    wanted = np.where(is_smaller, called.clip(least, shares), shares)
    wanted[~is_smaller] *= (1 - wanted[is_smaller].sum()) / wanted[~is_smaller].sum()
    # McNemar's statistic, for any number of classes.
    mistakes = np.maximum((predicted != true).sum(axis=0), 1)
    statistic = np.sum(np.square((wanted - called) * len(true)) / mistakes) * (1 - 1 / len(classes))
    if not (kept := _shrinkage(statistic, len(classes) - 1)):
        return None
    shift = np.zeros(len(classes))
    for _, (index, share) in product(range(MATCHING_SWEEPS), enumerate(called + kept * (wanted - called))):
        shift[index] = np.quantile(np.delete(logits + shift, index, axis=1).max(axis=1) - logits[:, index], share)
    return shift


def _shrinkage(chi_squared: float, degrees: int) -> float:
    """The share of an estimate to keep: none of one that chance explains, and nearly all of a plain one."""
    critical = _critical_value(LEAN_P, degrees)
    return 1 - critical / max(chi_squared, critical)


def _critical_value(p: float, degrees: int) -> float:
    from scipy.special import chdtri

    return chdtri(degrees, p)


def _squared_loss(stored: StoredOutputs) -> Callable[[NDArray], float]:
    """In units of the model's own error, so that the prior weighs the same on any label scale."""
    variance = max(np.square(stored.outputs[:, 0] - stored.targets).mean(), 1e-12)
    return lambda outputs: np.square(outputs[:, 0] - stored.targets).sum() / (2 * variance)


def _log_loss(targets: NDArray, log_prior: NDArray | float = 0.0) -> Callable[[NDArray], float]:
    def loss(logits: NDArray) -> float:
        logits = logits + log_prior
        return np.sum(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(targets)), targets])

    return loss


def _rarity(targets: NDArray) -> NDArray:
    """The log of each rare class's rows over the largest class's, and zero for the others."""
    shares = np.bincount(targets) / np.bincount(targets).max()
    return np.where(shares < RARE, np.log(shares), 0)


def _stance(stored: StoredOutputs, rarity: NDArray) -> float:
    """How much of the classes' rarity the logits leave out: 0 after plain training, and 1 with class weights.

    Class weights do that on purpose, and plain log loss would undo it at the cost of the rare class's recall. So
    the fit adds what is left out to the logits, inside its loss only.
    """

    def objective(weights: NDArray) -> float:
        stance, log_temperature = weights
        loss = _log_loss(stored.targets, stance * rarity)(stored.outputs / np.exp(log_temperature))
        return loss + (log_temperature / LOG_TEMPERATURE_SD) ** 2 / 2

    return _minimum(objective, [(0, 3), (-5, 5)])[0] if rarity.any() else 0


def _minimum(objective: Callable[[NDArray], float], bounds: list[tuple[int, int]]) -> NDArray:
    from scipy.optimize import minimize

    return minimize(objective, np.zeros(len(bounds)), bounds=bounds, method="L-BFGS-B").x.astype(np.float64)
