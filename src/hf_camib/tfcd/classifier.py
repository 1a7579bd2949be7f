"""A Hugging Face sequence classifier and its tokenizer, as a function from examples to logits."""

from pathlib import Path
from threading import Lock
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedConfig

from hf_camib.example import MEDIA, STREAMS, Example, Labels
from hf_camib.runtime.batching import in_length_order
from hf_camib.runtime.errors import InputError, loading
from hf_camib.runtime.logging import logger

MAX_ROWS = 64
MAX_TOKENS = 4096
_TOKENIZER_LOCK = Lock()  # A tokenizer keeps each call's truncation setting as its own state.


class TextClassifier:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        _refuse_camib(model.config.model_type)
        if not hasattr(tokenizer, "pad"):
            raise InputError(
                "A Hugging Face model needs its tokenizer: TFCD(model, tokenizer). For a model that reads more than "
                "text, pass a function from a list of examples to logits."
            )
        if model.config.problem_type == "multi_label_classification":
            raise InputError("TFCD corrects one class or one score a row, but this model is multi-label.")
        self.model, self.tokenizer = model, tokenizer
        self._warned: set[str] = set()

    @classmethod
    def from_pretrained(cls, source: str | Path, tokenizer: Any = None, **hub_options: Any) -> Self:
        options = {"trust_remote_code": False, **hub_options}
        with loading("classifier", source):
            _refuse_camib(PreTrainedConfig.get_config_dict(source, **hub_options)[0].get("model_type"))
            model, info = AutoModelForSequenceClassification.from_pretrained(
                source, output_loading_info=True, **options
            )
            if info["missing_keys"]:
                raise InputError(
                    f"{source} is not a trained sequence classifier: it has no {min(info['missing_keys'])}, so its "
                    "answers would be random. Choose a fine-tuned model."
                )
            return cls(model, tokenizer or AutoTokenizer.from_pretrained(source, **options))

    @property
    def labels(self) -> Labels | None:
        """The model's classes. A regression model does not record its scale."""
        names = self.model.config.id2label
        return Labels(names=tuple(names[index] for index in sorted(names))) if len(names) > 1 else None

    def __call__(self, examples: list[Example]) -> NDArray:
        encodings = [self.encode(example) for example in examples]
        lengths = [len(encoding["input_ids"]) for encoding in encodings]
        max_rows = MAX_ROWS if self.can_pad else 1
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            return np.stack(
                in_length_order(encodings, lengths, self._forward, max_rows=max_rows, max_tokens=MAX_TOKENS)
            )
        finally:
            for module, training in modes.items():
                module.training = training

    @property
    def can_pad(self) -> bool:
        # A decoder finds a row's end by its config's pad token, and padding on the left moves every position.
        pad = self.tokenizer.pad_token_id
        model_pad = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        return pad is not None and pad == model_pad and self.tokenizer.padding_side == "right"

    @property
    def max_length(self) -> int:
        stated = self.tokenizer.model_max_length
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", -1)
        if positions < 0:
            return min(stated, MAX_TOKENS)
        return stated if stated <= positions else positions - 2  # RoBERTa's family reserves two positions.

    def encode(self, example: Example) -> Any:
        if unread := [key for key in (*STREAMS, *MEDIA) if key in example]:
            self._warn_once(f"This model reads only text, so {unread[0]!r} is ignored.")
        encoding, truncated = self.tokenize(example, self.max_length)
        if truncated:
            self._warn_once(f"Some inputs are longer than the model's {self.max_length} tokens, and are cut short.")
        return encoding

    def tokenize(self, example: Example, max_length: int) -> tuple[Any, bool]:
        """The tokens of the text, after those of any context that the model reads, and whether they were cut short."""
        # A tokenizer with no special tokens makes nothing of an empty text, and no model can run on nothing.
        text = (" ".join(example["words"]) if "words" in example else example.get("text")) or " "
        is_pair = "context" in example and getattr(self.model.config, "reads_context", True)
        texts = (" ".join(example["context"]), text) if is_pair else (text,)
        with _TOKENIZER_LOCK:
            encoding = self.tokenizer(*texts, verbose=False)
            if len(encoding["input_ids"]) <= max_length:
                return encoding, False
            return self.tokenizer(*texts, truncation=True, max_length=max_length), True

    def _forward(self, encodings: list[Any]) -> list[NDArray]:
        batch = self.tokenizer.pad(encodings, padding=len(encodings) > 1, return_tensors="pt")
        with torch.no_grad():
            return list(self.model(**batch.to(self.model.device)).logits.float().cpu().numpy())

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)


def _refuse_camib(model_type: str | None) -> None:
    if model_type == "camib":
        raise InputError(
            "A CaMIB model reads its inputs through its processor, which TFCD would leave out. Use `hf-camib "
            "calibrate`, or the .calibrate of an hf_camib pipeline."
        )
