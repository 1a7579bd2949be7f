"""A study's finished runs, read back and compared."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_camib.data.tables.records import read_records
from hf_camib.example import Labels
from hf_camib.metrics import score
from hf_camib.studies.arms import Arm
from hf_camib.training.folder import PREDICTIONS_FILE, RESULTS_FILE
from hf_camib.training.intervals import paired_bootstrap

EVIDENCE_FILE = "evidence.json"


class StudyResults:
    """`folders` holds each arm's runs by seed and then by fold. A seed's folds are pooled into one test set."""

    def __init__(self, arms: Sequence[Arm], folders: dict[str, list[list[Path]]], labels: Labels) -> None:
        self.arms, self.labels = arms, labels
        self._runs = {name: [[_read(folder) for folder in folds] for folds in seeds] for name, seeds in folders.items()}
        self.first_run = self.runs(arms[0])[0]
        self.seeds = len(self._runs[arms[0].name])
        wanted = ("mae", "acc2_non0", "acc7", "corr") if labels.is_regression else ("accuracy", "f1_macro", "ece")
        self.metrics = [name for name in wanted if name == "corr" or name in self.first_run["test"]]
        self.compared = [name for name in self.metrics if name in ("mae", "acc2_non0", "accuracy")]

    def runs(self, arm: Arm) -> list[dict[str, Any]]:
        return [run for folds in self._runs[arm.name] for run in folds]

    def pooled(self, arm: Arm, key: str) -> NDArray:
        """(seeds, test rows, ...) of "targets", or of the outputs "test" or "test_debiased"."""
        return np.array([np.concatenate([run["outputs"][key] for run in folds]) for folds in self._runs[arm.name]])

    def by_seed(self, arm: Arm, part: str) -> list[dict[str, float]]:
        if part == "validation":
            return [mean_metrics([run[part] for run in folds]) for folds in self._runs[arm.name]]
        pairs = zip(self.pooled(arm, part), self.pooled(arm, "targets"), strict=True)
        return [score(outputs, targets, self.labels) for outputs, targets in pairs]

    def baseline_of(self, arm: Arm) -> Arm | None:
        """`plain` with the same modalities and, if the study has that, the same changed setting."""
        wanted = (Arm("plain", arm.modalities, arm.changed), Arm("plain", arm.modalities))
        return next((one for one in wanted if one in self.arms and one != arm), None)

    def difference(self, metric: str, found: tuple[Arm, str], baseline: tuple[Arm, str]) -> dict[str, float] | None:
        """The mean change in a test metric, with its interval. `None` if the two were tested on other rows."""
        ours, theirs = (self._row_scores(metric, *side) for side in (found, baseline))
        if [run["ids"] for run in self.runs(found[0])] != [run["ids"] for run in self.runs(baseline[0])]:
            return None
        groups = np.concatenate([run["outputs"].get("groups", run["ids"]) for run in self._runs[found[0].name][0]])
        scored = self.pooled(found[0], "targets")[0] != 0 if metric == "acc2_non0" else slice(None)
        return paired_bootstrap((ours - theirs)[:, scored], groups[scored].tolist())

    def _row_scores(self, metric: str, arm: Arm, part: str) -> NDArray:
        outputs, targets = self.pooled(arm, part), self.pooled(arm, "targets")
        if metric == "mae":
            return np.abs(outputs[..., 0] - targets)
        is_right = outputs.argmax(-1) == targets if metric == "accuracy" else (outputs[..., 0] > 0) == (targets > 0)
        return is_right.astype(np.float64)


def mean_metrics(found: Sequence[dict[str, float]]) -> dict[str, float]:
    """The mean of each metric that all of them define."""
    return {
        name: float(np.mean([one[name] for one in found])) for name in found[0] if all(name in one for one in found)
    }


def _read(folder: Path) -> dict[str, Any]:
    results, evidence = (json.loads((folder / name).read_bytes()) for name in (RESULTS_FILE, EVIDENCE_FILE))
    results["ids"] = [cells["id"] for _, cells in read_records(folder / PREDICTIONS_FILE)]
    return results | {"outputs": evidence["outputs"], **evidence["diagnostics"], "tfcd_study": evidence.get("tfcd")}
