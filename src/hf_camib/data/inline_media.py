"""Sound and pictures that a value holds itself, as an array or a `data:` address, in a table or in Python."""

import io
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hf_camib.runtime.errors import InputError

MAX_CHANNELS = 32


def read_data_url(url: str) -> bytes:
    from urllib.request import DataHandler, Request

    try:
        return DataHandler().data_open(Request(url)).read()
    except ValueError:
        raise InputError("not a whole address of the form data:TYPE;base64,CONTENT.") from None


def array_and_rate(value: Any) -> tuple[Any, Any] | None:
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


def array_to_wav(array: Any, rate: Any) -> bytes:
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


def array_to_image(array: Any) -> Image.Image:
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
