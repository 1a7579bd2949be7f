"""Chooses a run's rows and modalities, and turns raw files into features."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tqdm.auto import tqdm

from hf_camib.data.corpus import Corpus
from hf_camib.example import MEDIA, SPLITS, STREAMS, Example, each_example, has, without_context, words_of
from hf_camib.media import MediaExtractor, MediaSettings, streams_offered, times_known
from hf_camib.media.clip import has_media
from hf_camib.processing.features import aligned_row_counts
from hf_camib.processing.processor import CamibProcessor
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import is_main_process, logger
from hf_camib.runtime.processes import map_across_processes
from hf_camib.training.arguments import RowArguments

Splits = dict[str, list[Example]]
EXTRACTOR_FLAGS = ("vision_backbone", "speech_backbone", "transcriber")


@dataclass
class Rows:
    splits: Splits
    streams: list[str]
    is_named: bool  # The user or a checkpoint asked for the streams, so they are not left out for lack of rows.
    required: Sequence[str] = ()  # Streams that a row's files must give, though the model may not read them.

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

    rows.required = (
        () if has_features or earlier else [one for one in arguments.rows_with or () if _in_files(rows, one)]
    )
    for name in arguments.rows_with or ():
        _keep_those_with(rows, name, offers)
    _settle_streams(rows, offers, arguments.on_missing)
    if has_features and any(map(has_media, rows)):
        logger.info("The rows have features, so none are taken from their files.")
    for example in rows:
        unused = [name for name in STREAMS if name not in rows.streams]
        if words_of(example) and (has_features or not (rows.streams or rows.required)):
            unused += MEDIA
        for key in unused:
            example.pop(key, None)  # type: ignore[misc]
    if not arguments.use_context:
        aligned = [name for name in rows.streams if _has_a_row_a_word(rows, name)]
        rows.splits = {name: [without_context(one, aligned) for one in part] for name, part in rows.splits.items()}
    if arguments.train_fraction < 1:
        train = rows.splits["train"]
        rows.splits["train"] = random.Random(seed).sample(train, max(1, round(len(train) * arguments.train_fraction)))
    return rows


def _has_a_row_a_word(rows: Rows, name: str) -> bool:
    return all(len(example[name]) in aligned_row_counts(example) for example in rows if has(example, name))


def _in_files(rows: Rows, name: str) -> bool:
    return not any(has(example, name) for example in rows)


def extractor_for(
    rows: Rows, arguments: RowArguments, earlier: CamibProcessor | None, device: Any
) -> MediaExtractor | None:
    """What turns the rows' files into text and features, if they have any."""
    chosen = {name: getattr(arguments, name) for name in EXTRACTOR_FLAGS if getattr(arguments, name)}
    with_files = [example for example in rows if has_media(example)]
    if chosen and (earlier is not None or not with_files):
        reason = "the run reads no media files" if earlier is None else "the checkpoint has its own extractors"
        raise InputError(f"--{min(chosen)} does nothing here, since {reason}. Leave it out.")
    if not with_files:
        return None
    if earlier is not None:
        earlier.to(device).read_media(with_files[:1], cache=True)  # Refuses files if it was trained on features.
        return earlier.extractor
    streams = tuple(name for name in (*rows.streams, *rows.required) if _in_files(rows, name))
    settings = MediaSettings(streams=streams, aligned=all(map(times_known, with_files)), **chosen)
    return MediaExtractor(MediaExtractor(settings).pin(), device=device)


def extract_features(rows: Rows, extractor: MediaExtractor, on_missing: str, is_fixed: bool) -> MediaExtractor:
    """Returns the extractor that made them. Unless it `is_fixed`, a clip with no words makes it give up aligning."""
    extractor.check(rows)
    found = _extracted(rows.splits, extractor)
    if (
        extractor.settings.aligned
        and not is_fixed
        and not all(words_of(one) for part in found.values() for one in part)
    ):
        logger.info("Some clips hold no words, so features are not aligned to words.")
        extractor = MediaExtractor(replace(extractor.settings, aligned=False), device=extractor.device)
        found = _extracted(rows.splits, extractor)
    rows.splits = found
    # A clip may turn out to have no sound or no picture.
    for name in rows.required:
        _keep_those_with(rows, name, has)
    _settle_streams(rows, has, on_missing)
    return extractor


def _extracted(splits: Splits, extractor: MediaExtractor) -> Splits:
    def extract(examples: Sequence[Example]) -> Iterable[Example]:
        found = extractor.extract(examples, cache=True)
        return tqdm(found, "Extracting features", len(examples), leave=False, disable=not is_main_process())

    return {name: map_across_processes(extract, examples) for name, examples in splits.items()}


def settle_media(rows: Rows, extractor: MediaExtractor) -> MediaSettings:
    """The settings for only the streams that the model is left with. The rows then name those as their source."""
    settings = replace(extractor.settings, streams=tuple({*extractor.settings.streams} & {*rows.streams}))
    if settings != extractor.settings:
        source = MediaExtractor(settings).feature_source
        for example in rows:
            if example.get("feature_source") == extractor.feature_source:
                example["feature_source"] = source
    return settings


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
            _keep_those_with(rows, name, offers)
        else:
            logger.info(f"{coverage}; the others get a blank.")


def _keep_those_with(rows: Rows, stream: str, offers: Callable[[Any, str], bool]) -> None:
    reason = f"no {stream} input"
    for name, examples in rows.splits.items():
        rows.splits[name] = [example for example in examples if offers(example, stream)]
        if not rows.splits[name]:
            raise InputError(f"Every {name} row has {reason}, so none is left.")
        if skipped := len(examples) - len(rows.splits[name]):
            logger.info(f"Skipped {skipped} {name} rows with {reason}; {len(rows.splits[name])} are left.")
