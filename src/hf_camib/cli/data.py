"""The commands that need data and no model."""

from pathlib import Path

from hf_camib.cli.parser import FlagParser
from hf_camib.data.arguments import DataArguments
from hf_camib.data.loading import load_corpus, write_shifted_split
from hf_camib.example import TASKS
from hf_camib.runtime.flags import pick
from hf_camib.studies.audit import audit_corpus


def audit(parser: FlagParser) -> None:
    parser.add("--task", "What the labels mean, as for training.", choices=TASKS)
    parser.add("--max_words", "The most words to list.", type=int, default=10)
    flags = parser.parse(DataArguments)
    print(audit_corpus(load_corpus(pick(DataArguments, flags), flags["task"]), flags["max_words"]))


def split(parser: FlagParser) -> None:
    parser.add("dataset", "A table, a folder of tables by split, a Hub id or a benchmark's name.")
    parser.add("--output_dir", "Where to write the split, as Parquet that --dataset reads.", type=Path, required=True)
    parser.add("--seed", "Seeds the annealing.", type=int, default=0)
    parser.add("--task", "What the labels mean, as for training.", choices=TASKS)
    parser.add("--ignore_groups", "Let a group's rows part, as when there are few groups.", action="store_true")
    flags = parser.parse(DataArguments)
    options = {"seed": flags["seed"], "task": flags["task"], "keep_groups": not flags["ignore_groups"]}
    print(write_shifted_split(pick(DataArguments, flags), flags["output_dir"], **options))
