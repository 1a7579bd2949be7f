"""A table's labels as the class indices or scores of a model."""

from collections.abc import Mapping
from typing import Any

from hf_camib.data.tables.cells import is_empty
from hf_camib.data.tables.label_words import LabelKey, is_negated, label_key, meaning, shown, task_of
from hf_camib.example import Labels
from hf_camib.runtime.errors import InputError

NO_LABEL = {"na", "n/a", "#n/a", "nan", "null", "-", "?"}


def read_label(cell: Any, where: str) -> LabelKey:
    if isinstance(cell, list | dict) or hasattr(cell, "shape"):
        raise InputError(f"{where}: the label {cell!r:.40} must be one number, boolean or word.")
    if is_empty(cell) or (key := label_key(cell)) in NO_LABEL:
        found = "" if is_empty(cell) else f" ({cell!r})"
        raise InputError(f"{where} has no label{found}. Fill it in or remove the row.")
    return key


class LabelMapper:
    """Maps labels one at a time, and remembers them so that two different ones are not merged by accident."""

    def __init__(self, labels: Labels, positive_label: str | None = None) -> None:
        self._labels = labels
        self._names = {label_key(name): index for index, name in enumerate(labels.names)}
        self._positive = None if positive_label is None else label_key(positive_label)
        if self._positive is not None and len(labels.names) != 2:
            raise InputError("--positive_label is for a model with two classes. Leave it out.")
        if self._positive is not None and self._names.get(self._positive) == 0:
            raise InputError(f"The model's positive class is {labels.names[1]!r}. Leave out --positive_label.")
        self._seen: dict[LabelKey, int] = {}

    def __call__(self, key: LabelKey, where: str) -> int | float:
        if self._labels.range is not None:
            return check_score(key, self._labels.range, where)
        if key not in self._seen:
            self._seen[key] = self._class_of(key, where)
        return self._seen[key]

    def check_column(self, column: str) -> None:
        if is_negated(column) and self._positive is None and task_of(self._names) and len(self._names) == 2:
            raise InputError(
                f"A yes in the column {column!r} may not mean {self._labels.names[1]!r}. "
                "Name the label that does with --positive_label."
            )

    def _class_of(self, key: LabelKey, where: str) -> int:
        names = self._labels.names
        index: int | None
        if self._positive is not None:
            index = int(key == self._positive)
        else:
            index = self._names[key] if key in self._names else self._by_meaning(key)
        if index is None:
            remedy = "Use those names" + (", or name the positive one with --positive_label" * (len(names) == 2))
            raise InputError(f"{where}: the label {shown(key)!r} is not one of {', '.join(names)}. {remedy}.")
        for other, taken in self._seen.items():
            if taken == index and (self._positive is not None or {type(key), type(other)} == {float}):
                raise InputError(
                    f"{where}: the labels {shown(other)!r} and {shown(key)!r} would both mean {names[index]!r}. "
                    "Use one label for each class, and check --positive_label."
                )
        return index

    def _by_meaning(self, key: LabelKey) -> int | None:
        numbered = any(isinstance(name, float) for name in self._names)
        if len(self._names) != 2:
            return int(key) if not numbered and key in range(len(self._names)) else None
        said = meaning(key)
        task = task_of(self._names)
        if said is None or (said[0] and task and said[0] != task):
            return None
        sides = _sides(self._names)
        if len(sides) == 2:
            return sides[said[1]]
        return None if numbered or (said[0] and not task) else said[1]


def _sides(names: Mapping[LabelKey, int]) -> dict[int, int]:
    return {said[1]: index for name, index in names.items() if (said := meaning(name))}


def check_score(key: LabelKey, bounds: tuple[float, float], where: str) -> float:
    if isinstance(key, str):
        raise InputError(f"{where}: the label {key!r} is not a number, but scores are expected.")
    if not bounds[0] <= key <= bounds[1]:
        raise InputError(
            f"{where}: the score {shown(key)} is outside the label range, {bounds[0]:g} to {bounds[1]:g}. "
            "Correct it or, when training, widen --label_range."
        )
    return key
