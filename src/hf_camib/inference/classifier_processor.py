"""`CamibProcessor`'s counterpart for any other Hugging Face sequence classifier."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np

from hf_camib.example import Example, context_words_of, example_context, words_of
from hf_camib.processing.collation import Encoded
from hf_camib.processing.processor import MAX_TEXT_CHARACTERS, MAX_UNKNOWN_SHARE, CamibProcessor
from hf_camib.runtime.errors import InputError
from hf_camib.tfcd import TextClassifier


class ClassifierProcessor(CamibProcessor):
    """Transcribes recordings as for a CaMIB text model, but tokenises exactly as `text-classification` does.

    A context misleads a model that was trained on single texts, so it is left out, unless the config's `reads_context`
    says otherwise or the calibration is one of `TFCD(model)`, which reads the context and the text as a pair.
    """

    def __init__(self, classifier: TextClassifier) -> None:
        super().__init__(None, classifier.max_length)  # The parent would need token offsets.
        config = classifier.model.config
        self.reads_context = getattr(config, "reads_context", bool(getattr(config, "tfcd", None)))
        self.tokenizer, self.can_pad, self._tokenize = classifier.tokenizer, classifier.can_pad, classifier.tokenize

    def encode(self, examples: Sequence[Example], cache: bool = False) -> list[Encoded]:
        return [self._encode(example) for example in self.read(examples, cache)]

    def _encode(self, example: Example) -> Encoded:
        context, words = context_words_of(example), words_of(example)
        with example_context(example):
            self._check(example)
            if (characters := sum(map(len, context + words))) > MAX_TEXT_CHARACTERS:
                raise InputError(f"its text has {characters} characters, past the limit of {MAX_TEXT_CHARACTERS}.")
        tokens, truncated = self._tokenize(example, self.max_length)
        ids = tokens["input_ids"]
        word_tokens = len(ids) - self.tokenizer.num_special_tokens_to_add(pair="context" in example)
        unknown = ids.count(self.tokenizer.unk_token_id) > MAX_UNKNOWN_SHARE * word_tokens
        kept = slice(self.max_length) if self.tokenizer.truncation_side == "right" else slice(-self.max_length, None)
        return {
            "input_ids": ids,
            "token_type_ids": tokens.get("token_type_ids", [0] * len(ids)),
            "word_index": np.arange(len(context + words))[kept],  # Not by token: the words that may have been read.
            "streams": {},
            "length": len(ids),
            "truncated": truncated,
            "unreadable": not words or not word_tokens or unknown,
            "missing": [],
        }

    def save_pretrained(self, save_directory: str | PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> Any:
        return self.tokenizer.save_pretrained(save_directory, push_to_hub=push_to_hub, **kwargs)
