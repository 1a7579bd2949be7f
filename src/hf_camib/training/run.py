"""One run, from data to a scored checkpoint in its own folder."""

import json
import shlex
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version
from statistics import fmean
from typing import Any

from transformers import PrinterCallback, TrainerCallback, TrainerState, TrainingArguments, set_seed

from hf_camib.data.corpus import Corpus
from hf_camib.data.loading import load_corpus
from hf_camib.data.manifest import SPLIT_FILE
from hf_camib.data.tables import write_records
from hf_camib.example import MEDIA, Example
from hf_camib.hub import saving
from hf_camib.hub.cards import strip_folders
from hf_camib.inference.held_out import manifest_for
from hf_camib.inference.predictor import Predictor
from hf_camib.metrics import selection_metric
from hf_camib.runtime import fingerprint
from hf_camib.runtime.atomic import staging_for
from hf_camib.runtime.batching import windows
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import is_main_process, logger
from hf_camib.speedups import InferenceModel
from hf_camib.training.arguments import TEXT_FLAGS, Settings
from hf_camib.training.building import build
from hf_camib.training.callbacks import (
    EarlyStopping,
    EpochLines,
    KeepBestInMemory,
    LogEachEpoch,
    Progress,
    StepBar,
    best_evaluation,
)
from hf_camib.training.folder import PREDICTIONS_FILE, RESULTS_FILE, RunFolder, identity_of, last_complete, locked
from hf_camib.training.muting import mute_uninformative_streams
from hf_camib.training.plan import Plan, make_plan
from hf_camib.training.scoring import Scored, print_table, score_run
from hf_camib.training.trainer import CamibTrainer

_VERSIONED = ("hf-camib", "transformers", "torch", "datasets")
_MIN_ROWS_TO_CHOOSE = 100
_CHOOSING_FLAGS = {"patience", "metric_for_best_model", "load_best_model_at_end"}


@dataclass
class Run:
    """A run's data and model, ready to train."""

    settings: Settings
    folder: RunFolder
    arguments: TrainingArguments
    corpus: Corpus
    plan: Plan
    predictor: Predictor


def train(flags: Mapping[str, Any]) -> None:
    """What `train.py` does. `flags` holds the flags that were given, by name."""
    settings = Settings(flags)
    publishes = settings.values.get("push_to_hub") and not settings.run.dry_run
    if publishes:
        saving.check_can_publish(settings.repo_id, settings.values.get("hub_token"))
    with nullcontext() if settings.run.dry_run else locked(settings.output_dir):
        run = prepare(settings)
        if "learning_rate" in flags and "text" not in run.plan.modalities and settings.run.head_learning_rate:
            raise InputError(
                "--learning_rate is the text backbone's, and this model has none. Use --head_learning_rate."
            )
        if is_main_process():
            _print_data(run)
        if settings.run.dry_run:
            return
        trainer = fit(run)
        scored = score_run(run.predictor, run.plan.splits, settings.tfcd if settings.run.debias else None)
        if is_main_process():
            save(run, trainer, scored)
    if is_main_process():
        _print_summary(run, trainer.state, scored)
        if publishes:
            logger.info(f"Published {trainer.push_to_hub()}")
    trainer.accelerator.wait_for_everyone()


def prepare(settings: Settings, corpus: Corpus | None = None) -> Run:
    """`corpus` takes the place of the data that the flags name."""
    folder, is_dry = RunFolder(settings.output_dir, settings.run.overwrite), settings.run.dry_run
    if not is_dry:
        folder.refuse_if_taken()
    checkpoint = processor = ancestor = labels = None
    if source := settings.model.model_name_or_path:
        checkpoint = Predictor.from_pretrained(source)
        processor, labels = checkpoint.processor, checkpoint.labels
        ancestor = manifest_for(checkpoint.model, settings.data)
    corpus = corpus or load_corpus(settings.data, settings.inputs.task, labels, ancestor.pin if ancestor else None)
    arguments = settings.training_arguments(corpus, folder.checkpoints)
    plan = make_plan(corpus, settings.inputs, arguments.seed, processor, ancestor, None if is_dry else arguments.device)
    options = vars(settings.data) | corpus.selection | {"dataset": corpus.name, "data_dir": None}
    plan = replace(plan, manifest=replace(plan.manifest, options=options))
    logger.info(f"The model reads {', '.join(plan.modalities)}{' alone' * (len(plan.modalities) == 1)}.")
    set_seed(arguments.seed)
    task = settings.inputs.task or corpus.task
    readable = _with_blank_features(plan) if is_dry else plan
    model, processor = build(settings, readable, corpus.labels, task, checkpoint)
    _check_loss_term(str(arguments.metric_for_best_model), model, processor, readable.splits["train"][0])
    if precision := settings.default_precision(arguments.device, model.text_model):
        arguments.mixed_precision, arguments.bf16, arguments.fp16 = precision, precision == "bf16", precision == "fp16"
    if model.config.linear_path:
        _choose_epoch_beside_a_linear_path(settings, arguments, len(plan.splits["validation"]))
    return Run(settings, folder, arguments, corpus, plan, Predictor(model, processor, across_processes=True))


def _check_loss_term(metric: str, model: Any, processor: Any, example: Example) -> None:
    """The stock loop would miss the term only after the first epoch."""
    if (metric := metric.removeprefix("eval_")).startswith("loss_"):
        terms = InferenceModel(model)(**processor([example]).to(model.device)).loss_terms.keys() - {"total"}
        names = sorted(f"loss_{term}" for term in terms | (set() if model.config.label_range else {"brier"}))
        if metric not in names:
            raise InputError(
                f"Unknown --metric_for_best_model {metric}. This model's losses: loss, {', '.join(names)}."
            )


def _choose_epoch_beside_a_linear_path(settings: Settings, arguments: TrainingArguments, rows: int) -> None:
    """The path is as good at every epoch, so by macro F1 chance could keep an untrained or an overfitted network."""
    if rows < _MIN_ROWS_TO_CHOOSE and not settings.given.keys() & _CHOOSING_FLAGS:
        logger.info("Validation has too few rows to choose an epoch, so the last one is kept.")
        arguments.metric_for_best_model, arguments.load_best_model_at_end = None, False
    elif arguments.metric_for_best_model == "f1_macro" and not (
        "metric_for_best_model" in settings.given or settings.model.balance_classes
    ):
        arguments.metric_for_best_model, arguments.greater_is_better = "loss_brier", False


def _with_blank_features(plan: Plan) -> Plan:
    """A dry run extracts nothing, but still builds a model, to check the flags and count the tokens."""
    blanks = dict.fromkeys(plan.media.streams if plan.media else (), ((0.0,),))
    return plan.map(lambda example: {key: value for key, value in example.items() if key not in MEDIA} | blanks)


def _print_data(run: Run) -> None:
    labels, processor = run.corpus.labels, run.predictor.processor
    reads_text = "text" in run.plan.modalities
    rows = []
    for name, examples in run.plan.splits.items():
        values = [example["label"] for example in examples]
        if labels.is_regression:
            described = f"{min(values):g} to {max(values):g}, mean {fmean(values):.2f}"
        else:
            counts = Counter(values)
            described = ", ".join(f"{label}: {counts[index]}" for index, label in enumerate(labels.names))
        cut = sum(one.truncated for window in windows(examples) for one in processor.tokenize(window))
        rows.append([name, str(len(examples)), described, *[f"{cut} ({cut / len(examples):.1%})"] * reads_text])
    print_table(["Split", "Rows", "Labels", *[f"Cut to {processor.max_length} tokens"] * reads_text], rows)
    print()


def _print_summary(run: Run, state: TrainerState, scored: Scored) -> None:
    best, last = _best_evaluation(run, state), f"{round(state.epoch or 0, 2):g}"
    metric = str(run.arguments.metric_for_best_model).removeprefix("eval_")
    kept = f"{round(best['epoch'], 2):g}, which had the best validation {metric}" if best else f"{last}, the last"
    print(f"\n{'Stopped early. ' * (state.global_step < state.max_steps)}Kept epoch {kept}.")
    scored.print()
    folder = shlex.quote(run.folder.path.as_posix())
    print(
        f"\nSaved the model, {RESULTS_FILE} and {PREDICTIONS_FILE} in {folder}. To use it:\n"
        f"  hf-camib serve {folder}\n"
        f"  hf-camib predict {folder} YOUR_ROWS.csv --output scored.csv"
    )


def _best_evaluation(run: Run, state: TrainerState) -> dict[str, float]:
    """The log of the evaluation whose weights the run kept. It is empty if the run kept its last weights."""
    keeps_best = run.arguments.load_best_model_at_end or run.arguments.save_strategy == "no"
    return best_evaluation(run.arguments, state)[0] if keeps_best else {}


def fit(run: Run, *callbacks: TrainerCallback) -> CamibTrainer:
    """Train, or resume, and leave the model with the weights that did best on validation."""
    options, arguments = run.settings.run, run.arguments
    added: list[TrainerCallback] = [EarlyStopping(options.patience)] if options.patience else []
    if arguments.metric_for_best_model and arguments.save_strategy == "no":
        added.append(KeepBestInMemory())
    trainer = CamibTrainer(
        run.predictor.model,
        arguments,
        processing_class=run.predictor.processor,
        train_dataset=run.plan.splits["train"],
        eval_dataset=run.plan.splits["validation"],
        head_learning_rate=options.head_learning_rate,
        lora_rank=options.lora_rank if options.use_lora else None,
        manifest=run.plan.manifest,
        callbacks=[LogEachEpoch(), *callbacks, *added],
    )
    if "logging_steps" not in run.settings.given:
        trainer.remove_callback(PrinterCallback)
        if trainer.pop_callback(Progress):
            trainer.add_callback(StepBar)
        trainer.add_callback(EpochLines(selection_metric(run.corpus.labels)))
    # The default precision depends on the machine, so what counts is the one in use, however it was chosen.
    precision = {"mixed_precision": arguments.mixed_precision, "bf16": None, "fp16": None}
    identity = identity_of(run.settings, run.corpus) | {"processes": arguments.world_size} | precision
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
    if options.mute_streams:
        mute_uninformative_streams(run.predictor, run.plan.splits)
    return trainer


def save(run: Run, trainer: CamibTrainer, scored: Scored, with_model: bool = True) -> None:
    """Write the results file last: it marks the run as finished."""
    corpus, model, state = run.corpus, run.predictor.model, trainer.state
    experiment, unused = run.settings.experiment.items(), () if model.config.reads_text else TEXT_FLAGS
    record = {
        "data": {
            "name": corpus.name,
            "credit": corpus.credit,
            "fingerprint": corpus.fingerprint,
            "made_split": corpus.made_split,
            "rows": {name: len(examples) for name, examples in run.plan.splits.items()},
        },
        "settings": strip_folders(
            {name: value for name, value in experiment if value is not None and name not in unused}
        )
        | corpus.selection
        | {"mixed_precision": run.arguments.mixed_precision, "linear_path": model.config.linear_path}
        | {"dataset": corpus.name, "variant": model.config.variant, "modalities": model.config.modalities},
        "versions": {name: version(name) for name in _VERSIONED},
    }
    results = scored.scores | {"intervals": scored.intervals, "domains": scored.domains} | record
    results |= {"best_epoch": _best_evaluation(run, state).get("epoch", state.epoch), "history": state.log_history}
    results["muted"] = run.predictor.processor.muted
    results["tfcd"] = {split: report.to_dict() for split, report in scored.tfcd.items()}
    fingerprint.attach(model, record=record | {"scores": scored.scores})
    with staging_for(run.folder.path) as stage:
        write_records(stage / PREDICTIONS_FILE, scored.predictions)
        if corpus.made_split:
            ids = ({"id": id_, "split": name} for name, part in corpus.splits.items() for id_ in part["id"])
            write_records(stage / SPLIT_FILE, ids)
        if with_model:
            run.plan.manifest.save(stage)
            saving.save_checkpoint(model, run.predictor.processor, stage, name=run.folder.path.resolve().name)
        for replaced in (RESULTS_FILE, SPLIT_FILE):
            (run.folder.path / replaced).unlink(missing_ok=True)
    with staging_for(run.folder.path) as stage:
        (stage / RESULTS_FILE).write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    run.folder.clear_checkpoints()
