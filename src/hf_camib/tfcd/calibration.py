"""What calibration learns: the subtraction of section 4.2, the report on it, and the form that a checkpoint stores."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_camib.example import Example, Labels, words_of
from hf_camib.metrics import score
from hf_camib.runtime.atomic import staging_for
from hf_camib.runtime.errors import InputError, loading
from hf_camib.tfcd.masking import Masker, Model, is_text_only, run_distinct
from hf_camib.tfcd.word_offsets import WordOffsets

CALIBRATION_FILE = "tfcd.json"
TITLES = {
    "none": "No debiasing",
    "threshold": "Tuned threshold",
    "grid": "Paper's grid",
    "shrunk": "Shrunk fit",
    "fixed": "Fixed weights",
}
SHOWN_METRICS = ("accuracy", "f1_macro", "ece", "acc2_non0", "mae", "corr")


@dataclass(frozen=True)
class StoredOutputs:
    """A model's (rows, width) outputs on labelled rows. Those of a bias that is switched off are `None`."""

    labels: Labels
    targets: NDArray  # (rows,) class indices or scores.
    outputs: NDArray
    word_outputs: NDArray | None  # With main-content words masked.
    blank_outputs: NDArray | None  # With every word masked.
    masked: NDArray  # (rows,) whether the row had a word to mask.
    raw_outputs: NDArray | None = None  # With shortcut words left in, if any are named. The others lack them.
    text_outputs: NDArray | None = None  # From the text alone.
    text_only: NDArray | None = None  # (rows,) whether the row had no other modality.
    texts: NDArray | None = None  # (rows,) without shortcut words.

    def debiased(self, correction: "Correction") -> NDArray:
        return correction.debias(self.outputs, self.word_outputs, self.texts)

    def take(self, rows: ArrayLike) -> "StoredOutputs":
        """The same for the rows with these indices."""
        arrays: dict[str, Any] = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **{name: array[rows] for name, array in arrays.items()})


@dataclass(frozen=True, kw_only=True)
class Correction:
    """Eq. 6: `(outputs - alpha * label_bias - beta * word_outputs + shift) / temperature + word offsets`."""

    label_bias: tuple[float, ...]  # The model's mean output when it sees nothing.
    alpha: float = 0.0
    beta: float = 0.0
    temperature: float = 1.0
    shift: tuple[float, ...] = ()  # An offset for each output, if any.
    midpoint: float | None = None  # Of the label scale, for scores.
    word_offsets: WordOffsets | None = field(default=None, repr=False)

    @property
    def needs_word_pass(self) -> bool:
        return self.beta != 0

    def debias(self, outputs: ArrayLike, word_outputs: ArrayLike | None = None, texts: Any = None) -> NDArray:
        """Correct (rows, width) outputs, given those of the rows' counterfactuals if `needs_word_pass`.

        Without the rows' `texts`, any word offsets are left out. They average zero, so the rest holds without them.
        """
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
        debiased /= self.temperature
        if self.word_offsets is None or texts is None:
            return debiased
        if isinstance(texts, str) or len(texts) != len(outputs):
            raise InputError("texts must be a list, with one text for each row of outputs.")
        return debiased + self.word_offsets(texts)

    def _lean(self, outputs: ArrayLike) -> NDArray:
        """How far outputs lie from no opinion, which is equal logits or the middle of the scale."""
        outputs = np.asarray(outputs, dtype=np.float64)
        return outputs - (outputs.mean(axis=-1, keepdims=True) if self.midpoint is None else self.midpoint)


@dataclass(frozen=True)
class CalibrationReport:
    """Each fitted correction and its metrics, under the keys of `TITLES`. `method` names the one in use."""

    method: str
    corrections: dict[str, Correction]
    metrics: dict[str, dict[str, float]]
    labels: Labels
    rows: int
    masked_share: float  # Of rows with a word to mask. Near zero, the lexicon does not suit the text.

    @classmethod
    def measure(cls, method: str, corrections: dict[str, Correction], stored: StoredOutputs) -> Self:
        metrics = {
            name: score(stored.debiased(correction), stored.targets, stored.labels)
            for name, correction in corrections.items()
        }
        if stored.raw_outputs is not None:
            metrics["none"] = score(stored.raw_outputs, stored.targets, stored.labels)
        return cls(method, corrections, metrics, stored.labels, len(stored.targets), float(stored.masked.mean()))

    def on(self, held_out: StoredOutputs) -> Self:
        """The same corrections scored on other rows, since the rows that they were fitted on flatter them."""
        return self.measure(self.method, self.corrections, held_out)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        corrections = {name: Correction(**_from_json(one)) for name, one in saved["corrections"].items()}
        return cls(**{**saved, "corrections": corrections, "labels": Labels(**_from_json(saved["labels"]))})

    def __str__(self) -> str:
        return self.describe()

    def describe(self, rows: str = "rows") -> str:
        """The table, under a heading that calls its rows by this name."""
        from rich.console import Console
        from rich.table import Column, Table

        shown = [key for key in SHOWN_METRICS if all(key in metrics for metrics in self.metrics.values())]
        columns = [Column(name, justify="right") for name in ("alpha", "beta", "temp.", *shown)]
        table = Table("", *columns, box=None, pad_edge=False)
        for name, title in TITLES.items():
            if one := self.corrections.get(name):
                table.add_row(
                    f"{title} (used)" if name == self.method else title,
                    *(f"{weight:.2f}" for weight in (one.alpha, one.beta, one.temperature)),
                    *(f"{self.metrics[name][key]:.4f}" for key in shown),
                )
        notes = []
        if shift := self.corrections[self.method].shift:
            offsets = zip(self.labels.names or ["the score"], shift, strict=True)
            notes.append(f"Offsets for the model's lean: {', '.join(f'{name} {by:+.2f}' for name, by in offsets)}")
        if words := self.corrections[self.method].word_offsets:
            notes.append(f"Offsets for the model's lean on {len(words.keys.split())} common words")
        text = StringIO()
        Console(file=text, width=120, color_system=None, force_jupyter=False).print(table)
        heading = f"TFCD on {self.rows:,} {rows}, {self.masked_share:.0%} with a word to mask"
        return "\n".join([heading, text.getvalue().rstrip(), *notes])


class Debiased(NamedTuple):
    """(rows, width) outputs after and before debiasing, and the word pass if there was one."""

    outputs: NDArray
    raw_outputs: NDArray
    counterfactuals: list[Example] | None
    word_outputs: NDArray | None


@dataclass(frozen=True, kw_only=True)
class Calibration(Masker, Correction):
    """All that debiased inference needs. It holds no calibration row, only their means and metrics."""

    report: CalibrationReport = field(repr=False)
    text_only: Correction | None = None  # For inputs of text alone, where the calibration rows had more.

    def apply(self, model: Model, examples: Sequence[Example], explain: bool = False) -> Debiased:
        """Debias with one call of `model`, whose inputs start with `examples`. `explain` forces the word pass."""
        cleaned = [self.without_shortcuts(example) for example in examples]
        text_only = np.array([is_text_only(example) for example in examples], dtype=bool)
        word_pass = explain or any(correction.needs_word_pass for correction, _ in self._corrections(text_only))
        counterfactuals = list(map(self.counterfactual, cleaned)) if word_pass else []
        raw, outputs, word = run_distinct(model, examples, self.interventions(cleaned), counterfactuals)
        word_outputs = word if word_pass else None
        debiased = self.debias_rows(self.marginal(outputs), word_outputs, text_only, texts_of(cleaned))
        return Debiased(debiased, raw, counterfactuals or None, word_outputs)

    def debias_rows(self, outputs: NDArray, word_outputs: NDArray | None, text_only: Any, texts: Any) -> NDArray:
        """`debias`, with the correction for text alone on the rows that `text_only` marks."""
        debiased = np.array(outputs, dtype=np.float64)
        for correction, rows in self._corrections(np.broadcast_to(np.array(text_only, dtype=bool), len(outputs))):
            own_word_outputs = None if word_outputs is None else word_outputs[rows]
            debiased[rows] = correction.debias(outputs[rows], own_word_outputs, texts[rows])
        return debiased

    def _corrections(self, text_only: NDArray) -> list[tuple[Correction, NDArray]]:
        choices = ((self, ~text_only), (self.text_only or self, text_only))
        return [(correction, rows) for correction, rows in choices if rows.any()]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        try:
            report, text_only = CalibrationReport.from_dict(saved["report"]), saved.get("text_only")
            text_only = text_only and Correction(**_from_json(text_only))
            return cls(**{**_from_json(saved), "report": report, "text_only": text_only})
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"The stored TFCD calibration cannot be read ({error!r}). Calibrate again.") from error

    def save_pretrained(self, folder: str | Path) -> None:
        with staging_for(folder) as stage:
            (stage / CALIBRATION_FILE).write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def from_pretrained(cls, source: str | Path, **hub_options: Any) -> Self | None:
        """The calibration in a folder or a Hub repository, or `None` if it has none."""
        from transformers.utils import cached_file

        with loading(f"{CALIBRATION_FILE} of", source):
            path = cached_file(
                source,
                CALIBRATION_FILE,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,  # Offline, the cache holds the file if there is one.
                **hub_options,
            )
            return None if path is None else cls.from_dict(json.loads(Path(path).read_bytes()))


def texts_of(examples: Sequence[Example]) -> NDArray:
    return np.array([" ".join(words_of(example)) for example in examples], dtype=object)


def _from_json(saved: Mapping[str, Any]) -> dict[str, Any]:
    """JSON turns tuples into lists, and word offsets into a dict; this turns them back."""
    fields = {name: tuple(value) if isinstance(value, list) else value for name, value in saved.items()}
    if fields.get("word_offsets"):
        fields["word_offsets"] = WordOffsets(**_from_json(saved["word_offsets"]))
    return fields
