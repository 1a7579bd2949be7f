"""`CamibProcessor`'s counterpart for any other Hugging Face sequence classifier."""

from collections.abc import Sequence
from os import PathLike
from threading import Lock
from typing import Any

import numpy as np

from hf_camib.example import Example, example_context, words_of
from hf_camib.processing.collation import Encoded
from hf_camib.processing.processor import MAX_TEXT_CHARACTERS, MAX_UNKNOWN_SHARE, CamibProcessor
from hf_camib.runtime.errors import InputError
from hf_camib.tfcd import TextClassifier

_TOKENIZER_LOCK = Lock()  # A tokenizer keeps each call's truncation setting as its own state.


class ClassifierProcessor(CamibProcessor):
    """Transcribes recordings as for a CaMIB text model, but tokenises exactly as `text-classification` does."""

    def __init__(self, classifier: TextClassifier) -> None:
        super().__init__(None, classifier.max_length, reads_context=False)  # The parent would need token offsets.
        self.tokenizer, self.can_pad = classifier.tokenizer, classifier.can_pad

    def encode(self, examples: Sequence[Example], cache: bool = False) -> list[Encoded]:
        return [self._encode(example) for example in self.read(examples, cache)]

    def _encode(self, example: Example) -> Encoded:
        words = words_of(example)
        # A tokenizer with no special tokens makes nothing of an empty text, and no model can run on nothing.
        text = (" ".join(words) if "words" in example else example.get("text")) or " "
        with example_context(example):
            self._check(example)
            if len(text) > MAX_TEXT_CHARACTERS:
                raise InputError(f"its text has {len(text)} characters, past the limit of {MAX_TEXT_CHARACTERS}.")
        with _TOKENIZER_LOCK:
            tokens = self.tokenizer(text, verbose=False)
            if truncated := len(tokens["input_ids"]) > self.max_length:
                tokens = self.tokenizer(text, truncation=True, max_length=self.max_length)
        ids = tokens["input_ids"]
        word_tokens = len(ids) - self.tokenizer.num_special_tokens_to_add()
        unknown = ids.count(self.tokenizer.unk_token_id) > MAX_UNKNOWN_SHARE * word_tokens
        kept = slice(self.max_length) if self.tokenizer.truncation_side == "right" else slice(-self.max_length, None)
        return {
            "input_ids": ids,
            "token_type_ids": tokens.get("token_type_ids", [0] * len(ids)),
            "word_index": np.arange(len(words))[kept],  # Not by token: the words that may have been read.
            "streams": {},
            "length": len(ids),
            "truncated": truncated,
            "unreadable": not words or not word_tokens or unknown,
            "missing": [],
        }

    def save_pretrained(self, save_directory: str | PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> Any:
        return self.tokenizer.save_pretrained(save_directory, push_to_hub=push_to_hub, **kwargs)
