"""Each shortcut against each remedy, over three seeds: the table of docs/shortcuts.md.

Each run's answers are kept in OUT, so the script resumes.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from accuracy import FOLDS, MINILM, SEEDS, Flags, ravdess_rows, write_table
from numpy.typing import NDArray
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score
from tfcd_draws import Draws, corrections_for, new_domain, texts_of
from transformers import TrainerCallback

from hf_camib import load_benchmark
from hf_camib.cli.allocator import keep_freed_memory
from hf_camib.data.arguments import DataArguments
from hf_camib.data.loading import load_corpus
from hf_camib.example import SARCASM_CLASSES, Labels
from hf_camib.inference.predictor import Predictor
from hf_camib.metrics import score
from hf_camib.studies.diagnostics import diagnose
from hf_camib.tfcd import StoredOutputs, TFCDConfig
from hf_camib.training.arguments import Settings
from hf_camib.training.domains import balancing_weights, group_indices
from hf_camib.training.folder import RESULTS_FILE
from hf_camib.training.intervals import paired_bootstrap
from hf_camib.training.run import fit, prepare, train

MOSI = MINILM | {"num_train_epochs": 3, "learning_rate": 2e-4, "patience": 0, "label_range": [-3, 3]}
MMSD = MINILM | {"dataset": "mmsd2", "num_train_epochs": 2, "learning_rate": 1e-4, "batch_size": 32}
QUIET = {"save_strategy": "no", "overwrite": True, "disable_tqdm": True}
WORDS, WORD_AGREES = {1: "monday", -1: "thursday"}, 0.9
PLEASANT, SEX_AGREES = ("neutral", "calm", "happy", "surprised"), 0.95
CALIBRATION_ROWS, DRAWS = 200, 50
NONE, CAMIB, TFCD, RESAMPLED, REWEIGHTED = "None", "CaMIB", "TFCD", "Data manipulation", "Model balancing"
PARTS = ("shifted", "unshifted")

Answers = dict[str, Any]  # Under each remedy, a score for each row of each of `PARTS`.


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(compute(), default=np.ndarray.tolist))
    return json.loads(path.read_text())


def planted_word(data: Path, out: Path) -> str:
    """MOSI's text with a generated last word, which follows the label's sign until test."""
    random, rows = np.random.default_rng(0), []
    for split, part in load_benchmark("mosi", data / "mosi").items():
        for row in part:
            sign = int(np.sign(row["label"]) or random.choice([-1, 1]))
            agrees = random.random() < (0.5 if split == "test" else WORD_AGREES)
            word = WORDS[sign if agrees else -sign]
            rows.append({key: row[key] for key in ("id", "label", "group")} | {"split": split, "agrees": agrees})
            rows[-1] |= {"text": f"{row['text']} {word}", "weekday": word}
    return write_table(out / "tables" / "word.jsonl", rows)


def tied_sex(data: Path, out: Path, seed: int, fold: int, tied: bool) -> str:
    """RAVDESS as two classes. Outside the fold, rows are thinned until sex follows the label, or else at random."""
    rows: list[Any] = [row | {"label": int(row["label"] in PLEASANT)} for row in ravdess_rows(data)]
    rows = [row | {"agrees": row["label"] == (row["sex"] == "F")} for row in rows]
    random = np.random.default_rng([seed, fold])
    rest = [row | {"split": "train"} for row in random.permutation(rows) if int(row["fold"]) != fold]
    count = round(sum(row["agrees"] for row in rest) / SEX_AGREES)
    kept = (sorted(rest, key=lambda row: not row["agrees"]) if tied else rest)[:count]
    test = [row | {"split": "test"} for row in rows if int(row["fold"]) == fold]
    return write_table(out / "tables" / f"sex-{'tied' if tied else 'free'}-{seed}-{fold}.jsonl", kept + test)


def group_weights(examples: list[Any], labels: Labels) -> NDArray:
    groups = group_indices([one["label"] for one in examples], [one["domain"] for one in examples], labels)
    return balancing_weights(groups)[groups]


class Reweigh(TrainerCallback):
    """Trains with these weights in place of what the trainer makes of the domains."""

    def __init__(self, weights: NDArray) -> None:
        self.weights = weights.tolist()

    def on_train_begin(self, *_: Any, train_dataloader: Any = None, **__: Any) -> None:
        for row, weight in zip(train_dataloader.dataset, self.weights, strict=True):
            row.pop("log_prior", None)
            row["weight"] = weight


def measure(remedy: str, flags: Flags, agreement: float | None) -> Answers:
    """One run's answers, and those of the remedies that need no training of their own.

    The unshifted rows are the test rows weighted to training's `agreement`, or without one the validation rows.
    """
    run, callbacks = prepare(Settings(flags | QUIET)), []
    predictor, splits, labels = run.predictor, run.plan.splits, run.corpus.labels
    if remedy == RESAMPLED:
        weights = group_weights(splits["train"], labels)
        drawn = np.random.default_rng(flags["seed"]).choice(len(weights), len(weights), p=weights / weights.sum())
        splits["train"] = [splits["train"][row] | {"domain": ""} for row in drawn]
    elif remedy == REWEIGHTED:
        callbacks.append(Reweigh(group_weights(splits["train"], labels)))
    fit(run, *callbacks)

    models = {remedy: predictor.outputs}
    calibrations = {TFCD: run.settings.tfcd} if remedy == CAMIB else {}
    if remedy == CAMIB and agreement == WORD_AGREES:
        calibrations["`calibrate --shortcut_words`"] = TFCDConfig(shortcut_words=WORDS.values())
    for name, config in calibrations.items():
        models[name] = tfcd = predictor.tfcd(config)
        tfcd.calibrate(splits["validation"])

    # As in acc2_non0, rows with a neutral score are left out.
    scored = {name: [one for one in rows if one["label"] or not labels.is_regression] for name, rows in splits.items()}
    parts = dict(zip(PARTS, (scored["test"], scored["test" if agreement else "validation"]), strict=True))
    answers: Answers = {"groups": {part: [one["group"] for one in rows] for part, rows in parts.items()}}
    for name, model in models.items():
        right = is_right(model, parts["shifted"])
        unshifted = right * as_in_training(flags, parts["shifted"], agreement) if agreement else None
        unshifted = is_right(model, parts["unshifted"]) if unshifted is None else unshifted
        answers[name] = {"shifted": right, "unshifted": unshifted}
    if agreement == SEX_AGREES and remedy not in (NONE, RESAMPLED, REWEIGHTED):
        sexes = {row["id"]: row["sex"] for row in read_table(flags)}
        known = {name: [one | {"domain": sexes[one["id"]]} for one in rows] for name, rows in splits.items()}
        answers["probes"] = diagnose(predictor, known | {"validation": known["test"]})["domain_probes"]
    return answers


def read_table(flags: Flags) -> list[dict[str, Any]]:
    return list(map(json.loads, Path(flags["dataset"]).read_text().splitlines()))


def is_right(model: Callable[[list[Any]], NDArray], examples: list[Any]) -> NDArray:
    outputs = model(examples)
    is_high = outputs[:, 0] > 0 if outputs.shape[1] == 1 else outputs.argmax(1) == 1
    return 100.0 * (is_high == [one["label"] > 0 for one in examples])


def as_in_training(flags: Flags, examples: list[Any], agreement: float) -> NDArray:
    """Weights under which the shortcut holds in these examples as often as in training."""
    by_id = {row["id"]: row["agrees"] for row in read_table(flags)}
    agrees = np.array([by_id[one["id"]] for one in examples])
    return np.where(agrees, agreement / agrees.mean(), (1 - agreement) / (1 - agrees.mean()))


def compare(out: Path, arms: dict[str, Callable[[int], list[Flags]]], agreement: float | None) -> Iterator[list[str]]:
    """A line for each remedy, with its change from CaMIB. `arms` gives each trained one's flags for a seed's folds."""
    out.mkdir(parents=True, exist_ok=True)
    runs: dict[str, list[list[Answers]]] = {remedy: [[] for _ in SEEDS] for remedy in arms}
    for seed, (remedy, folds) in product(SEEDS, arms.items()):
        for fold, flags in enumerate(folds(seed)):
            path = out / f"{''.join(filter(str.isalpha, remedy)).lower()}-{seed}-{fold}"
            compute = partial(measure, remedy, flags | {"seed": seed, "output_dir": str(path)}, agreement)
            runs[remedy][seed].append(cached(path.with_suffix(".json"), compute))

    def pooled(remedy: str, key: str, part: str) -> NDArray:
        return np.array([np.concatenate([run[key][part] for run in folds]) for folds in runs[remedy]])

    for remedy, seeds in runs.items():
        if probes := [run["probes"] for folds in seeds for run in folds if "probes" in run]:
            means = {part: round(100 * float(np.mean([one[part] for one in probes])), 1) for part in probes[0]}
            print(f"{remedy}: a probe's accuracy on the domain, from each part, is {means}")
        for name in (key for key in seeds[0][0] if key not in ("groups", "probes")):
            line = [name]
            for part in PARTS:
                found, baseline = pooled(remedy, name, part), pooled(CAMIB, CAMIB, part)
                change = paired_bootstrap(found - baseline, pooled(CAMIB, "groups", part)[0].tolist())
                line += cells(found.mean(1), *change.values())
            yield line


def cells(by_seed: NDArray, change: float, low: float, high: float) -> list[str]:
    interval = f"{change:+.1f} ({low:+.1f} to {high:+.1f})" if low < high else ""
    return [f"{by_seed.mean():.1f} ± {by_seed.std(ddof=1):.1f}", interval]


def leaking_stream(data: Path, out: Path) -> Iterator[list[str]]:
    common = MOSI | {"dataset": str(data / "mosi-leaky" / "rows.jsonl")}
    arms = {NONE: {"variant": "plain"}, CAMIB: {}, "`--modalities text acoustic`": {"modalities": ["text", "acoustic"]}}
    return compare(out / "stream", {name: lambda _, own=own: [common | own] for name, own in arms.items()}, None)


def word(data: Path, out: Path) -> Iterator[list[str]]:
    common = MOSI | {"dataset": planted_word(data, out)}
    arms = {NONE: {"variant": "plain"}, CAMIB: {}, "`train --shortcut_words`": {"shortcut_words": [*WORDS.values()]}}
    arms |= dict.fromkeys((RESAMPLED, REWEIGHTED), {"domain_column": "weekday"})  # noqa: RUF024
    return compare(out / "word", {name: lambda _, own=own: [common | own] for name, own in arms.items()}, WORD_AGREES)


def sex(data: Path, out: Path) -> Iterator[list[str]]:
    def folds(seed: int, tied: bool = True, **own: Any) -> list[Flags]:
        tables = (tied_sex(data, out, seed, fold, tied) for fold in FOLDS)
        return [{"dataset": table, "modalities": ["acoustic"], "group_column": "speaker"} | own for table in tables]

    arms = {NONE: partial(folds, variant="plain"), CAMIB: folds}
    arms |= dict.fromkeys(("`--domain_column sex`", RESAMPLED, REWEIGHTED), partial(folds, domain_column="sex"))
    arms["CaMIB, on as many rows with no shortcut"] = partial(folds, tied=False)
    arms["The same, with `--domain_column sex`"] = partial(folds, tied=False, domain_column="sex")
    return compare(out / "sex", arms, SEX_AGREES)


def tweet_model_outputs(
    data: Path, out: Path, seed: int, variant: str, rows: Flags, split: str | None = None
) -> StoredOutputs:
    def collect() -> dict[str, Any]:
        if not (folder / RESULTS_FILE).exists():
            own = {"data_dir": str(data / "mmsd2"), "seed": seed, "variant": variant, "output_dir": str(folder)}
            train(MMSD | QUIET | own | {"debias": False})
        splits = load_corpus(DataArguments(**rows)).splits
        examples = texts_of([splits[split]] if split else splits.values())
        stored = Predictor.from_pretrained(folder).tfcd(TFCDConfig()).collect(examples)
        return {name: value for name, value in vars(stored).items() if isinstance(value, np.ndarray)}

    folder = out / f"mmsd2-{variant}-{seed}"
    arrays = cached(out / f"{Path(rows['dataset']).stem}-{split or 'all'}-{variant}-{seed}.json", collect)
    return StoredOutputs(SARCASM_CLASSES, **{name: np.array(value) for name, value in arrays.items()})


def draws_from(stored: StoredOutputs, seed: int, side: NDArray | None) -> Draws:
    """Rows to calibrate on, and the rest. With a Boolean `side`, the two come from opposite sides, each in turn."""
    if side is None:
        return next(iter(new_domain(stored, CALIBRATION_ROWS, DRAWS, seed).values()))
    random, sides = np.random.default_rng(seed), [np.flatnonzero(side), np.flatnonzero(~side)]
    pairs = [sides, sides[::-1]] * (DRAWS // 2)
    return [(stored.take(random.permutation(one)[:CALIBRATION_ROWS]), stored.take(other)) for one, other in pairs]


def lean_and_controls(stored: StoredOutputs, draws: Draws) -> dict[str, float]:
    """The model's lean and ranking on a new domain, and what a logistic fit and the best possible threshold gain."""

    def margins(rows: StoredOutputs) -> NDArray:
        return np.diff(rows.outputs)

    def gain(rows: StoredOutputs, predicted: NDArray) -> float:
        before, after = (f1_score(rows.targets, one, average="macro") for one in (margins(rows) > 0, predicted))
        return after - before

    fits = [LogisticRegression(class_weight="balanced").fit(margins(rows), rows.targets) for rows, _ in draws]
    by_fit = [gain(rest, fit.predict(margins(rest))) for fit, (_, rest) in zip(fits, draws, strict=True)]
    return {
        "predicted positive": np.mean(margins(stored) > 0),
        "truly positive": stored.targets.mean(),
        "area under the ROC curve": roc_auc_score(stored.targets, margins(stored)),
        "logistic fit": np.mean(by_fit),
        "best threshold": max(gain(stored, margins(stored) > one) for one in margins(stored)),
    }


def other_domain(data: Path, out: Path, rows: Flags, apart: str | None = None) -> Iterator[list[str]]:
    """Macro F1 has no value for each row, so these intervals are of the seeds alone. `apart` names a group."""
    groups = [row.get("group") for split in load_corpus(DataArguments(**rows)).splits.values() for row in split]
    side, controls = None if apart is None else np.array(groups) == apart, []
    remedies = {"none": CAMIB, "no_offsets": TFCD, "no_words": "With offsets for classes alone"}
    remedies |= {"shrunk": "`calibrate`", "threshold": REWEIGHTED}
    found = np.zeros((1 + len(remedies), len(PARTS), len(SEEDS)))  # The first line is `plain`.
    tweets = {"dataset": "mmsd2", "data_dir": str(data / "mmsd2")}
    for seed, (variant, lines) in product(SEEDS, {"plain": [(0, "none")], "camib": [*enumerate(remedies, 1)]}.items()):
        outputs_on = partial(tweet_model_outputs, data, out, seed, variant)
        home, draws = outputs_on(tweets, "test"), draws_from(outputs_on(rows), seed, side)
        if variant == "camib":
            controls.append(lean_and_controls(outputs_on(rows), draws))
        for fitted, rest in draws:
            corrections = corrections_for(fitted)
            for (line, name), (part, stored) in product(lines, enumerate((rest, home))):
                outputs = stored.debiased(corrections[name])
                found[line, part, seed] += 100 * score(outputs, stored.targets, stored.labels)["f1_macro"] / DRAWS
    print({name: round(100 * float(np.mean([one[name] for one in controls])), 1) for name in controls[0]})
    for name, scores, changes in zip([NONE, *remedies.values()], found, found - found[1], strict=True):
        margins = stats.t.ppf(0.975, len(SEEDS) - 1) * stats.sem(changes, axis=1)
        parts = zip(scores, changes.mean(1), margins, strict=True)
        yield [name, *(cell for one, mean, by in parts for cell in cells(one, mean, mean - by, mean + by))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="holds mosi/, mosi-leaky/, ravdess/, mmsd2/, and a folder for each new domain"
    )
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "cases", nargs="*", help="stream, word, sex, mustard, shows, ur_funny or isarcasmeval; by default, all"
    )
    arguments = parser.parse_args()
    keep_freed_memory()
    data, tweets = arguments.data, str(arguments.data / "isarcasmeval" / "task_A_En_test.csv")
    mustard, funny = ({"dataset": name, "data_dir": str(data / name)} for name in ("mustard", "ur_funny"))
    cases: dict[str, Any] = {
        "stream": leaking_stream,
        "word": word,
        "sex": sex,
        "mustard": partial(other_domain, rows=mustard),
        "shows": partial(other_domain, rows=mustard, apart="FRIENDS"),
        "ur_funny": partial(other_domain, rows=funny),
        "isarcasmeval": partial(other_domain, rows={"dataset": tweets, "label_column": "sarcastic"}),
    }
    lines = [[name, *line] for name in arguments.cases or cases for line in cases[name](data, arguments.out)]
    for line in (["Shortcut", "Remedy", "Shifted", "Change", "Unshifted", "Change"], ["---"] * 6, *lines):
        print(f"| {' | '.join(line)} |")


if __name__ == "__main__":
    main()
