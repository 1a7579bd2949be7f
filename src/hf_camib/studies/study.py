"""Runs arms by seeds by folds, through the same code as a single run, and reports on them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from hf_camib.data.corpus import Corpus
from hf_camib.data.loading import load_corpus
from hf_camib.example import STREAMS, words_of
from hf_camib.model.configuration import VARIANTS
from hf_camib.runtime.atomic import staging_for
from hf_camib.runtime.errors import InputError, require_extra
from hf_camib.runtime.logging import is_main_process, logger
from hf_camib.studies.arms import Arm, StudyArguments, plan_arms
from hf_camib.studies.diagnostics import diagnose, telling_words
from hf_camib.studies.published import published_figures
from hf_camib.studies.results import EVIDENCE_FILE, StudyResults
from hf_camib.studies.tfcd_ablations import ablate_tfcd
from hf_camib.training.arguments import TEXT_FLAGS, Settings
from hf_camib.training.folder import RESULTS_FILE, describe_changes, identity_of, locked
from hf_camib.training.plan import EXTRACTOR_FLAGS, Plan, make_plan
from hf_camib.training.run import fit, prepare, save
from hf_camib.training.scoring import groups_of, score_run

_INSTEAD = {
    "seed": "--seeds",
    "variant": "--variants",
    "push_to_hub": "`hf-camib train`, since a study keeps no model",
    "model_name_or_path": "--text_backbone, since each arm is another model",
}


def run_study(arguments: StudyArguments, flags: Mapping[str, Any]) -> None:
    require_extra("matplotlib", "studies")
    for name in _INSTEAD.keys() & flags.keys():
        raise InputError(f"A study does not take --{name}. Use {_INSTEAD[name]}.")
    base = Settings(flags)
    folder = Path(flags.get("output_dir") or f"{base.output_dir}-study")
    folds: list[int | None] = [*arguments.folds] if arguments.folds else [base.data.fold]
    corpora = {fold: load_corpus(replace(base.data, fold=fold), base.inputs.task) for fold in folds}
    corpus = corpora[folds[0]]
    plan = make_plan(corpus, base.inputs)
    arms = plan_arms(arguments, plan.modalities)
    if base.inputs.on_missing == "skip":  # Every arm gets the same rows, whatever it reads.
        used = {*(base.inputs.rows_with or ()), *(name for arm in arms for name in arm.modalities)}
        flags = {**flags, "rows_with": [name for name in STREAMS if name in used]}

    seeds = list(dict.fromkeys(arguments.seeds or [0, 1, 2]))
    runs = {
        (arm.name, seed, fold): Settings(_flags_for(arm, flags, plan) | _run_flags(folder, arm, seed, fold))
        for seed, fold, arm in product(seeds, corpora, arms)
    }
    logger.info(f"{len(runs)} runs in {folder}: {', '.join(arm.name for arm in arms)}")
    if base.run.dry_run:
        return
    ablated = {arm.name for arm in arms if "tfcd" in (arguments.presets or ()) and not arm.changed}
    for number, ((name, seed, fold), settings) in enumerate(runs.items(), start=1):
        if not _is_finished(settings, corpora[fold], name in ablated):
            logger.info(f"Run {number} of {len(runs)}: {name}, seed {seed}{'' if fold is None else f', fold {fold}'}")
            with locked(settings.output_dir):
                _run(settings, name in ablated)

    if is_main_process():
        from hf_camib.studies.report import write_report

        folders = {
            arm.name: [[runs[arm.name, seed, fold].output_dir for fold in corpora] for seed in seeds] for arm in arms
        }
        is_official = base.data.dataset == corpus.name and not corpus.made_split and "rows_with" not in flags
        published = published_figures(corpus.name, {arm.modalities for arm in arms}) if is_official else []
        words = telling_words(plan.splits["train"], corpus.labels)
        print(write_report(folder, StudyResults(arms, folders, corpus.labels), published, words))
        logger.info(f"Wrote {folder / 'report.html'}")


def _flags_for(arm: Arm, flags: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    """The arm's own flags, and those of the study's that would do something for it."""
    reads_text, extracted = "text" in arm.modalities, set(plan.media.streams if plan.media else ())
    reads_files = extracted & {*arm.modalities, *(flags.get("rows_with") or ())}
    unused = [] if reads_files or (reads_text and not all(map(words_of, plan))) else [*EXTRACTOR_FLAGS]
    unused += [] if reads_text else TEXT_FLAGS
    if arm.modalities == ("text",) or "bottleneck" not in VARIANTS[arm.variant]:
        unused.append("linear_path")
    shared = {name: value for name, value in flags.items() if name not in unused and value != []}
    return shared | {"variant": arm.variant, "modalities": list(arm.modalities), **arm.changed}


def _run_flags(folder: Path, arm: Arm, seed: int, fold: int | None) -> dict[str, Any]:
    own = {"seed": seed} if fold is None else {"seed": seed, "fold": fold}
    name = "-".join(f"{flag}-{value}" for flag, value in own.items())
    return own | {"output_dir": str(folder / "runs" / arm.name.replace(" ", "-") / name)}


def _is_finished(settings: Settings, corpus: Corpus, with_tfcd: bool) -> bool:
    """A finished run with other settings is an error, or with --overwrite is run again."""
    folder = settings.output_dir
    if not (folder / RESULTS_FILE).exists():
        return False
    evidence = json.loads((folder / EVIDENCE_FILE).read_bytes())
    changes = describe_changes(evidence["identity"], identity_of(settings, corpus))
    if not changes and with_tfcd and "tfcd" not in evidence:
        changes = "it was run without the tfcd preset, and its model is gone"
    if changes and not settings.run.overwrite:
        raise InputError(
            f"{folder} differs from this study's run: {changes}. Use another --output_dir, or --overwrite."
        )
    return not changes


def _run(settings: Settings, with_tfcd: bool) -> None:
    run = prepare(settings)
    trainer = fit(run)
    scored = score_run(run.predictor, run.plan.splits, settings.tfcd if settings.run.debias else None)
    evidence = {"identity": identity_of(settings, run.corpus), "diagnostics": diagnose(run.predictor, run.plan.splits)}
    evidence["outputs"] = {name: found.tolist() for name, found in scored.outputs.items() if name.startswith("test")}
    evidence["outputs"]["targets"] = [example["label"] for example in run.plan.splits["test"]]
    evidence["outputs"]["groups"] = groups_of(run.plan.splits["test"])
    if with_tfcd:
        evidence["tfcd"] = ablate_tfcd(run.predictor, run.plan.splits, settings.tfcd)
    if is_main_process():
        with staging_for(run.folder.path) as stage:
            (stage / EVIDENCE_FILE).write_text(json.dumps(evidence) + "\n", encoding="utf-8")
            (run.folder.path / RESULTS_FILE).unlink(missing_ok=True)
        save(run, trainer, scored, with_model=False)
    trainer.accelerator.wait_for_everyone()
