"""Where a batch's real tokens lie, so that layers can skip the padding."""

from collections.abc import Callable

import torch
from torch import Tensor

# Attending to sequences in a separate group costs about as much as this many padded token pairs.
_PAIRS_WORTH_A_GROUP = 4000


class Packing:
    """Moves between padded (batch, length, ...) and packed (tokens, ...) tensors."""

    def __init__(self, attention_mask: Tensor) -> None:
        self.mask = attention_mask.bool()
        self.length = self.mask.shape[1]
        self.index = self.mask.flatten().nonzero().squeeze(1)
        self.has_padding = len(self.index) < self.mask.numel()
        if self.has_padding:
            self._lay_out_groups()

    def _lay_out_groups(self) -> None:
        # A padding slot repeats a real token, which the attention mask then hides.
        token_of_slot = (self.mask.flatten().cumsum(0) - 1).clamp(min=0).view_as(self.mask)
        groups = _similar_lengths(self.mask) if self.mask.device.type == "cpu" else [(slice(None), self.length)]
        self._group_masks = [self.mask[rows, :length] for rows, length in groups]
        self._token_of_slot = torch.cat([token_of_slot[rows, :length].flatten() for rows, length in groups])
        is_real = torch.cat([mask.flatten() for mask in self._group_masks])
        real_slots = torch.arange(len(is_real), device=is_real.device) * is_real
        self._slot_of_token = torch.zeros_like(self.index).scatter_add_(0, self._token_of_slot, real_slots)

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat.index_select(0, self.index) if self.has_padding else flat

    def pad(self, packed: Tensor) -> Tensor:
        if not self.has_padding:
            return packed.unflatten(0, self.mask.shape)
        flat = packed.new_zeros(self.mask.numel(), *packed.shape[1:]).index_copy(0, self.index, packed)
        return flat.unflatten(0, self.mask.shape)

    def attend(self, attention: Callable[..., Tensor], *packed: Tensor) -> Tensor:
        """Call `attention(mask, *padded)` on groups of sequences of similar length, and pack what it returns.

        `mask` is (batch, length), or `None` when nothing is padded.
        """
        if not self.has_padding:
            return attention(None, *(tensor.unflatten(0, self.mask.shape) for tensor in packed)).flatten(0, 1)
        sizes = [mask.numel() for mask in self._group_masks]
        groups = zip(*(tensor.index_select(0, self._token_of_slot).split(sizes) for tensor in packed), strict=True)
        outputs = [
            attention(mask, *(tensor.unflatten(0, mask.shape) for tensor in group)).flatten(0, 1)
            for mask, group in zip(self._group_masks, groups, strict=True)
        ]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self._slot_of_token)


def _similar_lengths(mask: Tensor) -> list[tuple[list[int] | slice, int]]:
    """Groups of sequences, each with its greatest length, cut wherever that saves enough padded attention."""
    lengths = (mask * torch.arange(1, mask.shape[1] + 1)).amax(1).clamp(min=1).tolist()
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    groups: list[tuple[list[int], int]] = [([], lengths[order[0]])]
    for place, row in enumerate(order):
        longest, length = groups[-1][1], lengths[row]
        if 3 * length <= 2 * longest and (len(order) - place) * (longest**2 - length**2) > _PAIRS_WORTH_A_GROUP:
            groups.append(([], length))
        groups[-1][0].append(row)
    return list(groups)
