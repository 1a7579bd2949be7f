"""A study's findings as tables, each written once for HTML, Markdown and JSON."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_camib.studies.arms import Arm
from hf_camib.studies.findings import Findings, mean_metrics


@dataclass
class Table:
    title: str
    note: str
    rows: list[dict[str, Any]]  # A cell is text, a number, a mean with its spread, or a change with its interval.

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    @property
    def cells(self) -> list[list[str]]:
        return [[_shown(row.get(column)) for column in self.columns] for row in self.rows]


def _shown(cell: Any) -> str:
    match cell:
        case {"change": change, "low": low, "high": high}:
            return f"{change:+.3f} ({low:+.3f} to {high:+.3f})"
        case {"mean": mean, "sd": sd}:
            return f"{mean:.3f}" if sd is None else f"{mean:.3f} ± {sd:.3f}"
        case float():
            return f"{cell:.3f}"
    return "" if cell is None else str(cell)


def score_tables(findings: Findings) -> list[Table]:
    spread = f"Mean ± standard deviation over {findings.seeds} seeds." if findings.seeds > 1 else "One seed."
    interval = (
        "The mean change on the test rows, with a 95% interval from a paired bootstrap over rows or groups, widened "
        "by the spread of the seeds. An interval that holds zero shows no difference."
    )
    arms = findings.arms
    debiased = arms if "test_debiased" in findings.first_run else []
    against_plain = [(arm, baseline) for arm in arms if (baseline := findings.baseline_of(arm))]
    against_text = [
        (arm, text) for arm in arms if (text := Arm(arm.variant, ("text",), arm.changed)) in arms and text != arm
    ]

    def scores(arm: Arm, part: str) -> dict[str, Any]:
        found = findings.by_seed(arm, part)
        defined = [name for name in findings.metrics if all(name in one for one in found)]
        return {"Arm": arm.name} | {name: _spread([one[name] for one in found]) for name in defined}

    def changes(arm: Arm, baseline: Arm, part: str = "test") -> dict[str, Any]:
        sides = (arm, part), (baseline, "test")
        names = {"Arm": arm.name} | ({} if baseline == arm else {"Against": baseline.name})
        return names | {name: findings.difference(name, *sides) or "other rows" for name in findings.compared}

    return [
        Table("Test", spread, [scores(arm, "test") for arm in arms]),
        Table("Change from plain", interval, [changes(*pair) for pair in against_plain]),
        Table("Change from text alone", interval, [changes(*pair) for pair in against_text]),
        Table("Test with TFCD", spread, [scores(arm, "test_debiased") for arm in debiased]),
        Table("Change from TFCD", interval, [changes(arm, arm, "test_debiased") for arm in debiased]),
        Table("Validation", f"{spread} Choose between arms on these.", [scores(arm, "validation") for arm in arms]),
    ]


def diagnostic_tables(findings: Findings) -> list[Table]:
    headline = findings.metrics[0]
    probed = "corr" if findings.labels.is_regression else headline
    learnt, reliance, ablations = [], [], []
    for arm in (arm for arm in findings.arms if not arm.changed):
        runs = findings.runs(arm)
        row: dict[str, Any] = {}
        if "probes" in runs[0]:
            for part, symbol in (("causal", "Zc"), ("shortcut", "Zs")):
                row[f"{probed} from {symbol}"] = mean_metrics([run["probes"][part] for run in runs]).get(probed)
                if all("domain_probes" in run for run in runs):
                    row[f"domain from {symbol}"] = mean_metrics([run["domain_probes"] for run in runs])[part]
        best = mean_metrics([_best_evaluation(run) for run in runs])
        row |= {f"{name} KL": best[key] for name in arm.modalities if (key := f"eval_loss_{name}_kl") in best}
        learnt += [{"Arm": arm.name} | row] if row else []
        whole = mean_metrics([run["validation"] for run in runs])[headline]
        for name in runs[0].get("modalities", ()):
            found = {
                how: mean_metrics([run["modalities"][name][how] for run in runs]) for how in ("blanked", "shuffled")
            }
            changed: dict[str, Any] = {how.title(): metrics[headline] for how, metrics in found.items()}
            if muted := sum(name in run.get("muted", ()) for run in runs):
                changed["Muted"] = f"in {muted} of {len(runs)} runs"
            reliance.append({"Arm": arm.name, "Modality": name, "As it is": whole, **changed})
        for name in runs[0]["tfcd_study"]["ablations"] if all(run["tfcd_study"] for run in runs) else ():
            metrics = mean_metrics([run["tfcd_study"]["ablations"][name] for run in runs])
            ablations.append({"Arm": arm.name, "Ablation": name} | {key: metrics.get(key) for key in findings.metrics})
    probes = (
        "How well a linear probe reads the label from each part, and each bottleneck's KL a dimension, on validation. "
        "If Zs does as well as Zc, the mask has not moved the label out of it."
    )
    return [
        Table("TFCD's ablations", "Fitted on validation and scored on test; the mean over runs.", ablations),
        Table("Probes and bottlenecks", probes, learnt),
        Table(
            "Reliance on each modality",
            f"Validation {headline} with one modality blanked, or from another row.",
            reliance,
        ),
    ]


def _spread(values: list[float]) -> dict[str, float | None]:
    return {"mean": float(np.mean(values)), "sd": float(np.std(values, ddof=1)) if len(values) > 1 else None}


def _best_evaluation(run: dict[str, Any]) -> dict[str, float]:
    return next((entry for entry in run["history"] if "eval_loss" in entry and entry["epoch"] == run["best_epoch"]), {})
