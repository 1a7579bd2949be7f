"""Offsets for words, on generated texts and a model that misreads some of their words."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.linear_model import Ridge
from transformers import AutoModelForSequenceClassification, pipeline

from hf_camib import TFCD, InputError, TFCDConfig
from hf_camib.example import Labels
from hf_camib.tfcd.word_offsets import PENALTY, WordOffsets
from tests import tiny

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FILLERS = [f"w{number}" for number in range(40)]
CUES = ["alpha", "beta", "gamma"]


def generated_rows(count, seed, classes=2, cue_share=0.6, long_class=None):
    """Each row may hold its class's cue, which the model does not know, and a clue, which it reads too strongly."""
    random, rows = np.random.default_rng(seed), []
    for label in random.integers(classes, size=count).tolist():
        words = [*random.choice(FILLERS, random.integers(3, 9) + 6 * (label == long_class), replace=False)]
        words += [CUES[label]] * (random.random() < cue_share)
        words += [f"clue{label if random.random() < 0.3 else random.integers(classes)}"]
        rows.append({"text": " ".join(words), "label": label})
    return rows


def calibrated(rows, classes=2, **settings):
    def model(examples):
        return [[6.0 * (f"clue{index}" in one["text"]) + index for index in range(classes)] for one in examples]

    tfcd = TFCD(model, labels=Labels(names=tuple("abc"[:classes])), config=TFCDConfig(masking="random", **settings))
    tfcd.calibrate(rows)
    return tfcd


def accuracy(tfcd, rows):
    return np.mean(tfcd(rows).argmax(axis=1) == [row["label"] for row in rows])


@pytest.mark.parametrize("classes", [2, 3])
def test_words_that_the_model_misses_on_a_new_domain_are_offset(classes):
    rows, test = generated_rows(300, 0, classes), generated_rows(1000, 1, classes)
    tfcd = calibrated(rows, classes)
    assert accuracy(tfcd, test) > accuracy(calibrated(rows, classes, offsets=False), test) + 0.1
    assert "common words" in str(tfcd.calibration.report)
    report, outputs = tfcd.evaluate(test)
    assert outputs == pytest.approx(tfcd(test))
    assert report.metrics["shrunk"]["accuracy"] == pytest.approx(accuracy(tfcd, test))
    assert tfcd.calibration.word_offsets([row["text"] for row in rows]).mean(axis=0) == pytest.approx(0, abs=1e-2)
    with pytest.raises(InputError, match="one text for each row"):
        tfcd.calibration.debias(outputs[:1], outputs[:1], "w")


@pytest.mark.parametrize("copies", [1, 10])
def test_words_that_say_nothing_seldom_get_offsets(copies):
    found = [calibrated(generated_rows(200, seed, cue_share=0) * copies).calibration for seed in range(20)]
    assert sum(bool(one.word_offsets) for one in found) <= 7


def test_a_texts_length_is_not_learnt():
    rows = generated_rows(400, 0, long_class=1)
    texts = [row["text"] for row in rows]
    offsets = np.diff(calibrated(rows).calibration.word_offsets(texts))[:, 0]
    assert offsets.std() > 0.1
    assert abs(np.corrcoef(offsets, [len(text.split()) for text in texts])[0, 1]) < 0.1
    padding = " ".join(f"unseen{number}" for number in range(200))
    assert calibrated(rows).calibration.word_offsets([f"w1 {padding}"]) == pytest.approx(0, abs=0.03)


@pytest.mark.parametrize("settings", [{"shortcut_words": CUES[:2]}, {"word_bias": False}, {"offsets": False}])
def test_there_are_none_for_a_named_shortcut_or_when_they_are_switched_off(settings):
    assert calibrated(generated_rows(300, 0), **settings).calibration.word_offsets is None


def test_the_offsets_are_a_ridge_regression_of_the_errors():
    """With one length, and no opinion from the model, whose log loss then has a curvature of a half."""
    random = np.random.default_rng(0)
    targets = random.integers(2, size=120)
    bags = [
        [CUES[label], *random.choice(FILLERS[:8], 2, replace=False), f"id{row}"] for row, label in enumerate(targets)
    ]
    texts = [" ".join(bag) for bag in bags]
    present = np.array([[word in bag for word in (*CUES, *FILLERS)] for bag in bags]) / 2
    expected = Ridge(PENALTY).fit(present, targets).predict(present) - targets.mean()
    found = WordOffsets.fit(texts, np.zeros((120, 2)), targets)(texts)
    assert found == pytest.approx(np.c_[-expected, expected] / 0.5, abs=1e-3)


@pytest.mark.parametrize("texts", [[""] * 6, ["same"] * 6, [*"abcdef"], ["one"]])
def test_texts_with_nothing_to_learn_from_give_no_offsets(texts):
    assert WordOffsets.fit(texts, np.zeros((len(texts), 2)), np.arange(len(texts)) % 2) is None


def test_case_and_apostrophes_do_not_matter_and_no_text_gets_no_offset():
    rows = [row | {"text": row["text"].replace("alpha", "don't")} for row in generated_rows(300, 0)]
    texts = [f"w1 w2 w3 w4 {word}" for word in ("don't", "DON\u2019T", "do")]
    plain, shouted, other, empty = calibrated(rows).calibration.word_offsets([*texts, ""])
    assert plain == pytest.approx(shouted) and plain != pytest.approx(other, abs=0.1) and not empty.any()


def test_a_saved_pipeline_keeps_and_explains_the_offsets_without_listing_the_words(tmp_path):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(tiny.text_config("bert"))
    model.classifier.bias.data += torch.tensor([0, 4.0])
    detect = pipeline("multimodal-sarcasm", model=model, tokenizer=tiny.tokenizer())
    rows = [row | {"text": row["text"].replace("alpha", "confidential")} for row in generated_rows(200, 0)]
    detect.calibrate(rows)
    detect.save_pretrained(tmp_path)
    assert "confidential" not in (tmp_path / "config.json").read_text()
    assert "common words" in (tmp_path / "README.md").read_text()

    answer = pipeline("multimodal-sarcasm", model=str(tmp_path))({"text": "w1 w2 w3 confidential"}, explain=True)
    terms = {name: np.array(value) for name, value in answer["explanation"].items()}
    logits = terms["logits"] - terms["alpha"] * terms["label_bias"] - terms["beta"] * terms["word_bias"]
    logits = (logits + terms["shift"]) / terms["temperature"] + terms["word_offset"]
    assert np.diff(terms["word_offset"]) < -0.5
    assert [answer["score"], detect("w1 w2 w3 confidential")[0]["score"]] == pytest.approx(
        [softmax(logits).max()] * 2, abs=1e-5
    )
