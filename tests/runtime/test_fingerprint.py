import copy
import itertools

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from hf_camib.runtime import fingerprint
from hf_camib.runtime.card_file import remove_outdated_card, stamped
from tests import tiny

RECORD = {"scores": {}}


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(tiny.text_config("bert"))
    with torch.no_grad():
        model.bert.pooler.dense.bias.normal_(std=1e-5)  # Subnormal in float16.
    fingerprint.attach(model, record=RECORD)
    return model


@pytest.mark.parametrize("dtypes", list(itertools.permutations([torch.float16, torch.bfloat16, torch.float32], 2)))
def test_another_dtype_is_no_change(model, dtypes, tmp_path):
    model.to(dtypes[0]).save_pretrained(tmp_path)
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path, dtype=dtypes[1])
    assert fingerprint.current(loaded, "record") == RECORD


def test_a_change_to_any_one_tensor_outdates_the_record(model):
    for name, _ in model.named_parameters():
        changed = copy.deepcopy(model)
        changed.get_parameter(name).data.add_(0.01)
        assert fingerprint.current(changed, "record") is None, name
    model.classifier.weight.data = model.classifier.weight.data.flip(0)
    assert fingerprint.current(model, "record") is None


def test_one_small_step_outdates_the_record_and_a_new_calibration_does_not_revive_it(model):
    model(torch.tensor([[2, 5, 3]])).logits[0, 0].backward()
    torch.optim.AdamW(model.parameters(), lr=1e-5).step()
    fingerprint.attach(model, tfcd={"alpha": 1})
    assert (fingerprint.current(model, "tfcd"), model.config.record) == ({"alpha": 1}, None)


@pytest.mark.parametrize(("edit", "step", "is_kept"), [("", 0, True), ("", 0.01, False), ("Mine.", 0.01, True)])
def test_a_generated_card_goes_when_other_weights_are_saved_beside_it(model, tmp_path, edit, step, is_kept):
    model.save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text(stamped("Accuracy: 100%") + edit)
    model.classifier.bias.data += step
    remove_outdated_card(model, tmp_path)
    assert (tmp_path / "README.md").exists() == is_kept
