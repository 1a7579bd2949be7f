import itertools
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from hf_camib import CamibConfig, CamibForSequenceClassification, CamibProcessor, InputError
from tests import tiny

STREAM_SETS = [(), ("acoustic",), ("visual",), ("acoustic", "visual")]


@pytest.mark.parametrize("backbone", ["deberta-v2", "bert", "electra"])
@pytest.mark.parametrize(("streams", "unaligned"), list(itertools.product(STREAM_SETS, [(), ("acoustic", "visual")])))
def test_a_rows_logits_do_not_depend_on_its_batch(backbone, streams, unaligned):
    rows = tiny.examples(7, streams, unaligned, longest=40 if not unaligned else 9)
    model, processor = tiny.model_and_processor(rows, tiny.text_config(backbone), dropout=0.5, modality_dropout=0.5)
    unlabelled = [{key: value for key, value in row.items() if key != "label"} for row in rows]
    with torch.no_grad():
        alone = torch.cat([model(**processor(row)).logits for row in unlabelled])
        for order in ([0, 1, 2, 3, 4, 5, 6], [6, 2, 4], [3]):
            for source in (rows, unlabelled):
                together = model(**processor([source[index] for index in order])).logits
                torch.testing.assert_close(together, alone[order], atol=1e-5, rtol=1e-4)
    assert alone.std(0).min() > 1e-3


def test_what_lies_in_the_padding_does_not_matter():
    rows = tiny.examples(5, unaligned=["visual"])
    model, processor = tiny.model_and_processor(rows)
    batch = processor(rows)
    expected = model(**batch).logits
    padding = batch["attention_mask"] == 0
    batch["input_ids"][padding], batch["acoustic"][padding], batch["visual"][~batch["visual_mask"]] = 7, 50.0, 50.0
    torch.testing.assert_close(model(**batch).logits, expected)


@pytest.mark.parametrize("unaligned", [(), ("acoustic", "visual")])
def test_logits_depend_on_each_modality(unaligned):
    rows = tiny.examples(4, unaligned=unaligned)
    model, processor = tiny.model_and_processor(rows)
    row = rows[0]
    other_words = " ".join("x" for _ in row["text"].split())
    for change in ({"text": other_words}, {"acoustic": -row["acoustic"]}, {"visual": -row["visual"]}):
        assert (model(**processor(row | change)).logits - model(**processor(row)).logits).abs().max() > 1e-3


@pytest.mark.parametrize("unaligned", [(), ("acoustic", "visual")])
def test_a_missing_stream_a_dropped_one_and_no_tensor_are_the_same_blank(unaligned):
    rows = tiny.examples(4, unaligned=unaligned)
    model, processor = tiny.model_and_processor(rows, variant="plain", modality_dropout=0.999999)
    blank = processor([row["text"] for row in rows])
    expected = model(**blank).logits
    torch.testing.assert_close(model(blank["input_ids"], blank["attention_mask"]).logits, expected)
    torch.testing.assert_close(model.train()(**processor(rows)).logits, expected)


def test_a_batch_of_one_trains():
    rows = tiny.examples(1)
    model, processor = tiny.model_and_processor(rows)
    optimizer, seen = torch.optim.Adam(model.train().parameters(), lr=0.01), []
    for _ in range(20):
        output = model(**processor(rows))
        seen.append(output.loss.item())
        optimizer.zero_grad()
        output.loss.backward()
        optimizer.step()
    assert output.loss_terms["intervention"].item() == 0
    assert seen[-1] < seen[0] / 2


def test_mixed_precision_trains_and_stays_close():
    rows = tiny.examples(6, unaligned=["visual"])
    model, processor = tiny.model_and_processor(rows, variant="no_ib")
    expected = model(**processor(rows))
    with torch.autocast("cpu", torch.bfloat16):
        found = model.train()(**processor(rows))
    found.loss.backward()
    torch.testing.assert_close(found.logits, expected.logits, atol=0.2, rtol=0)
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("model_type", ["deberta-v2", "bert", "roberta"])
def test_pretrained_weights_arrive_unchanged_in_float32(model_type, tmp_path):
    pretrained = AutoModelForMaskedLM.from_config(tiny.text_config(model_type)).half()
    pretrained.save_pretrained(tmp_path)
    model = CamibForSequenceClassification.from_backbone(tmp_path)
    expected = pretrained.base_model.state_dict()
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert model.text_model.state_dict().keys() == expected.keys()
    for name, weight in model.text_model.state_dict().items():
        assert torch.equal(weight, expected[name].float()), name
    model.save_pretrained(tmp_path / "saved")
    assert str(tmp_path) not in (tmp_path / "saved/config.json").read_text()
    assert CamibForSequenceClassification.from_pretrained(tmp_path / "saved").dtype == torch.float32


def test_a_bare_backbone_and_a_checkpoint_each_name_the_right_constructor(tmp_path):
    AutoModel.from_config(tiny.text_config()).save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match="from_backbone"):
        CamibForSequenceClassification.from_pretrained(tmp_path / "bare")
    tiny.model_and_processor(tiny.examples(2))[0].save_pretrained(tmp_path / "camib")
    with pytest.raises(InputError, match="from_pretrained"):
        CamibForSequenceClassification.from_backbone(tmp_path / "camib")


def test_a_fresh_process_loads_the_same_logits(tmp_path):
    rows = tiny.examples(4, unaligned=["visual"], classes=None)
    model, processor = tiny.model_and_processor(rows)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    (tmp_path / "rows.json").write_text(json.dumps(rows, default=np.ndarray.tolist))
    script = """
import json, hf_camib
from transformers import AutoModelForSequenceClassification, AutoProcessor
batch = AutoProcessor.from_pretrained(".")(json.load(open("rows.json")))
print(AutoModelForSequenceClassification.from_pretrained(".")(**batch).logits.tolist())
"""
    assert json.loads(tiny.run_python("-c", script, cwd=tmp_path)) == model(**processor(rows)).logits.tolist()


def test_missing_weights_and_newer_formats_are_errors(tmp_path):
    tiny.model_and_processor(tiny.examples(2))[0].save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["camib.fusion.mix.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"lacks 1 .* camib\.fusion\.mix\.weight"):
        AutoModelForSequenceClassification.from_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": config["format_version"] + 1}))
    with pytest.raises(InputError, match="Upgrade hf_camib"):
        AutoModelForSequenceClassification.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [{"variant": "full"}, {"task": "irony"}, {"num_labels": 1}, {"label_range": (3, -3)}, {"dropout": 1}, {"beta": -1}],
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(InputError):
        CamibConfig(**settings)


@pytest.mark.parametrize("streams", STREAM_SETS[1:])
def test_a_model_without_text_learns_from_its_streams_and_reloads(streams, tmp_path):
    rows = tiny.examples(16, streams, unaligned=streams)
    for row in rows:
        row[streams[-1]] += 4 * row["label"]
    processor = CamibProcessor.fit(None, rows)
    torch.manual_seed(0)
    model = CamibForSequenceClassification(
        CamibConfig(reads_text=False, streams=processor.stream_shapes, fusion_size=8)
    )
    optimizer = torch.optim.Adam(model.train().parameters(), lr=0.01)
    for _ in range(20):
        optimizer.zero_grad()
        model(**processor(rows)).loss.backward()
        optimizer.step()
    assert all(weight.grad is not None for weight in model.parameters())
    model.save_pretrained(tmp_path)
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    logits = torch.cat([loaded(**processor(row)).logits for row in rows])
    torch.testing.assert_close(logits, model.eval()(**processor(rows)).logits)
    assert logits.argmax(1).tolist() == [row["label"] for row in rows]


def test_an_example_with_one_modality_is_answered_by_that_modalitys_head():
    rows = tiny.examples(3, unaligned=["acoustic", "visual"])
    model, processor = tiny.model_and_processor(rows)
    text, sound = {"text": rows[0]["text"]}, {"acoustic": rows[1]["acoustic"]}
    examples = [text, sound, text | sound, rows[2]]
    found = model(**processor(examples)).logits
    for logits, example, name in zip(found, examples, ["text", "acoustic", None, None], strict=True):
        output = model(**processor(example), output_latents=True)
        head = model.camib.bottlenecks[name].head if name else model.head
        pooled = output.modality_latents[name].mean.mean(1) if name else output.causal
        torch.testing.assert_close(logits, head(pooled)[0])
    torch.testing.assert_close(model(processor(text)["input_ids"]).logits[0], found[0])
