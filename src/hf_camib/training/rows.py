"""Chooses a run's rows and modalities, and turns raw files into features."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from hf_camib.data.corpus import Corpus
from hf_camib.example import MEDIA, SPLITS, STREAMS, Example, each_example, has, words_of
from hf_camib.media import MediaExtractor, MediaSettings, streams_offered, times_known
from hf_camib.messages import InputError, is_main_process, logger
from hf_camib.processes import map_across_processes
from hf_camib.processing.processor import CamibProcessor
from hf_camib.training.arguments import RowArguments

Splits = dict[str, list[Example]]
_EXTRACTOR_FLAGS = ("vision_backbone", "speech_backbone", "transcriber")


@dataclass
class Rows:
    splits: Splits
    streams: list[str]
    is_named: bool  # The user or a checkpoint asked for the streams, so they are not left out for lack of rows.

    def __iter__(self) -> Any:
        return (example for examples in self.splits.values() for example in examples)


def choose_rows(corpus: Corpus, arguments: RowArguments, seed: int, earlier: CamibProcessor | None) -> Rows:
    """The rows and streams that the flags ask for, going by the columns alone. No media file is opened."""
    named = None if arguments.modalities is None else [name for name in STREAMS if name in arguments.modalities]
    if arguments.modalities is not None and "text" not in arguments.modalities:
        raise InputError("--modalities must include text, which the other modalities are aligned to.")
    if earlier is not None:
        if named not in (None, list(earlier.stream_shapes)):
            raise InputError(f"The checkpoint reads {', '.join(['text', *earlier.streams])}. Leave out --modalities.")
        named = list(earlier.stream_shapes)
    splits = {name: list(each_example(corpus.splits[name])) for name in SPLITS}
    rows = Rows(splits, list(STREAMS) if named is None else named, is_named=named is not None)
    # Ready-made features win over the files that they may have come from.
    has_features = any(has(example, name) for example in rows for name in rows.streams)

    def offers(example: Example, name: str) -> bool:
        return has(example, name) or (not has_features and name in streams_offered(example))

    for name in arguments.rows_with or ():
        _keep(rows, lambda example, name=name: offers(example, name), f"no {name} input")  # type: ignore[misc]
    _settle_streams(rows, offers, arguments.on_missing)
    for example in rows:
        unused = [name for name in STREAMS if name not in rows.streams] + ([] if arguments.use_context else ["context"])
        if words_of(example) and (has_features or not rows.streams):
            unused += MEDIA
        _drop_keys(example, unused)
    if not 0 < arguments.train_fraction <= 1:
        raise InputError(f"--train_fraction must be above 0 and at most 1, but is {arguments.train_fraction}.")
    if arguments.train_fraction < 1:
        train = rows.splits["train"]
        rows.splits["train"] = random.Random(seed).sample(train, max(1, round(len(train) * arguments.train_fraction)))
    return rows


def _drop_keys(example: Any, keys: Iterable[str]) -> None:
    if "context" in keys and "context" in example:
        words, with_context = len(words_of(example)), len(words_of(example)) + len(" ".join(example["context"]).split())
        for name in STREAMS:
            if name in example and len(example[name]) == with_context:
                example[name] = example[name][with_context - words :]
    for key in keys:
        example.pop(key, None)


def extractor_for(
    rows: Rows, arguments: RowArguments, earlier: CamibProcessor | None, device: Any
) -> MediaExtractor | None:
    """What turns the rows' files into text and features, if they have any."""
    chosen = {name: getattr(arguments, name) for name in _EXTRACTOR_FLAGS if getattr(arguments, name)}
    with_files = [example for example in rows if any(has(example, key) for key in MEDIA)]
    if chosen and (earlier is not None or not with_files):
        reason = "the run reads no media files" if earlier is None else "the checkpoint has its own extractors"
        raise InputError(f"--{min(chosen)} does nothing here, since {reason}. Leave it out.")
    if not with_files:
        return None
    if earlier is not None:
        earlier.to(device).read_media(with_files[:1], cache=True)  # Refuses files if it was trained on features.
        return earlier.extractor
    streams = tuple(name for name in rows.streams if not any(has(example, name) for example in rows))
    settings = MediaSettings(streams=streams, aligned=all(map(times_known, with_files)), **chosen)
    return MediaExtractor(MediaExtractor(settings).pin(), device=device)


def extract_features(rows: Rows, extractor: MediaExtractor, on_missing: str) -> None:
    extractor.check(rows)

    def extract(examples: Sequence[Example]) -> Iterable[Example]:
        found = extractor.extract(examples, cache=True)
        return tqdm(found, "Extracting features", len(examples), leave=False, disable=not is_main_process())

    rows.splits = {name: map_across_processes(extract, examples) for name, examples in rows.splits.items()}
    _settle_streams(rows, has, on_missing)  # A clip may turn out to have no sound or no picture.


def _settle_streams(rows: Rows, offers: Callable[[Any, str], bool], on_missing: str) -> None:
    for name in list(rows.streams):
        lacking = [example["id"] for example in rows if not offers(example, name)]
        total = sum(map(len, rows.splits.values()))
        if not lacking:
            continue
        coverage = f"{total - len(lacking)} of {total} rows have {name} input"
        if not rows.is_named:
            rows.streams.remove(name)
            if len(lacking) < total:
                logger.info(f"{coverage}, so it is left out. To use it, name it in --modalities, with --on_missing.")
        elif len(lacking) == total:
            raise InputError(f"The model is to read {name} input, but the data has none.")
        elif on_missing == "error":
            raise InputError(f"Only {coverage}; row {lacking[0]} has none. Pass --on_missing skip or blank.")
        elif on_missing == "skip":
            _keep(rows, lambda example, name=name: offers(example, name), f"no {name} input")  # type: ignore[misc]
        else:
            logger.info(f"{coverage}; the others get a blank.")


def _keep(rows: Rows, is_kept: Callable[[Example], bool], reason: str) -> None:
    for name, examples in rows.splits.items():
        rows.splits[name] = [example for example in examples if is_kept(example)]
        if not rows.splits[name]:
            raise InputError(f"Every {name} row has {reason}, so none is left.")
        if skipped := len(examples) - len(rows.splits[name]):
            logger.info(f"Skipped {skipped} {name} rows with {reason}; {len(rows.splits[name])} are left.")
