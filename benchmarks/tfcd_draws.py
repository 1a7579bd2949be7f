"""How each way of choosing TFCD's weights changes a checkpoint's test score, with many or few validation rows.

python benchmarks/tfcd_draws.py CHECKPOINT --dataset mmsd2 --data_dir DIR
"""

import argparse

import numpy as np

from hf_camib.tfcd import TFCD, CalibrationReport, StoredOutputs, TFCDConfig
from hf_camib.tfcd.calibration import TITLES
from hf_camib.tfcd.fitting import fit_corrections

SIZES = (229, 69)  # The validation rows of MOSI and of a MUStARD fold.
PAPER = TFCDConfig(method="fixed", alpha=0.6, beta=0.4)
METHODS = ("fixed", "grid", "threshold", "shrunk")


def tested(validation: StoredOutputs, test: StoredOutputs) -> CalibrationReport:
    return CalibrationReport.measure("shrunk", fit_corrections(validation, PAPER), test)


def changes(report: CalibrationReport, metric: str) -> list[float]:
    return [100 * (report.metrics[method][metric] - report.metrics["none"][metric]) for method in METHODS]


def print_comparison(validation: StoredOutputs, test: StoredOutputs, metric: str, draws: int, seed: int) -> None:
    random, rows = np.random.default_rng(seed), len(validation.targets)
    whole = tested(validation, test)
    columns = {
        "Weights": [TITLES[method] for method in METHODS],
        f"All {rows:,} validation rows": [f"{change:+.2f}" for change in changes(whole, metric)],
    }
    worst = np.max if metric.startswith(("mae", "ece")) else np.min
    for size in (size for size in SIZES if size < rows):
        samples = (validation.take(random.choice(rows, size, replace=False)) for _ in range(draws))
        drawn = np.array([changes(tested(sample, test), metric) for sample in samples])
        columns[f"{size} rows: mean, worst"] = [f"{one.mean():+.2f}, {worst(one):+.2f}" for one in drawn.T]
    print(f"Fitted on validation, scored on test. {whole}\n")
    print(f"Change in 100 x test {metric} from {100 * whole.metrics['none'][metric]:.2f}, over {draws} draws:\n")
    for cells in (columns, ["---"] * len(columns), *zip(*columns.values(), strict=True)):
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--dataset", default="mmsd2")
    parser.add_argument("--data_dir")
    parser.add_argument("--metric", help="default: accuracy, or mae for scores")
    parser.add_argument("--draws", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    from hf_camib.data.benchmarks import load_benchmark_corpus
    from hf_camib.inference.predictor import Predictor

    splits = load_benchmark_corpus(arguments.dataset, arguments.data_dir).splits
    predictor = Predictor.from_pretrained(arguments.checkpoint)
    tfcd = TFCD(predictor.outputs, labels=predictor.labels, mask_token=predictor.mask_token)
    metric = arguments.metric or ("mae" if predictor.labels.is_regression else "accuracy")
    validation, test = tfcd.collect(splits["validation"]), tfcd.collect(splits["test"])
    print_comparison(validation, test, metric, arguments.draws, arguments.seed)


if __name__ == "__main__":
    main()
