"""Mutes a stream that says nothing. The fusion memorises such a stream's noise, and then does worse than without it."""

import random

import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import scale

from hf_camib.example import Example, Labels, has
from hf_camib.inference.predictor import Predictor
from hf_camib.processing.features import feature_rows
from hf_camib.runtime.logging import logger
from hf_camib.training.plan import Splits

RIDGE_STRENGTHS = np.logspace(-2, 6, 17)
_MAX_PROBE_EXAMPLES = 2000
_MIN_Z_SCORE = 2.0


def mute_uninformative_streams(predictor: Predictor, splits: Splits) -> None:
    """Both tests must agree: a probe misses what a stream says only beside the text, and validation is small."""
    processor = predictor.processor
    for name in processor.stream_shapes:
        muted = processor.muted
        if len(processor.modalities) - len(muted) == 1 or _predicts_label(splits["train"], name, predictor.labels):
            continue
        loss = _loss(predictor, splits["validation"])
        processor.muted = [*muted, name]
        if _loss(predictor, splits["validation"]) > loss:
            processor.muted = muted
        else:
            logger.info(f"The {name} input does not help on these rows, so the model ignores it.")


def _predicts_label(examples: list[Example], name: str, labels: Labels) -> bool:
    """Whether a ridge probe on the stream's mean beats the mean label, by leave-one-out error."""
    examples = [example for example in examples if has(example, name)]
    examples = random.Random(0).sample(examples, min(len(examples), _MAX_PROBE_EXAMPLES))
    if (count := len(examples)) < 3:
        return False
    means = [np.nan_to_num(feature_rows(one, name, None), posinf=0, neginf=0).mean(0, np.float64) for one in examples]
    values = np.array([example["label"] for example in examples])
    targets = values[:, None] if labels.is_regression else np.eye(len(labels.names))[values]
    probe = RidgeCV(RIDGE_STRENGTHS, store_cv_results=True).fit(scale(means), targets)
    errors = probe.cv_results_.sum(1)[:, np.argmin(probe.cv_results_.sum((0, 1)))]
    gains = np.square((targets - targets.mean(0)) * count / (count - 1)).sum(1) - errors
    return bool(gains.mean() > _MIN_Z_SCORE * gains.std() / count**0.5)


def _loss(predictor: Predictor, examples: list[Example]) -> float:
    outputs, targets = predictor.outputs(examples), np.array([example["label"] for example in examples])
    if predictor.labels.is_regression:
        return np.square(outputs[:, 0] - targets).mean()
    return -log_softmax(outputs, axis=1)[np.arange(len(targets)), targets].mean()
