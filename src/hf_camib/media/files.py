"""The bytes behind an `image`, `audio` or `video` value: a path, a URL, bytes or an array."""

import hashlib
import io
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hf_camib.runtime.digests import file_digest
from hf_camib.runtime.errors import InputError, error_context

MAX_DOWNLOAD_BYTES = 256 * 2**20
DOWNLOAD_SECONDS = 120.0
STALL_SECONDS = 20.0
MAX_NAME_LENGTH = 300
MAX_CHANNELS = 32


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
    if key != "image" and (sound := _array_and_rate(value)):
        with error_context(name):
            return MediaFile(name, _array_to_wav(*sound))
    if isinstance(value, Mapping) and (value.get("bytes") is not None or value.get("path")):
        name = _short(str(value.get("path") or ""), name)
        value = value["path"] if value.get("bytes") is None else value["bytes"]
    if isinstance(value, bytes | bytearray | memoryview):
        return MediaFile(name, bytes(value))
    if key == "image" and isinstance(value, Image.Image):
        return MediaFile(getattr(value, "filename", "") or name, value)
    if key == "image" and (hasattr(value, "__array__") or isinstance(value, list)):
        with error_context(name):
            return MediaFile(name, _array_to_image(value))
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
            return MediaFile(name, _read_data_url(location))
        path = os.path.expanduser(location)  # noqa: PTH111 (`Path` repeats an overlong name in its errors.)
        if os.path.isfile(path):  # noqa: PTH113
            return MediaFile(name, Path(path))
        if "://" in location:
            raise InputError("only http and https addresses are read. Download the file and give its path.")
        raise InputError("not a regular file." if os.path.lexists(path) else "no such file. Check the path.")


def _short(name: str, default: str) -> str:
    return name if 0 < len(name) <= MAX_NAME_LENGTH else default


def _read_data_url(url: str) -> bytes:
    from urllib.request import DataHandler, Request

    try:
        return DataHandler().data_open(Request(url)).read()
    except ValueError:
        raise InputError("not a whole address of the form data:TYPE;base64,CONTENT.") from None


def _array_and_rate(value: Any) -> tuple[Any, Any] | None:
    """Sound as transformers' pipelines and datasets hold it, or as a pair from librosa, soundfile or Gradio."""
    if isinstance(value, Mapping):
        array = next((value[key] for key in ("array", "raw") if value.get(key) is not None), None)
        return None if array is None else (array, value.get("sampling_rate"))
    if hasattr(value, "get_all_samples"):  # torchcodec's AudioDecoder.
        value = value.get_all_samples()
    if hasattr(value, "sample_rate") and hasattr(value, "data"):
        return value.data, value.sample_rate
    if isinstance(value, tuple) and len(value) == 2:
        return (value[1], value[0]) if isinstance(value[0], Real) else (value[0], value[1])
    return None


def _array_to_wav(array: Any, rate: Any) -> bytes:
    """An array takes the same road as a file, and so gets the same mixing, resampling and limits."""
    from scipy.io import wavfile

    rate = rate.item() if getattr(rate, "ndim", None) == 0 else rate
    if not isinstance(rate, Real) or not 1_000 <= float(rate) <= 768_000:
        raise InputError("an array needs its 'sampling_rate', in samples a second, such as 16000.")
    samples = _as_numbers(array).squeeze()
    samples = samples.T if samples.ndim == 2 and len(samples) < samples.shape[1] else samples
    if samples.ndim not in (1, 2) or not samples.size or samples[0].size > MAX_CHANNELS:
        raise InputError(f"sound is (samples,), (channels, samples) or (samples, channels), not {samples.shape}.")
    peak = np.abs(samples[np.isfinite(samples)], dtype=np.float32).max(initial=0)
    if samples.dtype.kind == "f":
        if peak > 16:  # Mixing overshoots 1 a little. Far more is integer sound that was never scaled.
            raise InputError(f"float samples lie between -1 and 1, but these reach {peak:g}. Scale them.")
        samples = samples.astype(np.float32)
    elif samples.dtype != np.uint8:  # Lists and casts lose the width that the samples had.
        samples = samples.astype(np.int16 if peak <= 2**15 else np.int32)
    wavfile.write(file := io.BytesIO(), round(float(rate)), samples)
    return file.getvalue()


def _array_to_image(array: Any) -> Image.Image:
    pixels = _as_numbers(array)
    if pixels.ndim == 3 and pixels.shape[2] > 4:  # PyTorch puts the channels first.
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.ndim not in (2, 3) or not pixels.size or pixels[0, 0].size > 4:
        raise InputError(f"a picture has a height, a width and up to 4 channels, not the shape {np.shape(array)}.")
    if pixels.dtype != np.uint8:
        white = 65535 if pixels.dtype == np.uint16 else 1 if pixels.max() <= 1.001 else 255
        if not (pixels.min() >= 0 and pixels.max() <= white * 1.001):
            raise InputError("pixels lie between 0 and 1, or 0 and 255. Give the picture before it is normalised.")
        pixels = (pixels * (255 / white)).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _as_numbers(array: Any) -> NDArray[Any]:
    if hasattr(array, "detach"):  # A tensor, perhaps on a GPU or in bf16.
        array = (array.float() if array.is_floating_point() else array).detach().cpu()
    with suppress(TypeError, ValueError):
        if (numbers := np.asarray(array)).dtype.kind in "biuf":
            return numbers
    raise InputError("the array must hold numbers, in rows of equal length.")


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
