"""Mutes a stream that says nothing. The fusion memorises such a stream's noise, and then does worse than without it."""

import numpy as np
from scipy.special import log_softmax

from hf_camib.example import Example, has
from hf_camib.inference.predictor import Predictor
from hf_camib.runtime.batching import windows
from hf_camib.runtime.logging import logger
from hf_camib.training.linear_path import fit_ridge, sample_of, stream_means
from hf_camib.training.plan import Splits

_MAX_PROBE_EXAMPLES = 2000
_MIN_Z_SCORE = 2.0


def mute_uninformative_streams(predictor: Predictor, splits: Splits) -> None:
    """Both tests must agree: a probe misses what a stream says only beside the text, and validation is small."""
    processor = predictor.processor
    for name in processor.stream_shapes:
        muted = processor.muted
        if len(processor.modalities) - len(muted) == 1 or _predicts_label(predictor, splits["train"], name):
            continue
        loss = _loss(predictor, splits["validation"])
        processor.muted = [*muted, name]
        if _loss(predictor, splits["validation"]) > loss:
            processor.muted = muted
        else:
            logger.info(f"The {name} input does not help on these rows, so the model ignores it.")


def _predicts_label(predictor: Predictor, examples: list[Example], name: str) -> bool:
    """Whether a ridge probe on the stream's mean beats the mean label, by leave-one-out error."""
    examples, labels = sample_of([one for one in examples if has(one, name)], _MAX_PROBE_EXAMPLES), predictor.labels
    if (count := len(examples)) < 3:
        return False
    values = np.array([example["label"] for example in examples], dtype=float if labels.is_regression else int)
    targets = values[:, None] if labels.is_regression else np.eye(len(labels.names))[values]
    rows = (row for window in windows(examples) for row in predictor.processor.encode(window))
    _, held_out = fit_ridge(stream_means(rows, name), targets)
    gains = (np.square((targets - targets.mean(0)) * count / (count - 1)) - np.square(targets - held_out)).sum(1)
    return bool(gains.mean() > _MIN_Z_SCORE * gains.std() / count**0.5)


def _loss(predictor: Predictor, examples: list[Example]) -> float:
    outputs, targets = predictor.outputs(examples), np.array([example["label"] for example in examples])
    if predictor.labels.is_regression:
        return np.square(outputs[:, 0] - targets).mean()
    return -log_softmax(outputs, axis=1)[np.arange(len(targets)), targets].mean()
