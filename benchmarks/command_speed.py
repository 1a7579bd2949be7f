"""Wall time and peak memory of whole commands, each in a fresh process, with an untrained MiniLM-sized model."""

import csv
import subprocess
import sys
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoModelForSequenceClassification
from workload import backbone_config, build, parser_for, print_table, real_rows

from hf_camib.hub.saving import save_checkpoint

_STOCK_PREDICT = """
import csv, sys
from transformers import pipeline
texts = (row["text"] for row in csv.DictReader(open(sys.argv[2])))
for answer in pipeline("text-classification", model=sys.argv[1])(texts, batch_size=32):
    print(answer["label"], answer["score"])
"""
# A child's peak memory starts from its parent's, so a small process stands between.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(f"{time.perf_counter() - start:.2f}", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


def measure(title: str, *arguments: object) -> list[str]:
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise SystemExit(finished.stderr)
    return [title, *finished.stdout.split()]


def write_inputs(data: Path, folder: Path, sizes: list[int]) -> None:
    rows = real_rows(data, "mmsd2", "train")
    model, processor = build("minilm", rows[:1], 512)
    save_checkpoint(model, processor, folder / "ours")
    AutoModelForSequenceClassification.from_config(backbone_config("minilm")).save_pretrained(folder / "stock")
    processor.tokenizer.save_pretrained(folder / "stock")
    for size in sizes:
        with (folder / f"{size}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(
                [("text", "label"), *((row["text"], row["label"]) for row in islice(cycle(rows), size))]
            )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="the size of the long file")
    arguments = parser.parse_args()
    command = ("-c", "from hf_camib_command import main; main()")
    with TemporaryDirectory() as name:
        folder, sizes = Path(name), [100, 2000, arguments.rows]
        write_inputs(arguments.data, folder, sizes)
        table = [
            measure("`hf-camib --help`", *command, "--help"),
            measure("`import hf_camib`", "-c", "import hf_camib"),
            measure("`from transformers import pipeline`", "-c", "from transformers import pipeline"),
            *(
                measure(f"`hf-camib predict`, {n:,} rows", *command, "predict", folder / "ours", folder / f"{n}.csv")
                for n in sizes
            ),
            *(
                measure(f"Stock script, {n:,} rows", "-c", _STOCK_PREDICT, folder / "stock", folder / f"{n}.csv")
                for n in sizes[:2]
            ),
            measure("`hf-camib calibrate`, 2,000 rows", *command, "calibrate", folder / "ours", folder / "2000.csv"),
        ]
    print_table(["Command", "Seconds", "Peak memory, MiB"], table)


if __name__ == "__main__":
    main()
