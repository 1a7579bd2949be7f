"""Writes that happen whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from hf_camib.runtime.errors import writing_to

STAGING_PREFIX = ".saving-"


@contextmanager
def staging_for(folder: str | PathLike[str]) -> Iterator[Path]:
    """A scratch folder whose entries move into `folder` once all are written, so that a failure changes nothing."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    with writing_to(folder), TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as stage:
        yield Path(stage)
        for entry in Path(stage).iterdir():
            target = Path(folder, entry.name)
            if target.is_dir():
                shutil.rmtree(target)
            entry.replace(target)
