"""Values derived from a module's weights, kept for as long as those weights stay the same."""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class WeightCache:
    """A cache for inference on a CPU.

    Fused optimisers and edits through `.data` change a weight without touching its version counter, so the cache
    also watches one value of each row and each column.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self.clear()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WeightCache, ()

    def clear(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._identity: list[tuple[int, int]] = []
        self._probes: list[Tensor] = []
        self._probed = torch.empty(0)

    def follow(self, module: nn.Module) -> None:
        """Forget everything if `module`'s weights differ from those of the last call."""
        weights = _weights_of(module)
        identity = [(weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in weights]
        with self._lock:
            if identity == self._identity and torch.equal(torch.cat(self._probes), self._probed):
                return
            self._values, self._identity = {}, identity
            self._probes = [probe for weight in weights for probe in _edges(weight.detach())]
            self._probed = torch.cat(self._probes)

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        values = self._values  # Another thread may put a new one in its place.
        if key not in values:
            values[key] = compute()
        return values[key]


def _weights_of(module: nn.Module) -> list[Tensor]:
    """Quicker than `module.parameters()`, which builds each one's name."""
    modules = [module]
    for parent in modules:
        modules += (child for child in parent._modules.values() if child is not None)
    return [weight for one in modules for weight in one._parameters.values() if weight is not None]


def _edges(weight: Tensor) -> list[Tensor]:
    return [weight[0], weight[:, 0]] if weight.ndim == 2 else [weight.flatten()]
