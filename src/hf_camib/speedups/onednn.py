"""Float32 linear layers through oneDNN on an x86 CPU, by the operators that `torch.compile` would choose.

PyTorch's own route, MKL, leaves AVX-512 unused on AMD processors, and with few tokens spends most of its time
rearranging the weight.
"""

import platform
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_MIN_MULTIPLICATIONS = 2**21  # Below this, the call costs more than it saves.


class Linear(nn.Linear):
    """The same weights and results as its parent."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.suits(input):
            return super().forward(input)
        return (_Product.apply if torch.is_grad_enabled() else product)(input, self.weight, self.bias)

    def suits(self, values: Tensor) -> bool:
        is_plain = type(self.weight) is nn.Parameter and self.weight.dtype == torch.float32  # Not quantised.
        return takes(values) and is_plain and values.numel() * self.out_features >= _MIN_MULTIPLICATIONS


def rearranged(weight: Tensor) -> Tensor:
    """A copy that `product` reads faster."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, None)


def takes(values: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    is_plain = values.is_cpu and values.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)
    return is_plain and _is_available() and not torch._C._are_functorch_transforms_active()


@cache
def _is_available() -> bool:
    """The operators are private, so any release of PyTorch may change or drop them."""
    try:
        torch._C._are_functorch_transforms_active()
        _multiply(torch.ones(1, 2), rearranged(torch.ones(2, 2)), then_gelu=True)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return platform.machine().lower() in ("x86_64", "amd64")


def reroute_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear


def product(values: Tensor, weight: Tensor, bias: Tensor | None = None, then_gelu: bool = False) -> Tensor:
    """`values @ weight.T + bias`, with no gradient."""
    rows = _multiply(pad_to_bucket(values), weight, bias, then_gelu)
    return _shaped_like(values, rows)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(values if weight.requires_grad else None, weight)
        return product(values, weight, bias).detach()  # Autograd forbids changing a view from here in place.

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = context.saved_tensors
        of_values, of_weight, of_bias = context.needs_input_grad
        rows = pad_to_bucket(gradient)
        multiply: Any = functional.linear if torch.is_grad_enabled() else _multiply  # For a gradient's gradient.
        return (
            _shaped_like(gradient, multiply(rows, weight.T)) if of_values else None,
            multiply(rows.T, pad_to_bucket(values).T) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )


def _multiply(rows: Tensor, weight: Tensor, bias: Tensor | None = None, then_gelu: bool = False) -> Tensor:
    step, approximation = ("gelu", "none") if then_gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, step, [], approximation)


def pad_to_bucket(values: Tensor) -> Tensor:
    """Pad the token count to a bucket size, so that oneDNN reuses its compiled kernels.

    It keeps nearly a megabyte of code for each shape that it meets.
    """
    rows = values if values.ndim == 2 else values.reshape(-1, values.shape[-1])
    ceiling = 2 ** len(rows).bit_length()
    spare = -len(rows) % max(ceiling // 32, min(ceiling // 8, 16), 1)
    return torch.cat([rows, rows.new_zeros(spare, rows.shape[1])]) if spare else rows


def _shaped_like(values: Tensor, rows: Tensor) -> Tensor:
    shape = values.shape[:-1]
    return rows if rows.shape[:-1] == shape else rows[: shape.numel()].view(*shape, -1)
