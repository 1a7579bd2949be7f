import pickle
from functools import partial

import numpy as np
import pytest

from hf_camib.data.benchmarks import load_benchmark, load_benchmark_corpus
from hf_camib.runtime.errors import InputError
from tests.data import layouts

ROWS = layouts.utterances()
WRITERS = {
    "mag_bert": layouts.write_mag_bert,
    "misa": layouts.write_misa,
    "mmsa_aligned": layouts.write_mmsa,
    "mmsa_unaligned": partial(layouts.write_mmsa, aligned=False),
    "sdk": layouts.write_sdk,
    "sdk by segment": partial(layouts.write_sdk, by_segment=True),
    "label_csv": layouts.write_label_csv,
}


@pytest.mark.parametrize("layout", WRITERS)
def test_every_layout_gives_the_same_examples(layout, tmp_path, vocabulary):
    WRITERS[layout](ROWS, tmp_path)
    loaded = [(split, row) for split, rows in load_benchmark("mosi", tmp_path).items() for row in rows]

    for (split, row), truth in zip(loaded, ROWS, strict=True):
        assert (split, row["id"], row["group"]) == (truth.split, truth.id, truth.video)
        assert (row["text"], row["label"]) == (truth.text, truth.score)
        assert row.get("words") == (None if layout in ("label_csv", "mmsa_unaligned") else truth.words)
        if layout != "label_csv":
            assert row["feature_source"] == layout.split()[0]
            np.testing.assert_allclose(row["acoustic"], truth.acoustic, atol=1e-6)
            np.testing.assert_allclose(row["visual"], truth.visual, atol=1e-6)
    assert set(vocabulary) == ({("google-bert/bert-base-uncased", "vocab.txt")} if layout == "mmsa_aligned" else set())


def test_the_layout_is_told_from_the_content(tmp_path):
    layouts.write_mmsa(ROWS, tmp_path, aligned=False).rename(tmp_path / "download (1).pkl")
    assert load_benchmark("mosi", tmp_path)["test"][0]["feature_source"] == "mmsa_unaligned"


def test_features_are_preferred_and_a_file_chooses_its_layout(tmp_path, said):
    table = layouts.write_label_csv(ROWS, tmp_path)
    layouts.write_sdk(ROWS, tmp_path)
    (tmp_path / "cmu_mosi_std_folds.py").unlink()
    layouts.write_mmsa(ROWS, tmp_path / "Processed", aligned=False)

    assert load_benchmark("mosi", tmp_path)["test"][0]["feature_source"] == "mmsa_unaligned"
    assert "Reading Processed/unaligned_50.pkl. To read CMU_MOSI_Opinion_Labels.csd or label.csv" in said.text
    assert "acoustic" not in load_benchmark("mosi", table)["test"].column_names
    timed = load_benchmark("mosi", tmp_path / "CMU_MOSI_COVAREP.csd")
    assert (timed["test"][0]["feature_source"], len(timed["test"])) == ("sdk", 8)


def test_a_folder_of_both_benchmarks_gives_the_one_asked_for(tmp_path):
    layouts.write_misa(ROWS, tmp_path / "MOSI")
    layouts.write_misa(layouts.utterances(widths=(74, 35)), tmp_path / "MOSEI")
    widths = [load_benchmark(name, tmp_path)["test"].features["visual"].shape[1] for name in ("mosi", "mosei")]
    assert widths == [47, 35]
    layouts.write_misa(ROWS, tmp_path / "backup")
    with pytest.raises(InputError, match=r"several candidates: MOSI/train\.pkl or backup/train\.pkl"):
        load_benchmark("mosi", tmp_path)


def test_dirty_rows_are_repaired_or_dropped_and_counted(tmp_path, said):
    rows = layouts.utterances()
    rows[0].acoustic[1, 2] = -np.inf
    rows[1].visual = np.repeat(rows[1].visual, 2, axis=0)
    rows[2].score = np.nan
    rows[3].words, rows[3].acoustic, rows[3].visual = [], np.array([]), np.array([])
    rows[5].clip = rows[4].clip
    train = load_benchmark("mosi", layouts.write_mag_bert(rows, tmp_path))["train"]

    assert train["id"][:4] == [rows[0].id, rows[1].id, rows[4].id, rows[4].id + "#2"]
    assert np.isnan(train[0]["acoustic"]).sum() == 1
    np.testing.assert_array_equal(train[1]["visual"], ROWS[1].visual)
    for line in ("non-finite acoustic", "visual rows did not match", "the id was used before", "no score", "no words"):
        assert f" 1 row: {line}" in said.text


def test_a_video_missing_from_one_sdk_stream_keeps_its_rows(tmp_path, said):
    layouts.write_sdk(ROWS, tmp_path)
    layouts.write_csd({ROWS[0].video: [(np.ones(47), (0, 999))]}, tmp_path / "CMU_MOSI_Visual_Facet_41.csd", "FACET")
    train = load_benchmark("mosi", tmp_path)["train"]
    assert np.all(np.array(train[0]["visual"]) == 1)
    assert np.isnan(train[-1]["visual"]).all()
    assert "Repaired 28 rows: non-finite visual" in said.text


def test_a_file_chooses_between_two_versions_of_an_sdk_stream(tmp_path):
    layouts.write_sdk(ROWS, tmp_path)
    newer = tmp_path / "CMU_MOSI_Visual_Facet_42.csd"
    layouts.write_csd({row.video: [(np.ones(35), (0, 999))] for row in ROWS}, newer, "FACET_4.2")
    widths = [load_benchmark("mosi", path)["test"].features["visual"].shape[1] for path in (tmp_path, newer)]
    assert widths == [47, 35]


def test_label_csv_as_a_spreadsheet_saves_it(tmp_path):
    path = tmp_path / "label.csv"
    path.write_text("\ufeffMOSEI\r\nVideo_ID;clip_id;text;label;mode\r\n007;0;NA;-1,5;test\r\n\r\n", encoding="utf-8")
    assert load_benchmark("mosei", path)["test"][0] == {"id": "007[0]", "text": "NA", "label": -1.5, "group": "007"}


def write_clue(folder, ood, iid):
    layouts.write_misa([row for row in ROWS if row.split != "test"] + ood, folder, test="test_OOD")
    layouts.write_misa(iid, folder, test="test_IID")


def test_clue_subsets_have_their_own_folders(tmp_path):
    write_clue(tmp_path / "MOSI" / "split_dataset_1", ROWS[-1:], ROWS[-2:-1])
    write_clue(tmp_path / "MOSI" / "split_dataset_2", ROWS[-3:], ROWS[-8:-3])
    write_clue(tmp_path / "MOSI" / "split_dataset_7classes_1", ROWS[-6:], ROWS[-8:-6])

    assert load_benchmark("mosi_ood", tmp_path).num_rows == {"train": 16, "validation": 8, "test": 3, "test_iid": 5}
    corpus = load_benchmark_corpus("mosi_ood", tmp_path, subset="7class")
    assert corpus.splits.num_rows == {"train": 16, "validation": 8, "test": 6}
    assert corpus.splits["test"]["label"] == [row.score for row in ROWS[-6:]]
    with pytest.raises(InputError, match="--subset 7class"):
        load_benchmark("mosi_ood", tmp_path / "MOSI" / "split_dataset_7classes_1")


def test_clue_warns_when_its_two_test_files_are_the_same(tmp_path, said):
    write_clue(tmp_path, ROWS[-8:], ROWS[-8:])
    assert list(load_benchmark("mosi_ood", tmp_path)) == ["train", "validation", "test"]
    assert "hold the same rows" in said.text


MULTIBENCH = {key: np.zeros((2, 50, 3)) for key in ("vision", "audio", "text", "labels", "id")}
GOOD_ROW = (["fine"], np.ones((1, 2)), np.ones((1, 2))), 1.0, "v[0]"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train": MULTIBENCH, "valid": MULTIBENCH}, r"no words, as MultiBench's.*Use MAG-BERT's mosi\.pkl"),
        ({"train": [GOOD_ROW, GOOD_ROW[:2]]}, r"mosi_raw\.pkl, row 2 of train is not in MAG-BERT"),
        ({"train": [(GOOD_ROW[0], 5.0, "v[0]")]}, "the score 5.0 is outside -3 to 3"),
        ({"train": [((), (), "id", 1)]}, "humour or sarcasm labels, so it is not mosi"),
        ({"train": 3}, "is not in mosi's layout"),
        ([GOOD_ROW], "must be called train.pkl"),
    ],
)
def test_other_pickles_are_refused_with_the_reason(content, message, tmp_path):
    layouts.dump(content, tmp_path / "mosi_raw.pkl")
    with pytest.raises(InputError, match=message):
        load_benchmark("mosi", tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("label.csv", "id,text,label,mode\n1,a,1,dev", "no column clip_id, video_id.*pass it as --dataset"),
        ("label.csv", "video_id,clip_id,text,label,mode\nv,1,a,good,test", r"label\.csv, row 2"),
        ("CMU_MOSI_COVAREP.csd", "", r"no \.csd file of words or labels"),
        ("notes.txt", "", r"Found no mosi data.*Expected mosi\.pkl"),
    ],
)
def test_other_files_are_refused_with_the_reason(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        load_benchmark("mosi", tmp_path)


def test_mmsa_keeps_the_frames_after_one_of_zeros(tmp_path):
    rows = layouts.utterances()
    content = pickle.loads(layouts.write_mmsa(rows, tmp_path, aligned=False).read_bytes())
    frames = np.arange(1.0, 6.0)[:, None] * [[1], [1], [0], [1], [1]] * np.ones(rows[0].visual.shape[1])
    content["train"]["vision"][0] = np.pad(frames, ((0, 370), (0, 0)))
    content["train"]["vision_lengths"][0] = 2
    splits = load_benchmark("mosi", layouts.dump(content, tmp_path / "unaligned_50.pkl"))
    assert splits["train"][0]["visual"] == frames.tolist()
