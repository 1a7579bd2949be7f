import json

import pytest
import torch
from huggingface_hub import ModelCard
from scipy.special import softmax
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForSequenceClassification, ByT5Tokenizer, PreTrainedTokenizerFast, pipeline
from transformers.pipelines import check_task

from hf_camib import TFCD, InputError, TFCDConfig
from tests import tiny
from tests.data import layouts
from tests.tiny import command

TEXTS = ["the film  was\ngood", "bad", "a great day", "not very good " * 60]
WEIGHTS = {"method": "fixed", "alpha": 0.6, "beta": 0.4}
FIXED = ["--tfcd_method", "fixed", "--tfcd_alpha", "0.6", "--tfcd_beta", "0.4"]


def classifier(model_type="bert", **settings):
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(tiny.text_config(model_type, **settings)).eval()


def save(folder, **settings):
    classifier(**settings).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "stock", id2label={0: "NEGATIVE", 1: "POSITIVE"})


def positive(answers):
    return [next(one["score"] for one in answer if one["label"] == "POSITIVE") for answer in answers]


def unpadded_tokenizer():
    words = Tokenizer(models.WordLevel({token: at for at, token in enumerate(tiny.VOCABULARY)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words)


@pytest.mark.parametrize(
    ("model_type", "tokenizer", "settings"),
    [
        ("bert", tiny.tokenizer, {"num_labels": 3}),
        ("bert", ByT5Tokenizer, {"vocab_size": 384}),  # It gives no offsets, and sees white space.
        ("gpt2", unpadded_tokenizer, {"bos_token_id": 2, "eos_token_id": 3}),
    ],
)
def test_answers_are_the_stock_pipelines(model_type, tokenizer, settings):
    parts = {"model": classifier(model_type, **settings), "tokenizer": tokenizer()}
    parts["tokenizer"].model_max_length = 100
    expected = pipeline("text-classification", **parts)(TEXTS, truncation=True)
    found = pipeline("multimodal-classification", **parts)(TEXTS)
    assert found.pop()["truncated"] and found == [
        one | {"score": pytest.approx(one["score"], abs=1e-5)} for one in expected[:-1]
    ]


def test_notes_and_explanations(folder):
    detect = pipeline("multimodal-sentiment", model=str(folder))
    assert [answer.get("unreadable") for answer in detect(["", "🙄", "good"])] == [True, True, None]
    assert detect({"text": "good", "context": "so", "image": "a.jpg"})["ignored"] == ["context", "image"]
    (explained,) = (one for one in detect("not good", explain=True, top_k=None) if one["label"] == "POSITIVE")
    left = positive(detect(["good", "not"], top_k=None))
    effects = [word["effect"] for word in explained["explanation"]["words"]]
    assert effects == pytest.approx([explained["score"] - score for score in left], abs=1e-5)


def test_the_commands_calibrate_a_copy_that_gives_tfcds_answers(folder, reviews, tmp_path, capsys):
    rows = [{"text": row["text"], "label": int(row["label"])} for row in tiny.read_csv(reviews)]
    tfcd = TFCD(str(folder), config=TFCDConfig(**WEIGHTS, shortcut_words=["day"]))
    tfcd.calibrate(rows)
    expected = softmax(tfcd(TEXTS), axis=1)[:, 1]
    command("calibrate", folder, reviews, "--output_dir", copy := tmp_path / "copy", *FIXED, "--shortcut_words", "day")
    detect = pipeline("multimodal-sentiment", model=str(copy))
    assert positive(detect(TEXTS, top_k=None)) == pytest.approx(expected, abs=1e-5)
    assert positive(detect(TEXTS, top_k=None, debias=False)) != pytest.approx(expected, abs=1e-3)
    assert softmax(TFCD.from_pretrained(copy)(TEXTS), axis=1)[:, 1] == pytest.approx(expected, abs=1e-5)
    card = ModelCard.load(copy / "README.md")
    assert check_task(card.data.pipeline_tag)[1]["impl"] is type(detect)
    assert "not `text-classification`" in card.text and "from every input: day" in card.text

    table = tiny.write_rows(tmp_path / "new.jsonl", [{"text": f"x {text}", "label": "positive"} for text in TEXTS])
    command("predict", copy, table, "--output", tmp_path / "out.csv")
    found = [float(row["probability_POSITIVE"]) for row in tiny.read_csv(tmp_path / "out.csv")]
    assert found == pytest.approx(softmax(tfcd([f"x {text}" for text in TEXTS]), axis=1)[:, 1], abs=1e-5)
    capsys.readouterr()
    command("evaluate", copy, table)
    assert json.loads(capsys.readouterr().out)["debiased"]["accuracy"] == sum(score > 0.5 for score in found) / 4


def test_a_benchmarks_classes_are_matched_to_the_classifiers_own_names(tmp_path, capsys):
    layouts.write_mustard(layouts.utterances(widths=(3, 2)), tmp_path)
    accuracies = []
    for names in (["non_irony", "irony"], ["irony", "non_irony"]):
        folder = save(tmp_path / names[0], id2label=dict(enumerate(names)))
        command("evaluate", folder, "mustard", "--data_dir", tmp_path, "--fold", "0", "--split", "train")
        accuracies.append(json.loads(capsys.readouterr().out)["model"])
    assert accuracies[0]["accuracy"] == pytest.approx(1 - accuracies[1]["accuracy"])
    assert accuracies[0]["ece"] != accuracies[1]["ece"]


def test_a_copy_keeps_the_classifiers_own_card_behind_a_pointer_to_our_pipeline(folder, reviews, tmp_path):
    (folder / "README.md").write_text("---\nlicense: mit\npipeline_tag: text-classification\n---\n# Mine\n")
    command("calibrate", folder, reviews, "--output_dir", tmp_path / "copy")
    card = ModelCard.load(tmp_path / "copy/README.md")
    assert (card.data.license, card.data.pipeline_tag) == ("mit", "multimodal-classification")
    assert card.text.index('pipeline("multimodal-classification", model=...)') < card.text.index("# Mine")


def test_a_calibration_in_a_file_of_its_own_is_applied(folder):
    tfcd = TFCD(str(folder), config=TFCDConfig(**WEIGHTS))
    tfcd.calibrate(tiny.examples(8, streams=()))
    tfcd.calibration.save_pretrained(folder)
    found = positive(pipeline("multimodal-sentiment", model=str(folder))(TEXTS, top_k=None))
    assert found == pytest.approx(softmax(tfcd(TEXTS), axis=1)[:, 1], abs=1e-5)


def test_a_context_is_read_as_it_was_when_the_calibration_was_made(folder, tmp_path):
    rows, config = [row | {"context": "a bad day"} for row in tiny.examples(8, streams=())], TFCDConfig(**WEIGHTS)
    tfcd, detect = TFCD(str(folder), config=config), pipeline("multimodal-sentiment", model=str(folder))
    tfcd.calibrate(rows)
    tfcd.save_pretrained(tmp_path / "pairs")
    detect.calibrate(rows, config)
    detect.save_pretrained(tmp_path / "texts")
    pairs, texts = (pipeline("multimodal-sentiment", model=str(tmp_path / name)) for name in ("pairs", "texts"))
    assert positive(pairs(rows, top_k=None)) == pytest.approx(softmax(tfcd(rows), axis=1)[:, 1], abs=1e-5)
    assert texts(rows[0]) == texts({"text": rows[0]["text"]}) | {"ignored": ["context"]}
    explained = pairs({"text": "good", "context": "so bad"}, explain=True)["explanation"]["words"]
    assert [word["word"] for word in explained if word["effect"] is not None] == ["so", "bad", "good"]


def test_a_regression_model_needs_its_scale_only_to_be_calibrated(tmp_path):
    folder = save(tmp_path / "stars", num_labels=1, problem_type="regression")
    expected = pipeline("text-classification", model=str(folder))("good")[0]["score"]
    assert pipeline("multimodal-sentiment", model=str(folder))("good") == [
        {"label": "score", "score": pytest.approx(expected, abs=1e-5)}
    ]
    table = tiny.write_rows(tmp_path / "rows.jsonl", tiny.examples(20, streams=(), classes=None))
    with pytest.raises(SystemExit, match="--label_range"):
        command("calibrate", folder, table)
    command("calibrate", folder, table, "--label_range", "-3", "3")
    assert pipeline("multimodal-sentiment", model=str(folder))("good")[0]["label"] in ("positive", "negative")


def test_a_model_that_is_no_trained_single_label_classifier_is_refused(backbone, tmp_path):
    with pytest.raises(InputError, match="would be random"):
        pipeline("multimodal-sentiment", model=str(backbone))
    with pytest.raises(InputError, match="multi-label"):
        pipeline("multimodal-sentiment", model=str(save(tmp_path, problem_type="multi_label_classification")))


def test_sentiment_has_a_default_model(folder, monkeypatch):
    default = check_task("multimodal-sentiment")[1]["default"]
    assert default["model"][0] == check_task("text-classification")[1]["default"]["model"][0]
    monkeypatch.setitem(default, "model", (str(folder), "main"))
    assert pipeline("multimodal-sentiment")("good") == pipeline("multimodal-sentiment", model=str(folder))("good")
