"""Scores a trained model: validation, TFCD's calibration on it, and then test, once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from hf_camib.example import Example, Labels
from hf_camib.hub.cards import SCORE_TITLES
from hf_camib.inference.predictor import Predictor
from hf_camib.metrics import baseline_outputs, decide, probabilities, score
from hf_camib.tfcd import CalibrationReport, TFCDConfig
from hf_camib.tfcd.masking import text_of
from hf_camib.training.domains import group_metrics
from hf_camib.training.intervals import score_intervals
from hf_camib.training.plan import Splits

_DOMAINS_SHOWN = 12


@dataclass
class Scored:
    """`outputs`, `scores` and `intervals` have the keys of `SCORE_TITLES`."""

    labels: Labels
    splits: Splits
    outputs: dict[str, NDArray]
    tfcd: dict[str, CalibrationReport]  # Each way of debiasing, on validation and on test.

    def __post_init__(self) -> None:
        self.scores, self.intervals, self.domains = {}, {}, {}
        for part, outputs in self.outputs.items():
            examples = self.splits.get(part, self.splits["test"])
            targets = np.array([example["label"] for example in examples])
            self.scores[part] = score(outputs, targets, self.labels)
            self.intervals[part] = score_intervals(outputs, targets, groups_of(examples), self.labels)
            if any("domain" in example for example in examples):
                self.domains[part] = self._by_domain(outputs, targets, [one.get("domain", "") for one in examples])

    def _by_domain(self, outputs: NDArray, targets: NDArray, domains: list[str]) -> dict[str, Any]:
        masks = {name: np.array(domains) == name for name in sorted(set(domains))}
        scores = {
            name: {"rows": int(mask.sum())} | score(outputs[mask], targets[mask], self.labels)
            for name, mask in masks.items()
        }
        return group_metrics(outputs, targets, domains, self.labels) | {"scores": scores}

    @property
    def predictions(self) -> list[dict[str, Any]]:
        labels, test = self.labels, self.splits["test"]
        columns: dict[str, Any] = {
            "id": [example["id"] for example in test],
            "label": [labels.decode(example["label"]) for example in test],
        }
        for column, part in (("prediction", "test"), ("prediction_debiased", "test_debiased")):
            if part in self.outputs:
                columns[column] = [labels.decode(value) for value in decide(self.outputs[part], labels)]
        if not labels.is_regression:
            probs = probabilities(self.outputs["test"]).T.tolist()
            columns |= {f"probability_{name}": values for name, values in zip(labels.names, probs, strict=True)}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def print(self) -> None:
        baseline, headline = ("training mean", "mae") if self.labels.is_regression else ("majority class", "accuracy")
        titles = SCORE_TITLES | {"baseline": f"Test, {baseline}"}
        shown = [part for part in titles if part in self.scores]
        if self.domains:
            by_domain = self.domains["test"]["scores"]
            worst = sorted(by_domain, key=lambda name: by_domain[name][headline], reverse=self.labels.is_regression)
            table = Table("Test domain, worst first", "Rows", headline)
            for name in worst[:_DOMAINS_SHOWN]:
                table.add_row(Text(name), str(by_domain[name]["rows"]), f"{by_domain[name][headline]:.4f}")
            table.add_row(
                "Worst pair of class and domain", "", f"{self.domains['test'][f'worst_group_{headline}']:.4f}"
            )
            Console().print(table)
        columns = (Column(titles[part], justify="right") for part in shown)
        table = Table("Metric", *columns, caption="Under each score is its 95% interval, for this one seed.")
        for metric in dict.fromkeys(metric for part in shown for metric in self.scores[part]):
            table.add_row(metric, *(self._cell(part, metric) for part in shown))
        Console().print(table)

    def _cell(self, part: str, metric: str) -> str:
        if metric not in self.scores[part]:
            return ""
        low, high = self.intervals[part][metric]
        return f"{self.scores[part][metric]:.4f}\n[dim]{low:.2f}, {high:.2f}"


def groups_of(examples: list[Example]) -> list[str]:
    """An example with no group is its own."""
    return [example.get("group") or f"row {example['id']}" for example in examples]


def score_run(predictor: Predictor, splits: Splits, tfcd: TFCDConfig | None) -> Scored:
    labels, validation, test = predictor.labels, splits["validation"], splits["test"]
    outputs = {"validation": predictor.outputs(validation), "test": predictor.outputs(test)}
    reports = {}
    if tfcd is not None:
        reports["validation"] = predictor.calibrate(validation, tfcd, outputs["validation"])
        calibrated = predictor.tfcd()
        reports["test"], outputs["test_debiased"] = calibrated.evaluate(test, outputs=outputs["test"])
    if predictor.processor.streams and "text" in predictor.processor.modalities:
        texts = list(map(text_of, test))
        outputs["test_text_only"] = predictor.outputs(texts) if tfcd is None else calibrated(texts)
    outputs["baseline"] = baseline_outputs([example["label"] for example in splits["train"]], len(test), labels)
    return Scored(labels, splits, outputs, reports)
