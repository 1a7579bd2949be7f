"""`CamibProcessor`'s counterpart for any other Hugging Face sequence classifier."""

from collections.abc import Sequence
from os import PathLike
from threading import Lock
from typing import Any

import numpy as np

from hf_camib.example import Example, context_words_of, example_context, words_of
from hf_camib.processing.collation import Encoded
from hf_camib.processing.processor import MAX_TEXT_CHARACTERS, MAX_UNKNOWN_SHARE, CamibProcessor
from hf_camib.runtime.errors import InputError
from hf_camib.tfcd import TextClassifier

_TOKENIZER_LOCK = Lock()  # A tokenizer keeps each call's truncation setting as its own state.


class ClassifierProcessor(CamibProcessor):
    """Transcribes recordings as for a CaMIB text model, but tokenises exactly as `text-classification` does.

    A context misleads a model that was trained on single texts, so it is left out, unless the config's `reads_context`
    says otherwise or the calibration is one of `TFCD(model)`, which reads the context and the text as a pair.
    """

    def __init__(self, classifier: TextClassifier) -> None:
        super().__init__(None, classifier.max_length)  # The parent would need token offsets.
        config = classifier.model.config
        self.reads_context = getattr(config, "reads_context", bool(getattr(config, "tfcd", None)))
        self.tokenizer, self.can_pad = classifier.tokenizer, classifier.can_pad

    def encode(self, examples: Sequence[Example], cache: bool = False) -> list[Encoded]:
        return [self._encode(example) for example in self.read(examples, cache)]

    def _encode(self, example: Example) -> Encoded:
        words = words_of(example)
        # A tokenizer with no special tokens makes nothing of an empty text, and no model can run on nothing.
        text = (" ".join(words) if "words" in example else example.get("text")) or " "
        texts = (" ".join(example["context"]), text) if "context" in example else (text,)
        with example_context(example):
            self._check(example)
            if (characters := sum(map(len, texts))) > MAX_TEXT_CHARACTERS:
                raise InputError(f"its text has {characters} characters, past the limit of {MAX_TEXT_CHARACTERS}.")
        with _TOKENIZER_LOCK:
            tokens = self.tokenizer(*texts, verbose=False)
            if truncated := len(tokens["input_ids"]) > self.max_length:
                tokens = self.tokenizer(*texts, truncation=True, max_length=self.max_length)
        ids = tokens["input_ids"]
        word_tokens = len(ids) - self.tokenizer.num_special_tokens_to_add(pair=len(texts) > 1)
        unknown = ids.count(self.tokenizer.unk_token_id) > MAX_UNKNOWN_SHARE * word_tokens
        word_index = np.arange(len(context_words_of(example)) + len(words))
        kept = slice(self.max_length) if self.tokenizer.truncation_side == "right" else slice(-self.max_length, None)
        return {
            "input_ids": ids,
            "token_type_ids": tokens.get("token_type_ids", [0] * len(ids)),
            "word_index": word_index[kept],  # Not by token: the words that may have been read.
            "streams": {},
            "length": len(ids),
            "truncated": truncated,
            "unreadable": not words or not word_tokens or unknown,
            "missing": [],
        }

    def save_pretrained(self, save_directory: str | PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> Any:
        return self.tokenizer.save_pretrained(save_directory, push_to_hub=push_to_hub, **kwargs)
