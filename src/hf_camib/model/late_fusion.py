"""What each modality says by itself, added to the fused answer at inference. None of this is in the paper.

Logits are (batch, labels), and `present` says, as (batch, 1), which examples have each.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_camib.model.configuration import CamibConfig


def fall_back(logits: Tensor, unimodal: dict[str, Tensor], present: dict[str, Tensor]) -> Tensor:
    """A lone modality answers for itself. The fused head leans on the strongest, and misreads a weaker one alone."""
    is_alone = sum(present.values()) == 1
    for name, outputs in unimodal.items():
        logits = torch.where(present[name] & is_alone, outputs, logits)
    return logits


class LinearPath(nn.Module):
    """A linear classifier on each stream's mean. It is fitted apart from training, so its weights are buffers."""

    log_prior: Tensor

    def __init__(self, config: CamibConfig) -> None:
        super().__init__()
        self.register_buffer("log_prior", torch.zeros(config.num_labels))
        for name, shape in config.streams.items():
            self.register_buffer(name, torch.zeros(config.num_labels, shape["width"] + 1))  # Weights, and then a bias.

    def forward(self, logits: Tensor, means: dict[str, Tensor], present: dict[str, Tensor]) -> Tensor:
        """The mean of `logits` and our own, from each stream's (batch, width) mean. Text alone keeps its `logits`."""
        own, has_stream = self.log_prior, torch.zeros_like(logits, dtype=torch.bool)
        for name, mean in means.items():
            weights = getattr(self, name)
            own = own + functional.linear(mean.to(weights.dtype), weights[:, :-1], weights[:, -1]) * present[name]
            has_stream = has_stream | present[name]
        return torch.where(has_stream, (logits + own) / 2, logits)
