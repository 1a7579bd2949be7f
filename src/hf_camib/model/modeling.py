"""The CaMIB model: bottlenecks, fusion, the causal mask and one shared head, on a pretrained text encoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, initialization
from transformers.utils import ModelOutput

from hf_camib.model import losses
from hf_camib.model.bottleneck import Bottleneck, LogVariance
from hf_camib.model.configuration import CamibConfig
from hf_camib.model.disentangling import Fusion, Instrument, MaskGenerator
from hf_camib.model.packing import Packing
from hf_camib.model.streams import StreamEncoder
from hf_camib.model.text_encoder import can_pack, encode_packed, encode_stock
from hf_camib.model.weight_cache import WeightCache
from hf_camib.runtime.errors import InputError, require_extra
from hf_camib.runtime.logging import quiet_transformers
from hf_camib.runtime.remote_code import LoadedThroughShim
from hf_camib.speedups.onednn import reroute_linear_layers

PRECISIONS = ("float32", "int8")
_LOG_VARIANCE_LIMIT = 20.0  # Keeps its exponential finite.


@dataclass
class CamibOutput(ModelOutput):
    """
    Args:
        loss: The weighted sum of the terms, as a mean over rows. Present when labels are given.
        logits: (batch, labels): class logits, or one score on the labels' scale.
        loss_terms: Each unweighted term and their weighted sum ("total"), as (batch,). Present with labels.
        causal_share: (batch, length): the mean of each token's causal mask. Present when asked for.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    loss_terms: dict[str, Tensor] | None = None
    causal_share: Tensor | None = None


class CamibForSequenceClassification(LoadedThroughShim, PreTrainedModel):
    """Build one with `from_backbone`; load a trained one with `from_pretrained`."""

    config: CamibConfig
    config_class = CamibConfig
    base_model_prefix = "camib"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # The loss is a mean, so the Trainer must scale it for accumulation.
    _supports_sdpa = True

    def __init__(self, config: CamibConfig) -> None:
        super().__init__(config)
        self.text_model = AutoModel.from_config(config.text_config)
        if getattr(self.text_model, "pooler", None) is not None:
            self.text_model.pooler = None  # Never read, and an unused weight breaks distributed training.
        self.packs_text = can_pack(self.text_model)
        self._constants = WeightCache()

        sizes = dict.fromkeys(config.modalities, config.stream_size) | {"text": config.text_config.hidden_size}
        self.stream_encoders = nn.ModuleDict({name: StreamEncoder(config, name) for name in config.modalities[1:]})
        self.bottlenecks = nn.ModuleDict({name: Bottleneck(config, size) for name, size in sizes.items()})
        self.instrument = Instrument(config) if "alignment" in config.parts else None
        self.fusion = Fusion(config)
        self.mask_generator = MaskGenerator(config) if "mask" in config.parts else None
        self.head = nn.Sequential(
            nn.Linear(config.fusion_size, config.fusion_size),
            nn.GELU(),
            nn.Dropout(config.dropout),
            nn.Linear(config.fusion_size, config.num_labels),
        )
        reroute_linear_layers(self)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, LogVariance):
            initialization.constant_(module.bias, module.initial_bias)
        elif isinstance(module, nn.Linear) and module.out_features != self.config.num_labels:
            # A fixed deviation, as backbones use, would shrink the signal at each of these narrow layers.
            initialization.normal_(module.weight, std=module.in_features**-0.5)

    @classmethod
    def from_backbone(cls, text_backbone: str | PathLike[str], **settings: Any) -> Self:
        """A new model on a pretrained text encoder, in float32. `settings` are `CamibConfig`'s."""
        unknown = set(settings) - {*CamibConfig.__annotations__, "id2label", "num_labels"}
        if unknown:
            raise InputError(f"Unknown settings: {', '.join(sorted(unknown))}. See CamibConfig for the names.")
        if PreTrainedConfig.get_config_dict(text_backbone)[0].get("model_type") == CamibConfig.model_type:
            raise InputError(f"{text_backbone} is a CaMIB checkpoint. Use from_pretrained, or --model_name_or_path.")
        with quiet_transformers():  # It lists the pretraining heads that an encoder leaves behind.
            backbone, report = AutoModel.from_pretrained(
                text_backbone, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        _refuse_missing(text_backbone, [key for key in report["missing_keys"] if not key.startswith("pooler.")])
        name = Path(text_backbone).resolve().name if Path(text_backbone).exists() else str(text_backbone)
        model = cls(CamibConfig(text_config=backbone.config.to_dict(), text_backbone=name, **settings))
        weights = backbone.state_dict()
        model.text_model.load_state_dict({key: weights[key] for key in model.text_model.state_dict()})
        return model

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a CaMIB checkpoint. Anything less than a whole one is an error, never a partly random model."""
        name = pretrained_model_name_or_path
        if not isinstance(kwargs.get("config"), CamibConfig):
            saved, _ = PreTrainedConfig.get_config_dict(name, **kwargs)
            if saved.get("model_type", CamibConfig.model_type) != CamibConfig.model_type:
                raise InputError(
                    f"{name} is a {saved['model_type']} model, not a CaMIB checkpoint. To start a new model from "
                    f"it, call CamibForSequenceClassification.from_backbone({str(name)!r}), or pass --text_backbone."
                )
        wants_report = kwargs.pop("output_loading_info", False)
        loaded: Any = super().from_pretrained(name, *args, output_loading_info=True, **kwargs)
        model, report = loaded
        _refuse_missing(name, report["missing_keys"])
        return (model, report) if wants_report else model

    def get_input_embeddings(self) -> nn.Module:
        return self.text_model.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.text_model.set_input_embeddings(value)

    @property
    def longest_input(self) -> int | None:
        """The most tokens that the backbone has positions for."""
        positions = getattr(self.config.text_config, "max_position_embeddings", None)
        table = getattr(getattr(self.text_model, "embeddings", None), "position_embeddings", None)
        reserved = getattr(table, "padding_idx", None)  # RoBERTa's positions start after its padding index.
        return positions if positions is None or reserved is None else positions - reserved - 1

    def check_precision(self, precision: str) -> None:
        if precision not in PRECISIONS:
            raise InputError(f"Unknown precision {precision!r}. Choose from: {', '.join(PRECISIONS)}.")
        if precision == "int8":
            if not (self.packs_text and self.device.type == "cpu" and self.dtype == torch.float32):
                raise InputError("int8 needs a float32 DeBERTa or BERT-family model on a CPU. Leave out precision.")
            for module in ("onnx", "onnxruntime"):
                require_extra(module, "int8")

    def train(self, mode: bool = True) -> Self:
        self._constants.clear()
        return super().train(mode)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        acoustic: Tensor | None = None,
        acoustic_mask: Tensor | None = None,
        visual: Tensor | None = None,
        visual_mask: Tensor | None = None,
        token_index: Tensor | None = None,
        labels: Tensor | None = None,
        output_causal_share: bool = False,
        precision: str = "float32",
    ) -> CamibOutput:
        """
        Args:
            input_ids, attention_mask, token_type_ids: (batch, length), as for the backbone.
            acoustic, visual: Scaled features: (batch, length, width) when aligned, else (batch, rows, width) with
                a (batch, rows) mask. `None` is a blank.
            token_index: The places of the real tokens in the flattened batch, from the processor.
            labels: (batch,) class indices or scores.
            precision: "int8" quantises the backbone's linear layers, for inference on a CPU.
        """
        self.check_precision(precision)
        is_int8 = precision == "int8"
        if is_int8 and (self.training or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")):
            raise InputError("int8 is for inference. Call the model in eval mode, under torch.no_grad() alone.")
        if self.training and labels is not None:
            self.config.tfcd = self.config.record = None  # Both describe the weights as they were.
        packing = Packing(torch.ones_like(input_ids) if attention_mask is None else attention_mask, token_index)
        if self.packs_text:
            text = encode_packed(self.text_model, input_ids, token_type_ids, packing, self._constants, is_int8)
        else:
            text = encode_stock(self.text_model, input_ids, token_type_ids, packing)
        streams = {"acoustic": (acoustic, acoustic_mask), "visual": (visual, visual_mask)}
        tokens = {"text": text} | {
            name: encoder(*streams[name], text, packing) for name, encoder in self.stream_encoders.items()
        }

        targets = None if labels is None else self._targets(labels)
        latents, terms = self._filter(tokens, packing, targets)
        fused = self.fusion(latents)
        share = torch.ones_like(fused) if self.mask_generator is None else self.mask_generator(fused)
        causal = share * fused
        pooled = packing.mean(causal)
        outputs = self._predict(pooled)
        if targets is not None:
            terms["causal"] = losses.task(outputs, targets, self._class_weights())
            if self.instrument is not None:
                distance = losses.alignment(causal, self.instrument(latents, packing))
                terms["alignment"] = packing.mean(distance).squeeze(1)
            if self.mask_generator is not None:
                terms |= self._shortcut_terms(pooled, packing.mean(fused) - pooled, targets)
            terms["total"] = self._weigh(terms)
        return CamibOutput(
            loss=terms["total"].mean() if terms else None,
            logits=self._on_label_scale(outputs),
            loss_terms=terms or None,
            causal_share=packing.pad(share.mean(-1)) if output_causal_share else None,
        )

    def _filter(
        self, tokens: dict[str, Tensor], packing: Packing, targets: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Eq. 2 to 4: the (tokens, modalities, d) latents, and each modality's own task loss and KL."""
        latents, terms = [], {}
        for name, bottleneck in cast(Mapping[str, Bottleneck], self.bottlenecks).items():
            latent = mean = bottleneck.mean(tokens[name])
            if "bottleneck" in self.config.parts and (self.training or targets is not None):
                log_variance = bottleneck.log_variance(tokens[name]).clamp(max=_LOG_VARIANCE_LIMIT)
                latent = bottleneck.sample(mean, log_variance)
                if targets is not None:
                    outputs = bottleneck.head(packing.mean(latent).to(self.dtype)).float()
                    terms[f"{name}_task"] = losses.task(outputs, targets, self._class_weights())
                    terms[f"{name}_kl"] = packing.mean(losses.gaussian_kl(mean.float(), log_variance.float()))[:, 0]
            latents.append(latent)
        return torch.stack(latents, dim=1), terms

    def _shortcut_terms(self, causal: Tensor, shortcut: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Eq. 11 and 12 on pooled (batch, d) vectors."""
        parts, terms = self.config.parts, {}
        if "uniform" in parts:
            terms["uniform"] = losses.uniform(self._predict(shortcut))
        if "shortcut" in parts:
            terms["shortcut"] = losses.task(self._predict(shortcut), targets, self._class_weights())
        if "intervention" in parts:
            order = torch.randperm if self.training else torch.arange
            offsets = 1 + order(len(causal) - 1, device=causal.device)[: self.config.num_interventions]
            weights = self._class_weights()
            terms["intervention"] = losses.intervention(self._predict, causal, shortcut, targets, offsets, weights)
        return terms

    def _weigh(self, terms: dict[str, Tensor]) -> Tensor:
        """Eq. 13, plus each modality's own task loss and beta times its KL."""
        config = self.config
        weights = dict.fromkeys(("alignment", "uniform", "shortcut"), config.lambda1) | {"intervention": config.lambda2}
        weights |= {f"{name}_kl": config.beta for name in config.modalities}
        return torch.stack([weights.get(name, 1.0) * term for name, term in terms.items()]).sum(0)

    def _predict(self, pooled: Tensor) -> Tensor:
        return self.head(pooled.to(self.dtype)).float()

    def _class_weights(self) -> Tensor | None:
        weights = self.config.class_weights
        return None if weights is None else torch.tensor(weights).to(self.device, non_blocking=True)

    def _targets(self, labels: Tensor) -> Tensor:
        if self.config.label_range is None:
            return labels.view(-1).long()
        low, high = self.config.label_range
        return (labels.view(-1).float() - (low + high) / 2) * (losses.SCORE_SPAN / (high - low))

    def _on_label_scale(self, outputs: Tensor) -> Tensor:
        if self.config.label_range is None:
            return outputs
        low, high = self.config.label_range
        return outputs * ((high - low) / losses.SCORE_SPAN) + (low + high) / 2


def _refuse_missing(name: object, missing: list[str] | set[str]) -> None:
    if missing:
        raise InputError(
            f"{name} lacks {len(missing)} of the model's weights, such as {min(missing)}. Fetch or copy it again."
        )
