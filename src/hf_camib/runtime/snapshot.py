"""Tells whether a model has changed, for a small part of what it costs to read its weights."""

from collections import defaultdict
from itertools import chain
from operator import is_

import torch
from torch import Tensor, nn

_TABLE_ROWS = 512  # How many of an embedding's rows are watched.


class Snapshot:
    """A model's modules, their attributes and their weights, at one moment.

    Fused optimisers and edits through `.data` do not touch a weight's version counter, so one value of each column is
    watched too, and on a CPU one of each row.
    """

    def __init__(self, model: nn.Module) -> None:
        holders = ((vars(one), one._modules, one._parameters, one._buffers) for one in model.modules())
        self._live_members = [holder.values() for holder in chain.from_iterable(holders)]
        self._members = list(chain.from_iterable(self._live_members))
        self._weights = list(model.parameters())
        self._versioned = [weight for weight in self._weights if not weight.is_inference()]
        self._stamps = self._stamp()
        probes: dict[object, list[Tensor]] = defaultdict(list)
        for module in model.modules():
            for weight in module.parameters(recurse=False):
                is_readable = type(weight) is nn.Parameter and not weight.is_meta  # Neither quantised nor offloaded.
                if is_readable and weight.numel():
                    probes[weight.device, weight.dtype] += _probes(weight.detach(), isinstance(module, nn.Embedding))
        self._probed = [(views, torch.cat(views)) for views in probes.values()]

    def is_current(self) -> bool:
        members = list(chain.from_iterable(self._live_members))
        return (
            len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and self._stamp() == self._stamps
            and all(torch.equal(torch.cat(views), values) for views, values in self._probed)
        )

    def _stamp(self) -> list[int]:
        return [weight.data_ptr() for weight in self._weights] + [weight._version for weight in self._versioned]


def _probes(weight: Tensor, is_table: bool) -> list[Tensor]:
    if weight.ndim < 2:
        return [weight.flatten()]
    weight = weight.flatten(1)
    row = weight[len(weight) // 2]  # A table's first row is padding, which is never trained.
    if not weight.is_cpu:  # Each strided read would be a kernel of its own.
        return [row]
    return [row, weight[:: max(len(weight) // _TABLE_ROWS, 1) if is_table else 1, 0]]
