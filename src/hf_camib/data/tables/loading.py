"""The user's own tables as a corpus: one pass to settle labels and splits, and a second to build the cache."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from hf_camib.data.splitting import assign_splits, files_of, plain_text
from hf_camib.data.tables.columns import UnlabelledError
from hf_camib.data.tables.label_inference import LabelScheme, LabelSurvey, infer_labels
from hf_camib.data.tables.label_words import LabelKey
from hf_camib.data.tables.options import TableOptions
from hf_camib.data.tables.rows import read_entries
from hf_camib.data.tables.sources import Source, Table, open_source
from hf_camib.example import Example, Labels, words_of
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import logger

if TYPE_CHECKING:
    from hf_camib.data.builder import Tally
    from hf_camib.data.corpus import Corpus

HELD_OUT_FRACTION = 0.1


@dataclass(slots=True)
class _Outline:
    """As much of a row as splitting needs."""

    id: str
    label: LabelKey
    split: str
    group: str | None
    text: str
    files: str
    where: str


def load_table_corpus(
    source: str, options: TableOptions, *, task: str | None = None, known_labels: Labels | None = None
) -> "Corpus":
    """Load a file, a folder of files by split, or a data set on the Hub, and draw the splits that it lacks.

    `known_labels` are a checkpoint's. They are kept if the data's labels map on to them.
    """
    from hf_camib.data.builder import build_splits
    from hf_camib.data.corpus import Corpus

    opened = open_source(source, options)
    with _no_repeated_messages():
        tables, outlines, survey = _survey(opened, options)
        scheme = infer_labels(survey, options, task, known_labels)
        drawn = _complete_split(outlines, scheme, opened.name, options.split_seed)

        def read(tally: "Tally") -> Iterator[tuple[str, Example]]:
            remaining = iter(outlines)
            for entry in (entry for table in tables for entry in read_entries(opened, table, options)):
                if entry.is_blank:
                    tally.dropped("no text or media")
                    continue
                outline = next(remaining)
                example = _with_media_files(entry.row.example)
                yield outline.split, {**example, "id": outline.id, "label": scheme.values[outline.label]}

        splits, fingerprint = build_splits(
            opened.name,
            read,
            labels=scheme.labels,
            files=[table.path for table in tables if table.path],
            options={**asdict(options), "tables": [(table.name, table.version) for table in opened.tables]},
        )
    return Corpus(
        opened.name, splits, scheme.labels, fingerprint, task=scheme.task, made_split=bool(drawn), drawn=drawn
    )


def _survey(source: Source, options: TableOptions) -> tuple[list[Table], list[_Outline], LabelSurvey]:
    tables, outlines, survey = [], [], LabelSurvey()
    blanks: list[str] = []
    places: dict[tuple[str, str], str] = {}
    for table in source.tables:
        try:
            for entry in read_entries(source, table, options):
                if entry.is_blank:
                    blanks.append(entry.row.where)
                    continue
                example, where, split = entry.row.example, entry.row.where, entry.split or "train"
                if (earlier := places.setdefault((split, example["id"]), where)) != where:
                    raise InputError(
                        f"{where} has the same id, {example['id']!r}, as {earlier}. Remove the repeat, name a column "
                        "of unique ids with --id_column, or pass --id_column '' to number the rows."
                    )
                survey.column, survey.declared = entry.label_column, entry.class_names or survey.declared
                label = survey.add(entry.label, where)
                content = plain_text(" ".join(words_of(example))), files_of(example)
                outlines.append(_Outline(example["id"], label, split, example.get("group"), *content, where))
            tables.append(table)
        except UnlabelledError:
            if table.split != "test" or len(source.tables) == 1:
                raise
            logger.warning(f"{table.name} has no labels, so it is left out. `hf-camib predict` can score it.")
    if blanks:
        logger.warning(f"Left out for having no text or media: {'; '.join(blanks[:5])}{'; ...' * (len(blanks) > 5)}")
    if len({outline.id for outline in outlines}) < len(outlines):
        logger.info("The splits share ids, so each id now starts with its split's name.")
        outlines = [replace(outline, id=f"{outline.split}-{outline.id}") for outline in outlines]
    if not any(outline.split == "train" for outline in outlines):
        raise InputError(f"{source.name} has no training rows with a text or media. Check its split and text columns.")
    return tables, outlines, survey


def _complete_split(outlines: Sequence[_Outline], scheme: LabelScheme, name: str, seed: int) -> dict[str, set[str]]:
    """Cut any missing part from the training rows, and say which of them each part then has."""
    drawn: dict[str, set[str]] = {}
    present = {outline.split for outline in outlines}
    missing = [split for split in ("validation", "test") if split not in present]
    if missing:
        pool = [outline for outline in outlines if outline.split == "train"]
        _warn_of_a_placeholder(pool)
        parts = assign_splits(
            [scheme.values[outline.label] for outline in pool],
            fractions={"train": 1 - HELD_OUT_FRACTION * len(missing), **dict.fromkeys(missing, HELD_OUT_FRACTION)},
            groups=[outline.group for outline in pool],
            texts=[outline.text for outline in pool],
            files=[outline.files for outline in pool],
            seed=seed,
        )
        for outline, part in zip(pool, parts, strict=True):
            outline.split = part
            drawn.setdefault(part, set()).add(outline.where)
        logger.info(f"{name} has no {' or '.join(missing)} rows, so they are drawn with --split_seed {seed}.")
    for split in ("train", "validation", "test"):
        held = {scheme.values[outline.label] for outline in outlines if outline.split == split}
        if absent := [name for index, name in enumerate(scheme.labels.names) if index not in held]:
            logger.warning(f"The {split} split has no rows of {', '.join(map(repr, absent))}.")
    trained = {(outline.text, outline.files) for outline in outlines if outline.split == "train"} - {("", "")}
    if repeats := sum((one.text, one.files) in trained for one in outlines if one.split != "train"):
        logger.warning(f"{repeats} validation and test rows repeat a training row, so the scores may be too high.")
    return drawn


def _warn_of_a_placeholder(pool: Sequence[_Outline]) -> None:
    for files, count in Counter(outline.files for outline in pool if outline.files).most_common(1):
        if count > max(HELD_OUT_FRACTION * len(pool), 10):
            where = next(outline.where for outline in pool if outline.files == files)
            logger.warning(
                f"{count} of {len(pool)} rows show the same file as {where}, so they stay in one split. "
                "If it is a placeholder, leave those cells empty."
            )


def _with_media_files(example: Example) -> Any:
    """The cache holds recordings by path, so one that a table embeds becomes a file named after its content."""
    from huggingface_hub import cached_assets_path

    stored: dict[str, Any] = dict(example)
    for key in ("audio", "video"):
        if isinstance(content := stored.get(key), bytes):
            path = cached_assets_path("hf_camib", "tables", "recordings") / hashlib.sha256(content).hexdigest()
            if not path.exists() or path.stat().st_size != len(content):
                path.write_bytes(content)
            stored[key] = str(path)
    return stored


@contextmanager
def _no_repeated_messages() -> Iterator[None]:
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
