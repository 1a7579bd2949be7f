import os

import numpy as np
import pytest
from datasets import Array2D, ClassLabel, Image

from hf_camib.data import builder
from hf_camib.data.builder import build_corpus
from hf_camib.example import SARCASM_CLASSES, SENTIMENT_SCORES
from hf_camib.runtime.errors import InputError


@pytest.fixture
def build(tmp_path):
    def run(rows, labels=SENTIMENT_SCORES):
        return build_corpus("rows", lambda tally: rows, labels=labels, files=[], options={"test": tmp_path}).splits

    return run


def load_lines(path, reads, **options):
    def read(tally):
        reads.append(path)
        tally.dropped("blank")
        for line in path.read_text().split():
            yield "train", {"text": line, "label": 0.1, "image": str(path.parent / "a.jpg")}

    corpus = build_corpus("lines", read, labels=SENTIMENT_SCORES, files=[path], options=options)
    return corpus.splits, corpus.fingerprint


def test_columns_that_appear_late_are_filled_in_for_earlier_rows(build):
    stream = np.arange(6.0).reshape(3, 2)
    rows = [("train", {"text": "NA", "label": 0.1, "image": "/a.jpg"})] * (builder.BATCH_ROWS + 1)
    splits = build([("test", {"text": "", "label": 2.0}), *rows, ("train", {"acoustic": stream, "image": b"png"})])

    assert list(splits) == ["train", "test"]
    assert splits["test"].column_names == ["id", "text", "acoustic", "image", "label"]
    assert splits["test"].features["acoustic"] == Array2D((None, 2), "float32")
    assert splits["test"].features["image"] == Image(decode=False)
    first = {"id": "1", "text": "NA", "acoustic": [], "image": {"bytes": None, "path": "/a.jpg"}, "label": 0.1}
    assert splits["train"][0] == first
    assert splits["train"][-1]["acoustic"] == stream.tolist()
    assert splits["train"][-1]["image"]["bytes"] == b"png"


def test_classes_keep_their_names(build):
    splits = build([("train", {"text": "a", "label": 1})], SARCASM_CLASSES)
    assert splits["train"].features["label"] == ClassLabel(names=["not_sarcastic", "sarcastic"])


def test_non_finite_values_become_nan_and_are_counted(build, said):
    stream = np.array([[1.0, -np.inf], [1e300, np.nan]])
    splits = build([("train", {"visual": stream}), ("train", {"visual": [[1, 2]]})])
    np.testing.assert_array_equal(splits["train"][0]["visual"], [[1, np.nan], [np.nan, np.nan]])
    assert "Repaired 1 row: non-finite visual" in said.text
    assert "2 train rows; visual 2 wide" in said.text


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([{"id": "a"}, {"id": "a"}], "more than one row has the id 'a'"),
        ([{"visual": [[1, 2]]}, {"id": "b", "visual": [[1]]}], "'b': visual is 1 wide, but earlier rows are 2"),
        ([{"visual": [[1, 2], [3]]}], "all of one width"),
        ([{"visual": [1, 2]}], r"shape \(rows, width\)"),
        ([], "no usable rows"),
    ],
)
def test_bad_rows_are_named(build, examples, message):
    with pytest.raises(InputError, match=message):
        build([("train", example) for example in examples])


def test_a_cached_load_reads_nothing_and_repeats_the_tally(tmp_path, said):
    path, reads = tmp_path / "rows.txt", []
    path.write_text("one two")
    assert load_lines(path, reads)[1] == load_lines(path, reads)[1]
    assert len(reads) == 1
    assert said.text.count("Dropped 1 row: blank") == 2
    load_lines(path, reads, fold=1)
    assert len(reads) == 2


def test_a_change_that_keeps_size_and_time_is_seen(tmp_path):
    path = tmp_path / "rows.txt"
    path.write_text("one two")
    stat, (_, before) = path.stat(), load_lines(path, [])
    path.write_text("one six")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    splits, after = load_lines(path, [])
    assert splits["train"]["text"] == ["one", "six"]
    assert after != before


def test_a_new_cache_version_reads_again(tmp_path, monkeypatch):
    path, reads = tmp_path / "rows.txt", []
    path.write_text("one")
    load_lines(path, reads)
    monkeypatch.setattr(builder, "CACHE_VERSION", builder.CACHE_VERSION + 1)
    load_lines(path, reads)
    assert len(reads) == 2


def test_moved_data_keeps_its_fingerprint_and_gets_new_media_paths(tmp_path):
    fingerprints = set()
    for folder in (tmp_path / "here", tmp_path / "there"):
        folder.mkdir()
        (folder / "rows.txt").write_text("one")
        splits, fingerprint = load_lines(folder / "rows.txt", [])
        assert splits["train"][0]["image"] == str(folder / "a.jpg")
        fingerprints.add(fingerprint)
    assert len(fingerprints) == 1
