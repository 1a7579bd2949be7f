"""How each way of choosing TFCD's weights changes a checkpoint's score, over draws of the calibration rows.

Its own data, calibrated on all or a few of the validation rows and scored on test:
    python benchmarks/tfcd_draws.py CHECKPOINT --dataset mmsd2 --data_dir DIR
A new domain, calibrated on some of its rows and scored on the rest, from the text alone:
    python benchmarks/tfcd_draws.py CHECKPOINT --dataset mustard --data_dir DIR --new_domain 200
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from transformers import HfArgumentParser

from hf_camib.data.arguments import DataArguments
from hf_camib.data.loading import load_corpus
from hf_camib.inference.predictor import Predictor
from hf_camib.metrics import score
from hf_camib.runtime.flags import flag
from hf_camib.tfcd import StoredOutputs, TFCDConfig
from hf_camib.tfcd.calibration import TITLES, Correction
from hf_camib.tfcd.fitting import fit_corrections

SIZES = (229, 69)  # The validation rows of MOSI and of a MUStARD fold.
PAPER = TFCDConfig(method="fixed", alpha=0.6, beta=0.4)
ROWS = {name: TITLES[name] for name in ("fixed", "grid", "threshold")} | {
    "no_offsets": "Shrunk fit, no offsets",
    "no_words": "Shrunk fit, no word offsets",
    "shrunk": TITLES["shrunk"],
}

Draws = list[tuple[StoredOutputs, StoredOutputs]]  # The rows to calibrate on, and those to score.


@dataclass
class DrawArguments:
    new_domain: int | None = flag("Calibrate on this many of the data set's rows, and score the rest.")
    metric: str | None = flag("By default mae for scores, f1_macro on a new domain, and else accuracy.")
    draws: int = flag("How many times the calibration rows are drawn.", 300)
    seed: int = flag("Seeds the draws.", 0)


def texts_of(splits: Iterable[Any]) -> list[dict[str, Any]]:
    return [{"text": row["text"], "label": row["label"]} for split in splits for row in split]


def corrections_for(fitted: StoredOutputs) -> dict[str, Correction]:
    no_offsets = fit_corrections(fitted, replace(PAPER, offsets=False))["shrunk"]
    corrections = fit_corrections(fitted, PAPER)
    return corrections | {"no_offsets": no_offsets, "no_words": replace(corrections["shrunk"], word_offsets=None)}


def scores(fitted: StoredOutputs, scored: StoredOutputs, metric: str) -> list[float]:
    """100 times the metric with no debiasing, and then with each of `ROWS`."""
    corrections = corrections_for(fitted)
    outputs = (scored.debiased(corrections[name]) for name in ("none", *ROWS))
    return [100 * score(one, scored.targets, scored.labels)[metric] for one in outputs]


def own_data(validation: StoredOutputs, test: StoredOutputs, draws: int, seed: int) -> dict[str, Draws]:
    random, rows = np.random.default_rng(seed), len(validation.targets)
    return {f"All {rows:,} validation rows": [(validation, test)]} | {
        f"{size} rows": [(validation.take(random.choice(rows, size, replace=False)), test) for _ in range(draws)]
        for size in SIZES
        if size < rows
    }


def new_domain(stored: StoredOutputs, size: int, draws: int, seed: int) -> dict[str, Draws]:
    random = np.random.default_rng(seed)
    orders = (random.permutation(len(stored.targets)) for _ in range(draws))
    return {f"{size} rows": [(stored.take(order[:size]), stored.take(order[size:])) for order in orders]}


def print_changes(settings: dict[str, Draws], metric: str) -> None:
    worst = np.max if metric.startswith(("mae", "ece")) else np.min
    columns = {"Weights": list(ROWS.values())}
    for name, draws in settings.items():
        found = np.array([scores(*draw, metric) for draw in draws])
        changes = (found[:, 1:] - found[:, :1]).T
        if len(draws) == 1:
            columns[name] = [f"{change.item():+.2f}" for change in changes]
        else:
            columns[f"{name}: mean, worst"] = [f"{change.mean():+.2f}, {worst(change):+.2f}" for change in changes]
    print(f"Change in 100 x {metric} from {found[:, 0].mean():.2f}, over {len(draws)} draws:\n")
    for cells in (columns, ["---"] * len(columns), *zip(*columns.values(), strict=True)):
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = HfArgumentParser((DataArguments, DrawArguments), description=__doc__)
    parser.add_argument("checkpoint")
    data, flags, rest = parser.parse_args_into_dataclasses()
    predictor = Predictor.from_pretrained(rest.checkpoint)
    splits, tfcd = load_corpus(data).splits, predictor.tfcd(TFCDConfig())
    if flags.new_domain:
        settings = new_domain(tfcd.collect(texts_of(splits.values())), flags.new_domain, flags.draws, flags.seed)
    else:
        settings = own_data(tfcd.collect(splits["validation"]), tfcd.collect(splits["test"]), flags.draws, flags.seed)
    default = "mae" if predictor.labels.is_regression else "f1_macro" if flags.new_domain else "accuracy"
    print_changes(settings, flags.metric or default)


if __name__ == "__main__":
    main()
