"""Linear layers through oneDNN on an x86 CPU, by the operators that `torch.compile` would choose.

In float32, PyTorch's own route is MKL, which leaves AVX-512 unused on AMD processors. In bf16 it is oneDNN already, but
compiles a kernel for each token count. With few tokens, both spend much of their time rearranging the weight.
"""

import platform
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_MIN_MULTIPLICATIONS = 2**21  # Below this, the call costs more than it saves.
_FEW_TOKENS = 128


class Linear(nn.Linear):
    """The same weights and results as its parent."""

    def forward(self, input: Tensor) -> Tensor:
        if not (takes(input) and _is_plain(self) and input.numel() * self.out_features >= _MIN_MULTIPLICATIONS):
            return super().forward(input)
        if compute_dtype(input) == torch.bfloat16:
            return _shaped_like(input, super().forward(pad_to_bucket(input)))
        return (_Product.apply if torch.is_grad_enabled() else product)(input, self.weight, self.bias)


def _is_plain(layer: nn.Module) -> bool:
    """Neither adapted nor quantised."""
    return isinstance(layer, Linear) and type(layer.weight) is nn.Parameter and layer.weight.is_floating_point()


def prepared(layers: Sequence[Any], dtype: torch.dtype, then_gelu: bool = False) -> Callable[[Tensor], Tensor] | None:
    """A quicker copy of plain `layers` for (tokens, dim), with their outputs side by side, and no gradient."""
    if not all(map(_is_plain, layers)):
        return None
    weight = _rearranged(torch.cat([layer.weight for layer in layers]).to(dtype))
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).to(dtype)
    return lambda tokens: _multiply(tokens if tokens.dtype == dtype else tokens.to(dtype), weight, bias, then_gelu)


def _rearranged(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, None)


def compute_dtype(values: Tensor) -> torch.dtype:
    """What a linear layer multiplies `values` in."""
    device = values.device.type
    is_cast = values.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else values.dtype


def takes(values: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not (values.is_cpu and torch.backends.mkldnn.enabled):
        return False
    # Without AVX-512, MKL is the quicker for many tokens, and up to twice as quick for gradients.
    is_quicker = _has_avx512() or (values.shape[:-1].numel() <= _FEW_TOKENS and not torch.is_grad_enabled())
    return is_quicker and _is_available(compute_dtype(values)) and not torch._C._are_functorch_transforms_active()


@cache
def _has_avx512() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_f"))


@cache
def _is_available(dtype: torch.dtype) -> bool:
    """The operators are private, so any release of PyTorch may change or drop them. Older CPUs have no bf16."""
    try:
        torch._C._are_functorch_transforms_active()
        _multiply(torch.ones(1, 2, dtype=dtype), _rearranged(torch.ones(2, 2, dtype=dtype)), then_gelu=True)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return dtype in (torch.float32, torch.bfloat16) and platform.machine().lower() in ("x86_64", "amd64")


def product(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`values @ weight.T + bias`, with no gradient."""
    return _shaped_like(values, _multiply(pad_to_bucket(values), weight, bias))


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


def bucket(tokens: int) -> int:
    """Round a token count up, so that oneDNN reuses its compiled kernels. It keeps nearly a megabyte for each shape."""
    ceiling = 2 ** tokens.bit_length()
    return tokens + -tokens % max(ceiling // 32, min(ceiling // 8, 16), 1)


def pad_to_bucket(values: Tensor) -> Tensor:
    rows = values if values.ndim == 2 else values.reshape(-1, values.shape[-1])
    spare = bucket(len(rows)) - len(rows)
    return torch.cat([rows, rows.new_zeros(spare, rows.shape[1])]) if spare else rows


def _shaped_like(values: Tensor, rows: Tensor) -> Tensor:
    shape = values.shape[:-1]
    return rows if rows.shape[:-1] == shape else rows[: shape.numel()].view(*shape, -1)
