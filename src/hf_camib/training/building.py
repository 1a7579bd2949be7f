"""Builds a run's model and processor, from a pretrained backbone or from an earlier checkpoint."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from hf_camib.example import Labels, words_of
from hf_camib.inference.predictor import Predictor
from hf_camib.media import MediaSettings
from hf_camib.model.configuration import CamibConfig
from hf_camib.model.modeling import CamibForSequenceClassification
from hf_camib.processing.processor import CamibProcessor
from hf_camib.runtime.errors import InputError, loading
from hf_camib.runtime.logging import logger
from hf_camib.training.arguments import SHAPE_FLAGS, ModelArguments
from hf_camib.training.rows import Rows
from hf_camib.training.small_backbone import save_small_backbone


def build(
    arguments: ModelArguments,
    rows: Rows,
    labels: Labels,
    task: str | None,
    media: MediaSettings | None,
    earlier: Predictor | None,
) -> tuple[CamibForSequenceClassification, CamibProcessor]:
    settings = {name: value for name, value in vars(arguments).items() if name in CamibConfig.__annotations__}
    settings = {name: value for name, value in settings.items() if value is not None}
    weights = _balancing_weights(rows, labels) if arguments.balance_classes else None
    settings |= CamibConfig.label_settings(labels) | {"task": task, "class_weights": weights}
    if earlier is None:
        model, processor = _from_backbone(settings, rows, media)
    else:
        model, processor = _from_checkpoint(earlier.model, settings, labels), earlier.processor
        processor.reads_context = any("context" in example for example in rows.splits["train"])
    longest = min(processor.tokenizer.model_max_length, model.longest_input or processor.max_length)
    if arguments.max_length is not None and not processor.shortest_length <= arguments.max_length <= longest:
        raise InputError(f"--max_length must be from {processor.shortest_length} to the backbone's {longest} tokens.")
    processor.max_length = arguments.max_length or longest
    processor.bundled = processor.bundled or arguments.bundle_extractors
    if processor.bundled and not processor.media:
        raise InputError("--bundle_extractors does nothing here, since the run reads no media files. Leave it out.")
    return model, processor


def _from_backbone(
    settings: dict[str, Any], rows: Rows, media: MediaSettings | None
) -> tuple[CamibForSequenceClassification, CamibProcessor]:
    with TemporaryDirectory() as scratch:
        backbone = settings.pop("text_backbone", None)
        if backbone is None:
            backbone = Path(scratch, "small-untrained-deberta")
            save_small_backbone(backbone, (word for example in rows.splits["train"] for word in words_of(example)))
        with loading("text backbone", str(backbone)):
            tokenizer = AutoTokenizer.from_pretrained(backbone, trust_remote_code=False)
            processor = CamibProcessor.fit(tokenizer, rows.splits["train"], rows.streams, media=media)
            streams = processor.stream_shapes
            return CamibForSequenceClassification.from_backbone(backbone, streams=streams, **settings), processor


def _from_checkpoint(
    earlier: CamibForSequenceClassification, settings: dict[str, Any], labels: Labels
) -> CamibForSequenceClassification:
    for name in SHAPE_FLAGS:
        if settings.get(name, getattr(earlier.config, name)) != getattr(earlier.config, name):
            raise InputError(f"The checkpoint's {name} is {getattr(earlier.config, name)}. Leave out --{name}.")
    kept = {name: getattr(earlier.config, name) for name in CamibConfig.__annotations__}
    kept |= {"text_config": earlier.config.text_config.to_dict(), "tfcd": None, "record": None}
    if labels == earlier.config.labels:
        settings = settings | {"task": settings["task"] or earlier.config.task}
    model = CamibForSequenceClassification(CamibConfig(**kept | settings))
    weights = earlier.state_dict()
    if labels != earlier.config.labels:
        logger.info(f"The checkpoint predicts {earlier.config.labels}, so it gets a new head for {labels}.")
        weights |= {name: weight for name, weight in model.state_dict().items() if "head" in name.split(".")[:3]}
    model.load_state_dict(weights)
    return model


def _balancing_weights(rows: Rows, labels: Labels) -> list[float]:
    """Each class gets the same total weight, and the mean over the training rows stays 1."""
    if labels.is_regression:
        raise InputError("--balance_classes is for classes, but these labels are scores.")
    counts = np.bincount([example["label"] for example in rows.splits["train"]], minlength=len(labels.names))
    return (counts.sum() / (np.count_nonzero(counts) * counts.clip(min=1))).tolist()
