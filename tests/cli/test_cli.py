import json
import shutil
from argparse import Namespace

import pytest
from transformers import pipeline

from hf_camib import Labels
from hf_camib.data.benchmarks import load_benchmark_corpus
from hf_camib.data.parquet import read_corpus, write_corpus
from hf_camib_command import COMMANDS
from tests import tiny
from tests.data import layouts
from tests.tiny import command


def test_predict_keeps_the_users_columns_and_agrees_with_the_pipeline(trained, tmp_path):
    texts = ["good film", "=1+1", "NA", "bad " * 30]
    lines = [f"00{number};{text};9" for number, text in enumerate(texts)]
    (tmp_path / "rows.csv").write_text("\r\n".join(["ID;Text;score", *lines]), encoding="utf-8-sig")
    command("predict", trained, tmp_path / "rows.csv", "--output", tmp_path / "scored.csv")
    found = tiny.read_csv(tmp_path / "scored.csv")
    expected = pipeline("multimodal-sarcasm", model=str(trained))(texts)
    assert [(row["ID"], row["score"]) for row in found] == [(f"00{number}", "9") for number in range(4)]
    assert [row["Text"].strip() for row in found] == ["good film", "'=1+1", "NA", texts[3].strip()]
    assert [row["prediction"] for row in found] == [answer["label"] for answer in expected]
    assert [float(row["camib_score"]) for row in found] == pytest.approx([answer["score"] for answer in expected])
    assert [row["notes"] for row in found] == ["", "unreadable", "unreadable", "truncated"]
    for row in found:
        assert row[f"probability_{row['prediction']}"] == row["camib_score"]
        assert sum(float(value) for name, value in row.items() if name.startswith("probability_")) == pytest.approx(1)


def test_evaluate_repeats_the_runs_test_scores(trained, reviews, tmp_path, capsys):
    command("evaluate", trained, reviews)
    found, results = json.loads(capsys.readouterr().out), tiny.results_of(trained)
    assert found["model"] == pytest.approx(results["test"], abs=1e-5)
    assert found["debiased"] == pytest.approx(results["test_debiased"], abs=1e-5)


def test_a_renamed_and_grown_table_is_scored_without_its_training_rows(trained, reviews, tmp_path, said):
    (tmp_path / "more.csv").write_text(f"{reviews.read_text()}new,{'x ' * 9}good,1\n")
    rows = tiny.results_of(trained)["data"]["rows"]
    command("evaluate", trained, tmp_path / "more.csv")
    assert f"Scored {rows['test'] + 1} rows" in said.text and f"{rows['train']} that the model was trained" in said.text


def test_a_calibrated_copy_keeps_the_manifest_and_the_cards_edits(trained, reviews, tmp_path, said):
    source = shutil.copytree(trained, tmp_path / "source")
    (source / "README.md").write_bytes(card := (source / "README.md").read_bytes() + b"Caf\xe9\r\n")
    rows = [{"text": f"{'x ' * (9 + at)}good", "label": at % 2} for at in range(6)]
    command(
        "calibrate", source, new := tiny.write_rows(tmp_path / "new.jsonl", rows), "--output_dir", tmp_path / "copy"
    )
    assert (tmp_path / "copy/README.md").read_bytes() == card
    command("evaluate", tmp_path / "copy", reviews)
    assert f"Scored {tiny.results_of(trained)['data']['rows']['test']} rows" in said.text
    with pytest.raises(SystemExit, match="6 that TFCD was calibrated on"):
        command("evaluate", tmp_path / "copy", new)
    command("calibrate", source, new)
    assert (source / "README.md").read_bytes() == card


def test_int8_runs_on_the_cpu_where_there_is_a_gpu(trained, reviews, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_camib.cli.checkpoints.PartialState", lambda cpu: Namespace(device="cuda"))
    command("predict", trained, reviews, "--precision", "int8", "--output", tmp_path / "scored.csv")
    assert len(tiny.read_csv(tmp_path / "scored.csv")) == 160


def test_evaluate_takes_the_runs_fold_and_leaves_out_the_context_that_training_did(quick, tmp_path, capsys):
    layouts.write_mustard(layouts.utterances(widths=(3, 2)), tmp_path)
    data = ["mustard", "--data_dir", tmp_path]
    command("train", "--dataset", *data, "--fold", "2", "--no_use_context", "--output_dir", tmp_path / "run", *quick)
    capsys.readouterr()
    command("evaluate", tmp_path / "run", *data)
    expected = tiny.results_of(tmp_path / "run")["test"]
    assert json.loads(capsys.readouterr().out)["model"] == pytest.approx(expected, abs=1e-6)
    detect = pipeline("multimodal-sarcasm", model=str(tmp_path / "run"))
    assert detect({"text": "good", "context": "bad day"}) == detect({"text": "good"}) | {"ignored": ["context"]}


def test_a_converted_fold_is_remembered_and_another_fold_is_refused(quick, tmp_path):
    layouts.write_mustard(layouts.utterances(widths=(3, 2)), tmp_path)
    write_corpus(load_benchmark_corpus("mustard", tmp_path, fold=2), converted := tmp_path / "elsewhere/converted")
    command("train", "--dataset", converted, "--output_dir", run := tmp_path / "elsewhere/run", *quick)
    tested = [row["id"] for row in tiny.read_csv(run / "predictions.csv")]
    for folder in (tmp_path, converted):
        command("predict", run, "mustard", "--data_dir", folder, "--split", "test", "--output", run / "out.csv")
        assert [row["id"] for row in tiny.read_csv(run / "out.csv")] == tested
    with pytest.raises(SystemExit, match="No test rows are left"):
        command("evaluate", run, "mustard", "--data_dir", tmp_path, "--fold", "0")


def test_a_drawn_split_is_read_with_the_users_own_columns_and_flags(reviews, quick, tmp_path, capsys):
    rows = [row | {"flipped": 1 - int(row["label"]), "clean": "a film"} for row in tiny.read_csv(reviews)]
    table, run = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    command("train", "--dataset", table, "--label_column", "label", "--output_dir", run, *quick)
    command("predict", run, table, "--split", "test", "--text_column", "clean", "--output", run / "out.csv")
    found = tiny.read_csv(run / "out.csv")
    assert [row["id"] for row in found] == [row["id"] for row in tiny.read_csv(run / "predictions.csv")]
    assert "flipped" in found[0] and len({round(float(row["score"]), 5) for row in found}) == 1
    capsys.readouterr()
    command("evaluate", run, table, "--label_column", "flipped")
    accuracy = json.loads(capsys.readouterr().out)["model"]["accuracy"]
    assert accuracy == pytest.approx(1 - tiny.results_of(run)["test"]["accuracy"])


def test_a_test_file_with_no_labels_is_predicted_and_the_drawn_rows_are_evaluated(reviews, quick, tmp_path, said):
    (data := tmp_path / "contest").mkdir()
    shutil.copy(reviews, data / "train.csv")
    (data / "test.csv").write_text("id,text\nnew-1,good film\nnew-2,bad day\n")
    command("train", "--dataset", data, "--output_dir", run := tmp_path / "run", *quick)
    command("predict", run, data, "--split", "test", "--output", run / "out.csv")
    assert [row["id"] for row in tiny.read_csv(run / "out.csv")] == ["new-1", "new-2"]
    command("evaluate", run, data)
    assert "Scored 16 rows" in said.text


def test_split_writes_nothing_when_a_few_groups_allow_no_shift(reviews, tmp_path):
    rows = [
        row | {"id": f"{row['id']}-{show}", "text": f"{row['text']} s{show}", "group": show}
        for show in "abc"
        for row in tiny.read_csv(reviews)[:40]
    ]
    tiny.write_rows(tmp_path / "shows.jsonl", rows)
    arguments = ["split", tmp_path / "shows.jsonl", "--task", "humor", "--output_dir", tmp_path / "shifted"]
    with pytest.raises(SystemExit, match="--ignore_groups"):
        command(*arguments)
    command(*arguments, "--ignore_groups")
    assert read_corpus(tmp_path / "shifted").task == "humor"


def test_calibrate_updates_the_checkpoint_and_its_card(trained, reviews, tmp_path, capsys):
    folder = shutil.copytree(trained, tmp_path / "renamed")
    (tmp_path / "words.txt").write_text("Film\nday\n")
    command("calibrate", folder, reviews, "--tfcd_lexicon", tmp_path / "words.txt", "--tfcd_method", "grid")
    printed = capsys.readouterr().out
    assert all(
        title in printed
        for title in ("16 calibration rows", "No debiasing", "Tuned threshold", "grid (used)", "Shrunk")
    )
    answer = pipeline("multimodal-sarcasm", model=str(folder))("a good film", explain=True)[0]
    assert answer["explanation"]["masked_text"] == "a good [MASK]"
    assert "chosen on 16 rows" in (folder / "README.md").read_text()
    assert (folder / "model.safetensors").read_bytes() == (trained / "model.safetensors").read_bytes()


def test_split_writes_a_data_set_that_trains(reviews, quick, tmp_path, capsys):
    command("split", reviews, "--output_dir", tmp_path / "shifted", "--seed", "3")
    assert "random" in capsys.readouterr().out
    corpus = read_corpus(tmp_path / "shifted")
    assert isinstance(corpus.labels, Labels) and sum(map(len, corpus.splits.values())) == 160
    command("train", "--dataset", tmp_path / "shifted", "--output_dir", tmp_path / "run", *quick)
    assert [row["id"] for row in tiny.read_csv(tmp_path / "run/predictions.csv")] == list(corpus.splits["test"]["id"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --dataset mossi", "Unknown dataset 'mossi'.*mosi"),
        ("train --dataset absent.csv", "absent.csv"),
        ("train --dataset mosi --data_dir absent", "absent"),
        ("train --dataset {reviews} --text_backbone ./absent", "Cannot load the text backbone ./absent"),
        ("train --dataset {reviews} --fold 1", "--fold is for the benchmarks"),
        ("train --dataset {reviews} --modalities text visual", "visual input, but the data has none"),
        ("train --dataset {reviews} --vision_backbone any", "does nothing here"),
        ("train --dataset {reviews} --gradient_accumulation_steps 3", "multiple of 3"),
        ("train --dataset {reviews} --model_name_or_path {trained} --variant plain", "checkpoint's variant is camib"),
        ("train --dataset {reviews} --model_name_or_path {backbone}", "--text_backbone"),
        ("train --dataset {reviews} --output_dir {trained}", "holds a finished run"),
        ("train --dataset {reviews} --num_train_epochs 0", "above 0"),
        ("train --dataset {reviews} --patience -1", "from 0 up"),
        ("train --dataset {reviews} --prediction_loss_only", "needs its validation metrics"),
        ("train --dataset {reviews} --metric_for_best_model acc", "Choose from: loss, accuracy"),
        ("train --dataset {reviews} --resume_from_checkpoint true", "repeat its command"),
        ("train --dataset {reviews} --report_to wanbd", "needs that package"),
        ("train --dataset {reviews} --text_backbone {backbone} --label_smoothing_factor 0.1", "its own loss"),
        ("train --dataset {reviews} --split_seed -1", "must not be negative"),
        ("study --dataset {reviews} --seeds -1", "whole number"),
        ("study --dataset {reviews} --vary dropout=1.5", "below 1"),
        ("study --dataset {reviews} --vary split_seed=1", "share their seeds and rows"),
        ("study --dataset {reviews} --modality_sets text,visual", "not every row has"),
        ("split demo --task humor --output_dir shifted", "labelled for sarcasm"),
        ("train --task humor", "labelled for sarcasm"),
        ("train --modalities acoustic --learning_rate 1e-3", "Use --head_learning_rate"),
        ("predict ./absent {reviews}", "Cannot load the checkpoint"),
        ("predict {trained} {reviews} --output {reviews}", "would replace the input"),
        ("predict {trained} {reviews} --subtitles talk.srt", "--subtitles is for a recording"),
        ("predict {trained} absent.mp4", "absent.mp4"),
        ("predict {backbone} {reviews}", "not a trained sequence classifier"),
        ("evaluate {trained} absent.csv", "absent.csv"),
    ],
)
def test_a_mistake_ends_in_one_message(arguments, message, reviews, trained, backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=f"^Error: .*{message}"):
        command(*arguments.format(reviews=reviews, trained=trained, backbone=backbone).split())
    assert list(tmp_path.iterdir()) == []


def test_a_cut_off_checkpoint_is_an_error(trained, reviews, tmp_path):
    weights = shutil.copytree(trained, tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(SystemExit, match="Cannot load the checkpoint"):
        command("predict", weights.parent, reviews)


def test_help_does_not_import_torch():
    script = """
import sys, hf_camib_command
try:
    hf_camib_command.main(["--help"])
except SystemExit:
    print("torch" in sys.modules)
"""
    printed = tiny.run_python("-c", script)
    assert "predict" in printed and printed.endswith("False\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        command(name, "--help")
    assert COMMANDS[name] in capsys.readouterr().out


def test_predict_replaces_only_its_own_output_in_the_folder_that_it_reads(trained, tmp_path):
    for name in ("test", "train"):
        (tmp_path / f"{name}.csv").write_text(table := f"text,label\ngood {name} ride,1\nbad {name} ride,0\n")
    arguments = ["predict", trained, tmp_path, "--split", "test", "--output"]
    with pytest.raises(SystemExit, match="would replace the input"):
        tiny.command(*arguments, tmp_path / "train.csv")
    assert (tmp_path / "train.csv").read_text() == table
    for _ in range(2):
        tiny.command(*arguments, tmp_path / "scored.csv")
    assert len(tiny.read_csv(tmp_path / "scored.csv")) == 2
