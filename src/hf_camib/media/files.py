"""The bytes behind an `image`, `audio` or `video` value: a path, a URL, bytes or an array."""

import hashlib
import io
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image

from hf_camib.data.inline_media import array_and_rate, array_to_image, array_to_wav, read_data_url
from hf_camib.runtime.digests import file_digest
from hf_camib.runtime.errors import InputError, error_context

MAX_DOWNLOAD_BYTES = 256 * 2**20
DOWNLOAD_SECONDS = 120.0
STALL_SECONDS = 20.0
MAX_NAME_LENGTH = 300


@dataclass(frozen=True)
class MediaFile:
    name: str
    content: Path | bytes | Image.Image

    def open(self) -> BinaryIO:
        assert not isinstance(self.content, Image.Image)
        return self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content)

    @property
    def size(self) -> int:
        """In bytes, or 0 for a picture that is already decoded."""
        if isinstance(self.content, Path):
            return self.content.stat().st_size
        return len(self.content) if isinstance(self.content, bytes) else 0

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
    name = f"the {key!r} value"  # A message never repeats a payload.
    if key != "image" and (sound := array_and_rate(value)):
        with error_context(name):
            return MediaFile(name, array_to_wav(*sound))
    if isinstance(value, Mapping) and (value.get("bytes") is not None or value.get("path")):
        name = _short(str(value.get("path") or ""), name)
        value = value["path"] if value.get("bytes") is None else value["bytes"]
    if isinstance(value, bytes | bytearray | memoryview):
        return MediaFile(name, bytes(value))
    if key == "image" and isinstance(value, Image.Image):
        return MediaFile(getattr(value, "filename", "") or name, value)
    if key == "image" and (hasattr(value, "__array__") or isinstance(value, list)):
        with error_context(name):
            return MediaFile(name, array_to_image(value))
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        arrays = "a PIL image or an array" if key == "image" else "{'array': samples, 'sampling_rate': rate}"
        got = "empty" if isinstance(value, str) else type(value).__name__
        raise InputError(f"{key!r} must be a path, a URL, a file's bytes, {arrays}, but is {got}.")
    location = os.fspath(value)
    scheme = location[:8].lower()
    name = name if scheme.startswith("data:") else _short(location, name)
    with error_context(name):
        if scheme.startswith(("http://", "https://")):
            return MediaFile(name, fetch(location))
        if scheme.startswith("data:"):
            return MediaFile(name, read_data_url(location))
        path = os.path.expanduser(location)  # noqa: PTH111 (`Path` repeats an overlong name in its errors.)
        if os.path.isfile(path):  # noqa: PTH113
            return MediaFile(name, Path(path))
        if "://" in location:
            raise InputError("only http and https addresses are read. Download the file and give its path.")
        raise InputError("not a regular file." if os.path.lexists(path) else "no such file. Check the path.")


def _short(name: str, default: str) -> str:
    return name if 0 < len(name) <= MAX_NAME_LENGTH else default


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
