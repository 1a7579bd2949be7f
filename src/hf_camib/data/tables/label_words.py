"""What labels mean: which spellings are one label, which side of a yes-or-no question each is on, and its task."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from hf_camib.data.parsing import as_number
from hf_camib.data.tables.columns import plain_name

LabelKey = float | str

# With the booleans that spreadsheets write in the commonest other languages.
YES = {1.0, "true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar", "ja", "oui"}
NO = {0.0, -1.0, "false", "f", "no", "n", "falsch", "faux", "falso", "onwaar", "nein", "non"}
NEGATION = re.compile(r"(?:is_)?(?:not|non|no|un)_?(.+)")
TASK_WORDS = {
    **dict.fromkeys(("sarcasm", "sarcastic", "sarc", "irony", "ironic"), "sarcasm"),
    **dict.fromkeys(("humor", "humour", "humorous", "funny", "joke"), "humor"),
    **dict.fromkeys(("sentiment", "polarity", "positive", "pos", "negative", "neg"), "sentiment"),
}


def label_key(cell: Any) -> LabelKey:
    """`1`, `1.0` and `1,0` are one label; so are `Not funny` and `not_funny`."""
    number = as_number(cell)
    if number is not None:
        return number + 0.0  # Turns -0.0 into 0.0.
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", unicodedata.normalize("NFKC", str(cell)).casefold()).strip()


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
