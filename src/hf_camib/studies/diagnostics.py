"""What a trained model has learnt, measured on validation rows."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hf_camib.data.corpus import Corpus
from hf_camib.example import Example, Labels, has, words_of
from hf_camib.inference.held_out import with_modalities
from hf_camib.inference.predictor import Predictor
from hf_camib.metrics import score
from hf_camib.runtime.batching import windows
from hf_camib.speedups import InferenceModel
from hf_camib.studies.audit import Finding, audit_corpus
from hf_camib.studies.references import fit_probe, labels_of
from hf_camib.training.linear_path import sample_of
from hf_camib.training.plan import Splits

MASK_BINS = 10
_PROBE_ROWS = 500
_BATCH_SIZE = 16


def diagnose(predictor: Predictor, splits: Splits) -> dict[str, Any]:
    validation, modalities = splits["validation"], predictor.processor.modalities
    model = predictor.model
    found = {} if model.camib.mask_generator is None else _probes(predictor, splits)
    found["weights"] = model.num_parameters() - (model.text_model.num_parameters() if model.text_model else 0)

    def scores(examples: Iterable[Example]) -> dict[str, float]:
        return score(predictor.outputs(examples), labels_of(validation), predictor.labels)

    if len(modalities) > 1:
        found["modalities"] = {
            name: {
                "blanked": scores(with_modalities(predictor, validation, {*modalities} - {name})),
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
        return score(fit_probe(seen[part], target_of(train), labels)(unseen[part]), target_of(validation), labels)

    def domains_of(examples: list[Example]) -> NDArray:
        return np.array([domains.encode(example.get("domain", "")) for example in examples])

    found = {"probes": {part: probe(part, labels_of, labels) for part in seen}, "mask": histogram.tolist()}
    domains = Labels(names=tuple(sorted({example.get("domain", "") for example in train})))
    if len(domains.names) > 1 and all(example.get("domain", "") in domains.names for example in validation):
        found["domain_probes"] = {part: probe(part, domains_of, domains)["accuracy"] for part in seen}
    return found


def _disentangled(predictor: Predictor, examples: list[Example]) -> tuple[dict[str, NDArray], NDArray]:
    """Each example's pooled Zc and Zs, and the share of the mask's values in each bin."""
    masks, causal, shortcut, counts = [], [], [], torch.zeros(MASK_BINS)
    model = InferenceModel(predictor.model)
    with predictor.model.camib.mask_generator.register_forward_hook(lambda module, inputs, mask: masks.append(mask)):
        for window in windows(examples, _BATCH_SIZE):
            batch = predictor.processor(window).to(predictor.model.device)
            output, mask = model(**batch, output_latents=True), masks.pop()
            real = mask[batch["attention_mask"].bool()] if "attention_mask" in batch else mask
            counts += real.cpu().histc(MASK_BINS, 0, 1)
            causal += output.causal.tolist()
            shortcut += output.shortcut.tolist()
    return {"causal": np.array(causal), "shortcut": np.array(shortcut)}, (counts / counts.sum()).numpy()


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


def telling_words(corpus: Corpus) -> list[Finding]:
    """The audit's words. It is shown the texts alone, which spares it the files."""
    kept = {"id", "text", "words", "label"}
    splits = {name: rows.select_columns([*kept & {*rows.column_names}]) for name, rows in corpus.splits.items()}
    findings = audit_corpus(corpus.with_splits(splits, metadata_file=None)).findings
    return [finding for finding in findings if finding.kind == "word"]
