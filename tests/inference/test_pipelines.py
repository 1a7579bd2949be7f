import itertools
import sys

import numpy as np
import pytest
import torch
from datasets import Dataset
from scipy.special import softmax
from transformers import AutoModelForSequenceClassification, pipeline

from hf_camib import InputError, TFCDConfig
from tests import tiny

TEXTS = ["the film was very good", "bad", "a great day", "not a film", "the day", "bad"]
FIXED = TFCDConfig(method="fixed", alpha=0.6, beta=0.4)


@pytest.fixture(scope="module")
def detect(trained):
    return pipeline("multimodal-sarcasm", model=str(trained))


def multimodal(task="multimodal-sarcasm", classes=2, **settings):
    rows = tiny.examples(12, unaligned=["visual"], classes=classes)
    model, processor = tiny.model_and_processor(rows, **settings)
    return pipeline(task, model=model, processor=processor), rows


def scores(answers):
    return [answer["score"] for answer in answers]


def shape_of(answer):
    return [shape_of(item) for item in answer] if isinstance(answer, list) else sorted(answer)


@pytest.mark.parametrize("inputs", ["good", ["good"], ["good", "bad"], {"text": "good"}, [{"text": "good"}]])
@pytest.mark.parametrize("settings", [{}, {"top_k": 1}, {"top_k": None}])
def test_answers_have_the_shape_of_text_classifications(detect, inputs, settings):
    classifier = AutoModelForSequenceClassification.from_config(tiny.text_config())
    stock = pipeline("text-classification", model=classifier, tokenizer=tiny.tokenizer())
    assert shape_of(detect(inputs, **settings)) == shape_of(stock(inputs, **settings))


@pytest.mark.parametrize("batch_size", [None, 1, 4])
def test_every_kind_of_input_keeps_its_order(detect, batch_size):
    expected = scores(detect(text)[0] for text in TEXTS)
    table = Dataset.from_dict({"text": TEXTS})
    for inputs in (
        TEXTS,
        tuple(TEXTS),
        iter(TEXTS),
        table,
        table["text"],
        table.to_pandas(),
        table.to_iterable_dataset(),
    ):
        assert scores(detect(inputs, batch_size=batch_size)) == pytest.approx(expected, abs=1e-5)
    assert len({round(score, 5) for score in expected}) == 5
    assert detect([]) == list(detect(iter([]))) == []


def test_an_endless_stream_is_read_as_needed(detect):
    assert len(list(itertools.islice(detect(itertools.cycle(TEXTS)), 2000))) == 2000


@pytest.mark.parametrize("classes", [2, None])
def test_debiasing_subtracts_both_biases_with_the_other_modalities_blank(classes):
    detect, rows = multimodal("multimodal-sentiment", classes)
    detect.calibrate(rows, FIXED)

    def logits(example):
        return detect.model(**detect.processor(example)).logits[0].detach().numpy()

    row = {"text": "the good film", "acoustic": np.ones((3, 5)), "visual": np.ones((7, 3))}
    label_bias = np.mean([logits("[MASK] " * len(one["text"].split())) for one in rows], axis=0)
    expected = logits(row) - 0.6 * label_bias - 0.4 * logits("the [MASK] film")
    answer = detect(row, explain=True)
    assert answer["score"] == pytest.approx(softmax(expected).max() if classes else expected[0], abs=1e-5)
    assert detect(row)["score"] == pytest.approx(answer["score"], abs=1e-5)
    raw = softmax(logits(row)).max() if classes else logits(row)[0]
    assert detect(row, debias=False)["score"] == pytest.approx(raw, abs=1e-5)
    explanation = answer["explanation"]
    assert explanation["masked_text"] == "the [MASK] film"
    for name, value in {
        "logits": logits(row),
        "label_bias": label_bias,
        "word_bias": logits("the [MASK] film"),
    }.items():
        np.testing.assert_allclose(explanation[name], value, atol=1e-5)


def test_a_words_share_is_the_mean_of_its_pieces_masks():
    detect, _ = multimodal()
    masks = []
    detect.model.camib.mask_generator.register_forward_hook(lambda module, inputs, mask: masks.append(mask.numpy()))
    words = detect({"text": "playing good"}, explain=True)["explanation"]["words"]
    assert [word["word"] for word in words] == ["playing", "good"]
    assert [word["causal_share"] for word in words] == pytest.approx(
        [masks[0][0, 1:3].mean(), masks[0][0, 3].mean()], abs=1e-6
    )


def test_a_score_is_labelled_by_its_side_of_the_scales_midpoint():
    detect, _ = multimodal("multimodal-sentiment", classes=None, label_range=(1, 5))
    with torch.no_grad():
        detect.model.head[-1].weight.zero_()
        for bias, expected in ((-1.5, {"label": "negative", "score": 2}), (1.5, {"label": "positive", "score": 4})):
            detect.model.head[-1].bias.fill_(bias)
            assert expected.items() <= detect("good")[0].items()


def test_an_answer_says_what_was_cut_missing_or_ignored(detect):
    both, rows = multimodal()
    assert set(both(rows[0])) == {"label", "score"}
    assert both({"text": "good", "acoustic": np.ones((1, 5))})["missing"] == ["visual"]
    assert both("good " * 100)[0].items() >= {"truncated": True, "missing": ["acoustic", "visual"]}.items()
    assert detect({"text": "good", "image": "unread.jpg", "visual": np.ones((1, 2))})["ignored"] == ["visual", "image"]


def test_mistakes_say_what_was_expected(detect, trained):
    with pytest.raises(InputError, match=r"trained for sarcasm.*multimodal-sarcasm"):
        pipeline("multimodal-humor", model=str(trained))
    with pytest.raises(InputError, match=r"Input 1: Unknown key 'imge'\. Did you mean 'image'"):
        detect(["good", {"text": "good", "imge": "a.jpg"}])
    with pytest.raises(InputError, match="Expected a string or a dict"):
        detect(None)
    with pytest.raises(InputError, match="Unknown setting 'explian'"):
        detect("good", explian=True)
    with pytest.raises(InputError, match="no TFCD calibration"):
        multimodal()[0]("good", debias=True)
    with pytest.raises(InputError, match="Expected a CaMIB checkpoint"):
        pipeline(
            "multimodal-humor",
            model=AutoModelForSequenceClassification.from_config(tiny.text_config()),
            processor=detect.processor,
        )


def test_a_calibration_is_saved_and_outdates_the_cards_debiased_scores(trained, tmp_path):
    detect = pipeline("multimodal-sarcasm", model=str(trained))
    before = scores(detect(TEXTS))
    detect.calibrate(tiny.examples(20, streams=()), TFCDConfig(method="fixed", alpha=-0.5, beta=0.9, lexicon=["film"]))
    detect.save_pretrained(tmp_path)
    assert scores(pipeline("multimodal-sarcasm", model=str(tmp_path))(TEXTS)) == scores(detect(TEXTS)) != before
    assert "with TFCD" in (trained / "README.md").read_text()
    assert "with TFCD" not in (tmp_path / "README.md").read_text()


def test_int8_is_close_to_float32_and_leaves_the_model_as_it_was():
    detect, rows = multimodal(classes=None, task="multimodal-sentiment")
    threads, exact = torch.get_num_threads(), scores(detect(rows))
    rough = scores(detect(rows, precision="int8"))
    assert 0 < np.std(np.subtract(rough, exact)) < 0.1 * np.std(exact)
    assert np.abs(np.subtract(rough, exact)).max() < 0.15 * np.std(exact)  # The spread misses a shift or one bad row.
    assert scores(detect(rows)) == exact and torch.get_num_threads() == threads
    by_default = pipeline("multimodal-sentiment", model=detect.model, processor=detect.processor, precision="int8")
    assert scores(by_default(rows)) == rough


def test_a_precision_that_cannot_run_is_refused(monkeypatch):
    detect, rows = multimodal()
    with pytest.raises(InputError, match="Unknown precision 'int4'"):
        detect(rows, precision="int4")
    with pytest.raises(InputError, match="BERT-family"):
        multimodal(backbone=tiny.text_config("electra"))[0](rows, precision="int8")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r'pip install "\.\[int8\]"'):
        detect(rows, precision="int8")
