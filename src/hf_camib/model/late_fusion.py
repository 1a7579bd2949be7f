"""Two uses of each modality's own answer at inference. Neither is in the paper.

`unimodal` holds (batch, labels) outputs by modality, and `present` says, as (batch, 1), which examples have each.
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

    def forward(self, means: dict[str, Tensor], unimodal: dict[str, Tensor], present: dict[str, Tensor]) -> Tensor:
        """The text's own logits, or else the classes' shares, plus a term for each (batch, width) mean."""
        logits = self.log_prior
        if "text" in unimodal:
            logits = torch.where(present["text"], unimodal["text"], logits)
        for name, mean in means.items():
            weights = getattr(self, name)
            logits = logits + functional.linear(mean.to(weights.dtype), weights[:, :-1], weights[:, -1]) * present[name]
        return logits
