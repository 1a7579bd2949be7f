"""Any picture to RGB, as a person sees it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from hf_camib.media.files import MediaFile
from hf_camib.runtime.errors import InputError, error_context, require_extra

MAX_PIXELS = 64_000_000
# Not all that Pillow reads: it hands PostScript to another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
TOO_MANY_PIXELS = f"past the limit of {MAX_PIXELS:,} pixels a picture or frame. Scale it down."


def read_picture(picture: MediaFile) -> Image.Image:
    with open_picture(picture) as image:
        return _as_seen(image)


@contextmanager
def open_picture(picture: MediaFile) -> Iterator[Image.Image]:
    with error_context(picture.name):
        try:
            if isinstance(picture.content, Image.Image):
                yield picture.content
            else:
                with picture.open() as file:
                    yield _open(file)
        except Image.DecompressionBombError as error:
            raise InputError(TOO_MANY_PIXELS) from error
        except UnidentifiedImageError as error:
            raise InputError(f"not a picture in a known format ({', '.join(FORMATS)}, HEIC).") from error
        except (InputError, PermissionError):
            raise
        except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
            raise InputError(f"cut off or damaged ({error}). Replace the file.") from error


def _open(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        file.seek(4)
        if file.read(8) not in HEIC_BRANDS:
            raise
    require_extra("pillow_heif", "media")
    # Not registered with Pillow, which would change what the rest of the process opens.
    from pillow_heif import HeifImageFile

    file.seek(0)
    return HeifImageFile(file)


def resize_square(image: Image.Image, side: int) -> Image.Image:
    """Resize to a square with no cropping, since captions and faces often lie at the edge."""
    return image.resize((side, side), Image.Resampling.BICUBIC, reducing_gap=3.0)


def _as_seen(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"{image.width} x {image.height} is {TOO_MANY_PIXELS}")
    if not image.width * image.height:
        raise InputError("the picture has no pixels.")
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255, which turns most of it white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    # Only the 16-bit modes declare their white.
    white = 65535 if image.mode.startswith("I;16") else next((top for top in (1, 255) if values.max() <= top), 65535)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
