"""Trains only the embedding rows that the training set holds.

Without weight decay, a row that never gets a gradient never moves, so the result equals training the whole table.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel


class TouchedRowEmbedding(nn.Module):
    """Stands in for an embedding during training. Its state dict is still the whole table, under the stock name."""

    def __init__(self, table: nn.Embedding, token_ids: Iterable[int]) -> None:
        super().__init__()
        whole = table.weight.detach()
        ids = torch.tensor(sorted(set(token_ids) - {table.padding_idx}), dtype=torch.long, device=whole.device)
        slots = torch.full((len(whole),), -1, device=whole.device)
        slots[ids] = torch.arange(len(ids), device=whole.device)
        # Plain attributes, since distributed training would send buffers to every process at every step.
        self.whole, self.ids, self.slots = whole, ids, slots
        self.rows = nn.Parameter(whole[ids])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, which the trainer may call after this module is in place."""
        self.whole, self.ids, self.slots = fn(self.whole), fn(self.ids), fn(self.slots)
        return super()._apply(fn, recurse)

    def forward(self, input_ids: Tensor) -> Tensor:
        slots = self.slots[input_ids]
        trained = functional.embedding(slots.clamp(min=0), self.rows)
        return torch.where(slots[..., None] >= 0, trained, functional.embedding(input_ids, self.whole))

    @torch.no_grad()
    def write_back(self) -> None:
        self.whole[self.ids] = self.rows

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self.write_back()
        destination[f"{prefix}weight"] = self.whole

    @torch.no_grad()
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *unused: Any) -> None:
        self.whole.copy_(state_dict[f"{prefix}weight"])
        self.rows.copy_(self.whole[self.ids])


@contextmanager
def training_touched_rows(model: PreTrainedModel, token_ids: Iterable[int]) -> Iterator[None]:
    table = model.get_input_embeddings()
    if type(table) is not nn.Embedding or not table.weight.requires_grad:
        yield
        return
    stand_in = TouchedRowEmbedding(table, token_ids)
    model.set_input_embeddings(stand_in)
    try:
        yield
    finally:
        stand_in.write_back()
        table.weight.data = stand_in.whole
        model.set_input_embeddings(table)
