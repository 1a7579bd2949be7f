import json
import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score
from transformers import AutoModelForSequenceClassification, pipeline

from hf_camib import load_benchmark
from hf_camib.training.arguments import Settings
from hf_camib.training.run import fit, prepare
from hf_camib.training.small_backbone import save_small_backbone
from tests import tiny
from tests.tiny import command, write_rows


def test_the_folder_holds_results_that_its_predictions_bear_out(trained):
    results, rows = tiny.results_of(trained), tiny.read_csv(trained / "predictions.csv")
    labels = [row["label"] for row in rows]
    assert results["test"]["accuracy"] == accuracy_score(labels, [row["prediction"] for row in rows]) > 0.9
    debiased = f1_score(labels, [row["prediction_debiased"] for row in rows], pos_label="sarcastic")
    assert results["test_debiased"]["f1"] == pytest.approx(debiased)
    history = [entry["eval_f1_macro"] for entry in results["history"] if "eval_f1_macro" in entry]
    assert results["validation"]["f1_macro"] == pytest.approx(max(history))
    assert history[int(results["best_epoch"]) - 1] == max(history)
    assert {entry["epoch"] for entry in results["history"] if "loss_causal" in entry} >= {*range(1, len(history) + 1)}
    assert not (trained / "checkpoints").exists()
    for part in ("validation", "test", "test_debiased", "baseline"):
        assert all(
            0 <= low <= results[part][name] <= high <= 1 for name, (low, high) in results["intervals"][part].items()
        )
    assert results["intervals"]["test"]["accuracy"][0] < 0.85


def test_a_recipe_yields_to_the_settings_file_and_both_to_flags(tmp_path):
    paper = {"batch_size": 32, "num_train_epochs": 15, "learning_rate": 1e-5, "dropout": 0.1, "fusion_size": 512}
    assert (
        paper.items() | {("lambda1", 1.0), ("lambda2", 0.7), ("beta", 1e-2)}
        <= Settings({"dataset": "mosei"}).values.items()
    )
    (tmp_path / "found.json").write_text('{"lambda1": 0.4, "lambda2": 0.5}')
    settings = Settings({"dataset": "mosei", "settings": str(tmp_path / "found.json"), "lambda2": 0.0})
    assert (settings.model.lambda1, settings.model.lambda2, settings.model.beta) == (0.4, 0.0, 1e-2)
    assert Settings({"seed": 1}).output_dir != Settings({"seed": 2}).output_dir
    assert Settings({"seed": 1}).output_dir == Settings({"seed": 1, "overwrite": True}).output_dir


@pytest.mark.parametrize(
    ("flags", "rate"),
    [
        ({}, None),
        ({"modalities": ["text", "visual"]}, None),
        ({"modalities": ["visual"]}, 3e-4),
        ({"modalities": ["visual"], "learning_rate": 1e-3}, None),
    ],
)
def test_a_benchmarks_model_with_no_text_is_not_trained_at_a_backbones_rate(flags, rate):
    assert Settings({"dataset": "mosi", **flags}).run.head_learning_rate == rate


@pytest.mark.parametrize("same_labels", [True, False])
def test_going_on_from_a_checkpoint_keeps_all_but_a_head_for_other_labels(same_labels, trained, reviews, tmp_path):
    table = reviews if same_labels else write_rows(tmp_path / "scores.jsonl", tiny.examples(40, (), classes=None))
    flags = [] if same_labels else ["--label_range", "-3", "3"]
    still = ["--learning_rate", "1e-12", "--head_learning_rate", "1e-12", "--num_train_epochs", "1", "--no_debias"]
    command(
        "train", "--dataset", table, "--model_name_or_path", trained, "--output_dir", tmp_path / "on", *still, *flags
    )
    before, after = (AutoModelForSequenceClassification.from_pretrained(one) for one in (trained, tmp_path / "on"))
    assert after.config.tfcd is None
    assert (after.config.num_labels, after.config.task) == ((2, "sarcasm") if same_labels else (1, None))
    for name, weight in before.state_dict().items():
        if same_labels or "head" not in name:
            torch.testing.assert_close(after.state_dict()[name], weight)


@pytest.mark.parametrize(
    ("flags", "modalities", "rows"),
    [
        ("", ["text", "acoustic"], 60),
        ("--modalities text visual --on_missing blank", ["text", "visual"], 60),
        ("--modalities text visual --on_missing skip", ["text", "visual"], 45),
        ("--modalities text --rows_with visual", ["text"], 45),
        ("--modalities text visual", None, None),
    ],
)
def test_a_modality_that_some_rows_lack(flags, modalities, rows, quick, tmp_path, said):
    examples = tiny.examples(60)
    for example in examples[::4]:
        del example["visual"]
    arguments = [
        "train",
        "--dataset",
        write_rows(tmp_path / "rows.jsonl", examples),
        "--output_dir",
        tmp_path / "run",
        *quick,
    ]
    if modalities is None:
        with pytest.raises(SystemExit, match=r"45 of 60 rows have visual.*--on_missing"):
            command(*arguments, *flags.split())
        return
    command(*arguments, *flags.split())
    results = tiny.results_of(tmp_path / "run")
    assert (results["settings"]["modalities"], sum(results["data"]["rows"].values())) == (modalities, rows)
    assert flags or "45 of 60 rows have visual input, so it is left out" in said.text


@pytest.mark.parametrize("flags", ["loss_breir", "loss_visual_task", "loss_alignment --variant no_iv"])
def test_a_loss_that_the_model_lacks_cannot_choose_the_epoch(flags, reviews, quick):
    arguments = ["train", "--dataset", reviews, *quick, "--dry_run", "--metric_for_best_model"]
    with pytest.raises(SystemExit, match=r"losses: .*loss_brier, loss_causal.*loss_text_task"):
        command(*arguments, *flags.split())
    command(*arguments, "eval_loss_alignment")


def test_balanced_classes_get_equal_total_weight(quick, tmp_path):
    rows = [row | {"label": int(number % 5 == 0)} for number, row in enumerate(tiny.examples(100, ()))]
    command(
        "train",
        "--dataset",
        write_rows(tmp_path / "rows.jsonl", rows),
        "--balance_classes",
        "--output_dir",
        tmp_path / "run",
        *quick,
    )
    weights = json.loads((tmp_path / "run/config.json").read_text())["class_weights"]
    assert weights == pytest.approx([1 / (2 * 0.8), 1 / (2 * 0.2)], rel=0.05)


def test_a_dry_run_shows_the_data_and_writes_nothing(reviews, quick, tmp_path, capsys, said):
    command("train", "--dataset", reviews, "--dry_run", "--max_length", "6", "--output_dir", tmp_path / "run", *quick)
    shown = capsys.readouterr().out
    assert "Cut to 6 tokens" in shown and "validation" in shown
    assert "text alone" in said.text
    assert list(tmp_path.iterdir()) == []


def test_overwrite_replaces_the_run_and_leaves_other_files(trained, reviews, quick, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    command("train", "--dataset", reviews, "--output_dir", folder, "--variant", "plain", "--overwrite", *quick)
    assert tiny.results_of(folder)["settings"]["variant"] == "plain"
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["README.md", "manifest.json"])
def test_a_folders_own_file_is_not_replaced_unasked(name, reviews, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit, match=f"already has a {name}"):
        command("train", "--dataset", reviews, "--output_dir", tmp_path)


def test_three_real_modalities_train_and_predict_split_by_video(shared_data, english_backbone, quick, tmp_path):
    quick = [*quick, "--text_backbone", english_backbone]
    command("train", "--dataset", "mosi", "--data_dir", shared_data / "mosi-aligned", "--output_dir", tmp_path, *quick)
    videos = {(row["id"].split("[")[0].split("$")[0], row["split"]) for row in tiny.read_csv(tmp_path / "split.csv")}
    assert len(videos) == 10 and len({split for _, split in videos}) == 3
    (rows,) = load_benchmark("mosi", shared_data / "mosi-aligned").values()
    answers = dict(zip(rows["id"], pipeline("multimodal-sentiment", model=str(tmp_path))(rows), strict=True))
    for row in tiny.read_csv(tmp_path / "predictions.csv"):
        assert "missing" not in answers[row["id"]]
        assert answers[row["id"]]["score"] == pytest.approx(float(row["prediction_debiased"]), abs=1e-5)


def test_a_converted_benchmark_keeps_its_recipe(tmp_path):
    (tmp_path / "hf_camib_corpus.json").write_text('{"name": "mosei"}')
    assert Settings({"dataset": str(tmp_path)}).model.lambda1 == 1.0


def test_text_that_the_backbone_cannot_read_stops_the_run(quick, tmp_path):
    rows = [{"text": f"หนังเรื่องนี้{'ดี' * number} good", "label": number % 2} for number in range(30)]
    with pytest.raises(SystemExit, match=r"cannot read 24 of the 24.*xlm-roberta"):
        command(
            "train", "--dataset", write_rows(tmp_path / "rows.jsonl", rows), "--output_dir", tmp_path / "run", *quick
        )


def test_shortcut_words_are_kept_from_the_model_and_remembered(quick, tmp_path):
    rows = [row | {"text": row["text"] + " x" * row["label"]} for row in tiny.examples(60, (), longest=20)]
    (tmp_path / "words.txt").write_text("X\n")
    flags = ["--shortcut_words", tmp_path / "words.txt", "--no_debias", "--output_dir", tmp_path / "run", *quick]
    command("train", "--dataset", write_rows(tmp_path / "rows.jsonl", rows), *flags)
    planted, clean = pipeline("multimodal-sarcasm", model=str(tmp_path / "run"))(["a film x", "a film"])
    assert planted["score"] == pytest.approx(clean["score"], abs=1e-6)
    assert [word.lower() for word in tiny.results_of(tmp_path / "run")["settings"]["shortcut_words"]] == ["x"]


def test_a_domain_column_stops_a_model_leaning_on_the_domain(tmp_path, capsys):
    """One feature is the label with noise. The other is the domain, which agrees with it in 95% of training rows."""
    random, rows = np.random.default_rng(0), []
    for split, count, every in (("train", 400, 20), ("validation", 80, 2), ("test", 200, 2)):
        for number in range(count):
            label = number % 2
            site = label ^ (number // 2 % every == 0)
            features = [[label + random.normal(0, 0.45), site]]
            rows.append({"visual": features, "label": label, "site": "ab"[site], "split": split})
    flags = ["--dataset", write_rows(tmp_path / "rows.jsonl", rows), "--fusion_size", "16", "--no_debias"]
    flags += ["--head_learning_rate", "5e-3", "--num_train_epochs", "4", "--batch_size", "50", "--disable_tqdm", "true"]
    command("train", *flags, "--output_dir", tmp_path / "leaning")
    command("train", *flags, "--output_dir", tmp_path / "run", "--domain_column", "site")
    results = tiny.results_of(tmp_path / "run")
    by_pair, leaning = {}, {}
    for name, found in (("run", by_pair), ("leaning", leaning)):
        for given, row in zip(rows[480:], tiny.read_csv(tmp_path / name / "predictions.csv"), strict=True):
            found.setdefault((given["site"], given["label"]), []).append(row["label"] == row["prediction"])
    assert min(map(np.mean, by_pair.values())) > min(map(np.mean, leaning.values())) + 0.2
    assert results["test"]["accuracy"] > 0.82  # The best possible is 0.867.
    domains = results["domains"]["test"]
    assert domains["worst_group_accuracy"] == pytest.approx(min(map(np.mean, by_pair.values())))
    assert domains["scores"]["b"]["accuracy"] == pytest.approx(np.mean(by_pair["b", 0] + by_pair["b", 1]))
    history = [log["eval_worst_group_accuracy"] for log in results["history"] if "eval_loss" in log]
    assert results["domains"]["validation"]["worst_group_accuracy"] == max(history)
    assert "Worst pair" in capsys.readouterr().out
    assert pipeline("multimodal-humor", model=str(tmp_path / "run"))({"visual": [[1.5, 0]]})["label"] == "1"


def test_scores_with_domains_keep_the_epoch_whose_worst_error_is_least(quick, tmp_path):
    rows = [row | {"site": "ab"[n % 2]} for n, row in enumerate(tiny.examples(80, (), classes=None, longest=20))]
    flags = ["--domain_column", "site", "--label_range", "-3", "3", "--no_debias", "--output_dir", tmp_path / "run"]
    command("train", "--dataset", write_rows(tmp_path / "rows.jsonl", rows), *flags, *quick)
    results = tiny.results_of(tmp_path / "run")
    history = [log["eval_worst_group_mae"] for log in results["history"] if "eval_loss" in log]
    assert results["domains"]["validation"]["worst_group_mae"] == pytest.approx(min(history), abs=1e-5) != max(history)


@pytest.mark.parametrize(
    ("launched", "flags", "native", "expected"),
    [
        ("no", {}, True, "bf16"),
        ("no", {}, False, "fp16"),
        ("fp16", {}, True, None),
        ("no", {"bf16": False}, True, None),
    ],
)
def test_a_gpu_gets_mixed_precision_unless_one_is_named(launched, flags, native, expected, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launched)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: native)
    assert Settings(flags).default_precision(torch.device("cuda"), None) == expected


@pytest.mark.parametrize(("dim", "native", "expected"), [(512, True, "bf16"), (512, False, "no"), (16, True, "no")])
def test_a_cpu_trains_in_bf16_where_that_is_faster(dim, native, expected, reviews, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    save_small_backbone(tmp_path / "backbone", tiny.WORDS, hidden_size=dim)
    flags = {"dataset": str(reviews), "text_backbone": str(tmp_path / "backbone"), "use_cpu": True, "max_steps": 1}
    trainer = fit(prepare(Settings(flags | {"output_dir": str(tmp_path / "run"), "save_strategy": "no"})))
    assert trainer.accelerator.mixed_precision == expected
    assert trainer.model.dtype == torch.float32


def test_a_path_with_backslashes_is_not_published(reviews, backbone, quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (lexicon := tmp_path / "private\\words.txt").parent.mkdir(exist_ok=True)
    lexicon.write_text("good")
    command("train", "--dataset", reviews, "--output_dir", "run", *quick, "--tfcd_lexicon", "private\\words.txt")
    assert tiny.results_of(tmp_path / "run")["settings"]["tfcd_lexicon"] == "words.txt"


def test_the_record_says_whether_the_model_has_a_linear_path(trained):
    assert tiny.results_of(trained)["settings"]["linear_path"] is False
