"""The commands that use a saved checkpoint."""

import json
from pathlib import Path
from typing import Any

from hf_camib.cli.parser import FlagParser
from hf_camib.example import SPLITS
from hf_camib.runtime.flags import pick
from hf_camib.runtime.logging import is_main_process, logger
from hf_camib.speedups import PRECISIONS


def _parse_model_and_rows(parser: FlagParser, split: str | None, *groups: Any) -> tuple[dict[str, Any], Any, Any]:
    from hf_camib.data.arguments import DataArguments
    from hf_camib.inference.checkpoint_commands import open_checkpoint

    parser.add("model", "The folder or Hub id of a CaMIB checkpoint, or of any sequence classifier.")
    recordings = "" if split else " Or a long recording, or a folder of them."
    parser.add("dataset", f"A table, a folder of tables by split, a Hub id or a benchmark's name.{recordings}")
    parser.add("--split", "Which split to read, if the data has splits.", choices=SPLITS, default=split)
    parser.add("--revision", "The checkpoint's branch, tag or commit on the Hub.")
    flags = parser.parse(DataArguments, *groups)
    data = pick(DataArguments, flags)
    return flags, open_checkpoint(flags["model"], data, flags["revision"], flags.get("precision", "float32")), data


def _add_prediction_flags(parser: FlagParser) -> None:
    parser.add("--no_debias", "Leave TFCD out.", dest="debias", action="store_const", const=False)
    parser.add("--batch_size", "The most rows in a batch.", type=int)
    parser.add("--precision", "int8 is faster on a CPU, and less exact.", choices=PRECISIONS, default="float32")


def _prediction_settings(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name in ("debias", "batch_size", "precision")}


def predict(parser: FlagParser) -> None:
    from hf_camib.inference.checkpoint_commands import predict_file

    parser.add("--output", "A CSV, TSV, JSON, JSON Lines or Parquet file. By default, CSV on stdout.", type=Path)
    parser.add("--subtitles", "A recording's SRT or VTT file, or a folder of them, to take utterances from.", type=Path)
    _add_prediction_flags(parser)
    flags, predictor, data = _parse_model_and_rows(parser, None)
    predict_file(predictor, data, flags["split"], flags["output"], flags["subtitles"], **_prediction_settings(flags))


def evaluate(parser: FlagParser) -> None:
    from hf_camib.inference.checkpoint_commands import evaluate_file

    _add_prediction_flags(parser)
    flags, predictor, data = _parse_model_and_rows(parser, "test")
    scores = evaluate_file(predictor, data, flags["split"], **_prediction_settings(flags))
    if is_main_process():
        print(json.dumps(scores, indent=2))


def calibrate(parser: FlagParser) -> None:
    from hf_camib.inference.checkpoint_commands import calibrate_checkpoint
    from hf_camib.tfcd.arguments import TFCDArguments

    parser.add("--output_dir", "Save a calibrated copy here. By default, the checkpoint itself is updated.", type=Path)
    flags, predictor, data = _parse_model_and_rows(parser, "validation", TFCDArguments)
    config = pick(TFCDArguments, flags).config()
    report = calibrate_checkpoint(flags["model"], predictor, data, flags["split"], config, flags["output_dir"])
    if is_main_process():
        print(report)


def push(parser: FlagParser) -> None:
    from hf_camib.inference.checkpoint_commands import push_checkpoint

    parser.add("source", "The folder of a CaMIB checkpoint, or of any sequence classifier.")
    parser.add("repo_id", "Where to publish it, such as org/camib.")
    parser.add("--private", "Create the repository private.", action="store_const", const=True)
    parser.add("--revision", "The branch to commit to. It is created if need be.")
    parser.add("--token", "A write token. By default, the one that `hf auth login` saved, or HF_TOKEN.")
    logger.info(f"Published {push_checkpoint(**parser.parse())}")
