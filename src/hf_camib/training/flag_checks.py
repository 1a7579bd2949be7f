"""Refuses, before any work, the flags that would fail later or give a useless run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hf_camib.example import Labels
from hf_camib.metrics import score
from hf_camib.runtime.errors import InputError

_POSITIVE = (
    *("num_train_epochs", "fusion_size", "gradient_accumulation_steps"),
    *("per_device_train_batch_size", "per_device_eval_batch_size"),
)
_NOT_NEGATIVE = ("learning_rate", "head_learning_rate", "weight_decay", "patience", "lambda1", "lambda2", "beta")
_WHOLE = ("seed", "batch_size", "fusion_size", "num_interventions", "max_length")
_RATES = ("dropout", "modality_dropout")
_WITHOUT_METRICS = ("prediction_loss_only", "batch_eval_metrics")


def check_flags(flags: Mapping[str, Any]) -> None:
    for name, value in flags.items():
        is_number = isinstance(value, int | float)
        if name in _POSITIVE and not (is_number and value > 0):
            raise InputError(f"--{name} must be a number above 0, but is {value!r}.")
        if name in _NOT_NEGATIVE and not (is_number and value >= 0):
            raise InputError(f"--{name} must be a number from 0 up, but is {value!r}.")
        if name in _WHOLE and not (isinstance(value, int) and value >= 0):
            raise InputError(f"--{name} must be a whole number from 0 up, but is {value!r}.")
        if name in _RATES and not (is_number and 0 <= value < 1):
            raise InputError(f"--{name} must be at least 0 and below 1, but is {value!r}.")
        if name in _WITHOUT_METRICS and value:
            raise InputError(f"A run needs its validation metrics, so leave out --{name}.")
    if "lora_rank" in flags and not flags.get("use_lora"):
        raise InputError("--lora_rank does nothing without --use_lora.")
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


def check_metric(name: str | None, labels: Labels) -> None:
    targets = np.linspace(*labels.range, 4) if labels.range else np.arange(len(labels.names))
    known = score(targets[:, None] if labels.range else np.eye(len(targets)), targets, labels)
    metric = str(name).removeprefix("eval_")
    if name is not None and metric not in known and not metric.startswith("loss"):
        raise InputError(f"Unknown --metric_for_best_model {name}. Choose from: loss, {', '.join(known)}.")
