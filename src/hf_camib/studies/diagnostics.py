"""What a trained model has learnt, measured on validation rows."""

import random
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hf_camib.example import Example, Labels, context_words_of, words_of
from hf_camib.inference.predictor import Predictor
from hf_camib.metrics import score
from hf_camib.processing.collation import Encoded
from hf_camib.processing.shortcut_words import WORD
from hf_camib.runtime.batching import in_length_order
from hf_camib.training.linear_path import RIDGE_STRENGTHS
from hf_camib.training.plan import Splits

MASK_BINS = 10
_PROBE_ROWS = 500
_FEWEST_ROWS_A_WORD = 5


def diagnose(predictor: Predictor, splits: Splits) -> dict[str, Any]:
    validation, labels = splits["validation"], predictor.labels
    targets = [example["label"] for example in validation]
    found: dict[str, Any] = {}
    if predictor.model.camib.mask_generator is not None:
        train = random.Random(0).sample(splits["train"], min(_PROBE_ROWS, len(splits["train"])))
        fitted, (causal, shortcut, masks) = _disentangled(predictor, train), _disentangled(predictor, validation)
        known = np.array([example["label"] for example in train])
        parts = (("causal", fitted[0], causal), ("shortcut", fitted[1], shortcut))
        found["probes"] = {
            name: score(linear_probe(seen, known, unseen, labels), targets, labels) for name, seen, unseen in parts
        }
        domains = Labels(names=tuple(sorted({example.get("domain", "") for example in train})))
        if len(domains.names) > 1 and all(example.get("domain", "") in domains.names for example in validation):
            known, wanted = (
                np.array([domains.encode(one.get("domain", "")) for one in part]) for part in (train, validation)
            )
            found["domain_probes"] = {
                name: float(np.mean(linear_probe(seen, known, unseen, domains).argmax(1) == wanted))
                for name, seen, unseen in parts
            }
        found["mask"] = (masks.sum(0) / masks.sum()).tolist()
    if len(predictor.processor.modalities) > 1:
        found["modalities"] = {
            name: {
                "blanked": score(
                    predictor.outputs(_blanked(one, name, predictor) for one in validation), targets, labels
                ),
                "shuffled": score(predictor.outputs(_shuffled(validation, name, predictor)), targets, labels),
            }
            for name in predictor.model.config.modalities
        }
    return found


@torch.no_grad()
def _disentangled(predictor: Predictor, examples: list[Example]) -> tuple[NDArray, ...]:
    """Each row's pooled Zc and Zs, and a histogram of its mask."""
    model = predictor.model.eval()
    masks: list[torch.Tensor] = []

    def run(rows: list[Encoded]) -> list[tuple[NDArray, ...]]:
        batch = {name: tensor.to(model.device) for name, tensor in predictor.processor.collate(rows).items()}
        output = model(**batch, output_latents=True)
        real = (mask[: len(row["input_ids"]) or 1] for mask, row in zip(masks.pop().cpu(), rows, strict=True))
        parts = (output.causal, output.shortcut, torch.stack([mask.histc(MASK_BINS, 0, 1) for mask in real]))
        return list(zip(*(part.cpu().numpy() for part in parts), strict=True))

    rows = predictor.processor.encode(examples)
    with model.camib.mask_generator.register_forward_hook(lambda module, inputs, mask: masks.append(mask)):
        found = in_length_order(rows, [row["length"] for row in rows], run, max_rows=64, max_tokens=2048)
    return tuple(np.array(part, dtype=np.float64) for part in zip(*found, strict=True))


def linear_probe(features: NDArray, targets: NDArray, unseen: NDArray, labels: Labels) -> NDArray:
    """Ridge regression's outputs on `unseen`, with the strength that has the least leave-one-out error."""
    wanted = targets[:, None] if labels.is_regression else np.eye(len(labels.names))[targets]
    probe = make_pipeline(StandardScaler(), RidgeCV(RIDGE_STRENGTHS)).fit(features, wanted)
    return probe.predict(unseen).reshape(len(unseen), -1)


def _blanked(example: Example, name: str, predictor: Predictor) -> dict[str, Any]:
    if name != "text":
        return {**example, name: None}
    hidden = predictor.mask_token or "_"
    return {**example, "words": [hidden] * len(words_of(example)), "context": [hidden] * len(context_words_of(example))}


def _shuffled(examples: list[Example], name: str, predictor: Predictor) -> list[dict[str, Any]]:
    """Each row with another row's `name`. Aligned streams are stretched to the words that they then go with."""
    order = random.Random(0).sample(examples, len(examples))
    donor_of = {id(example): donor for example, donor in zip(order, order[1:] + order[:1], strict=True)}
    aligned = [stream for stream, shape in predictor.processor.stream_shapes.items() if shape["aligned"]]
    rows = []
    for example in examples:
        keys = ("text", "words", "context") if name == "text" else (name,)
        row: Any = {**example, **{key: donor_of[id(example)].get(key) for key in keys}}
        count = len(words_of(row))
        for stream in aligned:
            if row.get(stream) is not None and (stream == name or name == "text"):
                row[stream] = row[stream][np.linspace(0, len(row[stream]), count, endpoint=False).astype(int)]
        rows.append(row)
    return rows


def telling_words(train: list[Example], labels: Labels, count: int = 12) -> dict[str, list[str]]:
    """The words most tied to each label: by how many standard errors their rows' mean differs from the overall one."""
    targets = np.array([example["label"] for example in train], dtype=np.float64)
    if labels.is_regression:
        sides = {"high scores": targets, "low scores": -targets}
    else:
        sides = {name: (targets == index).astype(float) for index, name in enumerate(labels.names)}
    rows_of = defaultdict(list)
    for index, example in enumerate(train):
        for word in set(WORD.findall(" ".join(words_of(example)).lower())):
            rows_of[word].append(index)
    common = {word: rows for word, rows in sorted(rows_of.items()) if len(rows) >= _FEWEST_ROWS_A_WORD}
    found = {}
    for side, values in sides.items():
        centred = values - values.mean()
        strength = {word: centred[rows].sum() / len(rows) ** 0.5 for word, rows in common.items()}
        found[side] = [
            word for word in sorted(strength, key=lambda word: -strength[word])[:count] if strength[word] > 0
        ]
    return found
