"""What a release saved must open, whole, in every later one. Never regenerate a folder under `fixtures/`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import pipeline

from hf_camib import Labels
from hf_camib.data.parquet import read_corpus
from hf_camib.example import each_example

FIXTURES = Path(__file__).parent / "fixtures"
FORMATS = sorted(path.name for path in FIXTURES.glob("format_*"))


def write_weights(folder):
    """The repository keeps no weights, so a formula fills the tensors that `tensors.json` names."""
    shapes = json.loads((folder / "tensors.json").read_text())
    weights = {}
    for number, (name, shape) in enumerate(shapes.items()):
        places = torch.arange(torch.Size(shape).numel()) + 31 * number
        weights[name] = ((places * places * 37 + places * 11) % 101 / 100 - 0.5).view(shape)
        weights[name] += name.lower().endswith("norm.weight")
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize("version", FORMATS)
def test_a_saved_checkpoint_gives_the_same_answers(version, tmp_path):
    folder = shutil.copytree(FIXTURES / version / "checkpoint", tmp_path / "checkpoint")
    write_weights(folder)
    saved = json.loads((FIXTURES / version / "answers.json").read_text())
    detect = pipeline("multimodal-sarcasm", model=str(folder))
    assert len(detect.model.state_dict()) == len(json.loads((folder / "tensors.json").read_text()))
    for name, debias in (("raw", False), ("debiased", True)):
        expected = [answer | {"score": pytest.approx(answer["score"], abs=1e-5)} for answer in saved[name]]
        assert detect(saved["inputs"], debias=debias) == expected


@pytest.mark.parametrize("version", sorted(path.parent.name for path in FIXTURES.glob("format_*/converted")))
def test_a_converted_data_set_gives_the_same_rows(version):
    corpus = read_corpus(FIXTURES / version / "converted")
    rows = [row for split in corpus.splits.values() for row in each_example(split)]
    saved = json.loads((FIXTURES / version / "answers.json").read_text())["inputs"]
    assert json.loads(json.dumps(rows, default=lambda matrix: matrix.tolist())) == saved
    assert corpus.labels == Labels(names=("not_sarcastic", "sarcastic"))
