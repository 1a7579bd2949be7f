import json
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import datasets
import PIL.Image
import pytest
from huggingface_hub import DatasetCard

from hf_camib.data.benchmarks import load_benchmark_corpus
from hf_camib.data.builder import build_corpus
from hf_camib.data.corpus import Corpus
from hf_camib.data.parquet import MANIFEST, is_converted, read_corpus, write_corpus
from hf_camib.example import SARCASM_CLASSES
from hf_camib.runtime.errors import InputError
from tests.data import layouts

SCRIPT = Path(__file__).parents[2] / "dataset_scripts" / "convert.py"


@pytest.fixture(autouse=True)
def no_download_count(monkeypatch):
    """`load_dataset` otherwise reports each call over the network."""
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture
def corpus(tmp_path):
    layouts.write_sdk(layouts.utterances(widths=(3, 2)), tmp_path)
    return load_benchmark_corpus("mosi", tmp_path)


def as_lists(splits):
    return {split: list(rows) for split, rows in splits.items()}


def test_the_script_writes_what_both_readers_read_back(corpus, tmp_path, monkeypatch):
    folder = tmp_path / "out" / "mosi"
    monkeypatch.setattr(sys, "argv", ["convert.py", "mosi", str(folder), "--data_dir", str(tmp_path)])
    runpy.run_path(str(SCRIPT), run_name="__main__")

    assert is_converted(folder)
    assert not is_converted(tmp_path)
    assert as_lists(datasets.load_dataset(str(folder))) == as_lists(corpus.splits)
    for restored in (read_corpus(folder), load_benchmark_corpus("mosi", folder)):
        assert as_lists(restored.splits) == as_lists(corpus.splits)
        assert replace(restored, splits=None) == replace(corpus, splits=None)
    card = DatasetCard.load(folder / "README.md")
    assert card.data.pretty_name == "mosi"
    assert all(part in card.text for part in ("Zadeh", "| train | 16 |", "(3 wide)", "A score from -3 to 3"))
    with pytest.raises(InputError, match="holds mosi, not mosei"):
        load_benchmark_corpus("mosei", folder)
    with pytest.raises(SystemExit, match="is not empty"):
        runpy.run_path(str(SCRIPT), run_name="__main__")


def test_media_travel_with_the_folder_and_no_local_path_does(tmp_path):
    source = tmp_path / "private"
    for name in ("a", "b"):
        (source / name).mkdir(parents=True)
        (source / name / "clip.mp4").write_text(name)
    PIL.Image.new("RGB", (5, 4)).save(source / "picture.png")
    examples = [
        {"text": "a", "label": 1, "video": source / "a" / "clip.mp4", "image": source / "picture.png"},
        {"text": "b", "label": 0, "video": source / "b" / "clip.mp4", "visual": [[1.0, 2.0]]},
        {"text": "c", "label": 0},
    ]
    built = build_corpus(
        "posts", lambda _: [("train", row) for row in examples], labels=SARCASM_CLASSES, files=[], options={"": source}
    )
    corpus = Corpus("posts", datasets.DatasetDict(train=built.splits["train"].select([2, 0, 1])), SARCASM_CLASSES, "")
    write_corpus(corpus, tmp_path / "first")
    shutil.rmtree(source)
    folder = (tmp_path / "first").rename(tmp_path / "moved")

    bare, first, second = read_corpus(folder).splits["train"]
    assert [Path(row["video"]).read_text() for row in (first, second)] == ["a", "b"]
    assert (bare["video"], bare["image"], bare["visual"], second["visual"]) == (None, None, [], [[1, 2]])
    plain = datasets.load_dataset(str(folder))["train"]
    assert (plain[1]["image"].size, plain[1]["video"]) == ((5, 4), "media/clip.mp4")
    assert plain.features["label"].names == list(SARCASM_CLASSES.names)
    assert not any(b"private" in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    with pytest.raises(InputError, match="is missing"):
        write_corpus(corpus, tmp_path / "second")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["moved"]


def test_damaged_and_newer_folders_are_clear_errors(corpus, tmp_path):
    write_corpus(corpus, folder := tmp_path / "out")
    (folder / "data" / "test.parquet").write_text("cut off")
    with pytest.raises(InputError, match=r"test\.parquet is cut off"):
        read_corpus(folder)
    (folder / MANIFEST).write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match=r"format 2.*Upgrade hf-camib"):
        read_corpus(folder)
