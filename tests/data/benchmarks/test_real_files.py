from difflib import SequenceMatcher

import pytest

from hf_camib.data.benchmarks import load_benchmark


def by_id(splits):
    return {row["id"]: {**row, "split": split} for split, rows in splits.items() for row in rows}


@pytest.mark.parametrize(
    ("name", "folder", "counts"),
    [
        ("mosi", "mosi", [1284, 229, 686]),
        ("mosi", "mosi-aligned", [229]),
        ("mosi", "mosi-sdk", [1284, 229, 686]),
        ("mosei", "mosei", [16326, 1871, 4659]),
        ("ur_funny", "ur_funny", [980, 992]),
        ("mmsd", "mmsd", [19816, 2410, 2409]),
        ("mmsd2", "mmsd2", [19816, 2410, 2409]),
    ],
)
def test_published_counts(name, folder, counts, shared_data):
    assert list(load_benchmark(name, shared_data / folder).num_rows.values()) == counts


@pytest.mark.parametrize("folder", ["mosi-sdk", "mosi-aligned"])
def test_mosi_layouts_agree_with_the_transcripts(folder, shared_data):
    table, other = (by_id(load_benchmark("mosi", shared_data / name)) for name in ("mosi", folder))
    for name, row in other.items():
        assert (row["split"], row["label"]) == (table[name]["split"], pytest.approx(table[name]["label"], abs=1e-6))
    pairs = [(row["words"], table[name]["text"].split()) for name, row in other.items()]
    assert sum(words == transcript for words, transcript in pairs) > 0.8 * len(pairs)
    assert sum(SequenceMatcher(None, *pair).ratio() for pair in pairs) > 0.98 * len(pairs)


def test_mustard_folds_test_each_row_once(shared_data):
    folds = [load_benchmark("mustard", shared_data / "mustard", fold=fold) for fold in range(5)]
    assert len({name for splits in folds for name in splits["test"]["id"]}) == 690
    assert all(len(splits["test"]) == 138 and 80 <= len(splits["validation"]) <= 86 for splits in folds)
    clips = [row for row in by_id(folds[0]).values() if row["video"]]
    assert (len(clips), sum(row["label"] for row in clips)) == (209, 105)
    assert len(load_benchmark("mustard", shared_data / "mustard", subset="speaker_independent")["test"]) == 356


def test_filtered_mmsd_has_the_posts_of_mmsd2(shared_data):
    first, second = (load_benchmark(name, shared_data / name) for name in ("mmsd", "mmsd2"))
    assert all(set(first[split]["id"][:]) == set(second[split]["id"][:]) for split in first)
    assert sum(path is not None for rows in second.values() for path in rows["image"][:]) == 92
