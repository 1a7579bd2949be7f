"""TFCD's settings."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from hf_camib.runtime.errors import InputError
from hf_camib.runtime.ranges import POSITIVE, check_ranges

METHODS = ("shrunk", "grid", "fixed")
MASKINGS = ("lexicon", "none", "all", "random")


@dataclass(frozen=True, kw_only=True)
class TFCDConfig:
    """How the counterfactuals are made, and how their weights are chosen.

    Args:
        method: "shrunk" fits a smooth loss under a prior of no correction, "grid" is the paper's search, and
            "fixed" takes `alpha` and `beta` as given.
        alpha: The weight of the label bias, for "fixed".
        beta: The weight of the word bias, for "fixed".
        label_bias: Whether to subtract the label bias (the paper's Table 4).
        word_bias: Whether to subtract the word bias (Table 4), and to allow offsets for words.
        offsets: Whether "shrunk" may add an offset for each class and common word, or to the score, on a new domain.
        masking: Which words the word-bias pass hides: those of the "lexicon", "none", "all" or "random" (Table 6).
        lexicon: The main-content words. `None` takes VADER's.
        shortcut_words: Words, hashtags or emoji to remove from every input before the model sees it.
        prior_sd: The standard deviation of the prior on alpha and beta, for "shrunk".
        seed: Seeds "random" masking.
    """

    method: str = "shrunk"
    alpha: float | None = None
    beta: float | None = None
    label_bias: bool = True
    word_bias: bool = True
    offsets: bool = True
    masking: str = "lexicon"
    lexicon: Collection[str] | None = None
    shortcut_words: Collection[str] = ()
    prior_sd: float = 0.2
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value, choices in (("method", self.method, METHODS), ("masking", self.masking, MASKINGS)):
            if value not in choices:
                raise InputError(f"TFCD's {name} must be one of {', '.join(choices)}, but is {value!r}.")
        check_ranges(vars(self), {"prior_sd": POSITIVE})
        self._check_weight("alpha", "label_bias")
        self._check_weight("beta", "word_bias")
        object.__setattr__(self, "shortcut_words", _checked_words("shortcut_words", self.shortcut_words))
        if self.lexicon is not None:
            if self.masking != "lexicon":
                raise InputError(f"masking={self.masking!r} uses no lexicon. Leave one of the two out.")
            object.__setattr__(self, "lexicon", _checked_words("lexicon", self.lexicon))
            if not self.lexicon:
                raise InputError("lexicon must be a list of one or more words, or None for VADER's.")

    def _check_weight(self, name: str, switch: str) -> None:
        weight = getattr(self, name)
        if self.method == "fixed" and getattr(self, switch):
            if weight is None or not math.isfinite(weight):
                raise InputError(f"method='fixed' needs a number for {name}. The paper's are alpha=0.6 and beta=0.4.")
        elif weight is not None:
            raise InputError(f"{name} is used only with method='fixed' and {switch}=True. Set those, or leave it out.")


def _checked_words(name: str, words: Collection[str]) -> tuple[str, ...]:
    if isinstance(words, str):
        raise InputError(f"{name} must be a list of one or more words, but is the string {words!r}.")
    for word in (words := tuple(words)):
        if not isinstance(word, str) or len(word.split()) != 1:
            raise InputError(f"Each entry of {name} must be one word, but one is {word!r}.")
    return words
