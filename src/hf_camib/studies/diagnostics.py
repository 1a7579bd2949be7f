"""What a trained model has learnt, measured on validation rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hf_camib.example import Example, Labels, has, words_of
from hf_camib.inference.explanations import without_modality
from hf_camib.inference.predictor import Predictor
from hf_camib.metrics import score
from hf_camib.processing.shortcut_words import WORD
from hf_camib.runtime.batching import windows
from hf_camib.training.linear_path import RIDGE_STRENGTHS, sample_of
from hf_camib.training.plan import Splits

MASK_BINS = 10
_PROBE_ROWS = 500
_BATCH_SIZE = 16
_FEWEST_ROWS_A_WORD = 5


def diagnose(predictor: Predictor, splits: Splits) -> dict[str, Any]:
    validation, modalities = splits["validation"], predictor.processor.modalities
    found = {} if predictor.model.camib.mask_generator is None else _probes(predictor, splits)

    def scores(examples: Iterable[Example]) -> dict[str, float]:
        return score(predictor.outputs(examples), _labels_of(validation), predictor.labels)

    if len(modalities) > 1:
        found["modalities"] = {
            name: {
                "blanked": scores(without_modality(one, name, predictor.mask_token) for one in validation),
                "shuffled": scores(_shuffled(validation, name, predictor.aligned)),
            }
            for name in modalities
        }
    return found


def _probes(predictor: Predictor, splits: Splits) -> dict[str, Any]:
    """How well Zc and Zs each tell the label and the domain, and a histogram of the mask that parts them."""
    train, validation, labels = sample_of(splits["train"], _PROBE_ROWS), splits["validation"], predictor.labels
    (seen, _), (unseen, histogram) = _disentangled(predictor, train), _disentangled(predictor, validation)

    def probe(part: str, target_of: Callable[[list[Example]], NDArray], labels: Labels) -> dict[str, float]:
        return score(linear_probe(seen[part], target_of(train), unseen[part], labels), target_of(validation), labels)

    def domains_of(examples: list[Example]) -> NDArray:
        return np.array([domains.encode(example.get("domain", "")) for example in examples])

    found = {"probes": {part: probe(part, _labels_of, labels) for part in seen}, "mask": histogram.tolist()}
    domains = Labels(names=tuple(sorted({example.get("domain", "") for example in train})))
    if len(domains.names) > 1 and all(example.get("domain", "") in domains.names for example in validation):
        found["domain_probes"] = {part: probe(part, domains_of, domains)["accuracy"] for part in seen}
    return found


def _disentangled(predictor: Predictor, examples: list[Example]) -> tuple[dict[str, NDArray], NDArray]:
    """Each example's pooled Zc and Zs, and the share of the mask's values in each bin."""
    masks, causal, shortcut, counts = [], [], [], torch.zeros(MASK_BINS)
    with predictor.model.camib.mask_generator.register_forward_hook(lambda module, inputs, mask: masks.append(mask)):
        for window in windows(examples, _BATCH_SIZE):
            batch = predictor.processor(window).to(predictor.model.device)
            output, mask = predictor.backend(**batch, output_latents=True), masks.pop()
            real = mask[batch["attention_mask"].bool()] if "attention_mask" in batch else mask
            counts += real.cpu().histc(MASK_BINS, 0, 1)
            causal += output.causal.tolist()
            shortcut += output.shortcut.tolist()
    return {"causal": np.array(causal), "shortcut": np.array(shortcut)}, (counts / counts.sum()).numpy()


def _labels_of(examples: list[Example]) -> NDArray:
    return np.array([example["label"] for example in examples])


def linear_probe(features: NDArray, targets: NDArray, unseen: NDArray, labels: Labels) -> NDArray:
    """Ridge regression's outputs on `unseen`, with the strength that has the least leave-one-out error."""
    wanted = targets[:, None] if labels.is_regression else np.eye(len(labels.names))[targets]
    probe = make_pipeline(StandardScaler(), RidgeCV(RIDGE_STRENGTHS)).fit(features, wanted)
    return probe.predict(unseen).reshape(len(unseen), -1)


def _shuffled(examples: list[Example], name: str, aligned: list[str]) -> Iterator[Example]:
    """Each example with another's `name`. Aligned streams are stretched to the words that they then go with."""
    order = sample_of(examples, len(examples))
    donor_of = dict(zip(map(id, order), order[1:] + order[:1], strict=True))
    keys = ("text", "words", "context") if name == "text" else (name,)
    for example in examples:
        mixed: Any = {**example, **{key: donor_of[id(example)].get(key) for key in keys}}
        for stream in aligned:
            if has(mixed, stream) and name in ("text", stream):
                rows = np.linspace(0, len(mixed[stream]), len(words_of(mixed)), endpoint=False)
                mixed[stream] = mixed[stream][rows.astype(int)]
        yield mixed


def telling_words(train: list[Example], labels: Labels, count: int = 12) -> dict[str, list[str]]:
    """The words most tied to each label: by how many standard errors their rows' mean differs from the overall one."""
    targets = _labels_of(train).astype(float)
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
