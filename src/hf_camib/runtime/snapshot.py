"""Tells whether a model has changed, for a small part of what it costs to read its weights."""

from collections import defaultdict
from collections.abc import Iterable
from operator import is_

import torch
from torch import Tensor, nn

_TABLE_ROWS = 512  # How many of an embedding's rows are watched.
_IRRELEVANT = frozenset({"training", "manifest"})  # Attributes that change no prediction.


class Snapshot:
    """A model's modules, their attributes and their weights, at one moment.

    Fused optimisers and edits through `.data` do not touch a weight's version counter, so one value of each column is
    watched too, and on a CPU one of each row.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._members, self._stamps = self._structure()
        readable = [(one, weight) for one in self._modules for weight in one.parameters(False) if _is_readable(weight)]
        on_cpu = [(module, weight) for module, weight in readable if weight.is_cpu]
        columns = [_column(weight, isinstance(module, nn.Embedding)) for module, weight in on_cpu if weight.ndim > 1]
        self._cpu_probes = _by_kind([*(_row(weight) for _, weight in on_cpu), *columns])
        # Views of these would keep a GPU's memory after the model has left it.
        self._elsewhere = [weight for _, weight in readable if not weight.is_cpu]
        self._values = self._probe()

    def is_current(self) -> bool:
        members, stamps = self._structure()
        is_same = len(members) == len(self._members) and all(map(is_, members, self._members))
        return is_same and stamps == self._stamps and self._probe() == self._values

    def _structure(self) -> tuple[list[object], list[tuple[int, int]]]:
        modules = self._modules
        members = [value for one in modules for name, value in vars(one).items() if name not in _IRRELEVANT]
        members += [child for one in modules for child in one._modules.values()]
        weights = [weight for one in modules for weight in one._parameters.values() if weight is not None]
        return members, [(one.data_ptr(), 0 if one.is_inference() else one._version) for one in weights]

    def _probe(self) -> list[bytes]:
        """As bytes, so that a NaN equals itself."""
        groups = [*self._cpu_probes, *_by_kind(map(_row, self._elsewhere))]
        return [torch.cat(group).cpu().view(torch.uint8).numpy().tobytes() for group in groups]


def _is_readable(weight: Tensor) -> bool:
    """Neither quantised nor offloaded."""
    return type(weight) is nn.Parameter and not weight.is_meta and weight.numel() > 0


def _row(weight: Tensor) -> Tensor:
    """The middle one, since a table's first is padding, which is never trained. A vector is its own row."""
    return (weight.detach()[len(weight) // 2] if weight.ndim > 1 else weight.detach()).flatten()


def _column(weight: Tensor, is_table: bool) -> Tensor:
    step = max(len(weight) // _TABLE_ROWS, 1) if is_table else 1
    return weight.detach().flatten(1)[::step, 0]


def _by_kind(probes: Iterable[Tensor]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for probe in probes:
        groups[probe.device, probe.dtype].append(probe)
    return list(groups.values())
