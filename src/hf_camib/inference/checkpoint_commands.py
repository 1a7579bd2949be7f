"""What the command line does with a saved checkpoint: predict, evaluate, calibrate and push."""

from collections.abc import Iterable, Iterator
from itertools import tee
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from tqdm.auto import tqdm

from hf_camib.data.arguments import DataArguments
from hf_camib.data.tables import Row, write_records
from hf_camib.example import Example
from hf_camib.hub import saving
from hf_camib.hub.cards import is_edited, model_card
from hf_camib.inference.held_out import rows_for
from hf_camib.inference.pipelines import answers_to, notes_on
from hf_camib.inference.predictor import Prediction, Predictor
from hf_camib.metrics import score
from hf_camib.runtime.atomic import staging_for
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import is_main_process, logger
from hf_camib.runtime.processes import stream_across_processes
from hf_camib.tfcd import CalibrationReport, TFCDConfig


def open_checkpoint(source: str, revision: str | None = None) -> Predictor:
    """On this process's device, joined up with the others when under `accelerate launch`."""
    state = PartialState(cpu=not torch.accelerator.is_available())
    predictor = Predictor.from_pretrained(source, state.device, **{"revision": revision} if revision else {})
    predictor.across_processes = True
    return predictor


def predict_file(
    predictor: Predictor, data: DataArguments, split: str | None, output: Path | None, **settings: Any
) -> None:
    """Write each row's own columns with its prediction, its score, and any notes on its input."""
    if output is not None and output.resolve() == Path(data.dataset).resolve():
        raise InputError(f"--output would replace the input, {output}. Choose another name.")

    def record(row: Row, prediction: Prediction) -> dict[str, Any]:
        label, confidence = answers_to(prediction, predictor.labels)[0]
        notes = "; ".join(_describe(name, note) for name, note in notes_on(prediction).items())
        cells = dict(row.cells)
        for name, value in {"prediction": label, "score": confidence, "notes": notes}.items():
            while name in cells:
                name = f"camib_{name}"
            cells[name] = value
        return cells

    def work(rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
        kept, read = tee(rows)
        return map(record, kept, predictor.predict(map(_example_of, read), **settings))

    rows = rows_for(predictor.model, data, split, labelled=False)
    records = _with_progress(stream_across_processes(work, rows))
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
        kept, read = tee(rows)
        for row, prediction in zip(kept, predictor.predict(map(_example_of, read), **settings), strict=True):
            yield (
                row.example["label"],
                prediction.raw_outputs.tolist(),
                prediction.outputs.tolist(),
                [*notes_on(prediction)],
            )

    rows = rows_for(predictor.model, data, split, labelled=True)
    found = list(_with_progress(stream_across_processes(work, rows)))
    if not found:
        raise InputError(f"{data.dataset} has no rows to evaluate.")
    logger.info(f"Scored {len(found)} rows.")
    targets, raw, debiased, notes = zip(*found, strict=True)
    for name, meaning in (("truncated", "were cut short"), ("missing", "lacked a modality that the model reads")):
        if count := sum(name in row for row in notes):
            logger.info(f"{count} of {len(found)} rows {meaning}.")
    scores = {"model": score(raw, targets, predictor.labels)}
    if predictor.calibration is not None and settings.get("debias") is not False:
        scores["debiased"] = score(debiased, targets, predictor.labels)
    return scores


def calibrate_checkpoint(
    source: str, predictor: Predictor, data: DataArguments, split: str, config: TFCDConfig, output: Path | None
) -> CalibrationReport:
    """Fit TFCD and save it in the checkpoint's own folder, or in a copy at `output`."""
    if output is None and not Path(source).is_dir():
        raise InputError(f"{source} is not a folder, so pass --output_dir for the calibrated copy.")
    if output is not None and output.exists() and any(output.iterdir()):
        raise InputError(f"{output} is not empty. Choose another --output_dir.")
    edited = _edited_card(source)
    rows = rows_for(predictor.model, data, split, labelled=True)
    report = predictor.calibrate(map(_example_of, rows), config)
    if is_main_process() and output is not None:
        saving.save_checkpoint(predictor.model, predictor.processor, output)
    elif is_main_process():
        with staging_for(source) as stage:
            predictor.model.config.save_pretrained(stage)
            if edited is None:
                card = model_card(predictor.model.config, predictor.processor, Path(source).resolve().name)
                (stage / saving.CARD_FILE).write_text(card, encoding="utf-8")
            else:
                logger.info("The card has your edits, so it is kept. What it says of TFCD is now out of date.")
    return report


def push_checkpoint(source: str, repo_id: str, **options: Any) -> str:
    saving.check_can_publish(repo_id, options.get("token"))
    predictor = Predictor.from_pretrained(source)
    return saving.publish(predictor.model, predictor.processor, repo_id, card=_edited_card(source), **options)


def _edited_card(source: str) -> str | None:
    path = Path(source, saving.CARD_FILE)
    card = path.read_text(encoding="utf-8") if path.is_file() else None
    return card if card is not None and is_edited(card) else None


def _example_of(row: Row) -> Example:
    return {**row.example, "id": f"at {row.where}"}  # Errors name an example by its id.


def _describe(name: str, note: Any) -> str:
    return name if note is True else f"{name}: {note if isinstance(note, str) else ', '.join(note)}"


def _with_progress(rows: Iterable[Any]) -> Iterable[Any]:
    return tqdm(rows, "Predicting", unit=" rows", leave=False, disable=not is_main_process())
