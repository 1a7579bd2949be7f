"""Tries changes that might lift camib over plain. Takes train.py's flags, and scores the last epoch on validation.

python benchmarks/remedies.py --dataset mosi --data_dir DIR --text_backbone ...
"""

import sys
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback
from workload import print_table

from hf_camib.cli.parser import FlagParser
from hf_camib.metrics import score
from hf_camib.training.arguments import FLAG_GROUPS, Settings
from hf_camib.training.run import fit, prepare

SEEDS = (0, 1, 2)
QUIET = {"eval_strategy": "no", "save_strategy": "no", "patience": 0, "disable_tqdm": True}


class WarmUpLossWeights(TrainerCallback):
    """Raises lambda1 and lambda2 from zero over the first half of training."""

    def on_train_begin(self, *args: Any, model: Any, **kwargs: Any) -> None:
        self.full = model.config.lambda1, model.config.lambda2

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        share = min(2 * state.global_step / state.max_steps, 1)
        model.config.lambda1, model.config.lambda2 = (share * weight for weight in self.full)


class AverageWeights(TrainerCallback):
    """Ends with the mean of the weights over the second half of training."""

    def on_train_begin(self, *args: Any, model: Any, **kwargs: Any) -> None:
        self.means, self.count = [torch.zeros_like(weight) for weight in model.parameters()], 0

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if 2 * state.global_step > state.max_steps:
            self.count += 1
            for mean, weight in zip(self.means, model.parameters(), strict=True):
                mean.lerp_(weight, 1 / self.count)
                if state.global_step == state.max_steps:
                    weight.copy_(mean)


def remedies_for(settings: Settings) -> dict[str, tuple[dict[str, Any], list[TrainerCallback]]]:
    values = settings.values
    head_rate = values.get("head_learning_rate") or values["learning_rate"]
    remedies: dict[str, Any] = {
        "`plain`": ({"variant": "plain"}, []),
        "`camib`": ({}, []),
        "Both lambdas at 0.05": ({"lambda1": 0.05, "lambda2": 0.05}, []),
        "Both lambdas at 1": ({"lambda1": 1.0, "lambda2": 1.0}, []),
        "Lambdas warmed up": ({}, [WarmUpLossWeights()]),
        "The head's rate tripled": ({"head_learning_rate": 3 * head_rate}, []),
        "Weights averaged": ({}, [AverageWeights()]),
    }
    if values.get("modality_dropout"):
        remedies |= {f"Modality dropout {rate:g}": ({"modality_dropout": rate}, []) for rate in (0.0, 0.4)}
    return remedies


def validate(flags: dict[str, Any], callbacks: list[TrainerCallback]) -> float:
    with TemporaryDirectory() as folder:
        run = prepare(Settings(flags | QUIET | {"output_dir": folder}))
        fit(run, *callbacks)
    rows, labels = run.plan.splits["validation"], run.corpus.labels
    scores = score(run.predictor.outputs(rows), [row["label"] for row in rows], labels)
    return scores["mae" if labels.is_regression else "accuracy"]


def main() -> None:
    flags = FlagParser("remedies", sys.argv[1:], __doc__).parse(*FLAG_GROUPS)
    folds = [{"fold": fold} for fold in range(5)] if flags.get("dataset") == "mustard" else [{}]
    table = []
    for name, (changed, callbacks) in remedies_for(Settings(flags)).items():
        scores = [validate(flags | changed | fold | {"seed": seed}, callbacks) for seed, fold in product(SEEDS, folds)]
        by_seed = np.reshape(scores, (len(SEEDS), -1)).mean(1)
        table.append([name, f"{by_seed.mean():.3f} ± {by_seed.std(ddof=1):.3f}", str(by_seed.round(3))])
    print_table(["Remedy", "Validation MAE or accuracy", "By seed"], table)


if __name__ == "__main__":
    main()
