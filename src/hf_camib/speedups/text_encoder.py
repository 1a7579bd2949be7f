"""Runs a stock text encoder on a batch's real tokens alone.

The encoder's own sub-modules do the work, so its weights, names, adapters and checkpoints stay stock.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hf_camib.speedups import onednn
from hf_camib.speedups.functional import attention, padding_bias
from hf_camib.speedups.int8 import Int8Linear, single_threaded_torch
from hf_camib.speedups.packing import Packing
from hf_camib.speedups.relative_positions import position_scores, project_positions

_BERT_FAMILY = ("BertModel", "RobertaModel", "XLMRobertaModel", "CamembertModel")


def packable_backbones(model: nn.Module) -> list[Any]:
    stock: Iterable[Any] = (one for one in model.modules() if type(one).__module__.startswith("transformers.models."))
    return [
        one
        for one in stock
        if type(one).__name__ == "DebertaV2Model" or (type(one).__name__ in _BERT_FAMILY and not one.config.is_decoder)
    ]


class PackedForward:
    """Stands in for a backbone's `forward`, with no work on padding outside the attention product.

    Padding positions come out as zeros. With a `precision`, the weights are taken to be constant.
    """

    def __init__(self, backbone: Any, precision: str | None = None) -> None:
        self.backbone, self.precision = backbone, precision
        layers = backbone.encoder.modules()
        self._hook_registries = [hooks for one in layers for hooks in (one._forward_hooks, one._forward_pre_hooks)]
        self._cache: dict = {}

    def __call__(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        inputs = {"input_ids": input_ids, "token_type_ids": token_type_ids}
        if input_ids is None or self._needs_stock(kwargs):
            return type(self.backbone).forward(self.backbone, attention_mask=attention_mask, **inputs, **kwargs)
        packing = Packing(torch.ones_like(input_ids) if attention_mask is None else attention_mask)
        is_constant = self.precision is not None and input_ids.is_cpu and not torch.is_autocast_enabled("cpu")
        with single_threaded_torch() if self.precision == "int8" else nullcontext(0) as threads:
            layers = _PackedLayers(packing, self._cache if is_constant else None, threads)
            hidden = layers.encode(self.backbone.encoder, self.backbone.embeddings(**inputs))
        pooler = getattr(self.backbone, "pooler", None)
        return BaseModelOutputWithPooling(hidden, None if pooler is None else pooler(hidden))

    def _needs_stock(self, kwargs: dict[str, Any]) -> bool:
        """Whether anything asks to see inside the encoder: an argument, the compiler or a user's hook."""
        config = self.backbone.config
        if torch.compiler.is_compiling() or config.output_hidden_states or config.output_attentions:
            return True
        if any(value is not None and value is not False for name, value in kwargs.items() if name != "return_dict"):
            return True
        hooks = (hook for registry in self._hook_registries if registry for hook in registry.values())
        # transformers leaves its own behind once it has been asked for hidden states.
        return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


@dataclass
class _PackedLayers:
    packing: Packing
    cache: dict | None  # Of what is derived from the weights, for inference on a CPU.
    int8_threads: int  # Zero for float32.

    def encode(self, encoder: Any, embedded: Tensor) -> Tensor:
        table = encoder.get_rel_embedding() if hasattr(encoder, "get_rel_embedding") else None
        hidden = self._bucketed(self.packing.pack(embedded))
        for depth, layer in enumerate(encoder.layer):
            run = partial(self._layer, layer)
            recompute = layer.training and layer.gradient_checkpointing
            hidden = layer._gradient_checkpointing_func(run, hidden, table) if recompute else run(hidden, table)
            if depth == 0 and getattr(encoder, "conv", None) is not None:
                mask, padded = self.packing.mask.long(), self.packing.pad(self._real(hidden))
                hidden = self._bucketed(self.packing.pack(encoder.conv(embedded * mask[..., None], padded, mask)))
        return self.packing.pad(self._real(hidden))

    def _bucketed(self, tokens: Tensor) -> Tensor:
        """Pad once, as each linear layer would otherwise do for itself."""
        return onednn.pad_to_bucket(tokens) if not self.int8_threads and onednn.takes(tokens) else tokens

    def _real(self, tokens: Tensor) -> Tensor:
        return tokens if len(tokens) == len(self.packing.index) else tokens[: len(self.packing.index)]

    def _layer(self, layer: Any, hidden: Tensor, table: Tensor | None) -> Tensor:
        attended = self._bucketed(self._attend(layer.attention.self, hidden, table))
        hidden = self._add_and_norm(layer.attention.output, attended, hidden)
        widened = self._linear(hidden, layer.intermediate.dense, layer.intermediate.intermediate_act_fn)
        return self._add_and_norm(layer.output, widened, hidden)

    def _add_and_norm(self, block: Any, update: Tensor, residual: Tensor) -> Tensor:
        return block.LayerNorm(block.dropout(self._linear(update, block.dense)) + residual)

    def _linear(self, values: Tensor, layer: Any, activation: Any = None) -> Tensor:
        """What `layer`, and then any `activation`, do."""
        is_gelu = type(activation) is GELUActivation
        prepared = self._prepared(values, (layer,), is_gelu)
        output = (prepared or layer)(values)
        return output if activation is None or (prepared and is_gelu) else activation(output)

    def _side_by_side(self, values: Tensor, *layers: Any) -> Sequence[Tensor]:
        """What each of several layers of one shape does, in one product where that is possible."""
        prepared = self._prepared(values, layers, False)
        return prepared(values).chunk(len(layers), dim=1) if prepared else [layer(values) for layer in layers]

    def _prepared(self, values: Tensor, layers: tuple[Any, ...], then_gelu: bool) -> Callable[[Tensor], Tensor] | None:
        """A quicker copy of `layers`, with their outputs joined, while their weights are constant."""
        if self.cache is None or not all(isinstance(layer, onednn.Linear) for layer in layers):
            return None
        if not self.int8_threads and not all(layer.suits(values) for layer in layers):
            return None
        if layers not in self.cache:
            weight, bias = torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
            self.cache[layers] = (
                Int8Linear(weight, bias, then_gelu, self.int8_threads)
                if self.int8_threads
                else partial(onednn.product, weight=onednn.rearranged(weight), bias=bias, then_gelu=then_gelu)
            )
        return self.cache[layers]

    def _attend(self, block: Any, hidden: Tensor, table: Tensor | None) -> Tensor:
        is_deberta = hasattr(block, "query_proj")
        layers = [getattr(block, f"{name}_proj" if is_deberta else name) for name in ("query", "key", "value")]
        position_terms = sum(term in block.pos_att_type for term in ("c2p", "p2c")) if is_deberta else 0
        scale = (block.attention_head_size * (1 + position_terms)) ** -0.5
        positions = {} if table is None else project_positions(block, table, self.packing.length, self.cache)

        def attend(mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            bias = padding_bias(mask, query.dtype)
            if positions:
                scores = position_scores(query, key, positions, scale)
                bias = scores if bias is None else scores + bias
            query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
            return attention(query, key, value, bias, scale, block.dropout).transpose(1, 2)

        projected = map(self._real, self._side_by_side(hidden, *layers))
        heads = (tensor.unflatten(1, (block.num_attention_heads, -1)) for tensor in projected)
        return self.packing.attend(attend, *heads).flatten(1)
