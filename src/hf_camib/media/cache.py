"""Extracted arrays on disk, one file an entry."""

import hashlib
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_camib.runtime.atomic import staging_for


def cache_path(key: str) -> Path:
    from huggingface_hub import cached_assets_path

    name = hashlib.sha256(key.encode()).hexdigest()
    return cached_assets_path("hf_camib", "media", name[:2]) / f"{name}.npz"


def read_cached(path: Path | None) -> dict[str, NDArray[Any]] | None:
    if path is not None:
        # A damaged entry is made again.
        with suppress(FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile), path.open("rb") as file:
            return dict(np.load(file, allow_pickle=False))
    return None


def write_cached(path: Path | None, **arrays: NDArray[Any]) -> None:
    if path is not None:
        with staging_for(path.parent) as stage:
            np.savez(stage / path.name, allow_pickle=False, **arrays)
