"""The flags of a training run, and how they combine with a data set's recipe."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from transformers import TrainingArguments

from hf_camib.data.arguments import DataArguments
from hf_camib.data.corpus import Corpus
from hf_camib.data.parquet import converted_name
from hf_camib.example import MODALITIES, STREAMS, TASKS
from hf_camib.metrics import score, selection_metric
from hf_camib.model.configuration import SETTING_RANGES, VARIANTS
from hf_camib.model.fusion import FUSIONS
from hf_camib.runtime import ranges
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.flags import flag, pick
from hf_camib.runtime.hardware import has_native_bf16
from hf_camib.tfcd.arguments import TFCDArguments
from hf_camib.training.domains import group_metrics
from hf_camib.training.recipes import DEFAULT_RECIPE, LORA_LEARNING_RATE, recipe_for


@dataclass
class InputArguments:
    task: str | None = flag("What the labels mean; it names the pipeline that serves the model.", choices=TASKS)
    modalities: list[str] | None = flag("What the model reads. By default, what every row has.", choices=MODALITIES)
    on_missing: Literal["error", "skip", "blank"] = flag("What to do with a row that lacks a named modality.", "error")
    rows_with: list[str] | None = flag("Keep only rows with these, read or not, to compare fairly.", choices=STREAMS)
    use_context: bool = flag("Read each row's context with its text.", True)
    train_fraction: float = flag("Train on this share of the training rows, drawn with --seed.", 1.0)
    vision_backbone: str | None = flag("The frozen encoder of pictures and video frames.")
    speech_backbone: str | None = flag("The frozen encoder of sound.")
    transcriber: str | None = flag("The Whisper model that supplies missing transcripts.")


@dataclass
class ModelArguments:
    text_backbone: str | None = flag("The pretrained text encoder: a Hub id or a folder.")
    model_name_or_path: str | None = flag("A saved model to fine-tune. If your labels differ, it gets a new head.")
    variant: str | None = flag("CaMIB, one of its ablations, or plain fusion.", choices=tuple(VARIANTS))
    fusion: str | None = flag("How the modalities are joined. By default, concat.", choices=FUSIONS)
    freeze_backbone: bool = flag("Keep the text backbone's weights as they are, and train only the rest.", False)
    fusion_size: int | None = flag("The size of the fused representation.")
    dropout: float | None = flag("Dropout outside the backbone.")
    modality_dropout: float | None = flag("The probability that training blanks one of an example's streams.")
    lambda1: float | None = flag("The weight of the alignment and uniform losses.")
    lambda2: float | None = flag("The weight of the intervention loss.")
    beta: float | None = flag("The weight of each bottleneck's KL term. TFCD's beta is --tfcd_beta.")
    num_interventions: int | None = flag("How many other examples' shortcuts each example is shown with.")
    late_fusion: bool = flag("Answer an input that has only one modality with that modality's own head.", True)
    linear_path: bool | None = flag("Average the answer with a linear classifier's. By default, for raw media.")
    balance_classes: bool = flag("Weight each class by the inverse of its share of the training rows.", False)
    max_length: int | None = flag("The most tokens of a row.")
    bundle_extractors: bool = flag("Save the media extractors in the checkpoint, for use offline.", False)


@dataclass
class RunArguments:
    batch_size: int | None = flag("Rows in an optimiser step, over all processes and accumulated batches.")
    head_learning_rate: float | None = flag("The learning rate outside the backbone.")
    patience: int | None = flag("Stop after this many evaluations with no new best. 0 never stops.")
    use_lora: bool = flag("Train LoRA adapters in place of the backbone, and save them merged.", False)
    lora_rank: int = flag("The adapters' rank.", 8)
    mute_streams: bool | None = flag("After training, ignore a stream that tells nothing of the label.")
    debias: bool = flag("Calibrate TFCD on the validation rows.", True)
    settings: str | None = flag("A JSON file of flags, as `hf-camib search` writes. Other flags override it.")
    overwrite: bool = flag("Replace a finished run, or an unfinished one with other settings.", False)
    dry_run: bool = flag("Show how the data is understood, and train nothing.", False)


FLAG_GROUPS = (DataArguments, InputArguments, ModelArguments, TFCDArguments, RunArguments, TrainingArguments)
SHAPE_FLAGS = ("text_backbone", "variant", "fusion", "fusion_size")  # A checkpoint fixes these.
TEXT_FLAGS = (
    *("text_backbone", "freeze_backbone", "use_lora", "lora_rank"),
    *("max_length", "shortcut_words", "transcriber"),
)
# These say where a run's files lie and how it is shown, saved and published. They do not change what it learns.
_NOT_THE_EXPERIMENT = re.compile(
    r"output_dir|data_dir|settings|overwrite|dry_run|push_to_hub|hub_.*|report_to|run_name|disable_tqdm|log_.*"
    r"|logging_.*|save_.*|resume_from_checkpoint|dataloader_num_workers|bundle_extractors"
)
_MIN_WEIGHTS_FOR_BF16 = 2_000_000  # On a CPU, a smaller backbone gains less than the casts cost.
_BATCH_FLAGS = ("batch_size", "per_device_train_batch_size", "per_device_eval_batch_size")
_RANGES = SETTING_RANGES | {
    "num_train_epochs": ranges.POSITIVE,
    "train_fraction": ranges.FRACTION,
    **dict.fromkeys(("learning_rate", "head_learning_rate", "weight_decay"), ranges.NON_NEGATIVE),
    **dict.fromkeys(("seed", "patience", "max_length"), ranges.COUNT),
    **dict.fromkeys((*_BATCH_FLAGS, "gradient_accumulation_steps", "lora_rank"), ranges.POSITIVE_COUNT),
}


class Settings:
    """A run's flags, laid over the settings file, laid over the data set's recipe."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self.given = _read_settings_file(flags.get("settings")) | dict(flags)
        if unknown := set(self.given) - {field.name for group in FLAG_GROUPS for field in fields(group)}:
            raise InputError(f"Unknown setting {min(unknown)!r}. `hf-camib train --help` lists the names.")
        self.data = pick(DataArguments, self.given)
        recipe = recipe_for(converted_name(self.data.dataset) or self.data.dataset, self.data.subset)
        if self.given.get("use_lora"):
            # Adapters start at zero and barely move at a full fine-tune's rate.
            recipe["learning_rate"] = max(recipe["learning_rate"], LORA_LEARNING_RATE)
        has_no_text = "text" not in (self.given.get("modalities") or MODALITIES)
        if self.given.get("freeze_backbone") or (has_no_text and "learning_rate" not in self.given):
            # The papers' one rate is made for a backbone, and is too low for new layers alone.
            recipe.setdefault("head_learning_rate", DEFAULT_RECIPE["head_learning_rate"])
        if self.given.get("model_name_or_path"):
            recipe = {name: value for name, value in recipe.items() if name not in SHAPE_FLAGS}
        if "per_device_train_batch_size" in self.given:
            if "batch_size" in self.given:
                raise InputError("Give --batch_size or --per_device_train_batch_size, not both.")
            del recipe["batch_size"]
        self.values = recipe | self.given
        self.inputs, self.model = pick(InputArguments, self.values), pick(ModelArguments, self.values)
        self.run, self.tfcd = pick(RunArguments, self.values), pick(TFCDArguments, self.values).config(in_domain=True)
        _check_flags(self.given)

    @property
    def experiment(self) -> dict[str, Any]:
        """The settings that decide the result."""
        kept = {name: value for name, value in self.values.items() if not _NOT_THE_EXPERIMENT.fullmatch(name)}
        if self.tfcd.shortcut_words:  # The flag may name a file.
            kept["shortcut_words"] = self.tfcd.shortcut_words
        return json.loads(json.dumps({"seed": TrainingArguments.seed} | kept, sort_keys=True, default=str))

    @property
    def output_dir(self) -> Path:
        digest = hashlib.sha256(json.dumps([self.experiment, self.data.data_dir]).encode()).hexdigest()[:6]
        default = Path("outputs", f"{Path(self.data.dataset).stem}-{self.model.variant or 'camib'}-{digest}")
        return Path(self.values.get("output_dir") or default)

    @property
    def repo_id(self) -> str:
        return self.values.get("hub_model_id") or self.output_dir.resolve().name

    def training_arguments(self, corpus: Corpus, checkpoint_dir: Path) -> TrainingArguments:
        metrics = _validation_metrics(corpus)
        chosen = str(self.values.get("metric_for_best_model") or metrics[0]).removeprefix("eval_")
        if chosen not in metrics and chosen.partition("_")[0] != "loss":  # Only the model knows its loss terms.
            raise InputError(
                f"Unknown --metric_for_best_model {chosen}. Choose from: loss, {', '.join(sorted(metrics))}."
            )
        evaluation = self.values.get("eval_strategy", "epoch")
        logging_steps = self.values.get("logging_steps", 100)
        defaults: dict[str, Any] = {
            "use_cpu": not torch.accelerator.is_available(),  # Without it, CPU processes never join up.
            "eval_strategy": evaluation,
            "save_strategy": "epoch" if evaluation == "no" else evaluation,
            "save_steps": self.values.get("eval_steps", logging_steps),
            "save_total_limit": 1,
            "load_best_model_at_end": "no" not in (evaluation, self.values.get("save_strategy")),
            "metric_for_best_model": None if evaluation == "no" else chosen,
            "per_device_eval_batch_size": 64,
            "logging_steps": logging_steps,
            "ddp_find_unused_parameters": False,
        }
        if self.run.batch_size is not None:
            shares = int(os.environ.get("WORLD_SIZE", "1")) * self.values.get("gradient_accumulation_steps", 1)
            if self.run.batch_size % shares:
                raise InputError(
                    f"--batch_size {self.run.batch_size} must be a multiple of {shares}, the number of "
                    "processes times the accumulation steps."
                )
            defaults["per_device_train_batch_size"] = self.run.batch_size // shares
        # The run publishes once it has scored the model, so the trainer must not do so by itself.
        fixed = {"output_dir": str(checkpoint_dir), "push_to_hub": False, "hub_model_id": self.repo_id}
        try:
            return pick(TrainingArguments, defaults | self.values | fixed)
        except ValueError as error:
            raise InputError(str(error)) from error

    def default_precision(self, device: torch.device, text_model: Any) -> str | None:
        """The mixed precision to train in, if neither a flag nor `accelerate launch` has named one."""
        if self.values.keys() & {"bf16", "fp16"} or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
            return None
        if device.type == "cuda":
            return "bf16" if has_native_bf16(device) else "fp16"
        weights = 0 if text_model is None else text_model.num_parameters(exclude_embeddings=True)
        return "bf16" if weights >= _MIN_WEIGHTS_FOR_BF16 and has_native_bf16(device) else None


def _read_settings_file(path: str | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        return dict(json.loads(Path(path).read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f'{path} must hold one JSON object of flags, such as {{"lambda1": 0.5}}. {error}') from error


def _check_flags(flags: Mapping[str, Any]) -> None:
    """Refuse, before any work, the flags that would fail later or give a useless run."""
    ranges.check_ranges(flags, _RANGES, "--")
    for name in filter(flags.get, ("prediction_loss_only", "batch_eval_metrics")):
        raise InputError(f"A run needs its validation metrics, so leave out --{name}.")
    if "lora_rank" in flags and not flags.get("use_lora"):
        raise InputError("--lora_rank does nothing without --use_lora.")
    for name in filter(flags.get, ("use_lora", "learning_rate")) if flags.get("freeze_backbone") else ():
        raise InputError(
            f"--{name} is for the backbone, which --freeze_backbone leaves as it is. Leave one of them out; "
            "--head_learning_rate sets the rate of the rest."
        )
    checkpoint = flags.get("resume_from_checkpoint")
    if checkpoint and not Path(str(checkpoint), "trainer_state.json").is_file():
        raise InputError(
            f"{checkpoint} is not a training checkpoint. To resume a run, repeat its command with no further flag."
        )
    if wanted := flags.get("report_to"):
        from transformers.integrations import get_available_reporting_integrations

        names = {wanted} if isinstance(wanted, str) else set(wanted)
        if absent := names - {"all", "none", *get_available_reporting_integrations()}:
            raise InputError(f"--report_to {min(absent)} needs that package. Check its name, and install it.")


def _validation_metrics(corpus: Corpus) -> list[str]:
    """The metrics that can pick the epoch, the default first."""
    labels = corpus.labels
    targets = np.linspace(*labels.range, 4) if labels.range else np.arange(len(labels.names))
    outputs = targets[:, None] if labels.range else np.eye(len(targets))
    has_domains = "domain" in corpus.splits["train"].column_names
    by_group = group_metrics(outputs, targets, [""] * len(targets), labels) if has_domains else {}
    brier = [] if labels.is_regression else ["loss_brier"]
    return list(dict.fromkeys([*by_group, selection_metric(labels), *score(outputs, targets, labels), *brier]))
