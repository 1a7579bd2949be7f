"""Frozen pretrained encoders of pictures and speech."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from transformers import MODEL_MAPPING, AutoConfig, AutoFeatureExtractor, AutoImageProcessor

from hf_camib.media.settings import SAMPLE_RATE, MediaSettings
from hf_camib.media.sound import windows
from hf_camib.media.timing import equal_parts
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import quiet_transformers
from hf_camib.speedups.onednn import reroute_linear_layers

FRAMES_A_PASS = 16


@dataclass(frozen=True)
class Pretrained:
    """Where a model's files are. Loading them runs none of their code."""

    name: str
    revision: str | None
    device: str | torch.device

    def load(self, kind: Any, **options: Any) -> Any:
        try:
            with quiet_transformers():  # Heads and later layers are left out on purpose.
                return kind.from_pretrained(self.name, revision=self.revision, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the extractor {self.name}: {error}") from error

    def load_model(self, kind: Any, **options: Any) -> Any:
        model, report = self.load(kind, dtype=torch.float32, weights_only=True, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"The extractor {self.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
        reroute_linear_layers(model)
        return model.to(self.device).eval().requires_grad_(False)


class Frozen:
    model: Any
    preprocessor: Any

    def save(self, folder: Path) -> None:
        with quiet_transformers():
            self.model.save_pretrained(folder)
            self.preprocessor.save_pretrained(folder)


class VisionEncoder(Frozen):
    def __init__(self, files: Pretrained, settings: MediaSettings) -> None:
        config = files.load(AutoConfig)
        config = getattr(config, "vision_config", config)
        kind: Any = MODEL_MAPPING.get(type(config), None)
        if getattr(kind, "main_input_name", "") != "pixel_values" or not _is_plain_vit(config):
            raise InputError(f"{files.name} is not a vision transformer such as DINOv2, ViT or CLIP.")
        # A classifier's checkpoint has no pooler, and only patches are read.
        options = {"add_pooling_layer": False} if "add_pooling_layer" in inspect.signature(kind).parameters else {}
        self.model = files.load_model(kind, config=config, **options)
        # The torchvision backend gives slightly different pixels, and may not be installed.
        self.preprocessor = files.load(AutoImageProcessor, backend="pil")
        size = self.preprocessor.crop_size if self.preprocessor.do_center_crop else self.preprocessor.size
        self.side: int = size.get("height") or size.get("shortest_edge")
        self._patches_a_side = self.side // config.patch_size
        self._grid = settings.patch_grid

    @torch.inference_mode()
    def __call__(self, frames: Sequence[Image.Image]) -> NDArray[np.float32]:
        """Frames of `side` square to (frames, regions, width) means of their patches, regions in reading order."""
        pooled = []
        for first in range(0, len(frames), FRAMES_A_PASS):
            batch = list(frames[first : first + FRAMES_A_PASS])
            pixels = self.preprocessor(batch, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
            tokens = self.model(pixel_values=pixels.to(self.model.device)).last_hidden_state
            side = self._patches_a_side
            patches = tokens[:, -side * side :].mT.unflatten(2, (side, side))  # Class and register tokens come first.
            pooled.append(torch.nn.functional.adaptive_avg_pool2d(patches.cpu(), self._grid).flatten(2).mT)
        return torch.cat(pooled).contiguous().numpy()


class SpeechEncoder(Frozen):
    def __init__(self, files: Pretrained, settings: MediaSettings) -> None:
        config = files.load(AutoConfig)
        if not hasattr(config, "conv_stride"):
            raise InputError(f"{files.name} is not a speech encoder such as wav2vec2, HuBERT or WavLM.")
        if settings.speech_layer > config.num_hidden_layers:
            raise InputError(f"{files.name} has {config.num_hidden_layers} layers. Lower 'speech_layer'.")
        # With no masking the model needs no mask embedding, which some checkpoints lack.
        config.update({"num_hidden_layers": settings.speech_layer, "mask_time_prob": 0.0, "mask_feature_prob": 0.0})
        self.model = files.load_model(MODEL_MAPPING[type(config)], config=config)
        self.preprocessor = files.load(AutoFeatureExtractor)

    @torch.inference_mode()
    def __call__(self, samples: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
        """One clip's (frames, width) states and (frames, 2) times.

        Clips are never padded into a batch: wav2vec2-base normalises over time, so padding would change every frame.
        """
        states, times = [], []
        for start, window in windows(samples):
            # The convolutions need more than their own width.
            padded = np.pad(window, (0, max(SAMPLE_RATE // 10 - len(window), 0)))
            values = self.preprocessor(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_values
            states.append(self.model(values.to(self.model.device)).last_hidden_state[0].cpu().numpy())
            times.append(equal_parts(start, start + len(window) / SAMPLE_RATE, len(states[-1])))
        return np.concatenate(states), np.concatenate(times)


def _is_plain_vit(config: Any) -> bool:
    """Whether one token a patch comes out. Staged models such as Swin and ConvNeXt merge them."""
    return isinstance(getattr(config, "patch_size", None), int) and not hasattr(config, "depths")
