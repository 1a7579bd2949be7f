"""Hashes of files' content."""

import hashlib
from functools import lru_cache
from pathlib import Path


def file_digest(path: Path) -> str:
    status = path.stat()
    return _digest_of_version(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=65536)
def _digest_of_version(path: Path, version: tuple[int, ...]) -> str:
    """Remembered, since many rows may be spans of one long recording."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
