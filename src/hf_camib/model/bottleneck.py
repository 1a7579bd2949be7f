"""The variational information bottleneck on one modality (CaMIB, section 4.1)."""

import torch
from torch import Tensor, nn

from hf_camib.model.configuration import CamibConfig
from hf_camib.speedups import onednn


class LogVariance(onednn.Linear):
    """Starts low, since unit noise on an untrained mean would drown the pretrained encoder's signal."""

    initial_bias = -4.0


class Bottleneck(nn.Module):
    """Maps a modality's tokens to width d. A variant with no bottleneck keeps the mean's projection alone."""

    def __init__(self, config: CamibConfig, input_size: int) -> None:
        super().__init__()
        self.mean = nn.Linear(input_size, config.fusion_size)
        if "bottleneck" in config.parts:
            self.log_variance = LogVariance(input_size, config.fusion_size)
            self.head = nn.Linear(config.fusion_size, config.num_labels)

    def sample(self, mean: Tensor, log_variance: Tensor) -> Tensor:
        """Eq. 3 in training, and the mean otherwise, so that an input always gets the same answer."""
        return mean + torch.exp(log_variance / 2) * torch.randn_like(mean) if self.training else mean
