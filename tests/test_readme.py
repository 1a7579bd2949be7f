"""Runs the README's examples, with small generated stand-ins for the default backbone and the user's table."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[1]


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_the_demo_learns_from_voice_and_face_and_then_serves_the_python_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = re.search(r"python train\.py (.*)", (ROOT / "Makefile").read_text())[1].split()
    tiny.command("train", *flags)
    assert "majority" in capsys.readouterr().out
    tiny.command("train", "--modalities", "text", "--output_dir", "text")
    assert tiny.results_of(tmp_path / "outputs/demo")["test"]["accuracy"] > 0.9
    assert tiny.results_of(tmp_path / "text")["test"]["accuracy"] < 0.65
    capsys.readouterr()
    exec(blocks("python")[0], {})
    assert "'missing': ['acoustic', 'visual']" in capsys.readouterr().out


def test_the_commands_run(reviews, quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hf_camib.hub.saving.get_token", lambda: None)
    shutil.copy(reviews, "rows.csv")
    lines = [shlex.split(line, comments=True) for block in blocks("sh") for line in block.splitlines()]
    commands = {words[1]: words[1:] for words in lines if words[0] == "hf-camib"}
    tiny.command(*commands.pop("audit"))
    tiny.command(*commands.pop("train"), *quick)
    tiny.command(*commands.pop("predict"))
    tiny.command(*commands.pop("study"), *quick, "--seeds", "0")
    with pytest.raises(SystemExit, match="needs a Hugging Face token"):
        tiny.command(*commands.pop("push"))
    assert not commands
    assert len(tiny.read_csv(tmp_path / "scored.csv")) == 160
    assert list(tmp_path.glob("outputs/*/report.html"))


@pytest.mark.parametrize("page", ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))])
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        linked = (ROOT / page).parent / target if target else ROOT / page
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
