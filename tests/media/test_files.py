import base64
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from hf_camib.media.decoding import Segment
from hf_camib.media.files import download, find_file
from hf_camib.media.pictures import read_picture
from hf_camib.runtime.errors import InputError
from tests.media.clips import tone, write_clip

SOUND = tone(1, 44_100)
STEREO = np.stack([SOUND, SOUND])
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
SAMPLES = SimpleNamespace(data=torch.tensor(STEREO), sample_rate=44_100)


def heard(value, start=0.0):
    return Segment.probe(find_file("audio", value, download), start, None).samples()


def seen(value):
    return np.asarray(read_picture(find_file("image", value, download)))


@pytest.mark.parametrize(
    "array",
    [
        SOUND,
        SOUND.astype(np.float64).tolist(),
        SOUND[None],
        STEREO,
        STEREO.T,
        torch.tensor(SOUND, requires_grad=True),
        (SOUND * 2**15).astype(np.int16),
        (SOUND * 2**15).astype(int).tolist(),
        (SOUND * 2**31).astype(np.int32),
    ],
)
def test_an_array_of_any_shape_and_type_gives_the_same_sound(array):
    np.testing.assert_allclose(heard({"array": array, "sampling_rate": 44_100})[100:-100], tone(1)[100:-100], atol=2e-3)


@pytest.mark.parametrize(
    "value",
    [
        {"raw": SOUND, "sampling_rate": np.int64(44_100)},
        {"array": SOUND, "sampling_rate": torch.tensor(44_100)},
        (SOUND, 44_100),
        (44_100, SOUND),
        SAMPLES,
        SimpleNamespace(get_all_samples=lambda: SAMPLES),
    ],
)
def test_an_array_and_its_rate_come_in_several_forms(value):
    np.testing.assert_allclose(heard(value, start=0.5)[:-100], tone(1)[8000:-100], atol=2e-3)


def test_an_array_wins_over_the_path_beside_it(tmp_path):
    path = write_clip(tmp_path / "whole.wav", sound=tone(3, pitch=200))
    np.testing.assert_array_equal(heard({"path": path, "array": tone(1), "sampling_rate": 16_000}), tone(1))
    assert len(heard({"path": path, "array": None, "sampling_rate": 16_000})) == 48_000


@pytest.mark.parametrize(
    "array",
    [
        PIXELS,
        PIXELS.tolist(),
        PIXELS / 255,
        PIXELS.astype(np.float32),
        PIXELS.astype(np.uint16) * 257,
        torch.tensor(PIXELS).permute(2, 0, 1) / 255,
        np.dstack([PIXELS, np.full((6, 8), 255, np.uint8)]),
    ],
)
def test_an_array_of_any_shape_and_type_gives_the_same_picture(array):
    np.testing.assert_array_equal(seen(array), PIXELS)


def test_grey_arrays():
    for array in (PIXELS[..., 0], PIXELS[..., :1], PIXELS[None, ..., 0]):
        np.testing.assert_array_equal(seen(array), PIXELS[..., [0, 0, 0]])


def test_data_addresses(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    for read, path in ((seen, tmp_path / "a.png"), (heard, Path(write_clip(tmp_path / "a.wav", sound=tone(1))))):
        address = f"data:application/octet-stream;base64,{base64.b64encode(path.read_bytes()).decode()}"
        np.testing.assert_array_equal(read(address), read(path))


@pytest.mark.parametrize(
    ("read", "value", "message"),
    [
        (heard, SOUND, "'sampling_rate': rate"),
        (heard, {"array": SOUND}, "needs its 'sampling_rate'"),
        (heard, {"array": SOUND, "sampling_rate": 16}, "needs its 'sampling_rate'"),
        (heard, (SOUND * 2**15, 16_000), "Scale them"),
        (heard, (np.ones((80, 3000)), 16_000), r"not \(3000, 80\)"),
        (heard, (["QUJD"] * 999, 16_000), "must hold numbers"),
        (heard, "QUJD" * 5000, "no such file"),
        (heard, {"path": "QUJD" * 5000, "bytes": b"QUJD"}, "not an audio"),
        (heard, "data:audio/wav;base64,QUJD", "not an audio"),
        (seen, "data:image/png;base64," + "QUJD" * 5000 + "Q", "not a whole address"),
        (seen, "data:QUJD", "not a whole address"),
        (seen, PIXELS / 128 - 1, "before it is normalised"),
        (seen, np.zeros((2, 3, 8, 8)), "not the shape"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_value_is_explained_and_never_repeated(read, value, message):
    with pytest.raises(InputError, match=message) as caught:
        read(value)
    assert "QUJD" not in str(caught.value)
    assert len(str(caught.value)) < 200
