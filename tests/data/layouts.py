"""Generated utterances, and writers that save them in each benchmark's published layouts."""

import csv
import json
import pickle
from collections import defaultdict
from dataclasses import dataclass

import h5py
import numpy as np

PIECES = {
    "great": ["great"],
    "awful": ["aw", "##ful"],
    "film": ["film"],
    "it's": ["it", "'", "s"],
    "so-so": ["so", "-", "so"],
    "unwatchable,": ["un", "##watch", "##able", ","],
    "café": ["café"],
}
VOCABULARY = ["[PAD]", *["[unused]"] * 100, "[CLS]", "[SEP]", *sorted({p for ps in PIECES.values() for p in ps})]
CLIPS_A_VIDEO = 4


@dataclass
class Utterance:
    split: str
    video: str
    clip: int
    words: list[str]
    acoustic: np.ndarray
    visual: np.ndarray
    score: float

    @property
    def id(self):
        return f"{self.video}[{self.clip}]"

    @property
    def text(self):
        return " ".join(self.words)

    @property
    def label(self):
        return int(self.score > 0)


def utterances(counts=(16, 8, 8), widths=(74, 47), seed=0):
    """Rows whose score shows in the first word and in the first column of each stream."""
    rng, rows = np.random.default_rng(seed), []
    for number, (split, count) in enumerate(zip(("train", "validation", "test"), counts, strict=True)):
        for index in range(count):
            score = round(rng.uniform(0.2, 3), 1) * (-1) ** index
            words = ["great" if score > 0 else "awful", *rng.choice(list(PIECES)[2:], rng.integers(3, 8)).tolist()]
            acoustic, visual = (rng.standard_normal((len(words), width), dtype=np.float32) for width in widths)
            acoustic[:, 0] = visual[:, 0] = score
            video = f"-0{number}{index // CLIPS_A_VIDEO:03}"
            rows.append(Utterance(split, video, index % CLIPS_A_VIDEO, words, acoustic, visual, score))
    return rows


def dump(content, path, protocol=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(content, protocol))
    return path


def by_split(rows, convert, dev="dev"):
    names = {"train": "train", "validation": dev, "test": "test"}
    return {name: [convert(row) for row in rows if row.split == split] for split, name in names.items()}


def write_mag_bert(rows, folder, name="mosi.pkl"):
    return dump(by_split(rows, lambda r: ((r.words, r.visual, r.acoustic), r.score, r.id)), folder / name)


def write_misa(rows, folder, test="test"):
    def convert(r):
        return (np.arange(len(r.words)), r.visual, r.acoustic, r.words), np.float32([[r.score]]), r.id

    for name, part in by_split(rows, convert).items():
        if part:
            dump(part, folder / f"{test if name == 'test' else name}.pkl", protocol=2)


def write_label_csv(rows, folder):
    with (folder / "label.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["video_id", "clip_id", "text", "label", "label_T", "annotation", "mode"])
        for r in rows:
            writer.writerow([r.video, r.clip + 1, r.text.upper(), r.score, "", "Neutral", r.split[:5]])
    return folder / "label.csv"


def write_mmsa(rows, folder, aligned=True):
    def convert(r):
        ids = [101, *(VOCABULARY.index(piece) for word in r.words for piece in PIECES[word]), 102]
        text_bert = np.zeros((3, 50))
        text_bert[0, : len(ids)], text_bert[1, : len(ids)] = ids, 1
        cells = {"id": f"{r.video}$_${r.clip + 1}", "raw_text": r.text.upper(), "text_bert": text_bert}
        for key, stream in {"audio": r.acoustic, "vision": r.visual}.items():
            frames = np.repeat(stream, [len(PIECES[word]) for word in r.words], axis=0) if aligned else stream
            cells[key] = np.zeros((50 if aligned else 375, stream.shape[1]))
            cells[key][aligned : aligned + len(frames)] = frames
            cells |= {} if aligned else {f"{key}_lengths": len(frames)}
        return {**cells, "regression_labels": np.float32(r.score)}

    parts = by_split(rows, convert, dev="valid")
    content = {name: {key: np.array([row[key] for row in part]) for key in part[0]} for name, part in parts.items()}
    return dump(content, folder / ("aligned_50.pkl" if aligned else "unaligned_50.pkl"))


def write_csd(videos, path, root):
    with h5py.File(path, "w") as file:
        file.create_group(f"{root}/metadata")
        for video, timed in videos.items():
            file[f"{root}/data/{video}/features"] = np.array([features for features, _ in timed])
            file[f"{root}/data/{video}/intervals"] = np.array([span for _, span in timed], dtype=float)


def write_sdk(rows, folder, by_segment=False):
    """A word lasts a second and is followed by a pause. Its frames differ, and average to its row."""
    labels, words, acoustic, visual = (defaultdict(list) for _ in range(4))
    for r in rows:
        key, start = r.id if by_segment else r.video, 100 * r.clip
        labels[key].append((np.float32([r.score, 0, 1, 0, 0, 0, 0]), (start, start + 2 * len(r.words))))
        for index, word in enumerate(r.words):
            t = start + 2 * index
            words[key] += [([word.encode()], (t, t + 1)), ([b"sp"], (t + 1, t + 2))]
            voice, face = r.acoustic[index], r.visual[index]
            acoustic[key] += [
                (voice + 3, (t, t + 0.25)),
                (voice - 1, (t + 0.25, t + 1)),
                (voice + 9, (t + 1, t + 2)),
            ]
            visual[key].append((face, (t, t + 2)))
    write_csd(labels, folder / "CMU_MOSI_Opinion_Labels.csd", "Opinion Segment Labels")
    write_csd(words, folder / "CMU_MOSI_TimestampedWords.csd", "words")
    write_csd(acoustic, folder / "CMU_MOSI_COVAREP.csd", "COVAREP")
    write_csd(visual, folder / "CMU_MOSI_Visual_Facet_41.csd", "FACET_4.1")
    folds = by_split(rows, lambda r: r.video, dev="valid")
    lines = [f"standard_{name}_fold={sorted(set(videos))}" for name, videos in folds.items()]
    (folder / "cmu_mosi_std_folds.py").write_text("\n".join(["raise SystemExit('this file is data')", *lines]))


def sentence_spans(row):
    """For humour and sarcasm: no context, or two one-word sentences, and then the punchline."""
    return [slice(0, None)] if row.clip == 0 else [slice(0, 1), slice(1, 2), slice(2, None)]


def sentences(row):
    return [" ".join(row.words[span]) for span in sentence_spans(row)]


def write_hkt(rows, folder, name):
    def convert(r):
        (*context, text), cut = sentences(r), sentence_spans(r)[-1].start
        punchline = (text, r.visual[cut:], r.acoustic[cut:], np.zeros((len(r.words) - cut, 4)))
        before = (context, r.visual[:cut], r.acoustic[:cut], np.zeros((cut, 4))) if cut else ([], *[np.array([])] * 3)
        return punchline, before, r.id, r.label

    return dump(by_split(rows, convert), folder / name)


def _language(row):
    *context, punchline = sentences(row)
    return {"context_sentences": context, "punchline_sentence": punchline}


def write_ur_funny_pickles(rows, folder):
    dump(by_split(rows, lambda r: r.id), folder / "data_folds.pkl", protocol=2)
    dump({"in no fold": 1} | {r.id: r.label for r in rows}, folder / "humor_label_sdk.pkl", protocol=2)
    dump({r.id: _language(r) for r in rows}, folder / "language_sdk.pkl", protocol=2)
    for name, key in {"covarep": "acoustic", "openface": "visual"}.items():
        parts = {r.id: [getattr(r, key)[span] for span in sentence_spans(r)] for r in rows}
        features = {id: {"context_features": each[:-1], "punchline_features": each[-1]} for id, each in parts.items()}
        dump(features, folder / f"{name}_features_sdk.pkl", protocol=2)


def write_ur_funny_json(rows, folder):
    for name, part in by_split(rows, lambda r: (r.id, {**_language(r), "label": r.label}), dev="val").items():
        (folder / f"urfunny_dataset_{name}.json").write_text(json.dumps(dict(part)))


def write_mustard(rows, folder):
    """Fold k tests on every fifth row from the k-th; the generated test rows are from FRIENDS."""
    data = {}
    for r in rows:
        *context, text = sentences(r)
        show = "FRIENDS" if r.split == "test" else "BBT"
        data[r.id] = {"utterance": text, "context": context, "show": show, "sarcasm": bool(r.label)}
    (folder / "sarcasm_data.json").write_text(json.dumps(data))
    places = np.arange(len(rows))
    dump([(places[places % 5 != k], places[k::5]) for k in range(5)], folder / "split_indices.p", protocol=2)
