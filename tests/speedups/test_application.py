import copy
import platform
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import extract_model_from_parallel
from transformers import AutoModelForSequenceClassification

from hf_camib import speedups
from hf_camib.runtime.hardware import has_native_bf16
from tests import tiny
from tests.speedups.test_onednn import operators_of

WIDE = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.1}


def model_and_batch(seed=0):
    rows = tiny.examples(12, longest=40)
    model, processor = tiny.model_and_processor(rows, tiny.text_config(**WIDE), seed=seed)
    return model, processor(rows)


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="the route is for x86")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_are_rearranged_and_positions_projected_once(dtype):
    if dtype == torch.bfloat16 and not has_native_bf16(torch.device("cpu")):
        pytest.skip("this CPU has no bf16")
    model, batch = model_and_batch()
    fast = speedups.InferenceModel(model.to(dtype))
    first, second = (operators_of(lambda: fast(**batch)) for _ in range(2))
    assert "mkldnn::_reorder_linear_weight" in first
    assert "mkldnn::_reorder_linear_weight" not in second
    assert "mkldnn::_linear_pointwise" in second
    assert "aten::flip" in first  # Only the position keys are reversed.
    assert "aten::flip" not in second


def test_losses_and_gradients_equal_the_plain_models_on_a_batch_with_a_long_row():
    rows = [*tiny.examples(11), *tiny.examples(3, longest=60, seed=4)]
    model, processor = tiny.model_and_processor(rows)
    shapes, batch = [], processor(rows)
    model.camib.instrument.query.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape[:2]))

    def results():
        model.zero_grad()
        output = model(**batch)
        output.loss.backward()
        return output.loss_terms, {name: weight.grad for name, weight in model.named_parameters()}

    expected, padded = results(), shapes.pop()
    with speedups.training(model):
        torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    assert sum(shape.numel() for shape in shapes) < padded.numel() / 2


def test_cudnn_attention_is_off_while_a_model_runs():
    model, batch = model_and_batch()
    seen = []
    model.register_forward_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    speedups.InferenceModel(model)(**batch)
    with speedups.training(model):
        model(**batch)
    model(**batch)
    assert seen == [False, False, True]


def test_the_model_is_left_as_it_was():
    model, batch = model_and_batch()

    def state():
        return [(type(module), module.training, sorted(vars(module))) for module in model.modules()]

    model.train()
    before = state()
    speedups.InferenceModel(model)(**batch)
    with speedups.training(model), speedups.training(model):
        assert state() != before
    assert state() == before


def test_threads_get_evals_answers_from_a_model_in_training_mode():
    rows = tiny.examples(12)
    model, processor = tiny.model_and_processor(rows, tiny.text_config(hidden_dropout_prob=0.5), dropout=0.5)
    expected = model(**processor(rows)).logits
    fast = speedups.InferenceModel(model.train())
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: fast(**batch).logits, [processor(row) for row in rows]))
    torch.testing.assert_close(torch.cat(found), expected, atol=1e-4, rtol=0)


def test_a_hook_inside_the_backbone_sees_padded_tensors():
    model, batch = model_and_batch()
    fast, seen = speedups.InferenceModel(model), []
    fast(**batch)
    model.text_model.encoder.layer[1].register_forward_hook(lambda _, inputs, output: seen.append(output[0].shape))
    fast(**batch)
    with speedups.training(model):
        assert len(model(**batch, output_hidden_states=True).hidden_states) == 3
    assert seen == [(*batch["input_ids"].shape, 128)] * 2


@pytest.mark.parametrize("model_type", ["deberta-v2", "bert", "roberta", "electra"])
def test_a_stock_classifier_gives_its_own_logits(model_type):
    extra = {"pooler_hidden_size": 128} if model_type == "deberta-v2" else {"pad_token_id": 0}
    model = AutoModelForSequenceClassification.from_config(tiny.text_config(model_type, **WIDE, **extra)).eval()
    batch = tiny.tokenizer()([row["text"] for row in tiny.examples(12)], padding=True, return_tensors="pt")
    found = copy.deepcopy(speedups.InferenceModel(model))(**batch).logits
    torch.testing.assert_close(found, model(**batch).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("unwrapped", [False, True])
def test_a_model_that_accelerate_has_wrapped_is_still_run_in_eval_mode_and_float32(unwrapped):
    rows = tiny.examples(6)
    model, processor = tiny.model_and_processor(rows, dropout=0.5)
    expected = model(**processor(rows)).logits
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    accelerator.prepare(model.train())
    AcceleratorState._reset_state(reset_partial_state=True)
    if unwrapped:
        extract_model_from_parallel(model, keep_fp32_wrapper=False)
    torch.testing.assert_close(speedups.InferenceModel(model)(**processor(rows)).logits, expected, atol=1e-4, rtol=0)
