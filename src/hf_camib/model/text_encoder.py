"""Runs a stock text encoder on a batch's real tokens alone.

The encoder's own sub-modules do the work, so its weights, names, adapters and checkpoints stay stock.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.activations import GELUActivation

from hf_camib.model.functional import attention, dropout, padding_bias
from hf_camib.model.int8 import Int8Linear, single_threaded_torch
from hf_camib.model.packing import Packing
from hf_camib.model.relative_positions import position_scores, project_positions
from hf_camib.model.weight_cache import WeightCache
from hf_camib.speedups import onednn

_DEBERTA = "deberta-v2"
_BERT_FAMILY = ("bert", "roberta", "xlm-roberta", "camembert")


def can_pack(backbone: PreTrainedModel) -> bool:
    config = backbone.config
    return config.model_type == _DEBERTA or (config.model_type in _BERT_FAMILY and not config.is_decoder)


def encode_stock(backbone: PreTrainedModel, input_ids: Tensor, type_ids: Tensor | None, packing: Packing) -> Tensor:
    """The last hidden state of the real tokens, (tokens, width), through the backbone's own forward."""
    types = {} if type_ids is None else {"token_type_ids": type_ids}
    return packing.pack(backbone(input_ids=input_ids, attention_mask=packing.mask.long(), **types).last_hidden_state)


def encode_packed(
    backbone: Any, input_ids: Tensor, type_ids: Tensor | None, packing: Packing, cache: WeightCache, int8: bool = False
) -> Tensor:
    """The same as `encode_stock`, with no work on padding outside the attention product."""
    encoder = backbone.encoder
    is_constant = not backbone.training and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    constants = cache if is_constant and input_ids.is_cpu else None
    is_deberta = backbone.config.model_type == _DEBERTA
    with single_threaded_torch() if int8 else nullcontext(0) as threads:
        if constants is not None:
            constants.follow(encoder)
        layers = _PackedLayers(packing, constants, threads)
        table = encoder.get_rel_embedding() if is_deberta else None
        embedded = backbone.embeddings(input_ids=input_ids, token_type_ids=type_ids)
        hidden = layers.with_spare_rows(packing.pack(embedded))
        for depth, layer in enumerate(encoder.layer):
            run = partial(layers.run, layer)
            recompute = layer.training and layer.gradient_checkpointing
            hidden = layer._gradient_checkpointing_func(run, hidden, table) if recompute else run(hidden, table)
            if depth == 0 and is_deberta and encoder.conv is not None:
                mask, padded = packing.mask.long(), packing.pad(layers.real_rows(hidden))
                hidden = layers.with_spare_rows(packing.pack(encoder.conv(embedded * mask[..., None], padded, mask)))
    return layers.real_rows(hidden)


@dataclass
class _PackedLayers:
    packing: Packing
    constants: WeightCache | None  # Present for inference on a CPU.
    int8_threads: int  # Zero for float32.

    def with_spare_rows(self, tokens: Tensor) -> Tensor:
        """Add once the rows that each linear layer would otherwise add for itself."""
        return onednn.padded_rows(tokens) if onednn.takes(tokens) and not self.int8_threads else tokens

    def real_rows(self, rows: Tensor) -> Tensor:
        return rows if len(rows) == len(self.packing.index) else rows[: len(self.packing.index)]

    def run(self, layer: Any, hidden: Tensor, table: Tensor | None) -> Tensor:
        attended = self.with_spare_rows(self._attend(layer.attention.self, hidden, table))
        hidden = self._add_and_norm(layer.attention.output, attended, hidden)
        widened = self._linear(hidden, layer.intermediate.dense, layer.intermediate.intermediate_act_fn)
        return self._add_and_norm(layer.output, widened, hidden)

    def _add_and_norm(self, block: Any, update: Tensor, residual: Tensor) -> Tensor:
        return block.LayerNorm(dropout(self._linear(update, block.dense), block.dropout) + residual)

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
        if self.constants is None or not all(map(_is_plain, layers)):
            return None
        if not self.int8_threads and not all(layer.suits(values) for layer in layers):
            return None

        def prepare() -> Callable[[Tensor], Tensor]:
            weight, bias = torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
            if self.int8_threads:
                return Int8Linear(weight, bias, then_gelu, self.int8_threads)
            return partial(onednn.product, weight=onednn.rearranged(weight), bias=bias, then_gelu=then_gelu)

        return self.constants.get((layers, bool(self.int8_threads)), prepare)

    def _attend(self, block: Any, hidden: Tensor, table: Tensor | None) -> Tensor:
        is_deberta = hasattr(block, "query_proj")
        layers = [getattr(block, f"{name}_proj" if is_deberta else name) for name in ("query", "key", "value")]
        position_terms = sum(term in block.pos_att_type for term in ("c2p", "p2c")) if is_deberta else 0
        scale = (block.attention_head_size * (1 + position_terms)) ** -0.5
        positions = {} if table is None else project_positions(block, table, self.packing.length, self.constants)

        def attend(mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            bias = padding_bias(mask, query.dtype)
            if positions:
                scores = position_scores(query, key, positions, scale)
                bias = scores if bias is None else scores + bias
            query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
            return attention(query, key, value, bias, scale, block.dropout).transpose(1, 2)

        projected = map(self.real_rows, self._side_by_side(hidden, *layers))
        heads = (tensor.unflatten(1, (block.num_attention_heads, -1)) for tensor in projected)
        return self.packing.attend(attend, *heads).flatten(1)


def _is_plain(layer: Any) -> bool:
    return isinstance(layer, onednn.Linear) and not layer._forward_hooks and not layer._forward_pre_hooks
