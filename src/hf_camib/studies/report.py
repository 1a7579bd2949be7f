"""Writes a study's report: one self-contained HTML page, with the same tables in Markdown and JSON."""

import base64
import json
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from hf_camib.hub.cards import as_markdown_text
from hf_camib.studies.findings import Findings
from hf_camib.studies.plots import draw_plots
from hf_camib.studies.tables import Table, diagnostic_tables, score_tables

_SET_BY_THE_ARM = ("seed", "fold", "variant", "modalities")


def write_report(folder: Path, findings: Findings, published: list[dict[str, Any]], words: dict[str, list[str]]) -> str:
    """Returns the score tables as Markdown."""
    run = findings.first_run
    settings = {name: str(value) for name, value in run["settings"].items() if name not in _SET_BY_THE_ARM}
    headline = [table for table in score_tables(findings) if table.rows]
    tables = [
        *headline,
        Table("Published figures", "Not measured here. Same split and modalities, but note the backbone.", published),
        *diagnostic_tables(findings),
        Table(
            "Words most tied to each label",
            "In the training rows. A topic or a name here is a shortcut that a model may take.",
            [{"Label": label, "Words": ", ".join(found)} for label, found in words.items()],
        ),
        Table(
            "Settings",
            "Shared by every arm.",
            [{"Setting": k, "Value": v} for k, v in (settings | run["versions"]).items()],
        ),
    ]
    tables = [table for table in tables if table.rows]
    title = f"Study of {run['data']['name']}"
    template = (files("hf_camib.studies") / "report.html").read_text("utf-8")
    page = (
        Environment(autoescape=True, undefined=StrictUndefined)
        .from_string(template)
        .render(
            title=title,
            data=run["data"],
            before=tables[: len(headline)],
            after=tables[len(headline) :],
            plots=[(caption, base64.b64encode(svg.encode()).decode()) for caption, svg in draw_plots(findings)],
        )
    )
    (folder / "report.html").write_text(page, encoding="utf-8")
    (folder / "report.md").write_text(f"# {as_markdown_text(title)}\n\n{_markdown(tables)}", encoding="utf-8")
    (folder / "report.json").write_text(json.dumps([asdict(table) for table in tables], indent=2), encoding="utf-8")
    return _markdown(headline)


def _markdown(tables: list[Table]) -> str:
    sections = []
    for table in tables:
        rows = [table.columns, ["---"] * len(table.columns), *table.cells]
        lines = [f"| {' | '.join(map(as_markdown_text, row))} |" for row in rows]
        sections.append("\n".join([f"## {table.title}", "", table.note, "", *lines, ""]))
    return "\n".join(sections)
