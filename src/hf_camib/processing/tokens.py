"""Words and context to token ids, remembering which word each token came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

NO_WORD = -1


@dataclass
class Tokens:
    ids: list[int]
    type_ids: list[int]
    word_index: NDArray[np.int64]  # Into the context's words and then the text's; NO_WORD for special tokens.
    truncated: bool


class PairTokenizer:
    """Encodes a text, or a context and a text as a pair. Overlong input loses the oldest context first.

    No truncation strategy of the stock tokenizers cuts one side's start and then the other's end, so this learns
    where a tokenizer puts its special tokens, and joins the two sides itself.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._single, self._pair = (self._learn_template(*sample) for sample in (("a",), ("a", "a")))

    def _learn_template(self, *sample: str) -> list[tuple[int | None, int, int]]:
        """A (side, id, type) for each special token, whose side is `None`, and one for each side's tokens."""
        encoding = self.tokenizer(*sample).encodings[0]
        slots = list(zip(encoding.sequence_ids, encoding.ids, encoding.type_ids, strict=True))
        return [slot for at, slot in enumerate(slots) if slot[0] is None or at == 0 or slots[at - 1][0] != slot[0]]

    def __call__(self, contexts: Sequence[list[str]], texts: Sequence[list[str]], max_length: int) -> list[Tokens]:
        sides = [*texts, *(context for context in contexts if context)]
        encodings = self.tokenizer.__call__(
            [" ".join(words) for words in sides], add_special_tokens=False, return_attention_mask=False, verbose=False
        ).encodings
        pieces = [
            (found.ids, _word_of_token(words, found.offsets)) for words, found in zip(sides, encodings, strict=True)
        ]
        context_pieces = iter(pieces[len(texts) :])
        no_pieces: tuple[list[int], NDArray[np.int64]] = ([], np.empty(0, dtype=np.int64))
        return [
            self._join(next(context_pieces) if context else no_pieces, (ids, words + len(context)), max_length)
            for context, (ids, words) in zip(contexts, pieces, strict=False)
        ]

    def _join(
        self, context: tuple[list[int], NDArray[np.int64]], text: tuple[list[int], NDArray[np.int64]], max_length: int
    ) -> Tokens:
        kept_context = min(len(context[0]), max_length - (len(self._pair) - 2) - len(text[0]))
        if kept_context > 0:
            template, sides = self._pair, [(context[0][-kept_context:], context[1][-kept_context:]), text]
        else:
            room = max_length - (len(self._single) - 1)
            template, sides = self._single, [(text[0][:room], text[1][:room])]
        ids: list[int] = []
        type_ids: list[int] = []
        word_index = []
        for side, special_id, type_id in template:
            side_ids, side_words = ([special_id], np.array([NO_WORD])) if side is None else sides[side]
            ids += side_ids
            type_ids += [type_id] * len(side_ids)
            word_index.append(side_words)
        truncated = sum(len(side_ids) for side_ids, _ in sides) < len(context[0]) + len(text[0])
        return Tokens(ids, type_ids, np.concatenate(word_index), truncated)


def _word_of_token(words: list[str], offsets: list[tuple[int, int]]) -> NDArray[np.int64]:
    """By each token's last character. A token that is only the space before a word belongs to that word."""
    starts_of_next = list(accumulate(len(word) + 1 for word in words))[:-1]
    return np.searchsorted(starts_of_next, [end for _, end in offsets], side="right")
