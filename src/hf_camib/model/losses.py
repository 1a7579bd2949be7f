"""CaMIB's loss terms, by the paper's equation numbers.

Each keeps one value a row (or token), so that means over devices and accumulated batches are exact. Regression
outputs and targets are on the scale -3 to 3 here, whatever the data's own range, so one set of weights suits all.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

SCORE_SPAN = 6.0


def gaussian_kl(mean: Tensor, log_variance: Tensor) -> Tensor:
    """Eq. 34, as a mean over dimensions: (tokens, d) to (tokens, 1)."""
    return (log_variance.exp() + mean.square() - 1 - log_variance).mean(-1, keepdim=True) / 2


def alignment(causal: Tensor, instrument: Tensor) -> Tensor:
    """Eq. 9, as a mean over dimensions: (tokens, d) to (tokens, 1)."""
    return (causal - instrument).square().mean(-1, keepdim=True)


def task(outputs: Tensor, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Eq. 10: cross-entropy, or squared error for a single output. (rows, outputs) and (rows,) to (rows,)."""
    if outputs.shape[-1] == 1:
        return (outputs.squeeze(-1) - targets).square()
    return functional.cross_entropy(outputs, targets, weight=class_weights, reduction="none")


def uniform(outputs: Tensor) -> Tensor:
    """Eq. 11: (rows, outputs) to (rows,).

    For a single output, the KL between Gaussians at the prediction and at the scale's midpoint, both with the
    variance of a uniform distribution over the scale.
    """
    if outputs.shape[-1] == 1:
        return outputs.squeeze(-1).square() / (2 * SCORE_SPAN**2 / 12)
    log_probs = outputs.log_softmax(-1)
    return (log_probs.exp() * log_probs).sum(-1) + math.log(outputs.shape[-1])


def intervention(
    head: Callable[[Tensor], Tensor],
    causal: Tensor,
    shortcut: Tensor,
    targets: Tensor,
    offsets: Tensor,
    class_weights: Tensor | None = None,
) -> Tensor:
    """Eq. 12: each row's causal vector plus the shortcut of the row `offset` places on. (rows, d) to (rows,)."""
    rows = len(causal)
    if len(offsets) == 0:
        return causal.new_zeros(rows)
    lenders = (torch.arange(rows, device=causal.device) + offsets[:, None]) % rows
    outputs = head((causal + shortcut[lenders]).flatten(0, 1))
    return task(outputs, targets.repeat(len(offsets)), class_weights).view(-1, rows).mean(0)
