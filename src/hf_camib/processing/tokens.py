"""Words and context to token ids, remembering which word each token came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

NO_WORD = -1
_SYMBOLS = regex.compile(r"(?:(?=[\p{So}\p{Extended_Pictographic}])\X)+")


@dataclass
class Tokens:
    ids: list[int]
    type_ids: list[int]
    word_index: NDArray[np.int64]  # Into the context's words and then the text's; NO_WORD for special tokens.
    truncated: bool
    unknown_share: float  # Of the text's characters, those in unknown tokens. 1 for a text with no tokens.


NO_TOKENS = Tokens([], [], np.empty(0, dtype=np.int64), False, 0.0)


class _Side(NamedTuple):
    ids: list[int]
    word_index: NDArray[np.int64]
    unknown_share: float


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
        sides = self._encode([*texts, *(context for context in contexts if context)])
        context_sides, no_context = iter(sides[len(texts) :]), _Side([], NO_TOKENS.word_index, 0)
        return [
            self._join(next(context_sides) if context else no_context, text, len(context), max_length)
            for context, text in zip(contexts, sides, strict=False)
        ]

    def _encode(self, texts: Sequence[list[str]], split_symbols: bool = True) -> list[_Side]:
        encodings = self.tokenizer.__call__(
            [" ".join(words) for words in texts], add_special_tokens=False, return_attention_mask=False, verbose=False
        ).encodings
        unknown_id, sides = self.tokenizer.unk_token_id, []
        for words, encoding in zip(texts, encodings, strict=True):
            ids, offsets = encoding.ids, encoding.offsets
            side = _Side(ids, _word_of_token(words, offsets), 0.0 if ids else 1.0)
            if unknown_id in ids:
                is_unknown, sizes = np.array(ids) == unknown_id, np.diff(offsets)[:, 0]
                side = side._replace(unknown_share=float(sizes[is_unknown].sum() / max(sizes.sum(), 1)))
                # WordPiece gives up on a whole word for one unknown character, such as an emoji that touches it.
                spaced = list(words)
                for index in set(side.word_index[is_unknown]) if split_symbols else ():
                    spaced[index] = _SYMBOLS.sub(r" \g<0> ", words[index]).strip()
                side = side if spaced == words else self._encode([spaced], split_symbols=False)[0]
            sides.append(side)
        return sides

    def _join(self, context: _Side, text: _Side, context_words: int, max_length: int) -> Tokens:
        kept_context = min(len(context.ids), max_length - (len(self._pair) - 2) - len(text.ids))
        template = self._pair if kept_context > 0 else self._single
        room = max_length - (len(self._single) - 1)
        sides = [(context.ids[-kept_context:], context.word_index[-kept_context:])] if kept_context > 0 else []
        sides.append((text.ids[:room], text.word_index[:room] + context_words))
        ids: list[int] = []
        type_ids: list[int] = []
        word_index = []
        for side, special_id, type_id in template:
            side_ids, side_words = ([special_id], np.array([NO_WORD])) if side is None else sides[side]
            ids += side_ids
            type_ids += [type_id] * len(side_ids)
            word_index.append(side_words)
        truncated = sum(len(side_ids) for side_ids, _ in sides) < len(context.ids) + len(text.ids)
        return Tokens(ids, type_ids, np.concatenate(word_index), truncated, text.unknown_share)


def _word_of_token(words: list[str], offsets: list[tuple[int, int]]) -> NDArray[np.int64]:
    """By each token's last character. A token that is only the space before a word belongs to that word."""
    starts_of_next = list(accumulate(len(word) + 1 for word in words))[:-1]
    return np.searchsorted(starts_of_next, [end for _, end in offsets], side="right")
