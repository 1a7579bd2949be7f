import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import ClassLabel, Dataset
from scipy.special import softmax
from transformers import AutoModel, AutoModelForSequenceClassification, pipeline
from transformers.pipelines.pt_utils import KeyDataset

from hf_camib import CamibConfig, CamibForSequenceClassification, CamibModel, CamibProcessor, InputError, TFCDConfig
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


def new_rows(count):
    """Longer than any that `trained` has met."""
    return [row | {"text": "x " * 9 + row["text"]} for row in tiny.examples(count, streams=(), seed=1)]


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
    table = Dataset.from_dict({"text": TEXTS, "stars": range(6)})
    for inputs in (
        TEXTS,
        tuple(TEXTS),
        iter(TEXTS),
        table,
        table["text"],
        table.to_pandas(),
        table.to_pandas()["text"],
        KeyDataset(table, "text"),
        table.to_iterable_dataset(),
    ):
        assert scores(detect(inputs, batch_size=batch_size)) == pytest.approx(expected, abs=1e-5)
    assert len({round(score, 5) for score in expected}) == 5
    assert detect(table.to_pandas().iloc[1]) == detect({"text": TEXTS[1]})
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


def test_the_explained_terms_give_the_score_with_or_without_other_modalities():
    detect, rows = multimodal()
    detect.calibrate(rows)
    temperatures = set()
    for answer in detect([rows[0], rows[0]["text"]], explain=True):
        terms = {name: np.array(value) for name, value in answer["explanation"].items()}
        logits = terms["logits"] - terms["alpha"] * terms["label_bias"] - terms["beta"] * terms["word_bias"]
        logits += terms["shift"] if terms["shift"].size else 0
        assert answer["score"] == pytest.approx(
            softmax(logits / terms["temperature"] + terms.get("word_offset", 0)).max(), abs=1e-6
        )
        temperatures.add(float(terms["temperature"]))
    assert len(temperatures) == 2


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
    detect, rows = multimodal("multimodal-sentiment", classes=None, label_range=(1, 5))
    with torch.no_grad():
        detect.model.head[-1].weight.zero_()
        for bias, expected in ((-1.5, {"label": "negative", "score": 2}), (1.5, {"label": "positive", "score": 4})):
            detect.model.head[-1].bias.fill_(bias)
            assert detect(rows[0]) == expected


def test_an_answer_says_what_was_cut_missing_or_ignored(detect):
    both, rows = multimodal()
    assert set(both(rows[0])) == {"label", "score"}
    assert both({"text": "good", "acoustic": np.ones((1, 5))})["missing"] == ["visual"]
    assert both("good " * 100)[0].items() >= {"truncated": True, "missing": ["acoustic", "visual"]}.items()
    assert [answer.get("unreadable") for answer in detect(["", " ", "🙄", "สวัสดี", "great🙄"])] == [True] * 4 + [None]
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
    with pytest.raises(InputError, match="needs the classifier's tokenizer"):
        pipeline("multimodal-humor", model=AutoModelForSequenceClassification.from_config(tiny.text_config()))
    for task in ("sarcasm", "humor", "classification"):
        with pytest.raises(InputError, match=r"no default model.*hf-camib train"):
            pipeline(f"multimodal-{task}")


def test_a_damaged_processor_is_named_as_the_cause(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "damaged")
    (folder / "processor_config.json").write_text("{")
    with pytest.raises(InputError, match="Cannot load the processor"):
        pipeline("multimodal-sarcasm", model=str(folder))


def test_a_calibration_is_saved_and_outdates_the_cards_debiased_scores(trained, tmp_path):
    detect = pipeline("multimodal-sarcasm", model=str(trained))
    before = scores(detect(TEXTS))
    detect.calibrate(new_rows(20), TFCDConfig(method="fixed", alpha=-0.5, beta=0.9, lexicon=["film"]))
    detect.save_pretrained(tmp_path)
    assert scores(pipeline("multimodal-sarcasm", model=str(tmp_path))(TEXTS)) == scores(detect(TEXTS)) != before
    assert "with TFCD" in (trained / "README.md").read_text()
    assert "with TFCD" not in (tmp_path / "README.md").read_text()


def test_int8_is_close_to_float32_and_follows_the_weights():
    detect, rows = multimodal(classes=None, task="multimodal-sentiment", backbone=tiny.text_config(num_hidden_layers=1))
    exact, rough = scores(detect(rows)), scores(detect(rows, precision="int8"))
    assert 0 < np.std(np.subtract(rough, exact)) < 0.1 * np.std(exact)
    assert np.abs(np.subtract(rough, exact)).max() < 0.15 * np.std(exact)  # The spread misses a shift or one bad row.
    assert scores(detect(rows)) == pytest.approx(exact, abs=1e-6)
    with torch.no_grad():
        detect.model.head[-1].weight.neg_()
    assert scores(detect(rows, precision="int8")) == pytest.approx(scores(detect(rows)), abs=0.15 * np.std(exact))


def test_bfloat16_reads_streams_and_stays_close(tmp_path):
    detect, rows = multimodal(linear_path=True)
    detect.calibrate(rows, FIXED)
    detect.save_pretrained(tmp_path)
    half = pipeline("multimodal-sarcasm", model=str(tmp_path), dtype=torch.bfloat16)
    rows = [*rows, {"text": "good"}, {"visual": rows[0]["visual"]}]
    found = half(rows, explain=True)
    assert half.model.dtype == torch.bfloat16 and all("word_bias" in one["explanation"] for one in found)
    assert scores(found) == pytest.approx(scores(detect(rows)), abs=0.03) and scores(found) != scores(detect(rows))


def test_int8_keeps_the_model_on_the_cpu_where_there_is_a_gpu(monkeypatch):
    model, processor = tiny.model_and_processor(tiny.examples(4))
    monkeypatch.setattr("transformers.pipelines.base.is_torch_cuda_available", lambda: True)
    assert pipeline("multimodal-sarcasm", model=model, processor=processor, precision="int8").device.type == "cpu"


def test_auto_model_loads_the_base(trained):
    assert isinstance(AutoModel.from_pretrained(trained), CamibModel)


def test_the_stock_settings_are_taken(detect):
    long, table = "a good film " * 10, Dataset.from_dict({"review": TEXTS})
    assert detect(long, truncation=True, padding=True, max_length=512) == detect(long)
    assert scores(detect(long, max_length=5, debias=False)) == pytest.approx(scores(detect(long[:11], debias=False)))
    assert detect("good", truncation=False) == detect("good")
    with pytest.raises(InputError, match="longer than the model reads"):
        detect(long, truncation=False)
    assert list(detect(KeyDataset(table, "review"), num_workers=1)) == detect(TEXTS)


def test_calibration_follows_a_class_labels_names():
    detect, rows = multimodal(id2label={0: "plain", 1: "wry"})
    named = [{"text": row["text"], "label": ["plain", "wry"][row["label"]]} for row in rows]
    flipped = Dataset.from_list(named).cast_column("label", ClassLabel(names=["wry", "plain"]))
    assert flipped[0]["label"] == 1
    assert detect.calibrate(flipped) == detect.calibrate(named) == detect.calibrate(pd.DataFrame(named))
    assert detect.calibrate(flipped) != detect.calibrate(list(flipped))


def test_calibration_leaves_out_the_rows_that_the_run_met_also_after_saving(trained, reviews, tmp_path):
    pipeline("multimodal-sarcasm", model=str(trained)).save_pretrained(tmp_path)
    table, validation = pd.read_csv(reviews), tiny.results_of(trained)["data"]["rows"]["validation"]
    detect = pipeline("multimodal-classification", model=str(tmp_path))
    assert detect.calibrate(table).rows == validation < len(table) / 4
    multimodal()[0].save_pretrained(tmp_path)
    assert not (tmp_path / "manifest.json").exists()


@pytest.mark.parametrize("route", ["pipeline", "model", "state_dict"])
def test_changed_weights_lose_their_calibration_and_their_scores(trained, tmp_path, route):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    detect = pipeline("multimodal-sarcasm", model=str(tmp_path))
    model, batch = detect.model.train(), detect.processor([{"text": "good", "label": 1}] * 2)
    debiased, logits = scores(detect(TEXTS)), model(**batch).logits
    assert scores(detect(TEXTS)) == debiased != scores(detect(TEXTS, debias=False))
    logits[:, 0].sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert detect(TEXTS) == detect(TEXTS, debias=False)
    if route == "pipeline":
        detect.save_pretrained(tmp_path)
    else:
        model.save_pretrained(tmp_path, state_dict=model.state_dict() if route == "state_dict" else None)
        assert not (tmp_path / "README.md").exists()
    loaded = pipeline("multimodal-sarcasm", model=str(tmp_path))
    assert loaded(TEXTS) == loaded(TEXTS, debias=False)
    loaded.save_pretrained(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "accuracy" not in card and "holds no TFCD calibration" in card


def test_a_calibration_survives_loading_in_half_precision(trained):
    detect = pipeline("multimodal-sarcasm", model=str(trained), dtype=torch.bfloat16)
    assert scores(detect(TEXTS, debias=True)) != scores(detect(TEXTS, debias=False))


def test_threads_get_the_answers_of_one_thread():
    detect, rows = multimodal()
    detect.calibrate(rows, FIXED)
    detect.model.train()
    calls = [(row, {"max_length": 4 + at, "explain": at % 3 == 0}) for at, row in enumerate(rows)] * 3
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda call: detect(call[0], **call[1]), calls))
    assert scores(found) == pytest.approx(scores(detect(row, **settings) for row, settings in calls), abs=1e-6)
    assert detect.model.training


def test_long_texts_are_read_a_few_at_a_time(detect):
    texts = iter(["good film " * 10_000] * 1024)
    assert next(detect(texts, debias=False))["truncated"]
    assert len(list(texts)) > 990


@pytest.mark.parametrize("classes", [2, None])
def test_an_effect_is_what_the_score_loses_without_that_part(classes):
    detect, rows = multimodal("multimodal-sentiment", classes)
    detect.calibrate(rows, FIXED)
    detect.processor.reads_context = True
    sound, frames = np.arange(20.0).reshape(4, 5), np.ones((7, 3))
    row = {"text": "very good good", "context": "bad", "acoustic": sound, "visual": frames}
    without = {
        0: row | {"context": None, "acoustic": sound[1:]},
        1: row | {"text": "good good", "acoustic": sound[[0, 2, 3]]},
        3: row | {"text": "very good", "acoustic": sound[:3]},
        "text": row | {"text": "[MASK] [MASK] [MASK]", "context": "[MASK]"},
        "acoustic": row | {"acoustic": None},
        "visual": row | {"visual": None},
    }
    for answer in detect(row, explain=True, top_k=None):
        explanation = answer["explanation"]
        effects = dict(enumerate(word["effect"] for word in explanation["words"])) | explanation["modalities"]
        for part, example in without.items():
            (left,) = (one for one in detect(example, top_k=None) if not classes or one["label"] == answer["label"])
            assert effects[part] == pytest.approx(answer["score"] - left["score"], abs=1e-5), part
        assert len({round(effect, 4) for effect in effects.values()}) == 7


def test_an_explanation_takes_one_further_batch_and_skips_the_words_that_were_cut(detect):
    calls = []
    hook = detect.model.head.register_forward_hook(lambda *_: calls.append(1))
    words = detect("good film " * 50, explain=True)[0]["explanation"]["words"]
    hook.remove()
    assert len(calls) == 2
    assert [word["effect"] is None for word in words] == [False] * 10 + [True] * 90


def test_a_model_without_text_answers_explains_and_saves(tmp_path):
    rows = tiny.examples(12, unaligned=["acoustic", "visual"], classes=3)
    processor = CamibProcessor.fit(None, rows)
    config = CamibConfig(reads_text=False, streams=processor.stream_shapes, num_labels=3, fusion_size=12)
    detect = pipeline("multimodal-classification", model=CamibForSequenceClassification(config), processor=processor)
    detect.calibrate(rows)
    detect.save_pretrained(tmp_path)
    loaded = pipeline("multimodal-classification", model=str(tmp_path))
    assert scores(loaded(rows)) == pytest.approx(scores(detect(rows)))
    answer = loaded(rows[0], explain=True)
    assert answer["ignored"] == ["text"] and "unreadable" not in answer
    assert answer["explanation"]["words"] == [] and list(answer["explanation"]["modalities"]) == ["acoustic", "visual"]
    assert "masked_text" not in answer["explanation"]
    with pytest.raises(InputError, match="reads only acoustic and visual input"):
        loaded("good")
    card = (tmp_path / "README.md").read_text()
    assert 'detect({"acoustic": acoustic_rows, "visual": visual_rows})' in card and "It reads no text" in card
    assert 'pipeline("multimodal-classification"' in card


def test_a_model_trained_on_preceding_turns_gets_them_from_each_group(quick, tmp_path):
    rows = [row | {"group": f"talk-{at // 4}"} for at, row in enumerate(tiny.examples(80, streams=()))]
    table = tiny.write_rows(tmp_path / "talks.jsonl", rows)
    tiny.command("train", "--dataset", table, "--context_turns", 2, "--output_dir", run := tmp_path / "run", *quick)
    detect = pipeline("multimodal-classification", model=str(run))
    texts = [row["text"] for row in rows[:8]]
    by_hand = [{"text": text, "context": texts[max(at - 2, at // 4 * 4) : at]} for at, text in enumerate(texts)]
    assert scores(detect(rows[:8])) == scores(detect(by_hand)) != scores(detect(rows[:8], context_turns=0))
    tiny.command("predict", run, table, "--output", tmp_path / "out.csv")
    found = [float(row["score"]) for row in tiny.read_csv(tmp_path / "out.csv")[:8]]
    assert found == pytest.approx(scores(detect(by_hand)), abs=1e-6)
    tiny.command("predict", run, table, "--context_turns", 0, "--output", tmp_path / "out.csv")
    found = [float(row["score"]) for row in tiny.read_csv(tmp_path / "out.csv")[:8]]
    assert found == pytest.approx(scores(detect(texts)), abs=1e-6)
    assert "the 2 preceding turns" in (run / "README.md").read_text()
