"""A pipeline keeps what it derives from a model's weights, and must notice when they change."""

import copy

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, pipeline

from hf_camib import TFCDConfig
from hf_camib.export import checked
from tests import tiny
from tests.speedups.test_application import WIDE
from tests.speedups.test_onednn import operators_of

ROWS = tiny.examples(4, longest=20)
FIXED = TFCDConfig(method="fixed", alpha=0.6, beta=0)


def new_pipeline(seed=0, **settings):
    model, processor = tiny.model_and_processor(ROWS, tiny.text_config(**WIDE), seed=seed)
    return pipeline("multimodal-sarcasm", model=model, processor=processor, **settings)


def probabilities(detect, **settings):
    answers = detect(ROWS, top_k=None, **settings)
    return [min(answer, key=lambda one: one["label"])["score"] for answer in answers]


def plain_probabilities(detect):
    return detect.model(**detect.processor(ROWS)).logits.softmax(-1)[:, 0].tolist()


def key_weight(detect):
    return detect.model.text_model.encoder.layer[0].attention.self.key_proj.weight


def fused_step(detect, part):
    detect.model(**detect.processor(ROWS)).loss.backward()
    torch.optim.AdamW(part.parameters(), lr=0.05, weight_decay=0, fused=True).step()


TRAININGS = {
    "a fused step": lambda detect: fused_step(detect, detect.model),
    "a fused step of the head": lambda detect: fused_step(detect, detect.model.head),
    "a fused step of the embeddings": lambda detect: fused_step(detect, detect.model.get_input_embeddings()),
    "other weights": lambda detect: detect.model.load_state_dict(new_pipeline(seed=1).model.state_dict()),
    "through .data": lambda detect: key_weight(detect).data.mul_(-2),
}
CHANGES = TRAININGS | {
    "one row": lambda detect: key_weight(detect).data[5].fill_(3),
    "one value": lambda detect: key_weight(detect).detach()[5, 5].fill_(300),
    "one column": lambda detect: detect.model.text_model.encoder.rel_embeddings.weight.data[:, 5].fill_(3),
    "an attribute": lambda detect: setattr(detect.model.camib.fusion.norm, "eps", 10.0),
    "a module": lambda detect: detect.model.head.__setitem__(1, torch.nn.Tanh()),
}


@pytest.mark.parametrize(("change", "backend"), [*((change, "torch") for change in CHANGES), ("one row", "onnx")])
def test_answers_follow_a_change_of_the_model(change, backend):
    detect = new_pipeline(backend=backend)
    before = probabilities(detect)
    CHANGES[change](detect)
    assert probabilities(detect) == pytest.approx(plain_probabilities(detect), abs=1e-5)
    assert probabilities(detect) != pytest.approx(before, abs=1e-3)


@pytest.mark.parametrize("change", TRAININGS)
def test_a_calibration_lapses_with_its_weights(change):
    detect = new_pipeline()
    detect.calibrate(ROWS, FIXED)
    assert probabilities(detect) != pytest.approx(plain_probabilities(detect), abs=1e-3)
    TRAININGS[change](detect)
    assert probabilities(detect) == pytest.approx(plain_probabilities(detect), abs=1e-5)


def test_answers_follow_a_switch_of_adapters():
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(tiny.text_config("bert"))
    model.add_adapter(LoraConfig(target_modules=["query", "value"], init_lora_weights=False))
    tasks = ("multimodal-sentiment", "text-classification")
    detect, stock = (pipeline(task, model=model.eval(), tokenizer=tiny.tokenizer()) for task in tasks)
    seen = []
    for switch in (model.enable_adapters, model.disable_adapters, model.enable_adapters):
        switch()
        seen.append(detect("a good day")[0]["score"])
        assert seen[-1] == pytest.approx(stock("a good day")[0]["score"], abs=1e-5)
    assert seen[0] != pytest.approx(seen[1], abs=1e-3)


def test_a_change_of_dtype_or_a_copy_keeps_the_answers_and_the_calibration():
    detect = new_pipeline()
    detect.calibrate(ROWS, FIXED)
    expected = pytest.approx(probabilities(detect), abs=1e-5)
    assert probabilities(copy.deepcopy(detect), debias=True) == expected
    detect.model.double()
    assert probabilities(detect, debias=True) == expected


def test_a_copy_drops_its_calibration_when_it_is_trained(tmp_path):
    detect = new_pipeline()
    detect.calibrate(ROWS, FIXED)
    detect.save_pretrained(tmp_path)
    loaded = pipeline("multimodal-sarcasm", model=str(tmp_path))
    probabilities(loaded, debias=True)
    copied = copy.deepcopy(loaded)
    fused_step(copied, copied.model)
    assert probabilities(copied) == pytest.approx(plain_probabilities(copied), abs=1e-5)


def test_a_graph_is_made_once_while_the_answers_cannot_change(monkeypatch):
    made, write_graph = [], checked.write_graph
    monkeypatch.setattr(checked, "write_graph", lambda *given: made.append(write_graph(*given)))
    detect = new_pipeline(backend="onnx")
    for step in (detect.model.train, detect.model.eval, *[lambda: detect.calibrate(ROWS, FIXED)] * 2):
        step()
        probabilities(detect)
    assert len(made) == 1


def test_a_nan_in_an_unused_weight_is_no_change():
    detect = new_pipeline()
    detect.model.get_input_embeddings().weight.data[-1] = torch.nan
    first, second = (operators_of(lambda: probabilities(detect)) for _ in range(2))
    assert "aten::flip" in first and "aten::flip" not in second  # The positions are projected once.


def test_a_pipeline_leaves_a_models_own_hidden_states_as_they_were():
    model = AutoModelForSequenceClassification.from_config(tiny.text_config("bert", output_hidden_states=True))
    pipeline("multimodal-sentiment", model=model, tokenizer=tiny.tokenizer())("good")
    assert len(model(**tiny.tokenizer()("good", return_tensors="pt")).hidden_states) == 3


def test_unchanged_weights_are_not_sampled_again():
    """Each answer of a model of scores asks the calibration for its scale."""
    model = AutoModelForSequenceClassification.from_config(tiny.text_config("bert", num_labels=1))
    model.config.label_range = [-3, 3]
    detect = pipeline("multimodal-sentiment", model=model, tokenizer=tiny.tokenizer())
    detect.calibrate(tiny.examples(8, streams=(), classes=None), FIXED)
    del model.config.label_range
    first, second = (operators_of(lambda: detect(["good", "a bad day"])) for _ in range(2))
    assert "aten::masked_fill" in first  # The fingerprint's rounding.
    assert "aten::masked_fill" not in second
