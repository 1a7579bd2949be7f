"""What must be the same for a run, a study or a search to go on where it stopped."""

import hashlib
from pathlib import Path
from typing import Any

from hf_camib.data.corpus import Corpus
from hf_camib.example import MEDIA
from hf_camib.media.sources import file_digest
from hf_camib.training.arguments import Settings


def identity_of(settings: Settings, corpus: Corpus) -> dict[str, Any]:
    identity = settings.experiment | {"the data's fingerprint": corpus.fingerprint}
    cells = (cell for rows in corpus.splits.values() for key in MEDIA if key in rows.column_names for cell in rows[key])
    # The rows' fingerprint knows a file by its name alone.
    files = "".join(file_digest(Path(cell)) for cell in cells if isinstance(cell, str) and _is_file(cell))
    return identity | ({"the media's fingerprint": hashlib.sha256(files.encode()).hexdigest()[:16]} if files else {})


def _is_file(place: str) -> bool:
    return "://" not in place and Path(place).is_file()
