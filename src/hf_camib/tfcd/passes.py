"""Running a model over examples and their counterfactuals, with no input run twice."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_camib.example import MEDIA, STREAMS, Example, Labels, as_example
from hf_camib.runtime.batching import windows
from hf_camib.runtime.errors import InputError
from hf_camib.tfcd.masking import text_of

WINDOW = 512

Model = Callable[[list[Example]], Any]
Examples = Iterable[str | Mapping[str, Any]] | str | Mapping[str, Any]


class Passes:
    """Runs a model, and remembers its output for each input that is text alone, as every counterfactual is."""

    def __init__(self, model: Model, labels: Labels | None) -> None:
        self._model, self._labels = model, labels
        self._known: dict[str, NDArray] = {}

    def factual(self, examples: list[Example], outputs: NDArray | None = None) -> NDArray:
        """The (rows, width) outputs of examples, computed unless they are given."""
        outputs = self._run(examples) if outputs is None else outputs
        for example, output in zip(examples, outputs, strict=True):
            if example.keys().isdisjoint((*STREAMS, *MEDIA)):
                self._known[repr(text_of(example))] = output
        return outputs

    def counterfactual(self, examples: list[Example]) -> NDArray:
        keys = [repr(example) for example in examples]
        if new := {key: example for key, example in zip(keys, examples, strict=True) if key not in self._known}:
            self._known.update(zip(new, self._run(list(new.values())), strict=True))
        return np.stack([self._known[key] for key in keys])

    def _run(self, examples: list[Example]) -> NDArray:
        return checked_outputs(self._model(examples), len(examples), self._labels)


def example_windows(examples: Examples) -> Iterator[tuple[list[Example], list[Any]]]:
    """Checked examples a window at a time, and apart from them their labels, which the model must not see."""
    rows = [examples] if isinstance(examples, str | Mapping) else examples
    for window in windows(enumerate(rows, start=1), WINDOW):
        checked = []
        for number, row in window:
            try:
                checked.append(as_example(row))
            except InputError as error:
                raise InputError(f"Row {number}: {error}") from error
        yield checked, [example.pop("label", None) for example in checked]


def checked_outputs(outputs: Any, rows: int, labels: Labels | None) -> NDArray:
    """A model's result as a finite (rows, width) array of the width that the labels need."""
    if hasattr(outputs, "detach"):
        outputs = outputs.detach().cpu().double().numpy()
    try:
        outputs = np.array(outputs, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The model must return an array of logits, one row an example: {error}") from error
    if outputs.ndim == 1:
        outputs = outputs[:, None]
    width = width_of(labels) if labels else outputs.shape[-1] if outputs.ndim else 1
    if outputs.shape != (rows, width):
        raise InputError(f"Expected outputs of shape {(rows, width)}, one row an example, but got {outputs.shape}.")
    if not np.isfinite(outputs).all():
        raise InputError("Some of the model's outputs are not finite. Clip probabilities before taking their log.")
    return outputs


def width_of(labels: Labels) -> int:
    return 1 if labels.is_regression else len(labels.names)


def target_of(label: Any, labels: Labels, number: int) -> float:
    """The class index or score that the label of row `number` stands for."""
    if label is None:
        raise InputError(f"Row {number} has no 'label'. Calibration needs rows like {{'text': ..., 'label': ...}}.")
    try:
        return labels.encode(label)
    except InputError as error:
        raise InputError(f"Row {number}: {error}") from None
