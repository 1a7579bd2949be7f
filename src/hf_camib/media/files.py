"""The bytes behind an `image`, `audio` or `video` value: a path, a URL, bytes, or datasets' dict of them."""

import hashlib
import io
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image

from hf_camib.runtime.errors import InputError, error_context

MAX_DOWNLOAD_BYTES = 256 * 2**20
DOWNLOAD_SECONDS = 120.0
STALL_SECONDS = 20.0


@dataclass(frozen=True)
class MediaFile:
    name: str
    content: Path | bytes | Image.Image

    def open(self) -> BinaryIO:
        assert not isinstance(self.content, Image.Image)
        return self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content)

    def digest(self) -> str:
        """A hash of the content, whatever its name."""
        with error_context(self.name):
            if isinstance(self.content, Path):
                return file_digest(self.content)
            if isinstance(self.content, bytes):
                return hashlib.sha256(self.content).hexdigest()
            image = self.content
            looks = (image.mode, image.size, image.getpalette(None), dict(image.getexif()), image.info)
            return hashlib.sha256(image.tobytes() + repr(looks).encode()).hexdigest()


def find_file(key: str, value: Any, fetch: Callable[[str], bytes]) -> MediaFile:
    name = f"the {key!r} value"
    if isinstance(value, Mapping) and (value.get("bytes") is not None or value.get("path")):
        name = str(value.get("path") or name)
        value = value["path"] if value.get("bytes") is None else value["bytes"]
    if isinstance(value, bytes | bytearray | memoryview):
        return MediaFile(name, bytes(value))
    if isinstance(value, Image.Image) and key == "image":
        return MediaFile(getattr(value, "filename", "") or name, value)
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        kinds = "a path, a URL, bytes or a PIL image" if key == "image" else "a path, a URL or a file's bytes"
        got = "empty" if isinstance(value, str) else type(value).__name__
        raise InputError(f"{key!r} must be {kinds}, but is {got}.")
    location = os.fspath(value)
    with error_context(location[:300]):
        if location.lower().startswith(("http://", "https://")):
            return MediaFile(location, fetch(location))
        path = Path(location).expanduser()
        if path.is_file():
            return MediaFile(location, path)
        if "://" in location:
            raise InputError("only http and https addresses are read. Download the file and give its path.")
        raise InputError("not a regular file." if path.exists() else "no such file. Check the path.")


def download(url: str) -> bytes:
    import httpx2

    too_large = f"larger than the limit of {MAX_DOWNLOAD_BYTES // 2**20} MiB for a URL. Download it and give its path."
    deadline, body = time.monotonic() + DOWNLOAD_SECONDS, io.BytesIO()
    # Uncompressed, so that a small answer cannot unpack past the limit.
    headers = {"Accept-Encoding": "identity"}
    try:
        with httpx2.stream("GET", url, headers=headers, timeout=STALL_SECONDS, follow_redirects=True) as response:
            if not response.is_success:
                raise InputError(f"the server answered {response.status_code} {response.reason_phrase}.")
            if int(response.headers.get("Content-Length", 0)) > MAX_DOWNLOAD_BYTES:
                raise InputError(too_large)
            for chunk in response.iter_raw():
                body.write(chunk)
                if body.tell() > MAX_DOWNLOAD_BYTES:
                    raise InputError(too_large)
                if time.monotonic() > deadline:
                    raise InputError(f"not downloaded within {DOWNLOAD_SECONDS:g} s. Download it and give its path.")
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise InputError(f"could not be downloaded ({error}).") from error
    return body.getvalue()


def file_digest(path: Path) -> str:
    status = path.stat()
    return _digest_of_version(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=4096)
def _digest_of_version(path: Path, version: tuple[int, ...]) -> str:
    """Remembered, since many rows may be spans of one long recording."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
