"""Applies the speed-ups: to a model for as long as it trains, or to a shallow copy of it for inference."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from hf_camib.speedups import onednn
from hf_camib.speedups.functional import Dropout
from hf_camib.speedups.length_groups import ByLength, is_instrument
from hf_camib.speedups.text_encoder import PackedForward, packable_backbones

_FASTER = {nn.Linear: onednn.Linear, nn.Dropout: Dropout}


@contextmanager
def training(model: nn.Module) -> Iterator[None]:
    """Inside, `model` takes the faster routes. Its weights and their names stay as they are."""
    with _apply(model), without_cudnn_attention():
        yield


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN builds a plan for each new shape, and nearly every batch of text has one."""
    with ExitStack() as undo:
        if torch.backends.cuda.cudnn_sdp_enabled():  # Of threads that overlap, only the first restores it.
            undo.callback(torch.backends.cuda.enable_cudnn_sdp, True)
            torch.backends.cuda.enable_cudnn_sdp(False)
        yield


def swap_layers(model: nn.Module) -> ExitStack:
    """Give `model` the faster linear and dropout layers. Returns what undoes it."""
    undo = ExitStack()
    for module in model.modules():
        if (kind := type(module)) in _FASTER:
            module.__class__ = _FASTER[kind]
            undo.callback(setattr, module, "__class__", kind)
    return undo


def _apply(model: nn.Module, constant_weights: bool = False) -> ExitStack:
    """Returns what undoes it."""
    undo = swap_layers(model)
    forwards: dict[Any, Any] = {one: PackedForward(one, constant_weights) for one in packable_backbones(model)}
    forwards |= {one: ByLength(one) for one in model.modules() if is_instrument(one)}
    for module, forward in forwards.items():
        if "forward" not in vars(module):
            module.forward = forward
            undo.callback(delattr, module, "forward")
    return undo


class InferenceModel:
    """Runs a model in eval mode with no gradients, from any thread, and never changes it.

    It works on a copy that shares the model's weights and hooks, and that keeps what it derives from the backbone's
    weights. So make a new one when the model changes.
    """

    def __init__(self, model: nn.Module) -> None:
        self._copy = shallow_copy(model).eval()
        _apply(self._copy, constant_weights=True)

    @torch.no_grad()
    def __call__(self, **inputs: Any) -> Any:
        # To collect these, transformers would add hooks to the model's layers, and tell only the copy that it had.
        config = self._copy.config.get_text_config()
        unwanted = {name: False for name in ("output_hidden_states", "output_attentions") if getattr(config, name)}
        with without_cudnn_attention():
            return self._copy(**unwanted | inputs)


def shallow_copy(module: Any) -> Any:
    """New modules with the same weights and hooks, and their classes' own `forward`."""
    if module is None:
        return None
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _modules={name: shallow_copy(one) for name, one in module._modules.items()})
    vars(copy).pop("_compiled_call_impl", None)
    # Ours, and what accelerate leaves after mixed precision, would run the original.
    forward = vars(module).get("forward")
    if isinstance(forward, PackedForward | ByLength) or getattr(forward, "__self__", None) is module:
        del copy.forward
    return copy
