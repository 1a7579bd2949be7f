"""Dropout and attention, each by the quickest route on the device at hand."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_LEVELS = 2**16


class Dropout(nn.Dropout):
    """On a CPU it draws 16 bits a value, which is several times quicker than its parent."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and input.is_cpu) or torch.compiler.is_compiling():
            return super().forward(input)
        dropped_levels = min(round(self.p * _LEVELS), _LEVELS - 1)
        bits = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: input.numel()].view(input.shape)
        # Clamping gives the zeros and ones without a Boolean tensor, whose kernels are not vectorised.
        keep = draws.to(torch.float32).sub_(dropped_levels - _LEVELS // 2 - 1).clamp_(0, 1)
        return input * keep.mul_(_LEVELS / (_LEVELS - dropped_levels)).to(input.dtype)


def padding_bias(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """(batch, keys) of real keys to a (batch, 1, 1, keys) term that removes the others from a softmax."""
    return None if mask is None else (~mask[:, None, None, :]).to(dtype) * (torch.finfo(dtype).min / 2)


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, drop: nn.Dropout) -> Tensor:
    """Softmax attention over (batch, heads, length, head dim), with `bias` added to the scaled scores."""
    rate = drop.p if drop.training else 0.0
    if rate == 0 or query.device.type != "cpu":
        return functional.scaled_dot_product_attention(query, key, value, attn_mask=bias, dropout_p=rate, scale=scale)
    scores = query @ key.transpose(-1, -2)
    scores = scores * scale if bias is None else torch.add(bias, scores, alpha=scale)
    return drop(scores.softmax(-1)) @ value
