"""Where a batch's real tokens lie, so that layers can skip the padding.

Linear layers take packed tokens: (tokens, dim). Attention takes lanes: (heads, lanes, width, head dim). A lane holds
whole sequences end to end, and a mask keeps them apart. A slot is one place in a lane.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_WIDTH_MULTIPLE = 8  # Few shapes mean few kernels to compile.
_PAIRS_WORTH_A_GROUP = 12_000  # Attending to one more group of lanes costs about as much as this many token pairs.


@dataclass(eq=False)
class Lanes:
    """A group of lanes of one width. Each tensor is (lanes, width)."""

    sequences: Tensor  # Which sequence is in each slot, or -1.
    positions: Tensor  # Each slot's position in its sequence.

    def bias(self, dtype: torch.dtype, window: int | None = None) -> Tensor:
        """(1, lanes, width, width): removes from a softmax the keys of other sequences, and those past `window`."""
        hidden = self.sequences[:, :, None] != self.sequences[:, None]
        if window is not None:
            hidden |= torch.ones_like(hidden[0]).triu(window + 1) | torch.ones_like(hidden[0]).tril(-window - 1)
        return hidden[None].to(dtype) * (torch.finfo(dtype).min / 2)


class _Route(NamedTuple):
    """How head vectors reach one layout from the other."""

    sources: Tensor  # Where each comes from. Filler repeats a real vector.
    filler: Tensor  # Which are filler.


class Packing:
    """Moves a batch between its padded, packed and lane layouts. `bucket` rounds up the number of packed tokens."""

    def __init__(self, attention_mask: Tensor, bucket: Callable[[int], int] = int) -> None:
        self.mask = attention_mask
        mask = attention_mask.cpu().numpy() != 0  # The one time that the host waits for a GPU.
        sequences, positions = mask.nonzero()
        starts, shapes = _lay_out((mask * np.arange(1, mask.shape[1] + 1)).max(1).clip(1).tolist())
        self._sizes = [lanes * width for lanes, width in shapes]
        self.count, self.width = len(positions), shapes[0][1]

        slots = np.array(starts)[sequences] + positions
        of_slot = np.repeat([[0], [-1], [-1]], sum(self._sizes), axis=1)
        of_slot[:, slots] = np.arange(self.count), sequences, positions
        of_token = np.zeros((2, bucket(self.count)), dtype=np.int64)
        of_token[:, : self.count] = slots, np.flatnonzero(mask)
        # Only CUDA has read a temporary array by the time that a non-blocking copy returns.
        (self._tokens, *in_lanes), (self._slots, self._places), self._empty_slots = (
            torch.from_numpy(table).to(attention_mask.device, non_blocking=attention_mask.is_cuda)
            for table in (of_slot, of_token, np.flatnonzero(of_slot[1] < 0))
        )
        parts = zip(shapes, *(values.split(self._sizes) for values in in_lanes), strict=True)
        self.groups = [Lanes(sequences.view(shape), positions.view(shape)) for shape, sequences, positions in parts]
        self._routes: dict[int, tuple[_Route, _Route]] = {}

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._places)

    def pad(self, packed: Tensor) -> Tensor:
        flat = packed.new_zeros(self.mask.numel(), packed.shape[1])
        return flat.index_copy_(0, self._places[: self.count], packed[: self.count]).unflatten(0, self.mask.shape)

    def attend(self, attention: Callable[[Lanes, Tensor], Tensor], projected: Tensor, heads: int) -> Tensor:
        """Packed queries, keys and values, side by side, to the packed result of `attention` on each group of lanes.

        `attention` takes (3, heads, lanes, width, head dim), and returns (heads, lanes, width, head dim).
        """
        dim = projected.shape[1] // (3 * heads)
        slots = _gather(projected.reshape(-1, dim), *self._route(3 * heads))
        if len(self.groups) == 1:
            joined = attention(self.groups[0], slots.view(3, heads, -1, self.width, dim))
        else:
            parts = zip(self.groups, slots.view(3, heads, -1, dim).split(self._sizes, dim=2), strict=True)
            outputs = (attention(lanes, part.unflatten(2, lanes.sequences.shape)) for lanes, part in parts)
            joined = torch.cat([output.flatten(1, 2) for output in outputs], dim=1)
        to_lanes, to_tokens = self._route(heads)
        return _gather(joined.reshape(-1, dim), to_tokens, to_lanes).view(-1, heads * dim)

    def _route(self, heads: int) -> tuple[_Route, _Route]:
        """From (tokens, heads) to (heads, slots), and the other way round."""
        if heads not in self._routes:
            head = torch.arange(heads, device=self._slots.device)[:, None]
            starts = head * len(self._tokens)
            spare = torch.arange(self.count * heads, len(self._slots) * heads, device=head.device)
            self._routes[heads] = (
                _Route((self._tokens * heads + head).flatten(), (self._empty_slots + starts).flatten()),
                _Route((self._slots + starts).T.flatten(), spare),
            )
        return self._routes[heads]


def _gather(vectors: Tensor, there: _Route, back: _Route) -> Tensor:
    return _Gather.apply(vectors, there, back) if vectors.requires_grad else vectors.index_select(0, there.sources)


class _Gather(torch.autograd.Function):
    """Filler gets no gradient, so the backward pass is a gather too, not a slow scatter."""

    @staticmethod
    def forward(context: Any, vectors: Tensor, there: _Route, back: _Route) -> Tensor:
        context.back = back
        return vectors.index_select(0, there.sources)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.index_select(0, context.back.sources).index_fill_(0, context.back.filler, 0), None, None


def _lay_out(lengths: list[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """Each sequence's first slot, and each group's number of lanes and their width.

    Longest first, a sequence joins the first lane with room. A new lane is narrower if that saves enough attention.
    """
    starts, tokens_left, slots = [0] * len(lengths), sum(lengths), 0
    shapes: list[tuple[int, int]] = []
    gaps: list[range] = []
    for sequence, length in sorted(enumerate(lengths), key=lambda pair: -pair[1]):
        lane = next((lane for lane, gap in enumerate(gaps) if len(gap) >= length), len(gaps))
        if lane == len(gaps):
            width = length + -length % _WIDTH_MULTIPLE
            if not shapes or tokens_left * (shapes[-1][1] - width) > _PAIRS_WORTH_A_GROUP:
                shapes.append((0, width))
            lanes, width = shapes[-1]
            shapes[-1], slots = (lanes + 1, width), slots + width
            gaps.append(range(slots - width, slots))
        starts[sequence], gaps[lane] = gaps[lane].start, gaps[lane][length:]
        tokens_left -= length
    return starts, shapes
