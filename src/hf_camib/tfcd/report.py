"""The ways of choosing a correction, side by side."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from io import StringIO
from typing import Any, Self

from hf_camib.example import Labels
from hf_camib.metrics import score
from hf_camib.tfcd.correction import Correction, StoredOutputs

TITLES = {
    "none": "No debiasing",
    "threshold": "Tuned threshold",
    "grid": "Paper's grid",
    "shrunk": "Shrunk fit",
    "fixed": "Fixed weights",
}
SHOWN_METRICS = ("accuracy", "f1_macro", "ece", "acc2_non0", "mae", "corr")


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
            name: score(correction.debias(stored.outputs, stored.word_outputs), stored.targets, stored.labels)
            for name, correction in corrections.items()
        }
        return cls(method, corrections, metrics, stored.labels, len(stored.targets), float(stored.masked.mean()))

    def on(self, held_out: StoredOutputs) -> Self:
        """The same corrections scored on other rows, since the rows that they were fitted on flatter them."""
        return self.measure(self.method, self.corrections, held_out)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        corrections = {name: Correction(**with_tuples(one)) for name, one in saved["corrections"].items()}
        return cls(**{**saved, "corrections": corrections, "labels": Labels(**with_tuples(saved["labels"]))})

    def __str__(self) -> str:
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
        text = StringIO()
        Console(file=text, width=120, color_system=None, force_jupyter=False).print(table)
        return f"TFCD on {self.rows:,} rows, {self.masked_share:.0%} with a word to mask\n{text.getvalue().rstrip()}"


def with_tuples(saved: Mapping[str, Any]) -> dict[str, Any]:
    """JSON turns tuples into lists; this turns them back."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in saved.items()}
