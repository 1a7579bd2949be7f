import numpy as np
import pytest
from transformers import pipeline

from tests import tiny


def run_on(tmp_path, quick, label_of):
    random, rows = np.random.default_rng(0), tiny.examples(400, streams=())
    for row in rows:
        row |= {"acoustic": random.choice([-1.0, 1.0], size=(1, 1)), "visual": random.normal(size=(1, 200))}
        row["text"] = f"{random.choice(['good', 'bad'])} {row['text'].replace('good', 'a').replace('bad', 'the')}"
        row["label"] = int(label_of(row["text"].startswith("good"), row["acoustic"][0, 0] > 0, random))
    table = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    return rows, ["train", "--dataset", table, "--output_dir", tmp_path / "out", *quick, "--patience", 0]


def test_a_stream_of_noise_is_muted_and_an_informative_one_is_not(tmp_path, quick):
    rows, command = run_on(tmp_path, quick, lambda kind, loud, random: loud != (random.random() < 0.15))
    tiny.command(*command, "--num_train_epochs", 6, "--eval_strategy", "no")
    detect = pipeline("multimodal-classification", model=str(tmp_path / "out"))
    answer, with_other_noise = detect([rows[0], rows[0] | {"visual": rows[1]["visual"]}])
    assert answer["ignored"] == ["visual"]
    assert "missing" not in answer
    assert tiny.results_of(tmp_path / "out")["muted"] == ["visual"]
    assert "It ignores visual input" in (tmp_path / "out/README.md").read_text()
    assert "Text alone is scored with TFCD" in (tmp_path / "out/README.md").read_text()
    detect.calibrate([row | {"text": f"x {row['text']}", "visual": None, "acoustic": None} for row in rows[:20]])
    assert detect.model.config.record["scores"].keys() == {"validation", "test", "baseline"}
    assert answer["score"] == pytest.approx(with_other_noise["score"])


def test_a_stream_that_speaks_only_beside_the_text_is_kept(tmp_path, quick):
    _, command = run_on(tmp_path, quick, lambda kind, loud, random: kind == loud)
    tiny.command(*command, "--num_train_epochs", 10, "--modalities", "text", "acoustic")
    scores = tiny.results_of(tmp_path / "out")
    assert scores["test"]["accuracy"] > 0.9 > 0.75 > scores["test_text_only"]["accuracy"]
