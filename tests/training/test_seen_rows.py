"""Rows that a model has met stay out of its held-out scores."""

import json
import shutil

import numpy as np
import pytest
from transformers import pipeline

from hf_camib import CamibForSequenceClassification, CamibTrainer, InputError
from hf_camib.data.manifest import Manifest, row_key
from hf_camib.inference.held_out import manifest_of
from tests import tiny
from tests.data import layouts
from tests.tiny import command, write_rows

ONE_EPOCH = ("--num_train_epochs", "1", "--no_debias", "--disable_tqdm", "true")
FIVE_EPOCHS = ("--num_train_epochs", "5")
PARTS = ("train", "train", "dev", "test")


@pytest.fixture
def evaluate(capsys):
    def scores(*arguments):
        capsys.readouterr()
        command("evaluate", *arguments)
        return json.loads(capsys.readouterr().out)["model"]

    return scores


def ids_in(run, split):
    return {row["id"] for row in tiny.read_csv(run / "split.csv") if row["split"] == split}


def new_rows(count):
    return [
        {"id": f"new-{n}", "text": "the " * 9 + "film " * n + "good" * (n % 2), "label": n % 2} for n in range(count)
    ]


def test_a_renamed_shuffled_or_grown_copy_scores_only_unseen_rows(trained, reviews, evaluate, tmp_path, said):
    rows = [{"text": row["text"], "label": row["label"]} for row in reversed(tiny.read_csv(reviews))]
    found = evaluate(trained, write_rows(tmp_path / "copy.jsonl", rows))
    assert found == pytest.approx(tiny.results_of(trained)["test"], abs=1e-5)
    retweets = [row | {"text": f"RT {row['text']}!"} for row in tiny.read_csv(reviews)]
    evaluate(trained, write_rows(tmp_path / "grown.jsonl", retweets + new_rows(3)))
    counts = tiny.results_of(trained)["data"]["rows"]
    assert (
        f"Kept {counts['test'] + 3} test rows, and left out {counts['train']} that the model was trained" in said.text
    )
    evaluate(trained, reviews, "--split", "train")
    assert f"Scored {counts['train']} rows" in said.text


def test_the_runs_columns_and_its_published_test_set_are_remembered(reviews, quick, evaluate, tmp_path, said):
    rows = [
        {"body": row["text"], "text": "a film", "y": row["label"], "part": PARTS[n % 4]}
        for n, row in enumerate(tiny.read_csv(reviews))
    ]
    rows += [row | {"part": "test"} for row in rows[:2]]
    table, run = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    columns = ["--text_column", "body", "--label_column", "y", "--split_column", "part"]
    command("train", "--dataset", table, *columns, "--output_dir", run, *quick, *ONE_EPOCH)
    assert tiny.results_of(run)["data"]["rows"]["test"] == 42
    assert evaluate(run, table.rename(tmp_path / "renamed.jsonl")) == pytest.approx(
        tiny.results_of(run)["test"], abs=1e-5
    )
    evaluate(run, write_rows(tmp_path / "usual_names.jsonl", new_rows(4)))
    assert "Scored 4 rows" in said.text


@pytest.mark.parametrize(
    "flags", ["--context_turns 2", "--modalities text visual --on_missing skip --train_fraction 0.5"]
)
def test_evaluate_repeats_a_run_that_made_contexts_or_skipped_rows(flags, quick, evaluate, tmp_path):
    rows = [row | {"group": f"g{n // 4}"} for n, row in enumerate(tiny.examples(120, ["visual"], longest=20))]
    rows = [row | {"visual": None} if n % 3 == 0 else row for n, row in enumerate(rows)]
    table, run = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    command("train", "--dataset", table, "--output_dir", run, *quick, *ONE_EPOCH, *flags.split())
    assert evaluate(run, table) == pytest.approx(tiny.results_of(run)["test"], abs=1e-6)


def test_further_training_on_a_grown_table_tests_on_no_ancestors_rows(trained, reviews, evaluate, tmp_path):
    other = write_rows(tmp_path / "other.jsonl", [row | {"text": "day " + row["text"]} for row in new_rows(30)])
    command("train", "--dataset", other, "--model_name_or_path", trained, "--output_dir", tmp_path / "a", *ONE_EPOCH)
    grown, run = write_rows(tmp_path / "grown.jsonl", tiny.read_csv(reviews) + new_rows(10)), tmp_path / "b"
    command("train", "--dataset", grown, "--model_name_or_path", tmp_path / "a", "--output_dir", run, *ONE_EPOCH)
    tested = {row["id"] for row in tiny.read_csv(run / "predictions.csv")}
    assert len(tested) >= 14 and not tested & (ids_in(trained, "train") | ids_in(trained, "validation"))
    assert not ids_in(run, "validation") & ids_in(trained, "train")
    assert evaluate(run, grown) == pytest.approx(tiny.results_of(run)["test"], abs=1e-5)


def test_further_training_on_another_fold_is_refused(quick, tmp_path):
    layouts.write_mustard(layouts.utterances(widths=(3, 2)), tmp_path)
    data = ["--dataset", "mustard", "--data_dir", tmp_path, *ONE_EPOCH]
    command("train", *data, "--fold", "0", "--output_dir", tmp_path / "first", *quick)
    with pytest.raises(SystemExit, match="No test rows are left"):
        command(
            "train", *data, "--fold", "1", "--output_dir", tmp_path / "b", "--model_name_or_path", tmp_path / "first"
        )


def test_a_checkpoint_with_no_manifest_finds_its_own_table_or_says_what_it_cannot_know(
    trained, reviews, evaluate, tmp_path, said
):
    folder, expected = shutil.copytree(trained, tmp_path / "run"), tiny.results_of(trained)["test"]
    (folder / "manifest.json").unlink()
    assert evaluate(folder, reviews) == pytest.approx(expected, abs=1e-5)
    # As if a release with another way of drawing had made the split.
    config = json.loads((folder / "config.json").read_text())
    config["record"]["settings"]["split_seed"] = 5
    (folder / "config.json").write_text(json.dumps(config))
    assert evaluate(folder, reviews) == pytest.approx(expected, abs=1e-5)
    assert "cannot know" not in said.text
    evaluate(folder, shutil.copy(reviews, tmp_path / "renamed.csv"))
    assert "cannot know whether it was trained on these" in said.text


def test_a_checkpoint_with_no_manifest_keeps_its_own_table_apart_in_later_training_and_calibration(
    trained, reviews, evaluate, tmp_path
):
    folder, run = shutil.copytree(trained, tmp_path / "first"), tmp_path / "second"
    (folder / "manifest.json").unlink()
    flags = ["--split_seed", "5", "--model_name_or_path", folder, "--output_dir", run]
    command("train", "--dataset", reviews, *flags, *ONE_EPOCH)
    assert ids_in(run, "test") and not ids_in(run, "test") & ids_in(trained, "train")
    command("calibrate", folder, reviews, "--split", "test")
    with pytest.raises(SystemExit, match="that TFCD was calibrated on"):
        evaluate(folder, reviews)


def test_a_calibration_that_fails_leaves_the_earlier_ones_rows_on_record(trained):
    detect = pipeline("multimodal-sarcasm", model=str(trained))
    detect.calibrate(new_rows(6))
    with pytest.raises(InputError, match="no 'label'"):
        detect.calibrate([{"text": "x x x"}])
    assert manifest_of(detect.model).split_of(row_key(new_rows(1)[0])) == "calibration"


def test_memorised_coin_flips_score_as_chance_by_every_route(quick, evaluate, tmp_path):
    random = np.random.default_rng(0)
    rows = [{"body": " ".join(random.choice(tiny.WORDS, 6)), "y": int(random.integers(2))} for n in range(400)]
    rows = [row | {"acoustic": random.normal(size=(1, 300)), "part": PARTS[n % 4]} for n, row in enumerate(rows)]
    table, first, second = write_rows(tmp_path / "flips.jsonl", rows[:390]), tmp_path / "first", tmp_path / "second"
    flags = ["--text_column", "body", "--label_column", "y", "--eval_strategy", "no", "--patience", "0"]
    flags += ["--mute_streams", "false", "--disable_tqdm", "true"]
    command("train", "--dataset", table, "--split_column", "part", "--output_dir", first, *quick, *flags, *FIVE_EPOCHS)
    assert evaluate(first, table, "--split", "train")["accuracy"] > 0.9
    grown = write_rows(tmp_path / "grown.jsonl", [row | {"part": "test"} for row in rows])
    command("calibrate", first, table)
    command("train", "--dataset", grown, "--model_name_or_path", first, "--output_dir", second, *flags, *ONE_EPOCH)
    for scores in (evaluate(first, table), evaluate(first, grown), tiny.results_of(second)["test"]):
        assert scores["accuracy"] < 0.7


def test_the_trainer_saves_its_rows_and_its_ancestors(tmp_path):
    first, second, checked, unseen = (tiny.examples(4, seed=seed, longest=30) for seed in range(4))
    model, processor = tiny.model_and_processor(first)
    for rows in (first, second):
        arguments = tiny.training_arguments(tmp_path)
        trainer = CamibTrainer(model, arguments, processing_class=processor, train_dataset=rows, eval_dataset=checked)
        trainer.train()
        trainer.save_model()
        model = CamibForSequenceClassification.from_pretrained(tmp_path)
    saved = Manifest.from_pretrained(tmp_path)
    found = [saved.split_of(row_key(rows[0])) for rows in (first, second, checked, unseen)]
    assert saved.complete and found == ["train", "train", "validation", None]


def test_weights_that_were_trained_elsewhere_no_longer_claim_a_complete_manifest(trained, tmp_path):
    model = CamibForSequenceClassification.from_pretrained(folder := shutil.copytree(trained, tmp_path / "run"))
    assert manifest_of(model).complete
    model.head[0].weight.data += 0.1
    assert not manifest_of(model).complete and manifest_of(model).rows["train"]
    model.save_pretrained(folder)
    for saved in (model, CamibForSequenceClassification.from_pretrained(folder)):
        assert not manifest_of(saved).complete


def test_columns_given_by_number_are_remembered(reviews, quick, evaluate, tmp_path):
    (table := tmp_path / "rows.csv").write_text(reviews.read_text().partition("\n")[2])
    columns = ["--text_column", "2", "--label_column", "3"]
    command("train", "--dataset", table, *columns, "--output_dir", tmp_path / "run", *quick, *ONE_EPOCH)
    expected = pytest.approx(tiny.results_of(tmp_path / "run")["test"], abs=1e-5)
    assert evaluate(tmp_path / "run", table) == expected
    assert evaluate(tmp_path / "run", table.rename(tmp_path / "renamed.csv")) == expected
    other = [{"label": row["label"], "text": row["text"], "id": row["id"]} for row in new_rows(4)]
    assert evaluate(tmp_path / "run", write_rows(tmp_path / "other.jsonl", other))
