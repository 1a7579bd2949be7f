"""One run, from data to a scored checkpoint in its own folder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainingArguments, set_seed

from hf_camib.data.corpus import Corpus
from hf_camib.data.loading import load_corpus
from hf_camib.data.manifest import Manifest, row_key
from hf_camib.data.tables import write_records
from hf_camib.example import each_example
from hf_camib.hub import saving
from hf_camib.inference.predictor import Predictor
from hf_camib.runtime.atomic import staging_for
from hf_camib.runtime.logging import logger
from hf_camib.training.arguments import Settings
from hf_camib.training.building import build
from hf_camib.training.callbacks import EarlyStopping, LogEachEpoch
from hf_camib.training.folder import PREDICTIONS_FILE, RESULTS_FILE, SPLIT_FILE, RunFolder, identity_of, last_complete
from hf_camib.training.rows import Rows, choose_rows, extract_features, extractor_for, settle_media
from hf_camib.training.scoring import Scored, score_run
from hf_camib.training.summaries import print_data, print_scores
from hf_camib.training.trainer import CamibTrainer

_VERSIONED = ("hf-camib", "transformers", "torch", "datasets")


@dataclass
class Run:
    """A run's data and model, ready to train."""

    settings: Settings
    folder: RunFolder
    arguments: TrainingArguments
    corpus: Corpus
    rows: Rows
    predictor: Predictor


def train(flags: Mapping[str, Any]) -> None:
    """What `train.py` does. `flags` holds the flags that were given, by name."""
    settings = Settings(flags)
    repo_id = settings.values.get("hub_model_id") or settings.output_dir.resolve().name
    publishes = settings.values.get("push_to_hub") and not settings.run.dry_run
    if publishes:
        saving.check_can_publish(repo_id, settings.values.get("hub_token"))
    run = prepare(settings)
    model, processor, arguments = run.predictor.model, run.predictor.processor, run.arguments
    if arguments.process_index == 0:
        print_data(run.rows, run.corpus.labels, processor)
    if settings.run.dry_run:
        return
    trainer = fit(run)
    scored = score_run(run.predictor, run.rows.splits, settings.tfcd if settings.run.debias else None)
    if arguments.process_index == 0:
        save(run, trainer, scored)
        if scored.tfcd:
            logger.info(scored.tfcd["validation"])
        print_scores(scored.scores, run.corpus.labels)
        logger.info(f"Saved the checkpoint in {run.folder.path}")
        if publishes:
            options: dict[str, Any] = {"private": arguments.hub_private_repo, "revision": arguments.hub_revision}
            logger.info(f"Published {saving.publish(model, processor, repo_id, token=arguments.hub_token, **options)}")
    trainer.accelerator.wait_for_everyone()


def prepare(settings: Settings) -> Run:
    folder = RunFolder(settings.output_dir, settings.run.overwrite)
    if not settings.run.dry_run:
        folder.refuse_if_taken()
    source = settings.model.model_name_or_path
    earlier = Predictor.from_pretrained(source) if source else None
    corpus = load_corpus(settings.data, settings.rows.task, earlier.labels if earlier else None)
    arguments = settings.training_arguments(corpus.labels, folder.checkpoints)
    earlier_processor = earlier.processor if earlier else None
    rows = choose_rows(corpus, settings.rows, arguments.seed, earlier_processor)
    extractor = extractor_for(rows, settings.rows, earlier_processor, arguments.device)
    if extractor is not None and settings.run.dry_run:
        extractor.check(rows)
    elif extractor is not None:
        extractor = extract_features(rows, extractor, settings.rows.on_missing, is_fixed=earlier is not None)
    logger.info(f"The model reads {', '.join(['text', *rows.streams]) if rows.streams else 'text alone'}.")
    media = settle_media(rows, extractor) if extractor else None
    set_seed(arguments.seed)
    read = replace(rows, streams=[]) if extractor and settings.run.dry_run else rows
    model, processor = build(settings.model, read, corpus.labels, settings.rows.task or corpus.task, media, earlier)
    return Run(settings, folder, arguments, corpus, rows, Predictor(model, processor, across_processes=True))


def fit(run: Run, *callbacks: TrainerCallback) -> CamibTrainer:
    """Train, or go on training, and leave the model with the weights that did best on validation."""
    options, arguments = run.settings.run, run.arguments
    trainer = CamibTrainer(
        run.predictor.model,
        arguments,
        processing_class=run.predictor.processor,
        train_dataset=run.rows.splits["train"],
        eval_dataset=run.rows.splits["validation"],
        head_learning_rate=options.head_learning_rate,
        lora_rank=options.lora_rank if options.use_lora else None,
        callbacks=[LogEachEpoch(), *callbacks, *([EarlyStopping(options.patience)] if options.patience else [])],
    )
    identity = identity_of(run.settings, run.corpus) | {"processes": arguments.world_size}
    continues = run.folder.continues(identity)
    trainer.accelerator.wait_for_everyone()
    if not continues and arguments.should_save:
        run.folder.begin(identity)
    trainer.accelerator.wait_for_everyone()
    if last := last_complete(run.folder.checkpoints):
        logger.info(f"Resuming from {last}")
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint or True)
    # Test is scored in float32, as the pipelines will run the model.
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    return trainer


def save(run: Run, trainer: CamibTrainer, scored: Scored, with_model: bool = True) -> None:
    """Write the results file last: it marks the run as finished."""
    corpus, model, state = run.corpus, run.predictor.model, trainer.state
    kept_step = state.best_global_step if run.arguments.load_best_model_at_end else state.global_step
    best = [entry["epoch"] for entry in state.log_history if entry["step"] == kept_step]
    record = {
        "data": {
            "name": corpus.name,
            "credit": corpus.credit,
            "fingerprint": corpus.fingerprint,
            "made_split": corpus.made_split,
            "rows": {name: len(examples) for name, examples in run.rows.splits.items()},
        },
        "settings": {
            name: _without_folder(value) for name, value in run.settings.experiment.items() if value is not None
        }
        | corpus.selection
        | {"dataset": corpus.name, "variant": model.config.variant, "modalities": model.config.modalities},
        "versions": {name: version(name) for name in _VERSIONED},
    }
    results = scored.scores | record | {"best_epoch": best[0] if best else state.epoch, "history": state.log_history}
    results["tfcd"] = {split: report.to_dict() for split, report in scored.tfcd.items()}
    model.config.record = record | {"scores": scored.scores}
    with staging_for(run.folder.path) as stage:
        write_records(stage / PREDICTIONS_FILE, scored.predictions)
        if corpus.made_split:
            ids = ({"id": id_, "split": name} for name, part in corpus.splits.items() for id_ in part["id"])
            write_records(stage / SPLIT_FILE, ids)
        if with_model:
            keys = {name: list(map(row_key, each_example(part))) for name, part in corpus.splits.items()}
            options = vars(run.settings.data) | corpus.selection | {"dataset": corpus.name, "data_dir": None}
            Manifest(keys, options, tuple(corpus.drawn), complete=True).save(stage)
            saving.save_checkpoint(model, run.predictor.processor, stage, name=run.folder.path.resolve().name)
        for replaced in (RESULTS_FILE, SPLIT_FILE):
            (run.folder.path / replaced).unlink(missing_ok=True)
    with staging_for(run.folder.path) as stage:
        (stage / RESULTS_FILE).write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    run.folder.clear_checkpoints()


def _without_folder(value: Any) -> Any:
    """Records are published, so they keep a path's last part alone."""
    return Path(value).resolve().name if isinstance(value, str) and "/" in value and Path(value).exists() else value
