"""Writes a study's report: one self-contained HTML page, with the same tables in Markdown and JSON."""

import base64
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import StrictUndefined, Template

from hf_camib.hub.cards import as_markdown_text
from hf_camib.studies.arms import Arm
from hf_camib.studies.plots import draw_plots
from hf_camib.studies.results import StudyResults, mean_metrics

_SET_BY_THE_ARM = ("seed", "fold", "variant", "modalities")


@dataclass
class ReportTable:
    title: str
    note: str
    rows: list[dict[str, Any]]  # A cell is text, a number, a mean with its spread, or a change with its interval.

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    @property
    def cells(self) -> list[list[str]]:
        return [[_shown(row.get(column)) for column in self.columns] for row in self.rows]


def write_report(
    folder: Path, study: StudyResults, published: list[dict[str, Any]], words: dict[str, list[str]]
) -> str:
    """Returns the score tables as Markdown."""
    run = study.first_run
    settings = {name: str(value) for name, value in run["settings"].items() if name not in _SET_BY_THE_ARM}
    setting_rows = [{"Setting": name, "Value": value} for name, value in (settings | run["versions"]).items()]
    word_rows = [{"Label": label, "Words": ", ".join(found)} for label, found in words.items()]
    words_note = "In the training rows. A topic or a name here is a shortcut that a model may take."
    others = [
        ReportTable(
            "Published figures", "Not measured here. Same split and modalities, but note the backbone.", published
        ),
        *_diagnostic_tables(study),
        ReportTable("Words most tied to each label", words_note, word_rows),
        ReportTable("Settings", "Shared by every arm.", setting_rows),
    ]
    before, after = ([table for table in part if table.rows] for part in (_score_tables(study), others))
    title, tables = f"Study of {run['data']['name']}", before + after
    plots = [(caption, base64.b64encode(svg.encode()).decode()) for caption, svg in draw_plots(study)]
    source = (files("hf_camib.studies") / "report.html").read_text("utf-8")
    template = Template(source, autoescape=True, undefined=StrictUndefined)
    page = template.render(title=title, data=run["data"], before=before, after=after, plots=plots)
    (folder / "report.html").write_text(page, encoding="utf-8")
    (folder / "report.md").write_text(f"# {as_markdown_text(title)}\n\n{_markdown(tables)}", encoding="utf-8")
    (folder / "report.json").write_text(json.dumps([asdict(table) for table in tables], indent=2), encoding="utf-8")
    return _markdown(before)


def _score_tables(study: StudyResults) -> list[ReportTable]:
    spread = f"Mean ± standard deviation over {study.seeds} seeds." if study.seeds > 1 else "One seed."
    interval = (
        "The mean change on the test rows, with a 95% interval from a paired bootstrap over rows or groups, widened "
        "by the spread of the seeds. An interval that holds zero shows no difference."
    )
    arms = study.arms
    debiased = arms if "test_debiased" in study.first_run else []
    against_plain = [(arm, baseline) for arm in arms if (baseline := study.baseline_of(arm))]
    against_text = [
        (arm, text) for arm in arms if (text := Arm(arm.variant, ("text",), arm.changed)) in arms and text != arm
    ]

    def scores(arm: Arm, part: str) -> dict[str, Any]:
        found = study.by_seed(arm, part)
        defined = [name for name in study.metrics if all(name in one for one in found)]
        return {"Arm": arm.name} | {name: _spread([one[name] for one in found]) for name in defined}

    def changes(arm: Arm, baseline: Arm, part: str = "test") -> dict[str, Any]:
        sides = (arm, part), (baseline, "test")
        names = {"Arm": arm.name} | ({} if baseline == arm else {"Against": baseline.name})
        return names | {name: study.difference(name, *sides) or "other rows" for name in study.compared}

    return [
        ReportTable("Test", spread, [scores(arm, "test") for arm in arms]),
        ReportTable("Change from plain", interval, [changes(*pair) for pair in against_plain]),
        ReportTable("Change from text alone", interval, [changes(*pair) for pair in against_text]),
        ReportTable("Test with TFCD", spread, [scores(arm, "test_debiased") for arm in debiased]),
        ReportTable("Change from TFCD", interval, [changes(arm, arm, "test_debiased") for arm in debiased]),
        ReportTable(
            "Validation", f"{spread} Choose between arms on these.", [scores(arm, "validation") for arm in arms]
        ),
    ]


def _diagnostic_tables(study: StudyResults) -> list[ReportTable]:
    def rows(rows_of: Callable[[StudyResults, Arm], Iterator[dict[str, Any]]]) -> list[dict[str, Any]]:
        arms = (arm for arm in study.arms if not arm.changed)
        return [{"Arm": arm.name} | row for arm in arms for row in rows_of(study, arm) if row]

    probes = (
        "How well a linear probe reads the label from each part, and each bottleneck's KL a dimension, on validation. "
        "If Zs does as well as Zc, the mask has not moved the label out of it."
    )
    reliance = f"Validation {study.metrics[0]} with one modality blanked, or from another row."
    return [
        ReportTable(
            "TFCD's ablations", "Fitted on validation and scored on test; the mean over runs.", rows(_ablations)
        ),
        ReportTable("Probes and bottlenecks", probes, rows(_probes)),
        ReportTable("Reliance on each modality", reliance, rows(_reliance)),
    ]


def _ablations(study: StudyResults, arm: Arm) -> Iterator[dict[str, Any]]:
    studies = [run["tfcd_study"] for run in study.runs(arm)]
    for name in studies[0]["ablations"] if all(studies) else ():
        metrics = mean_metrics([one["ablations"][name] for one in studies])
        yield {"Ablation": name} | {key: metrics.get(key) for key in study.metrics}


def _probes(study: StudyResults, arm: Arm) -> Iterator[dict[str, Any]]:
    runs, row = study.runs(arm), {}
    metric = "corr" if study.labels.is_regression else study.metrics[0]
    for part, symbol in (("causal", "Zc"), ("shortcut", "Zs")) if "probes" in runs[0] else ():
        row[f"{metric} from {symbol}"] = mean_metrics([run["probes"][part] for run in runs]).get(metric)
        if all("domain_probes" in run for run in runs):
            row[f"domain from {symbol}"] = mean_metrics([run["domain_probes"] for run in runs])[part]
    best = mean_metrics([_best_evaluation(run) for run in runs])
    yield row | {f"{name} KL": best[key] for name in arm.modalities if (key := f"eval_loss_{name}_kl") in best}


def _reliance(study: StudyResults, arm: Arm) -> Iterator[dict[str, Any]]:
    runs, metric = study.runs(arm), study.metrics[0]
    for name in runs[0].get("modalities", ()):
        row = {"Modality": name, "As it is": mean_metrics([run["validation"] for run in runs])[metric]}
        for how in ("blanked", "shuffled"):
            row[how.title()] = mean_metrics([run["modalities"][name][how] for run in runs])[metric]
        muted = sum(name in run.get("muted", ()) for run in runs)
        yield row | ({"Muted": f"in {muted} of {len(runs)} runs"} if muted else {})


def _spread(values: list[float]) -> dict[str, float | None]:
    return {"mean": float(np.mean(values)), "sd": float(np.std(values, ddof=1)) if len(values) > 1 else None}


def _best_evaluation(run: dict[str, Any]) -> dict[str, float]:
    return next((entry for entry in run["history"] if "eval_loss" in entry and entry["epoch"] == run["best_epoch"]), {})


def _shown(cell: Any) -> str:
    match cell:
        case {"change": change, "low": low, "high": high}:
            return f"{change:+.3f} ({low:+.3f} to {high:+.3f})"
        case {"mean": mean, "sd": sd}:
            return f"{mean:.3f}" if sd is None else f"{mean:.3f} ± {sd:.3f}"
        case float():
            return f"{cell:.3f}"
    return "" if cell is None else str(cell)


def _markdown(tables: list[ReportTable]) -> str:
    sections = []
    for table in tables:
        rows = [table.columns, ["---"] * len(table.columns), *table.cells]
        lines = [f"| {' | '.join(map(as_markdown_text, row))} |" for row in rows]
        sections.append("\n".join([f"## {table.title}", "", table.note, "", *lines, ""]))
    return "\n".join(sections)
