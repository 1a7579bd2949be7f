"""A model card, from a template and the records that the checkpoint itself holds."""

import json
import re
from importlib.resources import files
from typing import Any

from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, StrictUndefined

from hf_camib.model.configuration import CamibConfig
from hf_camib.processing.processor import CamibProcessor
from hf_camib.remote_code import INSTALL_COMMAND

SCORE_TITLES = {
    "validation": "Validation",
    "test": "Test",
    "test_debiased": "Test, with TFCD",
    "test_text_only": "Test, text alone",
    "baseline": "Test, baseline",
}
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")


def model_card(config: CamibConfig, processor: CamibProcessor, name: str) -> str:
    """`name` is what users pass to `pipeline`: the Hub id, or the folder's own name."""
    record = config.record or {}
    scores = {part: record["scores"][part] for part in SCORE_TITLES if part in record.get("scores", {})}
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"text": as_markdown_text, "literal": json.dumps}
    template = environment.from_string((files("hf_camib") / "model_cards" / "model_card.md").read_text("utf-8"))
    return template.render(
        metadata=_metadata(config, name, scores).to_yaml(),
        name=name,
        config=config,
        processor=processor,
        record=record,
        scores={SCORE_TITLES[part]: values for part, values in scores.items()},
        metrics=sorted({metric for values in scores.values() for metric in values}),
        install_command=INSTALL_COMMAND,
    )


def as_markdown_text(value: Any) -> str:
    """Users' names and labels stay text: no markup, link or table cell can start inside them."""
    return re.sub(r"[\\`*\[\]<>|&#~!]|(?<!\w)_|_(?!\w)", lambda found: f"\\{found[0]}", " ".join(str(value).split()))


def _metadata(config: CamibConfig, name: str, scores: dict[str, dict[str, float]]) -> ModelCardData:
    data = (config.record or {}).get("data", {}).get("name")
    results = [
        EvalResult(
            task_type="text-classification",
            dataset_type=data,
            dataset_name=data,
            dataset_split="test",
            metric_type=metric,
            metric_name=f"{metric}{suffix}",
            metric_value=value,
        )
        for part, suffix in (("test_debiased", " with TFCD"), ("test", ""))
        for metric, value in sorted(scores.get(part, {}).items())
    ]
    return ModelCardData(
        library_name="transformers",
        pipeline_tag="text-classification",
        tags=["hf-camib", *([f"multimodal-{config.task}"] if config.task else [])],
        base_model=config.text_backbone if _HUB_ID.fullmatch(config.text_backbone or "") else None,
        model_name=name.rpartition("/")[2] if results else None,
        eval_results=results or None,
    )
