import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from hf_camib.media.files import MediaFile
from hf_camib.media.pictures import read_picture
from hf_camib.runtime.errors import InputError

GREY = np.kron([[0, 60, 120], [180, 220, 255]], np.ones((16, 16))).astype(np.uint8)
COLOUR = np.stack([GREY, GREY[::-1], GREY[:, ::-1]], axis=2)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def seen(content):
    return np.asarray(read_picture(MediaFile("a picture", content)), dtype=int)


@pytest.mark.parametrize(
    "content",
    [
        saved(Image.fromarray(GREY)),
        saved(Image.fromarray(GREY.astype(np.uint16) * 257)),
        saved(Image.fromarray(GREY.astype(np.uint16) * 257), "PPM"),
        saved(Image.fromarray(GREY.astype(np.float32) / 255), "TIFF"),
    ],
    ids=["8-bit", "16-bit", "16-bit PGM", "float"],
)
def test_grey_of_any_depth_keeps_its_shades(content):
    assert (seen(content) == GREY[..., None]).all()


@pytest.mark.parametrize(
    "content",
    [
        saved(Image.fromarray(COLOUR).quantize(8), "GIF"),
        saved(Image.fromarray(COLOUR).convert("CMYK"), "JPEG", quality=100),
        saved(Image.fromarray(COLOUR), icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()),
        saved(Image.fromarray(COLOUR), icc_profile=b"broken"),
    ],
    ids=["palette", "CMYK", "profile", "broken profile"],
)
def test_colours_survive(content):
    assert np.abs(seen(content) - COLOUR).max() <= 2


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_shows_white(mode):
    black_ink = Image.fromarray(np.dstack([np.zeros_like(COLOUR), np.where(GREY > 150, 255, 0).astype(np.uint8)]))
    assert (seen(saved(black_ink.convert(mode))) == np.where(GREY > 150, 0, 255)[..., None]).all()


def test_exif_rotation_is_applied_without_changing_the_callers_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    content = saved(Image.fromarray(np.rot90(COLOUR)), exif=exif)
    opened = Image.open(io.BytesIO(content))
    assert (seen(content) == COLOUR).all()
    assert (seen(opened) == COLOUR).all()
    assert opened.size == GREY.shape


def test_too_many_pixels_are_refused_from_the_header():
    with pytest.raises(InputError, match="a picture: 9000 x 8000 is past the limit"):
        seen(saved(Image.new("1", (9000, 8000)))[:200])


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_cut_picture_is_named(format):
    content = saved(Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), dtype=np.uint8)), format)
    with pytest.raises(InputError, match="a picture: cut off"):
        seen(content[: len(content) * 2 // 3])


def test_postscript_is_not_a_picture():
    with pytest.raises(InputError, match="not a picture"):
        seen(saved(Image.fromarray(COLOUR), "EPS"))


def test_a_heic_photo_is_upright():
    import pillow_heif

    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    pillow_heif.from_pillow(Image.fromarray(np.rot90(COLOUR))).save(file, quality=-1, chroma=444, exif=exif.tobytes())
    assert np.abs(seen(file.getvalue()) - COLOUR).mean() < 2
    with pytest.raises(InputError, match="cut off or damaged"):
        seen(file.getvalue()[:-40])
