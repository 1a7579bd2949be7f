"""The instrument, fusion and the causal mask (CaMIB, sections 4.2 and 4.3). All work on packed tokens."""

from torch import Tensor, nn
from torch.nn import functional

from hf_camib.model.configuration import CamibConfig
from hf_camib.model.functional import dropout
from hf_camib.model.packing import Packing


class Instrument(nn.Module):
    def __init__(self, config: CamibConfig) -> None:
        super().__init__()
        self.query = nn.Linear(config.fusion_size, config.fusion_size, bias=False)
        self.key = nn.Linear(config.fusion_size, config.fusion_size, bias=False)
        self.value = nn.Linear(config.fusion_size, config.fusion_size, bias=False)

    def forward(self, latents: Tensor, packing: Packing) -> Tensor:
        """Eq. 5 and 6: attention over all of a row's modalities and tokens. (tokens, modalities, d) to (tokens, d)."""
        modalities = latents.shape[1]

        def attend(mask: Tensor | None, *padded: Tensor) -> Tensor:
            query, key, value = (tensor.flatten(1, 2)[:, None] for tensor in padded)
            keys = None if mask is None else mask[..., None].expand(-1, -1, modalities).flatten(1)[:, None, None]
            attended = functional.scaled_dot_product_attention(query, key, value, attn_mask=keys)
            return attended[:, 0].unflatten(1, (-1, modalities)).sum(2)

        return packing.attend(attend, self.query(latents), self.key(latents), self.value(latents))


class Fusion(nn.Module):
    def __init__(self, config: CamibConfig) -> None:
        super().__init__()
        self.mix = nn.Linear(len(config.modalities) * config.fusion_size, config.fusion_size)
        self.norm = nn.LayerNorm(config.fusion_size)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, latents: Tensor) -> Tensor:
        """Eq. 7's Zm: (tokens, modalities, d) to (tokens, d)."""
        return dropout(self.norm(functional.gelu(self.mix(latents.flatten(1)))), self.dropout)


class MaskGenerator(nn.Module):
    def __init__(self, config: CamibConfig) -> None:
        super().__init__()
        self.hidden = nn.Linear(config.fusion_size, config.fusion_size)
        self.output = nn.Linear(config.fusion_size, config.fusion_size)

    def forward(self, fused: Tensor) -> Tensor:
        """Eq. 7's c: the chance that each element of (tokens, d) is causal."""
        return self.output(functional.gelu(self.hidden(fused))).sigmoid()
