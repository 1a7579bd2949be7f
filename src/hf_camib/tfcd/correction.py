"""The subtraction of section 4.2, and the stored outputs that its weights are fitted on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_camib.example import Labels
from hf_camib.runtime.errors import InputError


@dataclass(frozen=True)
class StoredOutputs:
    """A model's (rows, width) outputs on labelled rows. Those of a bias that is switched off are `None`."""

    labels: Labels
    targets: NDArray  # (rows,) class indices or scores.
    outputs: NDArray
    word_outputs: NDArray | None  # With main-content words masked.
    blank_outputs: NDArray | None  # With every word masked.
    masked: NDArray  # (rows,) whether the row had a word to mask.

    def take(self, rows: ArrayLike) -> "StoredOutputs":
        """The same for the rows with these indices."""
        arrays: dict[str, Any] = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **{name: array[rows] for name, array in arrays.items()})


@dataclass(frozen=True, kw_only=True)
class Correction:
    """Eq. 6: `(outputs - alpha * label_bias - beta * word_outputs + shift) / temperature`."""

    label_bias: tuple[float, ...]  # The model's mean output when it sees nothing.
    alpha: float = 0.0
    beta: float = 0.0
    temperature: float = 1.0
    shift: tuple[float, ...] = ()  # Only the control has one: a tuned threshold, which uses no counterfactual.
    midpoint: float | None = None  # Of the label scale, for scores.

    @property
    def needs_word_pass(self) -> bool:
        return self.beta != 0

    def debias(self, outputs: ArrayLike, word_outputs: ArrayLike | None = None) -> NDArray:
        """Correct (rows, width) outputs, given those of the rows' counterfactuals if `needs_word_pass`."""
        outputs = np.asarray(outputs, dtype=np.float64)
        if outputs.shape[-1:] != (len(self.label_bias),):
            raise InputError(
                f"The calibration is for a model with {len(self.label_bias)} outputs a row, but these have shape "
                f"{outputs.shape}. Calibrate this model again."
            )
        debiased = outputs - self.alpha * self._lean(self.label_bias)
        if self.needs_word_pass:
            if word_outputs is None or np.shape(word_outputs) != outputs.shape:
                raise InputError("beta is not zero, so debiasing needs the output of each row's counterfactual too.")
            debiased -= self.beta * self._lean(word_outputs)
        if self.shift:
            debiased += self.shift
        return debiased / self.temperature

    def _lean(self, outputs: ArrayLike) -> NDArray:
        """How far outputs lie from no opinion, which is equal logits or the middle of the scale."""
        outputs = np.asarray(outputs, dtype=np.float64)
        return outputs - (outputs.mean(axis=-1, keepdims=True) if self.midpoint is None else self.midpoint)
