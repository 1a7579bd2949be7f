"""From all of a table's labels to what a model should predict."""

import difflib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hf_camib.data.tables.columns import plain_name
from hf_camib.data.tables.labels import (
    NO,
    YES,
    LabelKey,
    LabelMapper,
    check_score,
    is_negated,
    label_key,
    positive_of,
    shown,
    spelling,
    task_of,
)
from hf_camib.data.tables.options import TableOptions
from hf_camib.example import HUMOR_CLASSES, SARCASM_CLASSES, Labels
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import logger

MAX_CLASSES = 100
MAX_NUMBERED_CLASSES = 20
RARE = 0.1  # A label with at most this share of another's rows may be a mistyping of it.
SCORE_COLUMNS = {"rating", "stars", "score"}
TASK_CLASSES = {"sarcasm": SARCASM_CLASSES, "humor": HUMOR_CLASSES, "sentiment": Labels(("negative", "positive"))}


@dataclass
class LabelSurvey:
    """The labels met in a source, with each one's first spelling and place."""

    column: str = ""
    declared: Sequence[str] = ()  # Class names that the source stores.
    counts: Counter[LabelKey] = field(default_factory=Counter)
    names: dict[LabelKey, str] = field(default_factory=dict)
    places: dict[LabelKey, str] = field(default_factory=dict)

    def add(self, key: LabelKey, cell: Any, where: str) -> None:
        if key not in self.counts:
            self.names[key] = shown(key) if isinstance(key, float) else spelling(cell)
            self.places[key] = where
        self.counts[key] += 1


@dataclass(frozen=True)
class LabelScheme:
    labels: Labels
    task: str | None
    values: dict[LabelKey, Any]  # The class index or score of each label met.


def infer_labels(survey: LabelSurvey, options: TableOptions, task: str | None, known: Labels | None) -> LabelScheme:
    """Decide between classes and scores, and say what was decided. A `known` scheme is kept if the labels fit it."""
    _refuse_mixture(survey)
    task = task or task_of(survey.counts, survey.column)
    scheme = None if known is None else _keep(known, survey, options, task)
    if scheme is None:
        if len(survey.counts) < 2:
            raise InputError(f"Every row has the same label in {survey.column!r}, so there is nothing to learn.")
        scheme = (_scores if _are_scores(survey, options) else _classes)(survey, options, task)
    logger.info(_summary(scheme, survey))
    return scheme


def _refuse_mixture(survey: LabelSurvey) -> None:
    kinds = [[key for key in survey.counts if isinstance(key, kind)] for kind in (str, float)]
    if all(kinds) and not survey.declared:
        odd = min(kinds, key=lambda keys: sum(survey.counts[key] for key in keys))[0]
        raise InputError(
            f"{survey.places[odd]}: the label {survey.names[odd]!r} makes the column {survey.column!r} a mixture of "
            "numbers and words. Use one or the other."
        )


def _are_scores(survey: LabelSurvey, options: TableOptions) -> bool:
    if options.wants_scores or options.problem_type or options.positive_label is not None or survey.declared:
        return options.wants_scores
    numbers = sorted(key for key in survey.counts if isinstance(key, float))
    if any(not number.is_integer() for number in numbers):
        return True
    if len(numbers) > 2 and SCORE_COLUMNS & set(plain_name(survey.column).split("_")):
        return True
    return len(numbers) > MAX_NUMBERED_CLASSES and numbers != list(range(len(numbers)))


def _keep(known: Labels, survey: LabelSurvey, options: TableOptions, task: str | None) -> LabelScheme | None:
    known_task = task_of(map(label_key, known.names))
    if known.is_regression:
        fits = _are_scores(survey, options) or (len(survey.counts) > 2 and not options.problem_type)
        fits = fits and tuple(options.label_range or known.range or ()) == tuple(known.range or ())
    else:
        fits = not _are_scores(survey, options) and not (task and known_task and task != known_task)
    try:
        mapper = LabelMapper(known, options.positive_label)
        mapper.check_column(survey.column)
        values = {key: mapper(key, where) for key, where in survey.places.items()} if fits else {}
    except InputError:
        return None
    # Numbers stand for a model's named classes only if there are as many of them.
    named = known.is_regression or values.keys() <= set(map(label_key, known.names))
    if fits and (named or len(set(values.values())) == len(known.names)):
        return LabelScheme(known, task or known_task, values)
    return None


def _scores(survey: LabelSurvey, options: TableOptions, task: str | None) -> LabelScheme:
    low, high = options.label_range or (-math.inf, math.inf)
    values = {key: check_score(key, (low, high), where) for key, where in survey.places.items()}
    if options.label_range is None:
        low, high = math.floor(min(values.values())), math.ceil(max(values.values()))
        if low < 0 < high:  # Zero is then neutral, and must stay the midpoint.
            low, high = min(low, -high), max(-low, high)
        logger.info(f"Taking the scale to run from {low} to {high}. If it does not, pass --label_range.")
    return LabelScheme(Labels(range=(float(low), float(high))), task, values)


def _classes(survey: LabelSurvey, options: TableOptions, task: str | None) -> LabelScheme:
    names = {label_key(name): name for name in survey.declared}
    names |= {key: survey.names[key] for key in sorted(survey.counts.keys() - names.keys())}  # type: ignore[type-var]
    keys = list(names)
    if len(keys) > MAX_CLASSES:
        raise InputError(
            f"The column {survey.column!r} has {len(keys)} different labels, and the limit is {MAX_CLASSES} classes. "
            "Name another with --label_column or, for scores, pass --problem_type regression."
        )
    if len(keys) > 2 and not survey.declared and not options.problem_type:
        _refuse_mistyped(survey)
    if len(keys) == 2:
        positive = _positive(names, survey, options)
        keys.sort(key=lambda key: key == positive)
    elif options.positive_label is not None:
        raise InputError(f"--positive_label is for two classes, but the labels are {_counted(survey)}.")
    elif isinstance(keys[0], float) and not options.problem_type:
        logger.info("Reading the numbers as classes. If they are ratings, pass --problem_type regression.")
    labels = Labels(names=tuple(names[key] for key in keys))
    # Labels that were turned round keep their own names, so that `evaluate` reads the same file the same way.
    if task in TASK_CLASSES and len(keys) == 2 and keys[0] in NO and keys[1] in YES:
        labels = TASK_CLASSES[task]
    return LabelScheme(labels, task, {key: index for index, key in enumerate(keys)})


def _refuse_mistyped(survey: LabelSurvey) -> None:
    """A label that one row has, or a rare one that is spelt nearly as a common one, would become a class."""
    for key, count in survey.counts.items():
        common = [survey.names[other] for other, rows in survey.counts.items() if count <= RARE * rows]
        name = survey.names[key]
        close = [] if any(map(str.isdigit, name)) else difflib.get_close_matches(name, common, n=1, cutoff=0.85)
        if close or (common and count == 1):
            raise InputError(
                f"{survey.places[key]}: the label {name!r} looks mistyped, among {_counted(survey)}. "
                "Correct it or, if it is a class, pass --problem_type classification."
            )


def _positive(names: dict[LabelKey, str], survey: LabelSurvey, options: TableOptions) -> LabelKey:
    first, second = names
    choices = f"{names[first]!r} or {names[second]!r}"
    if options.positive_label is not None:
        if (positive := label_key(options.positive_label)) not in names:
            raise InputError(f"--positive_label {options.positive_label} is not a label. Choose {choices}.")
        return positive
    found = None if is_negated(survey.column) and names.keys() <= YES | NO else positive_of(first, second)
    if found is None and not survey.declared:
        raise InputError(
            f"Cannot tell which label in the column {survey.column!r} is the positive class, the one that precision, "
            f"recall and F1 are about. Pass --positive_label with {choices}."
        )
    return second if found is None else found


def _counted(survey: LabelSurvey) -> str:
    return ", ".join(f"{survey.names[key]!r} ({count})" for key, count in survey.counts.most_common(10))


def _summary(scheme: LabelScheme, survey: LabelSurvey) -> str:
    if scheme.labels.is_regression:
        return f"Labels: {scheme.labels}."
    parts = []
    for key in sorted(survey.counts, key=scheme.values.__getitem__):
        name, count = scheme.labels.names[scheme.values[key]], survey.counts[key]
        reading = name if label_key(name) == key else f"{survey.names[key]} = {name}"
        parts.append(f"{reading} ({count} rows)" if count > 1 else f"{reading} (only in {survey.places[key]})")
    positive = f" The positive class is {scheme.labels.names[1]!r}." if len(scheme.labels.names) == 2 else ""
    return f"Labels: {', '.join(parts)}.{positive}"
