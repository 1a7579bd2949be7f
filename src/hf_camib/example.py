"""The one shape of an example, shared by readers, the processor, the pipelines and the command line."""

import difflib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypedDict, cast

from hf_camib.runtime.errors import InputError

STREAMS = ("acoustic", "visual")
MODALITIES = ("text", *STREAMS)
MEDIA = ("image", "audio", "video")
SPLITS = ("train", "validation", "test")
TASKS = ("sentiment", "humor", "sarcasm")


class Example(TypedDict, total=False):
    """One utterance or post. A value of `None`, or a stream with no rows, is the same as an absent key.

    A stream is aligned when it has one row for each word of the text, or for each word of the context and then the
    text. Words are `words` if given, else `text` split at white space.
    """

    id: str
    text: str
    words: list[str]
    context: list[str]  # Earlier sentences, oldest first.
    acoustic: Any  # (rows, width) numbers.
    visual: Any  # (rows, width) numbers.
    feature_source: str  # What made the streams, since equal widths can hide different features.
    image: Any  # A path, URL, bytes or PIL image.
    audio: Any  # A path, URL or bytes.
    video: Any  # A path, URL or bytes.
    start: float  # Seconds into the recording.
    end: float
    word_times: Any  # (words, 2) start and end seconds in the recording.
    label: Any  # A class index or a score.
    group: str  # Speaker, video or show: what a split keeps whole.
    domain: str  # A nuisance, such as speaker or sex, that training must not lean on.


@dataclass(frozen=True)
class Labels:
    """What a model predicts: one of `names` (of two, the second is the positive class), or a score in `range`."""

    names: tuple[str, ...] = ()
    range: tuple[float, float] | None = None

    @property
    def is_regression(self) -> bool:
        return self.range is not None

    def encode(self, label: Any) -> int | float:
        """A score within the range, or the index of a class given by its index or its name."""
        if isinstance(label, str) and label in self.names:
            return self.names.index(label)
        number = math.nan if isinstance(label, str) or not hasattr(label, "__float__") else float(label)
        if self.range is not None:
            if not self.range[0] <= number <= self.range[1]:
                raise InputError(
                    f"the label must be a number from {self.range[0]:g} to {self.range[1]:g}, not {label!r}."
                )
            return number
        if number not in range(len(self.names)):
            raise InputError(f"the label must be one of {', '.join(self.names)} or its index, not {label!r}.")
        return int(number)

    def decode(self, value: float) -> str | float:
        """A class index as its name, and a score as it is."""
        return float(value) if self.is_regression else self.names[int(value)]

    def __str__(self) -> str:
        return f"scores from {self.range[0]:g} to {self.range[1]:g}" if self.range else ", ".join(self.names)


SENTIMENT_SCORES = Labels(range=(-3.0, 3.0))
SARCASM_CLASSES = Labels(names=("not_sarcastic", "sarcastic"))
HUMOR_CLASSES = Labels(names=("not_humorous", "humorous"))


def as_example(value: str | Mapping[str, Any]) -> Example:
    """Check a caller's string or mapping, and return it as an example that holds only what is present."""
    if isinstance(value, str):
        value = {"text": value}
    if not isinstance(value, Mapping):
        raise InputError(f"Expected a string or a dict such as {{'text': ...}}, but got {type(value).__name__}.")
    for key in value:
        if key not in Example.__annotations__:
            close = difflib.get_close_matches(str(key).lower(), Example.__annotations__, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise InputError(f"Unknown key {key!r}.{hint} Expected keys: {', '.join(Example.__annotations__)}.")
    example = {key: item for key, item in value.items() if has(value, key)}
    if isinstance(example.get("context"), str):
        example["context"] = [example["context"]]
    if not isinstance(example.get("text", ""), str):
        raise InputError(f"'text' must be a string, but is {type(example['text']).__name__}.")
    for key in ("words", "context"):
        items = example.get(key, [])
        if isinstance(items, str) or not hasattr(items, "__len__") or not all(isinstance(one, str) for one in items):
            raise InputError(f"{key!r} must be a list of strings.")
        if key in example:
            example[key] = list(items)
    for key in ("text", "words", "context"):
        if has_lone_surrogate("".join(example.get(key, ""))):
            raise InputError(f"{key!r} holds half of an emoji or other character. Remove it.")
    return cast(Example, example)


def has_lone_surrogate(text: str) -> bool:
    """JSON can spell one half of a surrogate pair, which no file or tokenizer takes."""
    return not text.isascii() and re.search("[\ud800-\udfff]", text) is not None


def has(example: Mapping[str, Any], key: str) -> bool:
    """Whether the example holds a value for `key`. Tables mark an absent one with `None` or an empty list."""
    value = example.get(key)
    if value is None or isinstance(value, str | bytes):
        return value is not None
    shape = getattr(value, "shape", None)
    if shape is not None:
        return len(shape) == 0 or shape[0] > 0
    return not hasattr(value, "__len__") or len(value) > 0


def words_of(example: Example) -> list[str]:
    return list(example["words"]) if has(example, "words") else (example.get("text") or "").split()


def context_words_of(example: Example) -> list[str]:
    return [word for sentence in example["context"] for word in sentence.split()] if has(example, "context") else []


def without_context(example: Example, aligned: Iterable[str]) -> Example:
    """A copy with no context, and none of the rows that went with its words in the `aligned` streams."""
    kept: Any = {key: value for key, value in example.items() if key != "context"}
    dropped, words = len(context_words_of(example)), len(words_of(example))
    for name in aligned:
        if has(kept, name) and hasattr(kept[name], "__len__") and len(kept[name]) == dropped + words:
            kept[name] = kept[name][dropped:]
    return kept


def each_example(source: Iterable[str | Mapping[str, Any]]) -> Iterator[Example]:
    """Checked examples from any iterable, a `datasets.Dataset` included, read only as they are asked for."""
    if hasattr(source, "with_format") and hasattr(source, "num_rows"):
        # As Python lists, features take several times the time and memory.
        streams = [name for name in STREAMS if name in getattr(source, "column_names", ())]
        source = source.with_format("numpy", columns=streams, output_all_columns=True) if streams else source
    for position, value in enumerate(source):
        try:
            yield as_example(value)
        except InputError as error:
            raise InputError(f"Input {position}: {error}") from None


@contextmanager
def example_context(example: Example) -> Iterator[None]:
    """Name the example in any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        name = example.get("id") or repr(" ".join(words_of(example))[:40])
        raise InputError(f"Example {name}: {error}") from None
