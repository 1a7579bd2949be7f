"""Extracted arrays on disk, one file an entry."""

import hashlib
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


class Entry:
    """The place of one result. With no key there is no place, and nothing is read or written."""

    def __init__(self, key: str | None) -> None:
        self._path = None if key is None else _path_of(key)

    def read(self) -> Arrays | None:
        if self._path is None:
            return None
        try:
            with self._path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                return dict(arrays)
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):  # A damaged entry is made again.
            return None

    def write(self, arrays: Arrays) -> Arrays:
        if self._path is not None:
            # Renamed into place, so that neither an interruption nor another process sees half an entry.
            partial = self._path.with_suffix(f".{uuid.uuid4().hex}.partial")
            try:
                with partial.open("wb") as file:
                    np.savez(file, allow_pickle=False, **arrays)
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)
        return arrays


def _path_of(key: str) -> Path:
    from huggingface_hub import cached_assets_path

    name = hashlib.sha256(key.encode()).hexdigest()
    return cached_assets_path("hf_camib", "media", name[:2]) / f"{name}.npz"
