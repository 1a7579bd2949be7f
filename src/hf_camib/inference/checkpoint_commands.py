"""What the command line does with a saved model: predict, evaluate, calibrate and push."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import tee
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from tqdm.auto import tqdm

from hf_camib.data.arguments import DataArguments
from hf_camib.data.tables import Row, write_records
from hf_camib.example import Example, media_kind
from hf_camib.hub import saving
from hf_camib.inference.answers import as_columns
from hf_camib.inference.held_out import manifest_of, recording_calibration, rows_for
from hf_camib.inference.predictor import UNKNOWN_SCALE, Prediction, Predictor
from hf_camib.inference.recordings import predict_timeline, recordings_in
from hf_camib.metrics import score
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import is_main_process, logger
from hf_camib.runtime.processes import stream_across_processes
from hf_camib.tfcd import CalibrationReport, TFCDConfig

_TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".gz"}
_NOTES = {
    "truncated": "were cut short",
    "unreadable": "had text that is empty or mostly unknown to the model",
    "missing": "lacked a modality that the model reads",
}


def open_checkpoint(source: str, data: DataArguments, revision: str | None, precision: str = "float32") -> Predictor:
    """On this process's device, joined up with the others when under `accelerate launch`. int8 runs on the CPU."""
    state = PartialState(cpu=not torch.accelerator.is_available())
    device = "cpu" if precision == "int8" else state.device
    predictor = Predictor.from_pretrained(source, device, any_classifier=True, revision=revision)
    predictor.across_processes = True
    if data.label_range and predictor.labels == UNKNOWN_SCALE:
        predictor.model.config.label_range = data.label_range
    return predictor


def predict_file(
    predictor: Predictor,
    data: DataArguments,
    split: str | None,
    output: Path | None,
    subtitles: Path | None = None,
    **settings: Any,
) -> None:
    """Write each row's own columns, or each utterance's times and text, with the answer."""
    source, labels = Path(data.dataset), predictor.labels
    if output is not None and output.resolve() == source.resolve():
        raise InputError(f"--output would replace the input, {output}. Choose another name.")

    def record(cells: dict[str, Any], prediction: Prediction) -> dict[str, Any]:
        for name, value in as_columns(prediction, labels).items():
            while name in cells:
                name = f"camib_{name}"
            cells[name] = value
        return cells

    def work(rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
        return (record(dict(row.cells), prediction) for row, prediction in _predict(predictor, rows, settings))

    if _is_recordings(source, output):
        if split is not None:
            raise InputError("--split is for tables, and does nothing for a recording. Leave it out.")
        found = predict_timeline(predictor, data.dataset, subtitles, data.context_turns or None, **settings)
        records: Iterable[dict[str, Any]] = (record(*pair) for pair in found) if is_main_process() else ()
    elif subtitles is not None:
        raise InputError(f"--subtitles is for a recording or a folder of them, which {source} is not.")
    else:
        records = _with_progress(stream_across_processes(work, rows_for(predictor.model, data, split, labelled=False)))
    if is_main_process():
        write_records(output, records)
    else:
        for _ in records:
            pass


def evaluate_file(
    predictor: Predictor, data: DataArguments, split: str, **settings: Any
) -> dict[str, dict[str, float]]:
    """The metrics of the model alone, and with TFCD if that is on."""

    def work(rows: Iterable[Row]) -> Iterator[tuple[Any, ...]]:
        for row, prediction in _predict(predictor, rows, settings):
            yield (
                row.example["label"],
                prediction.raw_outputs.tolist(),
                prediction.outputs.tolist(),
                [*prediction.notes],
            )

    found = list(_with_progress(stream_across_processes(work, _labelled_rows(predictor, data, split))))
    if not found:
        raise InputError(f"{data.dataset} has no rows to evaluate.")
    logger.info(f"Scored {len(found)} rows.")
    targets, raw, debiased, notes = zip(*found, strict=True)
    for name, count in Counter(name for names in notes for name in names if name in _NOTES).items():
        logger.info(f"{count} of {len(found)} rows {_NOTES[name]}.")
    scores = {"model": score(raw, targets, predictor.labels)}
    if predictor.calibration is not None and settings.get("debias") is not False:
        scores["debiased"] = score(debiased, targets, predictor.labels)
    return scores


def calibrate_checkpoint(
    source: str, predictor: Predictor, data: DataArguments, split: str, config: TFCDConfig, output: Path | None
) -> CalibrationReport:
    """Fit TFCD and save it in the model's own folder, or in a copy at `output`."""
    if output is None and not Path(source).is_dir():
        raise InputError(f"{source} is not a folder, so pass --output_dir for the calibrated copy.")
    if output is not None and output.exists() and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} is not empty. Choose another --output_dir.")
    model, examples = predictor.model, map(_example_of, _labelled_rows(predictor, data, split))
    report = predictor.calibrate(recording_calibration(model, examples), config)
    if is_main_process():
        saving.save_checkpoint(
            model,
            predictor.processor,
            output or source,
            card_from=source,
            manifest=manifest_of(model),
            config_only=output is None,
        )
    return report


def push_checkpoint(source: str, repo_id: str, **options: Any) -> str:
    saving.check_can_publish(repo_id, options.get("token"))
    predictor = Predictor.from_pretrained(source, any_classifier=True)
    return saving.publish(predictor.model, predictor.processor, repo_id, card_from=source, **options)


def _is_recordings(source: Path, output: Path | None) -> bool:
    """A folder is one of recordings unless a table in it, other than an earlier output, describes them."""
    if not source.is_dir():
        return media_kind(source) in ("audio", "video")
    tables = {path.resolve() for path in source.iterdir() if path.suffix.lower() in _TABLE_SUFFIXES}
    return bool(recordings_in(source)) and not tables - {output and output.resolve()}


def _labelled_rows(predictor: Predictor, data: DataArguments, split: str) -> Iterator[Row]:
    predictor.require_scale()
    return rows_for(predictor.model, data, split, labelled=True, labels=predictor.labels)


def _predict(predictor: Predictor, rows: Iterable[Row], settings: dict[str, Any]) -> Iterator[tuple[Row, Prediction]]:
    kept, read = tee(rows)
    return zip(kept, predictor.predict(map(_example_of, read), **settings), strict=True)


def _example_of(row: Row) -> Example:
    return {**row.example, "id": f"at {row.where}"}  # Errors name an example by its id.


def _with_progress(rows: Iterable[Any]) -> Iterable[Any]:
    return tqdm(rows, "Predicting", unit=" rows", leave=False, disable=not is_main_process())
