"""TFCD round tiny Hugging Face classifiers with random weights."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from hf_camib.example import Labels
from hf_camib.runtime.errors import InputError
from hf_camib.tfcd import TFCD, TextClassifier, TFCDConfig
from tests.tiny import examples, model_and_processor

FIXED = TFCDConfig(method="fixed", alpha=0.6, beta=0.4)
VOCABULARY = ["[UNK]", "[PAD]", "[MASK]", "_", "i", "love", "hate", "the", "weather", "today"]
ROWS = [{"text": "i love the weather today", "label": "LABEL_1"}, {"text": "hate weather", "label": 0}]


def tiny(kind, **settings):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {} if kind == "gpt2" else {"pad_token": "[PAD]", "mask_token": "[MASK]"}
    config = AutoConfig.for_model(
        kind,
        vocab_size=len(VOCABULARY),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=16,
        initializer_range=0.5,
        pad_token_id=1 if special else None,
        **settings,
    )
    torch.manual_seed(0)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    return AutoModelForSequenceClassification.from_config(config), tokenizer


@pytest.mark.parametrize(("kind", "mask"), [("bert", "[MASK]"), ("roberta", "[MASK]"), ("gpt2", "_")])
def test_debiasing_equals_the_subtraction_done_row_by_row(kind, mask):
    model, tokenizer = tiny(kind)
    tfcd = TFCD(model.train(), tokenizer, config=FIXED)
    tfcd.calibrate(ROWS)
    debiased = tfcd(["hate today", {"words": ["love", "the", "weather"], "context": ["i hate"]}, "the " * 99])
    assert all(module.training for module in model.modules())
    assert (tokenizer.pad_token is None) == (kind == "gpt2")

    def margin(text):
        return np.diff(model.eval()(**tokenizer(text, return_tensors="pt")).logits.detach()).item()

    label_bias = (margin(f"{mask} " * 5) + margin(f"{mask} " * 2)) / 2
    pairs = [
        ("hate today", f"{mask} today"),
        ("i hate love the weather", f"i {mask} {mask} the weather"),
        ("the " * 14, "the " * 14),
    ]
    expected = [margin(text) - 0.6 * label_bias - 0.4 * margin(masked) for text, masked in pairs]
    assert np.diff(debiased)[:, 0] == pytest.approx(expected, abs=1e-4)


def test_a_saved_folder_holds_the_model_and_its_calibration(tmp_path):
    tfcd = TFCD(*tiny("bert", num_labels=1), labels=Labels(range=(1, 5)), config=FIXED)
    tfcd.calibrate([{"text": "i love", "label": 5}, {"text": "i hate", "label": 1}])
    tfcd.save_pretrained(tmp_path)
    loaded = TFCD.from_pretrained(tmp_path)
    assert loaded.labels == Labels(range=(1, 5))
    assert loaded(ROWS) == pytest.approx(tfcd(ROWS))
    assert TFCD(str(tmp_path))(ROWS) == pytest.approx(tfcd(ROWS))


def test_a_calibration_does_not_outlive_its_weights_and_tfcd_json_alone_still_loads(tmp_path):
    model, tokenizer = tiny("bert")
    tfcd = TFCD(model, tokenizer, config=FIXED)
    tfcd.calibrate(ROWS)
    for part in (model, tokenizer, tfcd.calibration):
        part.save_pretrained(tmp_path)
    assert TFCD.from_pretrained(tmp_path).calibration == tfcd.calibration
    tfcd.save_pretrained(tmp_path)
    model.classifier.reset_parameters()
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no TFCD calibration for its weights"):
        TFCD.from_pretrained(tmp_path)


def test_a_classifier_is_loaded_by_name_unless_it_has_no_trained_head(tmp_path):
    model, tokenizer = tiny("bert")
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    assert TFCD(tmp_path).calibrate(ROWS) == TFCD(model, tokenizer).calibrate(ROWS)
    model.bert.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not a trained sequence classifier"):
        TFCD(tmp_path)


def test_classifiers_that_cannot_be_wrapped_are_refused():
    with pytest.raises(InputError, match="needs its tokenizer"):
        TFCD(tiny("bert")[0])
    with pytest.raises(InputError, match="multi-label"):
        TFCD(*tiny("bert", problem_type="multi_label_classification"))


def test_a_classifier_reads_words_before_text_and_a_context_unless_its_config_says_not_to():
    model, tokenizer = tiny("bert")
    example = {"text": "hate", "words": ["love", "today"], "context": ["the weather"]}
    read = TextClassifier(model, tokenizer).encode
    assert tokenizer.decode(read(example)["input_ids"]) == "the weather love today"
    model.config.reads_context = False
    assert tokenizer.decode(read(example)["input_ids"]) == "love today"


def test_a_calibration_is_not_saved_beside_weights_that_changed_after_it(tmp_path):
    model, tokenizer = tiny("bert")
    tfcd = TFCD(model, tokenizer, config=FIXED)
    tfcd.calibrate(ROWS)
    given = TFCD(model, tokenizer, calibration=tfcd.calibration)
    model.classifier.reset_parameters()
    for stale in (tfcd, given):
        with pytest.raises(InputError, match="weights have changed"):
            stale.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())
    tfcd.calibrate(ROWS)
    tfcd.save_pretrained(tmp_path)
    assert TFCD.from_pretrained(tmp_path).calibration == tfcd.calibration


def test_a_camib_model_is_sent_to_its_pipeline(tmp_path):
    model, processor = model_and_processor(examples(4))
    model.save_pretrained(tmp_path)
    for arguments in ((tmp_path,), (model, processor.tokenizer)):
        with pytest.raises(InputError, match="hf_camib pipeline"):
            TFCD(*arguments)
