"""Encoded examples to one padded batch."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Encoded(TypedDict):
    """One example as the model reads it, with what an answer must say about it."""

    input_ids: list[int]
    token_type_ids: list[int]
    word_index: NDArray[np.int64]
    streams: dict[str, NDArray[np.float32]]
    truncated: bool
    missing: list[str]  # Streams that the model reads and the example lacks.
    label: NotRequired[Any]


def collate(rows: Sequence[Encoded], pad_id: int, with_types: bool, unaligned: Sequence[str]) -> dict[str, Tensor]:
    mask = _mask([len(row["input_ids"]) for row in rows])
    batch = {
        "input_ids": _pad([row["input_ids"] for row in rows], mask, pad_id),
        "attention_mask": mask.astype(np.int64),
    }
    if with_types:
        batch["token_type_ids"] = _pad([row["token_type_ids"] for row in rows], mask)
    for name in rows[0]["streams"]:
        features = [row["streams"][name] for row in rows]
        if name in unaligned:
            batch[f"{name}_mask"] = _mask([len(one) for one in features])
        batch[name] = _pad(features, batch.get(f"{name}_mask", mask))
    if all("label" in row for row in rows):
        labels = np.array([row["label"] for row in rows])
        batch["labels"] = labels.astype(np.float32 if labels.dtype.kind == "f" else np.int64)
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def _mask(lengths: list[int]) -> NDArray[np.bool_]:
    return np.arange(max(lengths)) < np.array(lengths)[:, None]


def _pad(rows: Sequence[Any], mask: NDArray[np.bool_], value: int = 0) -> NDArray:
    packed = np.concatenate(rows)
    padded = np.full((*mask.shape, *packed.shape[1:]), value, dtype=packed.dtype)
    padded[mask] = packed
    return padded
