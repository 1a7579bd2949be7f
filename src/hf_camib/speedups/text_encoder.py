"""Runs a stock text encoder on a batch's real tokens alone.

The encoder's own sub-modules do the work, so its weights, names, adapters and checkpoints stay stock.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling
from transformers.models.modernbert.modeling_modernbert import apply_rotary_pos_emb

from hf_camib.speedups import onednn
from hf_camib.speedups.functional import attention
from hf_camib.speedups.packing import Lanes, Packing
from hf_camib.speedups.relative_positions import position_layers, position_scores, project_positions


def packable_backbones(model: nn.Module) -> list[Any]:
    stock: Iterable[Any] = (one for one in model.modules() if type(one).__module__.startswith("transformers.models."))
    return [one for one in stock if type(one).__name__ in _PASSES and not getattr(one.config, "is_decoder", False)]


def encoder_of(backbone: Any) -> nn.Module:
    """The part of a backbone that sees packed tokens."""
    return backbone.encoder if hasattr(backbone, "encoder") else nn.ModuleList([backbone.layers, backbone.final_norm])


class PackedForward:
    """Stands in for a backbone's `forward`, with no work on padding outside the attention product.

    Padding positions come out as zeros. With `constant_weights`, what is derived from them is kept, on a CPU.
    """

    def __init__(self, backbone: Any, constant_weights: bool = False) -> None:
        self.backbone, self.constant_weights = backbone, constant_weights
        layers = encoder_of(backbone).modules()
        self._hook_registries = [hooks for one in layers for hooks in (one._forward_hooks, one._forward_pre_hooks)]
        self._caches: dict[torch.dtype, dict] = {}

    def __call__(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        backbone = self.backbone
        if input_ids is None or args or self._needs_stock(attention_mask, kwargs):
            return type(backbone).forward(backbone, input_ids, attention_mask, *args, **kwargs)
        kind = _PASSES[type(backbone).__name__]
        embedded = kind.embed(backbone, input_ids, kwargs.get("token_type_ids"))
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        is_constant = self.constant_weights and embedded.is_cpu
        cache = self._caches.setdefault(onednn.compute_dtype(embedded), {}) if is_constant else None
        return kind(backbone, embedded, mask, cache).run()

    def _needs_stock(self, attention_mask: Any, kwargs: dict[str, Any]) -> bool:
        """Whether anything asks to see inside the encoder: an argument, the compiler or a user's hook."""
        config = self.backbone.config
        if torch.compiler.is_compiling() or config.output_hidden_states or config.output_attentions:
            return True
        others = (value for name, value in kwargs.items() if name not in ("token_type_ids", "return_dict"))
        if any(value is not None and value is not False for value in others):
            return True
        if attention_mask is not None and getattr(attention_mask, "ndim", None) != 2:
            return True
        hooks = (hook for registry in self._hook_registries if registry for hook in registry.values())
        # transformers leaves its own behind once it has been asked for hidden states.
        return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


class _Pass:
    """One batch's way through an encoder. `cache` keeps what is derived from constant weights."""

    def __init__(self, backbone: Any, embedded: Tensor, mask: Tensor, cache: dict | None) -> None:
        self.backbone, self.embedded, self.cache = backbone, embedded, cache
        self.dtype, self.uses_onednn = onednn.compute_dtype(embedded), onednn.takes(embedded)
        self.packing = Packing(mask, onednn.bucket if self.uses_onednn else int)
        self.biases = {lanes: lanes.bias(self.dtype) for lanes in self.packing.groups}

    def _checkpointed(self, run: Callable[..., Tensor], layer: Any, *inputs: Tensor | None) -> Tensor:
        if layer.training and layer.gradient_checkpointing:
            return layer._gradient_checkpointing_func(partial(run, layer), *inputs)
        return run(layer, *inputs)

    def _cached(self, key: Hashable, derive: Callable[[], Any]) -> Any:
        if self.cache is None:
            return derive()
        if key not in self.cache:
            self.cache[key] = derive()
        return self.cache[key]

    def _linear(self, tokens: Tensor, *layers: Any, activation: Any = None) -> Tensor:
        """The outputs of `layers` side by side, and then any `activation`."""
        is_gelu = type(activation) is GELUActivation
        can_prepare = self.cache is not None and self.uses_onednn
        prepared = self._cached(layers, partial(onednn.prepared, layers, self.dtype, is_gelu)) if can_prepare else None
        if prepared:
            output = prepared(tokens)
        elif len(layers) == 1:
            output = layers[0](tokens)
        else:
            tokens = tokens.to(self.dtype)  # Autocast would do so for each layer.
            output = torch.cat([layer(tokens) for layer in layers], dim=1)
        return output if activation is None or (prepared and is_gelu) else activation(output)


class _BertPass(_Pass):
    @staticmethod
    def embed(backbone: Any, input_ids: Tensor, token_type_ids: Tensor | None) -> Tensor:
        return backbone.embeddings(input_ids=input_ids, token_type_ids=token_type_ids)

    def run(self) -> Any:
        hidden = self.packing.pad(self._encode(self.packing.pack(self.embedded)))
        pooler = getattr(self.backbone, "pooler", None)
        return BaseModelOutputWithPooling(hidden, None if pooler is None else pooler(hidden))

    def _encode(self, hidden: Tensor) -> Tensor:
        for layer in self.backbone.encoder.layer:
            hidden = self._checkpointed(self._layer, layer, hidden)
        return hidden

    def _layer(self, layer: Any, hidden: Tensor, *table: Tensor | None) -> Tensor:
        block, widen = layer.attention, layer.intermediate
        hidden = self._add_and_norm(block.output, self._attend(block.self, hidden, *table), hidden)
        widened = self._linear(hidden, widen.dense, activation=widen.intermediate_act_fn)
        return self._add_and_norm(layer.output, widened, hidden)

    def _add_and_norm(self, block: Any, update: Tensor, residual: Tensor) -> Tensor:
        update = self._linear(update, block.dense)
        return block.LayerNorm((block.dropout(update) if block.dropout.training else update) + residual)

    def _attend(self, block: Any, hidden: Tensor) -> Tensor:
        scale, rate = block.attention_head_size**-0.5, block.dropout.p * block.dropout.training

        def attend(lanes: Lanes, vectors: Tensor) -> Tensor:
            query, key, value = vectors.unbind()
            return attention(query, key, value, self.biases[lanes], scale, rate)

        projected = self._linear(hidden, block.query, block.key, block.value)
        return self.packing.attend(attend, projected, block.num_attention_heads)


class _DebertaPass(_BertPass):
    def _encode(self, hidden: Tensor) -> Tensor:
        encoder, packing = self.backbone.encoder, self.packing
        table = self._cached(encoder, encoder.get_rel_embedding)
        for depth, layer in enumerate(encoder.layer):
            hidden = self._checkpointed(self._layer, layer, hidden, table)
            if depth == 0 and encoder.conv is not None:
                mask = packing.mask.long()
                hidden = packing.pack(encoder.conv(self.embedded * mask[..., None], packing.pad(hidden), mask))
        return hidden

    def _attend(self, block: Any, hidden: Tensor, table: Tensor | None = None) -> Tensor:
        terms = [term for term in ("c2p", "p2c") if term in block.pos_att_type]
        scale, rate = (block.attention_head_size * (1 + len(terms))) ** -0.5, block.dropout.p * block.dropout.training
        positions = self._positions(block, table, scale) if terms and table is not None else None

        def attend(lanes: Lanes, vectors: Tensor) -> Tensor:
            queries_and_keys, values = vectors.split_with_sizes((2, 1))
            (query, key), bias = queries_and_keys.unbind(), self.biases[lanes]
            if positions is not None:
                bias = position_scores(queries_and_keys, positions, terms) + bias
            return attention(query, key, values.squeeze(0), bias, scale, rate)

        projected = self._linear(hidden, block.query_proj, block.key_proj, block.value_proj)
        return self.packing.attend(attend, projected, block.num_attention_heads)

    def _positions(self, block: Any, table: Tensor, scale: float) -> Tensor:
        # An adapter can be switched with no change of weights, so only what plain layers give is kept.
        if self.cache is None or not all(isinstance(layer, nn.Linear) for layer in position_layers(block).values()):
            return project_positions(block, table, self.packing.width, scale)
        reach = 2 ** (self.packing.width - 1).bit_length()
        return self._cached((block, reach), partial(project_positions, block, table, reach, scale))


class _ModernBertPass(_Pass):
    @staticmethod
    def embed(backbone: Any, input_ids: Tensor, token_type_ids: Tensor | None) -> Tensor:
        return backbone.embeddings(input_ids=input_ids)

    def run(self) -> Any:
        backbone, groups = self.backbone, self.packing.groups
        self.local_biases = {lanes: lanes.bias(self.dtype, backbone.config.sliding_window) for lanes in groups}
        self.rotations = {
            (lanes, kind): backbone.rotary_emb(self.embedded, lanes.positions, kind)
            for lanes in groups
            for kind in set(backbone.config.layer_types)
        }
        hidden = self.packing.pack(self.embedded)
        for layer in backbone.layers:
            hidden = self._checkpointed(self._layer, layer, hidden)
        return BaseModelOutput(self.packing.pad(backbone.final_norm(hidden)))

    def _layer(self, layer: Any, hidden: Tensor) -> Tensor:
        block, mlp = layer.attn, layer.mlp
        biases = self.biases if block.sliding_window is None else self.local_biases

        def attend(lanes: Lanes, vectors: Tensor) -> Tensor:
            query, key, value = vectors.unbind()
            query, key = apply_rotary_pos_emb(query, key, *self.rotations[lanes, layer.attention_type], unsqueeze_dim=0)
            rate = block.attention_dropout * block.training
            return attention(query, key, value, biases[lanes], block.head_dim**-0.5, rate)

        projected = self._linear(layer.attn_norm(hidden), block.Wqkv)
        attended = self.packing.attend(attend, projected, self.backbone.config.num_attention_heads)
        hidden = hidden + block.out_drop(self._linear(attended, block.Wo))
        widened, gate = self._linear(layer.mlp_norm(hidden), mlp.Wi).chunk(2, dim=1)
        return hidden + self._linear(mlp.drop(mlp.act(widened) * gate), mlp.Wo)


_PASSES: dict[str, Any] = {
    **dict.fromkeys(("BertModel", "RobertaModel", "XLMRobertaModel", "CamembertModel"), _BertPass),
    "DebertaV2Model": _DebertaPass,
    "ModernBertModel": _ModernBertPass,
}
