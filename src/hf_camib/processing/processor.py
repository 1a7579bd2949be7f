"""The one road from examples to tensors, for training and prediction alike."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from hf_camib.example import (
    MEDIA,
    MODALITIES,
    STREAMS,
    Example,
    context_words_of,
    each_example,
    example_context,
    has,
    without_context,
    words_of,
)
from hf_camib.media import MediaExtractor, MediaSettings, streams_offered
from hf_camib.media.clip import has_media, keys_read
from hf_camib.media.revisions import without_folders
from hf_camib.processing.collation import Encoded, collate
from hf_camib.processing.features import Stream
from hf_camib.processing.tokens import PairTokenizer
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.remote_code import SHIM_MODULE, LoadedThroughShim, write_shim

MAX_TEXT_CHARACTERS = 1_000_000
BUNDLE_FOLDER = "extractors"
_SAVED = ("max_length", "streams", "feature_source", "media", "bundled", "reads_context")
_DOWNLOAD_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")


class CamibProcessor(LoadedThroughShim, ProcessorMixin):
    """Tokenises text, scales features, and gives each token its word's feature row. Build one with `fit`.

    Args:
        tokenizer: The text backbone's tokenizer.
        max_length: The most tokens of an example, context and special tokens included.
        streams: For each stream, whether it is aligned and its training mean and deviation.
        feature_source: What made the training features. Examples that name another source are refused.
        media: The `MediaSettings` that made the features from raw files, as a dict.
        bundled: Whether the media extractors are saved with the processor.
        reads_context: Whether training had contexts. A model that never saw one is misled by it.
    """

    shortest_length = 4

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int = 512,
        streams: dict[str, dict[str, Any]] | None = None,
        feature_source: str | None = None,
        media: dict[str, Any] | None = None,
        bundled: bool = False,
        reads_context: bool = True,
    ) -> None:
        super().__init__(tokenizer)
        if max_length < self.shortest_length:
            raise InputError(f"max_length must be at least {self.shortest_length}, but is {max_length}.")
        self.max_length = max_length
        self.streams = streams or {}
        self.feature_source = feature_source
        self.media = media
        self.bundled = bundled
        self.reads_context = reads_context
        self._bundle: Path | None = None
        self._device: Any = "cpu"
        self.auto_map = {"AutoProcessor": f"{SHIM_MODULE}.CamibProcessor"}
        self._streams = [Stream.from_dict(name, self.streams[name]) for name in STREAMS if name in self.streams]
        self.tokenize = PairTokenizer(tokenizer)

    @classmethod
    def fit(
        cls,
        tokenizer: PreTrainedTokenizerBase,
        examples: Iterable[Mapping[str, Any]],
        modalities: Sequence[str] | None = None,
        max_length: int = 512,
        media: MediaSettings | None = None,
    ) -> Self:
        """Learn each stream's width, alignment and scale from training examples.

        By default the processor reads the streams that every example has. With `media`, it reads raw files.
        """
        rows = list(each_example(examples))
        if media is not None:
            extractor = MediaExtractor(media)
            media, rows = extractor.pin(), list(extractor.extract(rows, cache=True))
        if modalities is None:
            modalities = [name for name in STREAMS if rows and all(has(row, name) for row in rows)]
        if not set(modalities) <= set(MODALITIES):
            raise InputError(f"Unknown modality in {list(modalities)}. Choose from: {', '.join(MODALITIES)}.")
        streams = {name: Stream.fit(name, rows).to_dict() for name in STREAMS if name in modalities}
        for name in streams.keys() & (media.streams if media else ()):
            streams[name]["aligned"] = bool(media and media.aligned)  # Row counts could match the words by chance.
        sources = sorted({row["feature_source"] for row in rows if "feature_source" in row}) if streams else []
        if len(sources) > 1:
            raise InputError(f"The training rows mix features from {' and '.join(sources)}. Train on one kind.")
        source, reads_context = sources[0] if sources else None, any("context" in row for row in rows)
        return cls(tokenizer, max_length, streams, source, asdict(media) if media else None, False, reads_context)

    @property
    def stream_shapes(self) -> dict[str, dict[str, Any]]:
        """The `streams` setting of a model that reads this processor's batches."""
        return {stream.name: {"width": stream.width, "aligned": stream.aligned} for stream in self._streams}

    @property
    def model_input_names(self) -> list[str]:
        return ["input_ids", "attention_mask", *self.streams]

    def __call__(self, examples: Any, return_tensors: str = "pt") -> BatchFeature:  # type: ignore[override]
        """A string, an example or several of them, as one batch for the model."""
        several = [examples] if isinstance(examples, str | Mapping) else examples
        return BatchFeature(self.collate(self.encode(list(each_example(several)))), tensor_type=return_tensors)

    def to(self, device: Any) -> Self:
        """Run the media extractors on `device`."""
        if device != self._device:
            self._device = device
            self.__dict__.pop("extractor", None)
        return self

    @property
    def _media_settings(self) -> MediaSettings:
        """A model that was not trained on raw files can still have one transcribed."""
        return MediaSettings(**self.media or {"streams": ()})

    @cached_property
    def extractor(self) -> MediaExtractor:
        return MediaExtractor(self._media_settings, device=self._device, bundle=self._bundle)

    def ignored(self, example: Example) -> list[str]:
        """The example's context, features and files that play no part in the answer."""
        read = {*self.streams, *keys_read(example, self.extractor.settings).values()}
        optional = (*STREAMS, *MEDIA) if self.reads_context else ("context", *STREAMS, *MEDIA)
        return [key for key in optional if key not in read and has(example, key)]

    def read(self, examples: Sequence[Example], cache: bool = False) -> list[Example]:
        """The examples as training would have had them."""
        if not self.reads_context:
            aligned = [name for name, stream in self.streams.items() if stream["aligned"]]
            examples = [without_context(one, aligned) if "context" in one else one for one in examples]
        return self.read_media(examples, cache)

    def read_media(self, examples: Sequence[Example], cache: bool = False) -> list[Example]:
        """The examples with text and features in place of any files, made as they were in training."""
        if not any(map(has_media, examples)):
            return list(examples)
        unreadable = set(self.streams) - set(self.extractor.settings.streams)
        for example in examples:
            if any(not has(example, name) for name in unreadable & streams_offered(example)):
                with example_context(example):
                    raise InputError(
                        f"this model was trained on ready-made features ({self.feature_source or 'of unknown source'}),"
                        " which cannot be made from a raw file. To train one that reads files, give `hf-camib train"
                        " --dataset` a table with an image, audio or video column."
                    )
        extracted = list(self.extractor.extract(examples, cache=cache))
        if unreadable:  # Only a transcript came from the file.
            for example, row in zip(examples, extracted, strict=True):
                row["feature_source"] = example.get("feature_source", "")
        return extracted

    def encode(self, examples: Sequence[Example], cache: bool = False) -> list[Encoded]:
        """With `cache`, features taken from raw files are kept on disk for the next run."""
        if not examples:
            return []
        examples = self.read(examples, cache)
        contexts, texts = [context_words_of(one) for one in examples], [words_of(one) for one in examples]
        for example, context, text in zip(examples, contexts, texts, strict=True):
            with example_context(example):
                self._check(example, characters=sum(map(len, context)) + sum(map(len, text)))
        rows = []
        for example, tokens in zip(examples, self.tokenize(contexts, texts, self.max_length), strict=True):
            with example_context(example):
                streams = {stream.name: stream.encode(example, tokens.word_index) for stream in self._streams}
            row: Encoded = {
                "input_ids": tokens.ids,
                "token_type_ids": tokens.type_ids,
                "word_index": tokens.word_index,
                "streams": streams,
                "truncated": tokens.truncated,
                "missing": [name for name in streams if not has(example, name)],
            }
            if "label" in example:
                row["label"] = example["label"]
            rows.append(row)
        return rows

    def _check(self, example: Example, characters: int) -> None:
        if "text" not in example and "words" not in example:
            raise InputError("it has no 'text' or 'words', which the model needs.")
        if characters > MAX_TEXT_CHARACTERS:
            raise InputError(f"its text has {characters} characters, past the limit of {MAX_TEXT_CHARACTERS}.")
        source = example.get("feature_source")
        has_features = any(has(example, name) for name in self.streams)
        if has_features and source and self.feature_source and source != self.feature_source:
            raise InputError(
                f"its features are from {source!r}, but the model was trained on features from "
                f"{self.feature_source!r}. Use those, or train a model on these."
            )

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        return collate(
            rows,
            pad_id=self.tokenizer.pad_token_id or 0,
            with_types="token_type_ids" in self.tokenizer.model_input_names,
            unaligned=[stream.name for stream in self._streams if not stream.aligned],
        )

    def to_dict(self) -> dict[str, Any]:
        # The stock method copies every attribute first, the loaded extractors included.
        saved = {name: getattr(self, name) for name in _SAVED}
        if self.media and self.bundled:
            saved["media"] = asdict(without_folders(self._media_settings))
        return deepcopy(saved) | {"auto_map": self.auto_map, "processor_class": type(self).__name__}

    def save_pretrained(self, save_directory: str | PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> Any:
        write_shim(save_directory)
        # No one else could find an extractor in a local folder.
        settings = self._media_settings
        self.bundled = bool(self.media) and (self.bundled or without_folders(settings) != settings)
        if self.bundled:
            self.extractor.save_bundle(Path(save_directory, BUNDLE_FOLDER))
        return super().save_pretrained(str(save_directory), push_to_hub, **kwargs)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | PathLike[str], *args: Any, **kwargs: Any) -> Self:
        processor = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        if processor.bundled:
            root = Path(pretrained_model_name_or_path)
            bundle = Path(kwargs.get("subfolder") or "", BUNDLE_FOLDER)
            if not root.is_dir():
                options = {name: kwargs[name] for name in _DOWNLOAD_OPTIONS if name in kwargs}
                root = Path(snapshot_download(root.as_posix(), allow_patterns=f"{bundle.as_posix()}/*", **options))
            processor._bundle = (root / bundle).absolute()
        return processor
