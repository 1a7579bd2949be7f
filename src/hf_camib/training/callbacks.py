"""Early stopping that survives a resume, a log for each epoch, and a progress bar with short log lines."""

import sys
from typing import Any

from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments


def evaluations_since_best(args: TrainingArguments, state: TrainerState) -> int:
    """A small validation set often ties on the metric. The lower task loss then wins, and else the earlier."""
    key = f"eval_{str(args.metric_for_best_model).removeprefix('eval_')}"
    sign = -1 if args.greater_is_better else 1
    ranks = [(sign * entry[key], entry.get("eval_loss_causal", 0)) for entry in state.log_history if key in entry]
    return len(ranks) - 1 - ranks.index(min(ranks)) if ranks else 0


class EarlyStopping(TrainerCallback):
    """Stops after `patience` evaluations with no new best. It reads the log, so a resume needs no state of its own."""

    def __init__(self, patience: int) -> None:
        self.patience = patience

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if evaluations_since_best(args, state) >= self.patience:
            control.should_training_stop = True
            control.should_save = False  # A resume from this point would train on past the stop.


class LogEachEpoch(TrainerCallback):
    """A small data set may finish training before its first log by steps."""

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        control.should_log = args.logging_strategy != "no"


class Progress(ProgressCallback):
    def on_log(self, args: Any, state: TrainerState, control: Any, logs: Any = None, **kwargs: Any) -> None:
        timings = ("_runtime", "_per_second", "_time", "_flos")
        shown = {name: value for name, value in logs.items() if not name.endswith(timings)}
        if state.is_world_process_zero and self.training_bar is not None:
            line = "  ".join(f"{name} {value:.4g}" for name, value in ({"epoch": state.epoch} | shown).items())
            self.training_bar.write(line, file=sys.stderr)
