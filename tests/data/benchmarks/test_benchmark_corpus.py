import pytest

from hf_camib.data.benchmarks import load_benchmark, load_benchmark_corpus
from hf_camib.example import SENTIMENT_SCORES
from hf_camib.runtime.errors import InputError
from tests.data import layouts


@pytest.mark.parametrize(
    ("name", "choices", "message"),
    [
        ("mossi", {}, "Choose from mosi, mosei"),
        ("mosi", {"fold": 0}, "--fold 0 does not apply: mosi has none"),
        ("mustard", {"fold": 5}, "folds 0 to 4"),
        ("mustard", {"fold": 0, "subset": "speaker_independent"}, "takes no --fold"),
        ("mosi_ood", {"subset": "3class"}, "2class and 7class"),
        ("mosi", {}, "does not exist"),
    ],
)
def test_choices_that_do_not_apply_are_errors(name, choices, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_benchmark(name, tmp_path / "absent", **choices)


def test_a_whole_copy_keeps_its_split(tmp_path):
    corpus = load_benchmark_corpus("mosi", layouts.write_mag_bert(layouts.utterances(), tmp_path))
    assert (corpus.name, corpus.task, corpus.labels, corpus.made_split) == (
        "mosi",
        "sentiment",
        SENTIMENT_SCORES,
        False,
    )
    assert corpus.splits.num_rows == {"train": 16, "validation": 8, "test": 8}
    assert "Zadeh" in corpus.credit


@pytest.mark.parametrize("counts", [(0, 40, 0), (40, 0, 0), (0, 40, 8), (40, 0, 8), (40, 8, 0)])
def test_absent_splits_are_cut_by_video_and_given_ones_stay(counts, tmp_path, said):
    rows = layouts.utterances(counts, widths=(2, 2))
    layouts.write_misa(rows, tmp_path)
    given, corpus = load_benchmark("mosi", tmp_path), load_benchmark_corpus("mosi", tmp_path)

    assert list(given.num_rows.values()) == [count for count in counts if count]
    assert list(corpus.splits) == ["train", "validation", "test"]
    assert corpus.made_split
    assert "were split by group" in said.text
    assert sorted(id for part in corpus.splits.values() for id in part["id"]) == sorted(row.id for row in rows)
    assert sum(len(set(part["group"])) for part in corpus.splits.values()) == len({row.video for row in rows})
    for split, part in given.items():
        assert len(part) == 40 or corpus.splits[split]["id"][:] == part["id"][:]
    assert load_benchmark_corpus("mosi", tmp_path).fingerprint == corpus.fingerprint


def test_test_rows_alone_are_never_trained_on(tmp_path):
    layouts.write_misa(layouts.utterances((0, 0, 40)), tmp_path)
    with pytest.raises(InputError, match="never trained on"):
        load_benchmark_corpus("mosi", tmp_path)
