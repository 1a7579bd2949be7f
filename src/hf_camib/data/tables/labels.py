"""What a table's labels mean, and which class index or score of a model each one is."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from hf_camib.data.parsing import as_number
from hf_camib.data.tables.cells import is_empty
from hf_camib.data.tables.columns import plain_name
from hf_camib.example import Labels
from hf_camib.runtime.errors import InputError

LabelKey = float | str

# With the booleans that spreadsheets write in the commonest other languages.
YES = {1.0, "true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar", "ja", "oui"}
NO = {0.0, -1.0, "false", "f", "no", "n", "falsch", "faux", "falso", "onwaar", "nein", "non"}
NO_LABEL = {"na", "n/a", "#n/a", "nan", "null", "?", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
NEGATION = re.compile(r"(?:is_)?(?:not|non|no|un)_?(.+)")
TASK_WORDS = {
    **dict.fromkeys(("sarcasm", "sarcastic", "sarc", "irony", "ironic"), "sarcasm"),
    **dict.fromkeys(("humor", "humour", "humorous", "funny", "joke"), "humor"),
    **dict.fromkeys(("sentiment", "polarity", "positive", "pos", "negative", "neg"), "sentiment"),
}


def spelling(cell: Any) -> str:
    """A label's word, without the full stop, comma or quotation marks that a slip of the hand left round it."""
    text = unicodedata.normalize("NFKC", str(cell)).strip()
    return text.strip("\"'").rstrip(".,;") if any(map(str.isalpha, text)) else text


def label_key(cell: Any) -> LabelKey:
    """`1`, `1.0` and `1,0` are one label; so are `Not funny`, `not_funny` and `not funny.`."""
    number = as_number(cell)
    if number is not None:
        return number + 0.0  # Turns -0.0 into 0.0.
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", spelling(cell).casefold()).strip()


def shown(key: LabelKey) -> str:
    return key if isinstance(key, str) else f"{key:.15g}"


def meaning(key: LabelKey) -> tuple[str | None, int] | None:
    """The task that a label speaks of (none for a plain yes or no) and its class, if it is a known word."""
    if key in YES or key in NO:
        return None, int(key in YES)
    word = plain_name(key)
    if word in TASK_WORDS:
        return TASK_WORDS[word], int(word not in ("negative", "neg"))
    negated = NEGATION.fullmatch(word)
    if negated and TASK_WORDS.get(negated[1]) in ("sarcasm", "humor"):
        return TASK_WORDS[negated[1]], 0
    return None


def positive_of(first: LabelKey, second: LabelKey) -> LabelKey | None:
    """The positive one of two labels, where their words leave no doubt."""
    for yes, no in ((first, second), (second, first)):
        said, other = meaning(yes), meaning(no)
        if said and said[1] == 1 and (other == (said[0], 0) or (other is None and said[0] in ("sarcasm", "humor"))):
            return yes
        negated = NEGATION.fullmatch(plain_name(no))
        if negated and negated[1] == plain_name(yes):
            return yes
    return None


def is_negated(column: str) -> bool:
    """Whether a column's name, like `not_sarcastic`, turns its yes and no round."""
    words = plain_name(column).split("_")
    return bool({"not", "non", "no", "unfunny", "literal", "sincere", "serious", "negative"} & set(words))


def task_of(keys: Iterable[LabelKey], column: str = "") -> str | None:
    """The one task that the labels' words and their column's name speak of, if there is just one."""
    tasks = {said[0] for key in keys if (said := meaning(key)) and said[0]}
    tasks |= {TASK_WORDS[word] for word in plain_name(column).split("_") if word in TASK_WORDS}
    return tasks.pop() if len(tasks) == 1 else None


def read_label(cell: Any, where: str) -> LabelKey | None:
    if isinstance(cell, list | dict) or hasattr(cell, "shape"):
        raise InputError(f"{where}: the label {cell!r:.40} must be one number, boolean or word.")
    if cell == "-":
        raise InputError(f"{where}: the label '-' could mean negative or no label. Spell it out, or leave it empty.")
    return None if is_empty(cell) or (key := label_key(cell)) in NO_LABEL else key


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
            # Two words may be synonyms. Two numbers are not, and -1 beside a word marks a row with no label.
            differ = self._positive is not None or {type(key), type(other)} == {float} or -1 in (key, other)
            if taken == index and differ:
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
        sides = {known[1]: index for name, index in self._names.items() if (known := meaning(name))}
        if len(sides) == 2:
            return sides[said[1]]
        return None if numbered or (said[0] and not task) else said[1]


def check_score(key: LabelKey, bounds: tuple[float, float], where: str) -> float:
    if isinstance(key, str):
        raise InputError(f"{where}: the label {key!r} is not a number, but scores are expected.")
    if not bounds[0] <= key <= bounds[1]:
        raise InputError(
            f"{where}: the score {shown(key)} is outside the label range, {bounds[0]:g} to {bounds[1]:g}. "
            "Correct it or, when training, widen --label_range."
        )
    return key
