"""Parses each command's flags and calls the code that does the work, importing it only then."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import HfArgumentParser
from transformers.utils import logging as transformers_logging

from hf_camib.example import SPLITS, TASKS
from hf_camib.flags import pick, split_off
from hf_camib.messages import InputError, NonFiniteLossError, is_main_process, logger
from hf_camib.model.modeling import PRECISIONS


def run(command: str, argv: Sequence[str], summary: str) -> None:
    transformers_logging.disable_progress_bar()  # Its bars for reading and writing weights flash by at each epoch.
    try:
        _COMMANDS[command](FlagParser(command, argv, summary))
    except BrokenPipeError:
        sys.exit(1)
    except (InputError, NonFiniteLossError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


class FlagParser:
    """Gives back only the flags that were typed, so that a recipe can supply the rest."""

    def __init__(self, command: str, argv: Sequence[str], summary: str) -> None:
        self._argv, self._command, self._summary = argv, command, summary
        self._own: list[tuple[str, dict[str, Any]]] = []

    def add(self, name: str, description: str, **options: Any) -> None:
        self._own.append((name, {"help": description, **options}))

    def parse(self, *groups: Any) -> dict[str, Any]:
        positional = [name for name, _ in self._own if not name.startswith("-")]
        parser = HfArgumentParser(
            groups,
            prog=f"hf-camib {self._command}",
            usage=" ".join(["%(prog)s", *positional, "[flags]"]),
            description=self._summary,
            allow_abbrev=False,
        )
        for action in parser._actions:
            action.default = argparse.SUPPRESS
            if action.dest == "hub_private_repo":  # The stock flag insists on a value.
                action.nargs, action.const = "?", True
            if action.dest in positional:
                action.help = argparse.SUPPRESS
        for name, options in self._own:
            parser.add_argument(name, **options)
        return vars(parser.parse_args(self._argv))


def _train(parser: FlagParser) -> None:
    from hf_camib.training.arguments import FLAG_GROUPS
    from hf_camib.training.run import train

    train(parser.parse(*FLAG_GROUPS))


def _parse_model_and_rows(parser: FlagParser, split: str | None, *groups: Any) -> tuple[dict[str, Any], Any, Any]:
    from hf_camib.data.arguments import DataArguments
    from hf_camib.serving import open_checkpoint

    parser.add("model", "A checkpoint's folder or Hub id.")
    parser.add("dataset", "A table, a folder of tables by split, a Hub id or a benchmark's name.")
    parser.add("--split", "Which split to read, if the data has splits.", choices=SPLITS, default=split)
    parser.add("--revision", "The checkpoint's branch, tag or commit on the Hub.")
    flags = parser.parse(DataArguments, *groups)
    return flags, open_checkpoint(flags["model"], flags["revision"]), pick(DataArguments, flags)


def _add_prediction_flags(parser: FlagParser) -> None:
    parser.add("--no_debias", "Leave TFCD out.", dest="debias", action="store_const", const=False)
    parser.add("--batch_size", "The most rows in a batch.", type=int)
    parser.add("--precision", "int8 is faster on a CPU, and less exact.", choices=PRECISIONS, default="float32")


def _prediction_settings(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name in ("debias", "batch_size", "precision")}


def _predict(parser: FlagParser) -> None:
    from hf_camib.serving import predict_file

    parser.add("--output", "A CSV, TSV, JSON, JSON Lines or Parquet file. By default, CSV on stdout.", type=Path)
    _add_prediction_flags(parser)
    flags, predictor, data = _parse_model_and_rows(parser, None)
    predict_file(predictor, data, flags["split"], flags["output"], **_prediction_settings(flags))


def _evaluate(parser: FlagParser) -> None:
    from hf_camib.serving import evaluate_file

    _add_prediction_flags(parser)
    flags, predictor, data = _parse_model_and_rows(parser, "test")
    scores = evaluate_file(predictor, data, flags["split"], **_prediction_settings(flags))
    if is_main_process():
        print(json.dumps(scores, indent=2))


def _calibrate(parser: FlagParser) -> None:
    from hf_camib.serving import calibrate_checkpoint
    from hf_camib.tfcd.arguments import TFCDArguments

    parser.add("--output_dir", "Save a calibrated copy here. By default, the checkpoint itself is updated.", type=Path)
    flags, predictor, data = _parse_model_and_rows(parser, "validation", TFCDArguments)
    config = pick(TFCDArguments, flags).config()
    report = calibrate_checkpoint(flags["model"], predictor, data, flags["split"], config, flags["output_dir"])
    if is_main_process():
        print(report)


def _push(parser: FlagParser) -> None:
    from hf_camib.serving import push_checkpoint

    parser.add("source", "The checkpoint's folder.")
    parser.add("repo_id", "Where to publish it, such as org/camib.")
    parser.add("--private", "Create the repository private.", action="store_const", const=True)
    parser.add("--revision", "The branch to commit to. It is created if need be.")
    parser.add("--token", "A write token. By default, the one that `hf auth login` saved, or HF_TOKEN.")
    logger.info(f"Published {push_checkpoint(**parser.parse())}")


def _split(parser: FlagParser) -> None:
    from hf_camib.data.arguments import DataArguments
    from hf_camib.data.loading import write_shifted_split

    parser.add("dataset", "A table, a folder of tables by split, a Hub id or a benchmark's name.")
    parser.add("--output_dir", "Where to write the split, as Parquet that --dataset reads.", type=Path, required=True)
    parser.add("--seed", "Seeds the annealing.", type=int, default=0)
    parser.add("--task", "What the labels mean, as for training.", choices=TASKS)
    parser.add("--ignore_groups", "Let a group's rows part, as when there are few groups.", action="store_true")
    flags = parser.parse(DataArguments)
    options = {"seed": flags["seed"], "task": flags["task"], "keep_groups": not flags["ignore_groups"]}
    print(write_shifted_split(pick(DataArguments, flags), flags["output_dir"], **options))


def _study(parser: FlagParser) -> None:
    from hf_camib.studies.plan import StudyArguments
    from hf_camib.studies.study import run_study
    from hf_camib.training.arguments import FLAG_GROUPS

    run_study(*split_off(StudyArguments, parser.parse(StudyArguments, *FLAG_GROUPS)))


def _search(parser: FlagParser) -> None:
    from hf_camib.studies.search import SearchArguments, search
    from hf_camib.training.arguments import FLAG_GROUPS

    search(*split_off(SearchArguments, parser.parse(SearchArguments, *FLAG_GROUPS)))


_COMMANDS = {
    "train": _train,
    "predict": _predict,
    "evaluate": _evaluate,
    "calibrate": _calibrate,
    "push": _push,
    "split": _split,
    "study": _study,
    "search": _search,
}
