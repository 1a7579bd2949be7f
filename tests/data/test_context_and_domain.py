import json

import pytest

from hf_camib.data.arguments import DataArguments
from hf_camib.data.loading import load_corpus, write_shifted_split
from hf_camib.data.tables import TableOptions, read_rows
from hf_camib.example import each_example, words_of
from hf_camib.runtime.errors import InputError
from tests.data import layouts


def by_text(corpus):
    return {one["text"]: one for rows in corpus.splits.values() for one in each_example(rows)}


@pytest.fixture
def dialogues(tmp_path):
    """Twelve turns in each of ten dialogues, in the order of their numbers as strings."""
    turns = sorted(range(12), key=str)
    lines = [
        f"turn {turn} of {talk},{turn % 2},{talk},{turn},s{turn},{'FM'[turn % 2]}"
        for turn in turns
        for talk in range(10)
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label,dialogue_id,turn,speaker,sex", *lines]))
    return str(tmp_path / "rows.csv")


def test_context_is_the_preceding_turns_and_a_drawn_split_keeps_dialogues_whole(dialogues):
    corpus = load_corpus(DataArguments(dataset=dialogues, context_turns=2))
    assert [len(set(rows["group"])) for rows in corpus.splits.values()] == [8, 1, 1]
    streamed = {row.example["text"]: row.example for row in read_rows(dialogues, TableOptions(context_turns=2))}
    for found in (by_text(corpus), streamed):
        assert found["turn 10 of 3"]["context"] == ["turn 8 of 3", "turn 9 of 3"]
        assert found["turn 1 of 3"]["context"] == ["turn 0 of 3"]
        assert "context" not in found["turn 0 of 3"]
    assert "context" not in load_corpus(DataArguments(dataset=dialogues)).splits["train"].column_names


def test_context_follows_start_times_and_never_crosses_a_given_split(tmp_path):
    lines = ["c,a.wav,20,train", "a,a.wav,0,train", "b,a.wav,9,test", "d,b.wav,30,train"]
    (tmp_path / "rows.csv").write_text("\n".join(["text,audio,start,split", *lines]))
    rows = read_rows(str(tmp_path / "rows.csv"), TableOptions(context_turns=3))
    assert [row.example.get("context") for row in rows] == [["a"], None, None, None]


def test_a_shifted_split_may_not_part_a_row_from_its_context(dialogues, tmp_path):
    with pytest.raises(InputError, match="cannot go with --ignore_groups"):
        write_shifted_split(DataArguments(dataset=dialogues, context_turns=1), tmp_path / "out", 0, keep_groups=False)


def test_a_benchmarks_context_follows_its_segment_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "CLIPS_A_VIDEO", 12)
    rows = layouts.utterances((24, 12, 12))
    layouts.write_mag_bert(sorted(rows, key=lambda row: row.id), tmp_path)
    plain, corpus = (load_corpus(DataArguments(dataset="mosi", data_dir=tmp_path, context_turns=n)) for n in (0, 2))
    found = {one["id"]: one for part in corpus.splits.values() for one in each_example(part)}
    for place, row in enumerate(rows):
        expected = [earlier.text for earlier in rows[:place] if earlier.video == row.video][-2:]
        assert found[row.id].get("context", []) == expected
        assert len(found[row.id]["acoustic"]) == len(words_of(found[row.id]))
    assert plain.fingerprint != corpus.fingerprint


def test_a_domain_is_read_only_when_named_and_may_be_the_group_too(dialogues):
    corpus = load_corpus(DataArguments(dataset=dialogues, domain_column="speaker"))
    example = by_text(corpus)["turn 5 of 3"]
    assert (example["domain"], example["group"]) == ("s5", "s5")
    assert corpus.metadata()[example["id"]] == {"dialogue_id": "3", "turn": "5", "speaker": "s5", "sex": "M"}
    assert "domain" not in by_text(load_corpus(DataArguments(dataset=dialogues)))["turn 5 of 3"]
    assert "domain" not in next(read_rows(dialogues, TableOptions(domain_column="absent"))).example


def test_a_benchmark_offers_its_fields_as_domains(tmp_path):
    layouts.write_mustard(layouts.utterances(), tmp_path)
    shows = {name: row["show"] for name, row in json.loads((tmp_path / "sarcasm_data.json").read_text()).items()}
    corpus = load_corpus(DataArguments(dataset="mustard", data_dir=tmp_path, domain_column="show"))
    assert {row["id"]: row["domain"] for rows in corpus.splits.values() for row in rows} == shows
    with pytest.raises(InputError, match=r"no 'sex' for --domain_column\. It has group, show"):
        load_corpus(DataArguments(dataset="mustard", data_dir=tmp_path, domain_column="sex"))


def test_a_benchmarks_own_context_is_kept(tmp_path, said):
    layouts.write_mustard(layouts.utterances(), tmp_path)
    plain, asked = (load_corpus(DataArguments(dataset="mustard", data_dir=tmp_path, context_turns=n)) for n in (0, 1))
    assert asked.splits["train"]["context"][:] == plain.splits["train"]["context"][:]
    assert "--context_turns does nothing here, since mustard has its own context" in said.text
