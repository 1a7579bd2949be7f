"""Tells whether a model has changed, for a small part of what it costs to read its weights."""

from collections import defaultdict

import torch
from torch import Tensor, nn

_TABLE_ROWS = 512  # How many of an embedding's rows are watched.


class Snapshot:
    """A model's modules and weights at one moment.

    Fused optimisers and edits through `.data` do not touch a weight's version counter, so one value of each column is
    watched too, and on a CPU one of each row.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._structure = _structure(model)
        probes: dict[object, list[Tensor]] = defaultdict(list)
        for module in model.modules():
            for weight in module.parameters(recurse=False):
                is_readable = type(weight) is nn.Parameter and not weight.is_meta  # Neither quantised nor offloaded.
                if is_readable and weight.numel():
                    probes[weight.device, weight.dtype] += _probes(weight.detach(), isinstance(module, nn.Embedding))
        self._probed = [(views, torch.cat(views)) for views in probes.values()]

    def is_current(self) -> bool:
        is_same = _structure(self._model) == self._structure
        return is_same and all(torch.equal(torch.cat(views), values) for views, values in self._probed)


def _structure(model: nn.Module) -> list[object]:
    modules = [model]
    for parent in modules:  # Quicker than `modules()`, which builds each one's name.
        modules += [child for child in parent._modules.values() if child is not None]
    weights = [weight for module in modules for weight in module._parameters.values() if weight is not None]
    return modules + [(one.data_ptr(), 0 if one.is_inference() else one._version) for one in weights]


def _probes(weight: Tensor, is_table: bool) -> list[Tensor]:
    if weight.ndim < 2:
        return [weight.flatten()]
    weight = weight.flatten(1)
    row = weight[len(weight) // 2]  # A table's first row is padding, which is never trained.
    if not weight.is_cpu:  # Each strided read would be a kernel of its own.
        return [row]
    return [row, weight[:: max(len(weight) // _TABLE_ROWS, 1) if is_table else 1, 0]]
