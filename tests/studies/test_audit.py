"""Audits of generated tables, each with one planted shortcut."""

import json
import wave

import numpy as np
import pytest
from PIL import Image

from hf_camib.data.arguments import DataArguments
from hf_camib.data.loading import load_corpus
from hf_camib.studies.audit import audit_corpus
from hf_camib_command import main

ROWS = 300


def generated_rows(seed=0, classes=2):
    """Rows that say nothing of their label, each with a `cue` that is the label nine times in ten."""
    random = np.random.default_rng(seed)
    for row, id in enumerate(random.permutation(ROWS)):
        label = int(random.integers(classes))
        words = random.integers(60, size=random.integers(4, 12))
        cue = label if random.random() < 0.9 else int(random.integers(classes))
        yield (
            cue,
            {
                "id": f"r{id}",
                "split": ("train", "train", "train", "validation", "test")[row % 5],
                "text": " ".join(f"w{word}" for word in words),
                "label": label,
                "speaker": f"s{random.integers(12)}",
                "year": int(random.integers(1900, 2000)),
                "visual": random.normal(size=(1, 6)).tolist(),
            },
        )


def write(folder, rows):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def audited(folder, rows, **flags):
    return audit_corpus(load_corpus(DataArguments(dataset=write(folder, rows), **flags)))


@pytest.mark.parametrize(("seed", "classes"), [(0, 2), (1, 2), (2, 3), (3, 6)])
def test_random_labels_give_no_finding(tmp_path, seed, classes):
    audit = audited(tmp_path, (row for _, row in generated_rows(seed, classes)))
    assert audit.findings == []
    assert "Nothing gives the label away" in str(audit)


@pytest.mark.parametrize(
    ("plant", "name", "remedy"),
    [
        (lambda cue, row: {"text": row["text"] + " Monday!" * cue}, "word monday", "--shortcut_words monday"),
        (lambda cue, row: {"text": row["text"] + " #Not" * cue}, "word #not", "--shortcut_words '#not'"),
        (lambda cue, row: {"text": row["text"] + "🙃" * cue}, "word 🙃", "--shortcut_words '🙃'"),
        (lambda cue, row: {"TV show": "[b]AB"[cue]}, "column 'TV show'", "--domain_column 'TV show'"),
        (lambda cue, row: {"year": row["year"] + 100 * cue}, "order of column 'year'", "--domain_column"),
        (lambda cue, row: {"id": f"r{int(row['id'][1:]) + ROWS * cue}"}, "order of the ids", "--domain_column"),
        (lambda cue, row: {"text": " ".join([row["text"]] * (1 + 3 * cue))}, "length of the text", "--domain_column"),
    ],
)
def test_a_planted_cue_comes_first_with_its_remedy(tmp_path, plant, name, remedy):
    first = audited(tmp_path, (row | plant(cue, row) for cue, row in generated_rows())).findings[0]
    assert first.name == name
    assert first.remedy.startswith(remedy)
    assert first.accuracy == pytest.approx(0.93, abs=0.05)  # 0.95, less what a bin across the boundary costs.
    assert 0.8 < first.test_accuracy <= 1  # Of only 60 rows.


@pytest.mark.parametrize(("leaks", "verdict"), [(True, "suspiciously strong"), (False, "holds on test")])
def test_a_stream_is_suspect_only_if_it_fails_on_test(tmp_path, leaks, verdict):
    rows = [
        row | {"visual": (np.array(row["visual"]) + 2 * (at % 2 if leaks and row["split"] == "test" else cue)).tolist()}
        for at, (cue, row) in enumerate(generated_rows())
    ]
    (finding,) = audited(tmp_path, rows).findings
    assert (finding.name, finding.remedy) == ("visual stream", "--modalities text")
    assert verdict in finding.note


def test_file_headers_are_read(tmp_path):
    rows = []
    for at, (cue, row) in enumerate(generated_rows()):
        Image.new("RGB", (4 + cue, 4), (at % 256, at // 256, 0)).save(tmp_path / f"{at}.png")
        with wave.open(str(tmp_path / f"{at}.wav"), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(bytes(2 * (800 + 4000 * cue + at)))
        rows.append(row | {"image": f"{at}.png", "audio": f"{at}.wav"})
        del rows[-1]["visual"]
    names = {finding.name for finding in audited(tmp_path, rows).findings}
    assert {"format of the image file", "length of the audio file", "size of the audio file"} <= names
    assert "format of the audio file" not in names


@pytest.mark.parametrize("with_labels", [True, False])
def test_repeats_are_counted_and_are_a_finding_if_their_labels_repeat_too(tmp_path, with_labels):
    rows = [row for _, row in generated_rows()]
    for test, train in zip(rows[4::5], rows[::5], strict=True):
        test |= {"text": train["text"].upper(), "label": (train if with_labels else test)["label"]}
    audit = audited(tmp_path, rows)
    assert "text input is also in training: 60 test." in str(audit)
    assert [finding.kind for finding in audit.findings] == ["repeat"] * with_labels


def test_copies_of_a_row_are_no_evidence_for_its_words(tmp_path):
    rows = [row | {"split": row["split"].replace("validation", "train")} for _, row in generated_rows()][:120]
    rows[3]["split"] = "validation"
    copies = [row | {"id": f"{copy}-{row['id']}"} for copy in range(6) for row in rows]
    assert audited(tmp_path, copies).findings == []


def test_the_command_audits_scores_as_low_and_high(tmp_path, capsys):
    rows = [row | {"label": 1.5 + 3 * cue, "text": row["text"] + " monday" * cue} for cue, row in generated_rows()]
    main(["audit", "--dataset", write(tmp_path, rows), "--label_range", "1", "5"])
    printed = capsys.readouterr().out
    assert "100% 'high'" in printed
    assert "--shortcut_words monday" in printed
