import numpy as np
import pytest
from datasets import Dataset, DatasetDict

from hf_camib.data.annealing import shift_corpus
from hf_camib.data.corpus import Corpus
from hf_camib.data.tables import TableOptions, load_table_corpus
from hf_camib.example import SARCASM_CLASSES, SENTIMENT_SCORES
from hf_camib.runtime.errors import InputError

WORDS = [f"w{number}" for number in range(12)]


def generated_corpus(labels, rows=400):
    rng = np.random.default_rng(0)
    table = {
        "id": [str(row) for row in range(rows)],
        "text": [" ".join([*rng.choice(WORDS, 2, replace=False), f"only{row}"]) for row in range(rows)],
        "label": (rng.uniform(-3, 3, rows) if labels.is_regression else rng.integers(0, 2, rows)).tolist(),
        "group": [str(row // 2) for row in range(rows)],
    }
    table["text"][-1] = table["text"][0]
    pool = Dataset.from_dict(table)
    splits = DatasetDict(train=pool.select(range(rows // 2)), test=pool.select(range(rows // 2, rows)))
    return Corpus("generated", splits, labels, "before")


def ids(corpus):
    return {part: list(rows["id"]) for part, rows in corpus.splits.items()}


def shift_by_definition(corpus):
    parts = {part: rows.to_list() for part, rows in corpus.splits.items()}
    pool = [row for rows in parts.values() for row in rows]
    labels = np.array([row["label"] for row in pool])
    gaps, weights = [], []
    for word in WORDS:
        held = {part: [row["label"] for row in rows if word in row["text"].split()] for part, rows in parts.items()}
        train, test = ((sum(held[part]) + 5 * labels.mean()) / (len(held[part]) + 5) for part in ("train", "test"))
        gaps.append(abs(train - test))
        weights.append(sum(map(len, held.values())) ** 0.5)
    return np.average(gaps, weights=weights) / (labels.std() if corpus.labels.is_regression else 1)


@pytest.mark.parametrize("labels", [SARCASM_CLASSES, SENTIMENT_SCORES], ids=["classes", "scores"])
def test_the_split_shifts_words_and_nothing_else(labels):
    shifted, report = shift_corpus(generated_corpus(labels), seed=0, steps=4000)
    assert report.shift == pytest.approx(shift_by_definition(shifted))
    assert report.shift > 2 * report.random_shift
    assert f"{report.shift:.3f}, against {report.random_shift:.3f}" in str(report)

    part_of = {int(row): part for part, rows in ids(shifted).items() for row in rows}
    assert sum(report.rows.values()) == len(part_of) == 400
    assert all(part_of[row] == part_of[row + 1] for row in range(0, 400, 2))
    assert part_of[0] == part_of[399]
    assert report.rows == pytest.approx({"train": 280, "validation": 40, "test": 80}, abs=4)
    train, test = (np.array(shifted.splits[part]["label"][:]) for part in ("train", "test"))
    assert abs(train.mean() - test.mean()) < 0.08 * train.std()


def test_the_seed_alone_decides():
    corpus = generated_corpus(SARCASM_CLASSES, rows=100)
    first, again, other = (shift_corpus(corpus, seed=seed, steps=300)[0] for seed in (0, 0, 1))
    assert ids(first) == ids(again) != ids(other)
    assert corpus.fingerprint != first.fingerprint == again.fingerprint != other.fingerprint


def test_texts_with_no_common_word_are_refused():
    rows = Dataset.from_dict({"id": list("abcdef"), "text": list("abcdef"), "label": [0, 1] * 3})
    with pytest.raises(InputError, match="No word occurs in 5 rows"):
        shift_corpus(Corpus("letters", DatasetDict(train=rows), SARCASM_CLASSES, ""), seed=0)


def test_mosi_shifts_with_its_videos_whole(shared_data):
    corpus = load_table_corpus(str(shared_data / "mosi" / "label.csv"), TableOptions())
    shifted, report = shift_corpus(corpus, seed=0, steps=20_000)
    assert report.shift > 1.25 * report.random_shift
    assert sum(len(set(rows["group"])) for rows in shifted.splits.values()) == 93
