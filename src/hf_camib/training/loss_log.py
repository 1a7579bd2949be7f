"""Running means of the loss terms, kept on the device so that a step never waits for the host."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_camib.runtime.errors import NonFiniteLossError


class LossLog:
    def __init__(self) -> None:
        self._names: list[str] = []
        self._sums: Tensor | float = 0.0
        self._rows = 0
        self._first_bad: Tensor | None = None

    def add(self, terms: dict[str, Tensor]) -> None:
        """Count a batch, given each term's value for each row."""
        values = torch.stack(list(terms.values())).detach()
        self._names, self._sums, self._rows = list(terms), self._sums + values.sum(1), self._rows + values.shape[1]
        # One bad step spoils the weights and then every term, so only the first tells the cause.
        bad = ~values.isfinite().all(1)
        self._first_bad = bad if self._first_bad is None else torch.where(self._first_bad.any(), self._first_bad, bad)

    def check(self, gather: Callable[[Tensor], Tensor]) -> None:
        """Raise if any process has met a non-finite term."""
        if self._first_bad is None:
            return
        is_bad = gather(self._first_bad[None].float()).amax(0).tolist()
        if any(is_bad):
            names = [name for name, bad in zip(self._names, is_bad, strict=True) if bad and name != "total"]
            raise NonFiniteLossError(
                f"Training stopped because the loss is not finite, first in: {', '.join(names) or 'total'}. "
                "Lower the learning rate, or check the labels' range."
            )

    def flush(self, gather: Callable[[Tensor], Tensor] = lambda sums: sums) -> dict[str, float]:
        """Each term's mean over the rows since the last flush, on all processes."""
        if not isinstance(self._sums, Tensor):
            return {}
        *sums, rows = gather(torch.cat([self._sums, self._sums.new_tensor([self._rows])])[None]).sum(0).tolist()
        self._sums, self._rows = 0.0, 0
        return {name: total / rows for name, total in zip(self._names, sums, strict=True)}
