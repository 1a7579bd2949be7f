import json
from functools import partial

import h5py
import numpy as np
import pytest

from hf_camib.data.benchmarks import load_benchmark
from hf_camib.runtime.errors import InputError
from tests.data import layouts

ROWS = layouts.utterances(counts=(32, 8, 10), widths=(81, 91))
IDS = [row.id for row in ROWS]


def flat(splits):
    return {row["id"]: {**row, "split": split} for split, rows in splits.items() for row in rows}


@pytest.mark.parametrize(
    ("name", "write", "source"),
    [
        ("ur_funny", partial(layouts.write_hkt, name="ur_funny.pkl"), "hkt"),
        ("ur_funny", layouts.write_ur_funny_pickles, "ur_funny"),
        ("ur_funny", layouts.write_ur_funny_json, None),
        ("mustard", partial(layouts.write_hkt, name="mustard.pkl"), "hkt"),
    ],
)
def test_every_layout_gives_the_same_examples(name, write, source, tmp_path):
    write(ROWS, tmp_path)
    loaded = flat(load_benchmark(name, tmp_path))

    assert list(loaded) == IDS
    for row, truth in zip(loaded.values(), ROWS, strict=True):
        assert (row["split"], row["label"], row.get("feature_source")) == (truth.split, truth.label, source)
        assert [*(row["context"] or []), row["text"]] == layouts.sentences(truth)
        if source:
            assert row["words"] == row["text"].split()
            np.testing.assert_array_equal(row["acoustic"], truth.acoustic)
            np.testing.assert_array_equal(row["visual"], truth.visual)


def test_ur_funny_pickles_load_without_their_features_but_not_as_version_1(tmp_path):
    layouts.write_ur_funny_pickles(ROWS, tmp_path)
    for path in tmp_path.glob("*_features_sdk.pkl"):
        path.unlink()
    assert load_benchmark("ur_funny", tmp_path)["test"].column_names == ["id", "text", "words", "context", "label"]
    (tmp_path / "language_sdk.pkl").rename(tmp_path / "word_embedding_indexes_sdk.pkl")
    with pytest.raises(InputError, match="version 1"):
        load_benchmark("ur_funny", tmp_path)


@pytest.mark.parametrize("fold", [None, 3])
def test_mustard_folds_are_positions_with_a_stratified_validation_part(fold, tmp_path):
    layouts.write_mustard(ROWS, tmp_path)
    splits = load_benchmark("mustard", tmp_path, fold=fold)
    assert splits["test"]["id"] == IDS[fold or 0 :: 5]
    assert sorted(flat(splits)) == sorted(IDS)
    assert sorted(splits["validation"]["label"]) == [0, 0, 0, 1, 1, 1]


def test_mustard_speaker_independent_tests_on_friends_alone(tmp_path):
    layouts.write_mustard(ROWS, tmp_path)
    (tmp_path / "split_indices.p").unlink()
    splits = load_benchmark("mustard", tmp_path, subset="speaker_independent")
    shows = {split: set(rows["group"]) for split, rows in splits.items()}
    assert shows == {"train": {"BBT"}, "validation": {"BBT"}, "test": {"FRIENDS"}}
    with pytest.raises(InputError, match=r"folds need .*split_indices\.p"):
        load_benchmark("mustard", tmp_path)


def test_mustard_folds_must_fit_the_text(tmp_path):
    layouts.write_mustard(ROWS, tmp_path)
    data = json.loads((tmp_path / "sarcasm_data.json").read_text())
    del data[IDS[0]]
    (tmp_path / "sarcasm_data.json").write_text(json.dumps(data))
    with pytest.raises(InputError, match="does not share out the 49 rows"):
        load_benchmark("mustard", tmp_path)


def test_mustard_takes_its_feature_files_and_clips_as_they_arrive(tmp_path):
    layouts.write_mustard(ROWS, tmp_path)
    assert load_benchmark("mustard", tmp_path)["test"].column_names == ["id", "text", "context", "label", "group"]
    layouts.dump({row.id: row.acoustic.T for row in ROWS}, tmp_path / "audio_features.p", protocol=2)
    (tmp_path / "features" / "utterances_final").mkdir(parents=True)
    with h5py.File(tmp_path / "features" / "utterances_final" / "resnet_pool5.hdf5", "w") as file:
        file[IDS[1]] = ROWS[1].visual
    loaded = flat(load_benchmark("mustard", tmp_path))
    np.testing.assert_array_equal(loaded[IDS[1]]["acoustic"], ROWS[1].acoustic)
    np.testing.assert_array_equal(loaded[IDS[1]]["visual"], ROWS[1].visual)
    assert loaded[IDS[2]]["visual"] == []

    clip = tmp_path / "utterances_final" / f"{IDS[1]}.mp4"
    clip.parent.mkdir()
    clip.touch()
    loaded = flat(load_benchmark("mustard", tmp_path))
    assert (loaded[IDS[1]]["video"], loaded[IDS[2]]["video"]) == (str(clip), None)


def test_hkt_features_take_the_folds_when_the_text_is_beside_them(tmp_path):
    layouts.write_hkt(ROWS, tmp_path, "mustard.pkl")
    with pytest.raises(InputError, match="has one fixed split"):
        load_benchmark("mustard", tmp_path, fold=2)
    layouts.write_mustard(ROWS, tmp_path)
    test = load_benchmark("mustard", tmp_path, fold=2)["test"]
    assert (test["id"], test[0]["feature_source"], test[0]["group"]) == (IDS[2::5], "hkt", "BBT")
    assert load_benchmark("mustard", tmp_path / "sarcasm_data.json", fold=2)["test"]["id"] == IDS[2::5]


def test_mmsd_filters_whole_words_and_takes_the_human_label(tmp_path, said):
    lines = [["915657464401580033", 'no "joker" here', 0], ["2", "what a joke", 1], ["3", "see <url>", 1]]
    (tmp_path / "train.txt").write_text("\ufeff" + "\r\n".join(map(repr, lines)) + "\r\n\r\n", encoding="utf-8")
    (tmp_path / "test2.txt").write_text("['4', 'fine', 1, 0]")
    splits = load_benchmark("mmsd", tmp_path)
    assert list(splits["train"]) == [{"id": "915657464401580033", "text": 'no "joker" here', "label": 0}]
    assert splits["test"]["label"] == [0]
    assert "Dropped 2 rows: MMSD's word filter" in said.text


def test_mmsd_lines_are_never_run(tmp_path):
    (tmp_path / "train.txt").write_text(f"['1', 'a', 0]\n['2', open({str(tmp_path / 'ran')!r}, 'w').name, 0]")
    with pytest.raises(InputError, match=r"train\.txt, row 2"):
        load_benchmark("mmsd", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_the_mmsd2_repository_holds_both_versions(tmp_path):
    for label, name in enumerate(("text_json_clean", "text_json_final")):
        (tmp_path / "data" / name).mkdir(parents=True)
        posts = [{"image_id": 2**60 + number, "text": "a post", "label": label} for number in (1, 2)]
        (tmp_path / "data" / name / "valid.json").write_text(json.dumps(posts))
    picture = tmp_path / "data" / "dataset_image" / f"{2**60 + 1}.jpg"
    picture.parent.mkdir()
    picture.touch()

    for label, name in enumerate(("mmsd", "mmsd2")):
        rows = load_benchmark(name, tmp_path)["validation"]
        assert (rows["label"], rows["image"]) == ([label] * 2, [str(picture), None])
    with pytest.raises(InputError, match="text_json_clean/ is the original MMSD"):
        load_benchmark("mmsd2", tmp_path / "data" / "text_json_clean")
