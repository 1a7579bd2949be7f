"""Runs a stock text encoder on a batch's real tokens alone.

The encoder's own sub-modules do the work, so its weights, names, adapters and checkpoints stay stock.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.activations import GELUActivation

from hf_camib import onednn
from hf_camib.model.functional import attention, dropout, padding_bias
from hf_camib.model.packing import Packing
from hf_camib.model.relative_positions import position_scores, project_positions
from hf_camib.model.weight_cache import WeightCache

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
    backbone: Any, input_ids: Tensor, type_ids: Tensor | None, packing: Packing, cache: WeightCache
) -> Tensor:
    """The same as `encode_stock`, with no work on padding outside the attention product."""
    encoder = backbone.encoder
    is_constant = not backbone.training and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    constants = cache if is_constant and input_ids.device.type == "cpu" else None
    if constants is not None:
        constants.follow(encoder)
    is_deberta = backbone.config.model_type == _DEBERTA
    table = encoder.get_rel_embedding() if is_deberta else None
    embedded = backbone.embeddings(input_ids=input_ids, token_type_ids=type_ids)
    hidden = packing.pack(embedded)
    for depth, layer in enumerate(encoder.layer):
        run = partial(_run_layer, layer, packing, constants)
        recompute = layer.training and layer.gradient_checkpointing
        hidden = layer._gradient_checkpointing_func(run, hidden, table) if recompute else run(hidden, table)
        if depth == 0 and is_deberta and encoder.conv is not None:
            mask = packing.mask.long()
            hidden = packing.pack(encoder.conv(embedded * mask[..., None], packing.pad(hidden), mask))
    return hidden


def _run_layer(
    layer: Any, packing: Packing, constants: WeightCache | None, hidden: Tensor, table: Tensor | None
) -> Tensor:
    attended = _self_attention(layer.attention.self, packing, constants, hidden, table)
    hidden = _add_and_norm(layer.attention.output, constants, attended, hidden)
    widened = _linear(hidden, layer.intermediate.dense, constants, layer.intermediate.intermediate_act_fn)
    return _add_and_norm(layer.output, constants, widened, hidden)


def _linear(values: Tensor, layer: Any, constants: WeightCache | None, activation: Any = None) -> Tensor:
    """What `layer`, and then any `activation`, do to `values`; from a rearranged weight while that is constant."""
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    if constants is None or has_hooks or not (isinstance(layer, onednn.Linear) and layer.suits(values)):
        return layer(values) if activation is None else activation(layer(values))
    is_gelu = type(activation) is GELUActivation
    output = onednn.product(values, constants.get(layer, layer.rearranged_weight), layer.bias, then_gelu=is_gelu)
    return output if activation is None or is_gelu else activation(output)


def _add_and_norm(block: Any, constants: WeightCache | None, update: Tensor, residual: Tensor) -> Tensor:
    return block.LayerNorm(dropout(_linear(update, block.dense, constants), block.dropout) + residual)


def _self_attention(
    block: Any, packing: Packing, constants: WeightCache | None, hidden: Tensor, table: Tensor | None
) -> Tensor:
    is_deberta = hasattr(block, "query_proj")
    layers = (
        (block.query_proj, block.key_proj, block.value_proj) if is_deberta else (block.query, block.key, block.value)
    )
    position_terms = sum(term in block.pos_att_type for term in ("c2p", "p2c")) if is_deberta else 0
    scale = (block.attention_head_size * (1 + position_terms)) ** -0.5
    positions = {} if table is None else project_positions(block, table, packing.length, constants)

    def attend(mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        bias = padding_bias(mask, query.dtype)
        if positions:
            scores = position_scores(query, key, positions, scale)
            bias = scores if bias is None else scores + bias
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return attention(query, key, value, bias, scale, block.dropout).transpose(1, 2)

    projected = (_linear(hidden, layer, constants).unflatten(1, (block.num_attention_heads, -1)) for layer in layers)
    return packing.attend(attend, *projected).flatten(1)
