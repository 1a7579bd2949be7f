"""MMSA's files: label.csv, and the columns of aligned_50.pkl and unaligned_50.pkl."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np

from hf_camib.data.benchmarks.layout import Request, Rows, as_score, as_text, layout_errors, segment
from hf_camib.data.corpus import Tally
from hf_camib.data.parsing import SPLIT_NAMES
from hf_camib.data.tables.records import read_records
from hf_camib.example import Example
from hf_camib.runtime.errors import InputError

BERT = "google-bert/bert-base-uncased"


def read_label_table(path: Path, request: Request, tally: Tally) -> Rows:
    for number, record in read_records(path):
        cells = {name.lower(): cell.strip() for name, cell in record.items()}
        if missing := {"video_id", "clip_id", "text", "label", "mode"} - cells.keys():
            raise InputError(
                f"{path} is not MMSA's label.csv: it has no column {', '.join(sorted(missing))}. "
                "To train on it as a table of your own, pass it as --dataset."
            )
        with layout_errors(path, "MMSA", number):
            if (split := SPLIT_NAMES.get(cells["mode"].lower())) is None:
                raise ValueError(f"the mode {cells['mode']!r} is not train, valid or test")
            example = _clip(cells["video_id"], cells["clip_id"], cells["text"], cells["label"], request)
        yield split, example


def _clip(video: str, clip: str, text: str, label: Any, request: Request) -> Example:
    is_mosi = request.name == "mosi"  # Its clips count from 1, and a cased tokenizer would shred its capitals.
    text = text.lower() if is_mosi else text
    return {**segment(video, int(clip) - is_mosi), "text": text, "label": as_score(label)}


def read_mmsa_split(columns: Mapping[str, Any], path: Path, split: str, request: Request) -> Rows:
    aligned = "audio_lengths" not in columns
    vocabulary = _bert_vocabulary() if aligned else []
    for index, name in enumerate(columns["id"]):
        with layout_errors(path, "MMSA", f"{index + 1} of {split}"):
            video, clip = as_text(name).split("$_$")
            text, label = as_text(columns["raw_text"][index]), columns["regression_labels"][index]
            example = _clip(video, clip, text, label, request)
            audio, vision = np.asarray(columns["audio"][index]), np.asarray(columns["vision"][index])
            if aligned:
                ids, mask, _ = np.asarray(columns["text_bert"][index]).astype(int)
                if not len(ids) == len(audio) == len(vision):
                    raise ValueError("the features have neither one row a token nor audio_lengths and vision_lengths")
                inner = slice(1, mask.sum() - 1)  # Between [CLS] and [SEP].
                pieces = [vocabulary[token] for token in ids[inner]]
                example["words"], starts = _merge_pieces(pieces, np.hstack([audio[inner], vision[inner]]))
                audio, vision = audio[inner][starts], vision[inner][starts]
            else:
                audio = _unpadded(audio, columns["audio_lengths"][index])
                vision = _unpadded(vision, columns["vision_lengths"][index])
        source = "mmsa_aligned" if aligned else "mmsa_unaligned"
        yield split, {**example, "acoustic": audio, "visual": vision, "feature_source": source}


def _unpadded(frames: np.ndarray, length: Any) -> np.ndarray:
    """MMSA's lengths end at the first frame of zeros, though more follow when a face was only lost for a moment."""
    return frames[: max(int(length), np.flatnonzero(frames.any(axis=1)).max(initial=-1) + 1)]


def _merge_pieces(pieces: Sequence[str], rows: np.ndarray) -> tuple[list[str], list[int]]:
    """Join word pieces into words, and give each word's first piece.

    BERT also cuts at punctuation and leaves no mark there; the pieces of one word are those that repeat its row.
    """
    repeats = ((rows[1:] == rows[:-1]) | np.isnan(rows[1:]) & np.isnan(rows[:-1])).all(axis=1)
    words: list[str] = []
    starts = []
    for index, piece in enumerate(pieces):
        is_mark = len(piece) == 1 and not piece.isalnum()
        if words and (piece.startswith("##") or (repeats[index - 1] and (is_mark or words[-1][-1] in "'-"))):
            words[-1] += piece.removeprefix("##")
        else:
            words.append(piece)
            starts.append(index)
    return words, starts


def _bert_vocabulary() -> list[str]:
    try:
        path = huggingface_hub.hf_hub_download(BERT, "vocab.txt")
    except OSError as error:
        raise InputError(
            f"MMSA's aligned features need the vocabulary of {BERT}, which could not be fetched: {error}. "
            f"Run `hf download {BERT} vocab.txt` with a network, or pass unaligned_50.pkl as --data_dir."
        ) from error
    return Path(path).read_text(encoding="utf-8").split("\n")
