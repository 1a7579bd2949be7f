"""Which of a table's columns holds which part of an example."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

from hf_camib.data.tables.options import TableOptions
from hf_camib.example import MEDIA, STREAMS
from hf_camib.runtime.errors import InputError

# For each role, names in order of preference. Those in one string rank equally, so two of them are ambiguous.
USUAL_NAMES = {
    "text": (
        "text",
        "sentence utterance transcript transcription tweet tweet_text comment review review_text headline message "
        "content caption punchline response",
    ),
    "words": ("words",),
    "label": (
        "label labels",
        "target class sentiment polarity sarcasm sarcastic is_sarcastic irony ironic is_ironic humor humour humorous "
        "is_humor is_humorous funny is_funny",
        "rating stars",
        "score",
    ),
    "id": ("id", "uid idx example_id utterance_id tweet_id"),
    "context": ("context", "parent_comment"),
    "group": ("group", "speaker speaker_id", "video_id"),
    "split": ("split", "partition mode"),
    "image": ("image", "image_path image_file image_file_name image_url picture photo"),
    "audio": ("audio", "audio_path audio_file audio_file_name audio_url"),
    "video": ("video", "video_path video_file video_file_name video_url"),
    "start": ("start", "start_time"),
    "end": ("end", "end_time"),
    "word_times": ("word_times",),
    "acoustic": ("acoustic",),
    "visual": ("visual",),
    "feature_source": ("feature_source",),
    "domain": (),
}
# With --context_turns, the group is the dialogue, and a turn's number gives the order within it.
DIALOGUE_NAMES = {
    "group": ("dialogue_id dialog_id conversation_id thread_id", "dialogue conversation scene", "video_id", "group"),
    "turn": ("turn turn_id", "utterance_id", "clip_id segment_id"),
}
CONTENT_ROLES = {"text", "words", *MEDIA, *STREAMS}


class UnlabelledError(InputError):
    """A table has no labels at all, as is usual for a competition's test file."""


def plain_name(name: object) -> str:
    """`Is Sarcastic?`, `is-sarcastic` and `IS_SARCASTIC` are one name."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", str(name)).casefold()).strip("_")


def header_names(options: TableOptions) -> set[str]:
    """The plain names that mark a row as the header."""
    usual = {name for ranks in USUAL_NAMES.values() for rank in ranks for name in rank.split()}
    return usual | {plain_name(name) for name in _named_columns(options).values() if name and not name.isdecimal()}


def is_data_row(first: Sequence[Any], options: TableOptions) -> bool:
    """Whether a table has no header: flags give columns by number, and its first row does not name them."""
    cells = [plain_name(cell) for cell in first]
    numbered = {role: _by_number(name, cells) for role, name in _named_columns(options).items()}
    numbered = {role: cell for role, cell in numbered.items() if cell is not None}
    names_one = any(cell in " ".join(USUAL_NAMES[role]).split() for role, cell in numbered.items() if role != "label")
    counts_up = list(filter(None, cells))[:2] == ["0", "1"] and all(map(str.isdecimal, cells[1:]))  # As pandas does.
    return bool(numbered) and not (names_one or counts_up or "label" in cells)


def find_columns(names: Collection[str], options: TableOptions, where: str, ignored: Collection[str]) -> dict[str, str]:
    """Map each role, but for the `ignored` ones, to its column among `names`."""
    named = _named_columns(options)
    usual = USUAL_NAMES | DIALOGUE_NAMES if options.context_turns else USUAL_NAMES
    roles = [role for role in usual if role not in ignored]
    columns = {role: _find_named(role, named[role], names, where) for role in roles if named.get(role)}
    taken = {column for role, column in columns.items() if role != "domain"}  # A speaker can be the group as well.
    free = [name for name in names if name not in taken]
    for role in roles:
        if role not in named and (column := _find_usual(role, usual[role], free, where)):
            columns[role] = column
    if not columns.keys() & {"audio", "video"}:  # With no recording, these are some other start and end.
        columns = {role: column for role, column in columns.items() if role not in ("start", "end")}
    if not columns.keys() & CONTENT_ROLES:
        raise InputError(_missing("text", names, where))
    if "label" in roles and "label" not in columns:
        raise UnlabelledError(_missing("label", names, where))
    return {role: columns[role] for role in roles if role in columns}


def _named_columns(options: TableOptions) -> dict[str, str]:
    named = {role: getattr(options, f"{role}_column", None) for role in USUAL_NAMES}
    return {role: name for role, name in named.items() if name is not None}


def _find_named(role: str, wanted: str, names: Collection[str], where: str) -> str:
    matches = [wanted] if wanted in names else [name for name in names if plain_name(name) == plain_name(wanted)]
    if not matches and (column := _by_number(wanted, list(names))):
        return column
    if len(matches) != 1:
        error = UnlabelledError if role == "label" else InputError
        raise error(f"{where} has no column {wanted!r} (--{role}_column). Its columns are {_listed(names)}.")
    return matches[0]


def _by_number(number: str, cells: Sequence[str]) -> str | None:
    return cells[int(number) - 1] if number.isdecimal() and 0 < int(number) <= len(cells) else None


def _find_usual(role: str, ranks: Collection[str], names: Collection[str], where: str) -> str | None:
    for rank in ranks:
        matches = [name for name in names if plain_name(name) in rank.split()]
        if len(matches) > 1:
            remedy = f"Choose with --{role}_column" if hasattr(TableOptions, f"{role}_column") else "Rename one"
            raise InputError(f"{where}: each of {_listed(matches)} could be the {role} column. {remedy}.")
        if matches:
            return matches[0]
    return None


def _missing(role: str, names: Collection[str], where: str) -> str:
    return (
        f"{where} has no {role} column among {_listed(names)}. Name it with --{role}_column or, if those are not "
        f"column names, give each column's number, as in --{role}_column 2."
    )


def _listed(names: Collection[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names)
