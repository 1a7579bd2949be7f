"""Ties a config's `tfcd` and `record` to the weights that they describe, so that neither outlives them."""

import hashlib
from functools import cache
from typing import Any

import torch
from torch import Tensor

DESCRIPTIONS = ("tfcd", "record")
_SAMPLES_PER_TENSOR = 64
_STRIDE = 2_654_435_761  # A prime, so that the samples spread over a matrix's rows and columns.
_SMALLEST_NORMAL_FLOAT16 = 2**-14


def attach(model: Any, **descriptions: dict[str, Any] | None) -> None:
    """Store `tfcd=` or `record=` for the weights as they are now, and drop what described earlier weights."""
    config = model.config
    if is_stale(model):
        descriptions = dict.fromkeys((*DESCRIPTIONS, "weights_fingerprint")) | descriptions
    config.update(descriptions)
    if not getattr(config, "weights_fingerprint", None) and any(getattr(config, name, None) for name in DESCRIPTIONS):
        sample = _sample(model)
        if sample is not None:
            roundings = (sample.bfloat16(), sample.half(), sample.half().bfloat16())
            config.weights_fingerprint = [_digest(rounded) for rounded in roundings]


def current(model: Any, name: str) -> dict[str, Any] | None:
    """The config's `tfcd` or `record`, unless the weights have changed since it was attached."""
    description = getattr(model.config, name, None)
    return description if description and not is_stale(model) else None


def is_stale(model: Any) -> bool:
    """Weights are compared in half precision, so a move to another device or dtype is no change."""
    stored = getattr(model.config, "weights_fingerprint", None)
    if not stored or (sample := _sample(model)) is None:
        return False
    return _digest(sample.bfloat16()) not in stored and _digest(sample.half()) not in stored


@torch.no_grad()
def _sample(model: Any) -> Tensor | None:
    """(tensors, samples) values of the weights, or `None` when they are offloaded or exported, and cannot be read."""
    weights = [weight for weight in model.parameters() if weight.numel()]
    if not weights or any(weight.is_meta for weight in weights):
        return None
    samples = [weight.flatten()[_indices(weight.numel(), weight.device)] for weight in weights]
    return torch.stack([sample.to(samples[0].device, torch.float32) for sample in samples]).cpu()


@cache
def _indices(size: int, device: torch.device) -> Tensor:
    return (torch.arange(_SAMPLES_PER_TENSOR) * _STRIDE % size).to(device)


def _digest(sample: Tensor) -> str:
    """Sorted by tensor, so that a later release may rename or reorder modules."""
    values = sample.float().masked_fill(sample.abs() < _SMALLEST_NORMAL_FLOAT16, 0).numpy()
    return hashlib.sha256(b"".join(sorted(row.tobytes() for row in values))).hexdigest()[:16]
