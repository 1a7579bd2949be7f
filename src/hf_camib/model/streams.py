"""Acoustic and visual features to one vector a text token."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_camib.model.configuration import CamibConfig
from hf_camib.model.functional import dropout
from hf_camib.model.packing import Packing


class StreamEncoder(nn.Module):
    """A small non-linear sequence encoder. Text tokens attend once to a stream that is not aligned to them."""

    def __init__(self, config: CamibConfig, name: str) -> None:
        super().__init__()
        size = config.stream_size
        self.aligned = config.streams[name]["aligned"]
        self.blank_rate = config.modality_dropout
        self.embed = nn.Linear(config.streams[name]["width"], size)
        self.neighbours = nn.Linear(3 * size, size)
        self.norm = nn.LayerNorm(size)
        self.dropout = nn.Dropout(config.dropout)
        if not self.aligned:
            self.query = nn.Linear(config.text_config.hidden_size, size)

    def forward(self, features: Tensor | None, mask: Tensor | None, text: Tensor, packing: Packing) -> Tensor:
        """(batch, rows, width) features, or `None` for a blank, to (tokens, stream size). `text` is packed."""
        if features is None:
            features = text.new_zeros(packing.batch_size, packing.length if self.aligned else 1, self.embed.in_features)
        if self.aligned:
            mask = packing.mask
        elif mask is None:
            mask = torch.ones(features.shape[:2], dtype=torch.bool, device=features.device)
        features, mask = self._blank_at_random(features.to(self.embed.weight.dtype), mask.bool())
        rows = dropout(functional.gelu(self.embed(features)), self.dropout) * mask[..., None]
        edged = functional.pad(rows, (0, 0, 1, 1))
        context = torch.cat([edged[:, :-2], rows, edged[:, 2:]], dim=-1)
        rows = self.norm(rows + functional.gelu(self.neighbours(context)))
        if not self.aligned:
            queries = packing.pad(self.query(text))
            rows = functional.scaled_dot_product_attention(queries, rows, rows, attn_mask=mask[:, None, :])
        return packing.pack(rows)

    def _blank_at_random(self, features: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Show training what a missing modality looks like: zeros, and a single row of them when not aligned."""
        if not self.training or self.blank_rate == 0:
            return features, mask
        kept = torch.rand(len(features), 1, device=features.device) >= self.blank_rate
        if not self.aligned:
            mask = mask & (kept | (torch.arange(mask.shape[1], device=mask.device) == 0))
        return features * kept[..., None], mask
