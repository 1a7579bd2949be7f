"""CaMIB's loss terms, by the paper's equation numbers.

Each keeps one value an example (or token), so that means over devices and accumulated batches are exact. Regression
outputs and targets are on the scale -3 to 3 here, whatever the data's own range, so one set of weights suits all.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

SCORE_SPAN = 6.0


def to_targets(labels: Tensor, label_range: Sequence[float] | None) -> Tensor:
    if label_range is None:
        return labels.long()
    low, high = label_range
    return (labels.float() - (low + high) / 2) * (SCORE_SPAN / (high - low))


def to_label_scale(outputs: Tensor, label_range: Sequence[float] | None) -> Tensor:
    if label_range is None:
        return outputs
    low, high = label_range
    return outputs * ((high - low) / SCORE_SPAN) + (low + high) / 2


def gaussian_kl(mean: Tensor, log_variance: Tensor) -> Tensor:
    """Eq. 34, as a mean over dimensions: (..., d) to (..., 1)."""
    mean, log_variance = mean.float(), log_variance.float()
    return (log_variance.exp() + mean.square() - 1 - log_variance).mean(-1, keepdim=True) / 2


def alignment(causal: Tensor, instrument: Tensor) -> Tensor:
    """Eq. 9, as a mean over dimensions: (..., d) to (..., 1)."""
    return (causal - instrument).float().square().mean(-1, keepdim=True)


def task(outputs: Tensor, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Eq. 10: cross-entropy, or squared error for one output. (..., batch, outputs) and (batch,) to (..., batch)."""
    if outputs.shape[-1] == 1:
        return (outputs.squeeze(-1) - targets).square()
    loss = -outputs.log_softmax(-1).gather(-1, targets.expand(outputs.shape[:-1])[..., None]).squeeze(-1)
    return loss if class_weights is None else loss * class_weights[targets]


def uniform(outputs: Tensor) -> Tensor:
    """Eq. 11: (batch, outputs) to (batch,).

    For a single output, the KL between Gaussians at the prediction and at the scale's midpoint, both with the
    variance of a uniform distribution over the scale.
    """
    if outputs.shape[-1] == 1:
        return outputs.squeeze(-1).square() / (2 * SCORE_SPAN**2 / 12)
    log_probs = outputs.log_softmax(-1)
    return (log_probs.exp() * log_probs).sum(-1) + math.log(outputs.shape[-1])


def intervene(causal: Tensor, shortcut: Tensor, count: int, shuffle: bool) -> Tensor:
    """Eq. 12's inputs: each Zc plus the Zs of up to `count` other examples. (batch, d) to (count, batch, d)."""
    batch_size = causal.shape[0]
    offsets = 1 + (torch.randperm if shuffle else torch.arange)(batch_size - 1, device=causal.device)[:count]
    donor_indices = (torch.arange(batch_size, device=causal.device) + offsets[:, None]) % batch_size
    return causal + shortcut[donor_indices]
