"""Convert a benchmark to Parquet files with a dataset card, for `datasets.load_dataset` and `train.py`."""

import argparse
import sys

from hf_camib.data.benchmarks import BENCHMARKS, load_benchmark_corpus
from hf_camib.data.parquet import write_corpus
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import logger


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=BENCHMARKS)
    parser.add_argument("output_dir", help="a new or empty folder")
    parser.add_argument("--data_dir", help="the benchmark's folder, or one of its files (default: download it)")
    parser.add_argument("--fold", type=int, help="mustard: 0 to 4")
    parser.add_argument("--subset", help="mosi_ood: 2class or 7class; mustard: speaker_independent")
    args = parser.parse_args()
    choices = {"fold": args.fold, "subset": args.subset}
    description = " ".join(f"This is {key} {value}." for key, value in choices.items() if value is not None)
    try:
        corpus = load_benchmark_corpus(args.dataset, args.data_dir, **choices)
        write_corpus(corpus, args.output_dir, description=description)
    except InputError as error:
        sys.exit(f"Error: {error}")
    logger.info(f"Wrote {args.output_dir}. Train on it with: train.py --dataset {args.output_dir}")


if __name__ == "__main__":
    main()
