import pickle
from collections import OrderedDict

import numpy as np
import pytest

from hf_camib.data.pickles import load_pickle
from hf_camib.runtime.errors import InputError
from tests.data.layouts import dump

ARRAYS = [
    np.arange(6, dtype=np.float32).reshape(2, 3),
    np.asfortranarray(np.arange(6).reshape(2, 3)),
    np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2),
    np.arange(3, dtype=">f8"),
    np.zeros((0, 74)),
    np.array(2.5),
    np.array(["café", ""]),
    np.array([b"sp"]),
    np.array([["a", None], [1, 2.5]], dtype=object),
]


class Call:
    """Pickles as a call, and then as setting the result's state."""

    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


@pytest.mark.parametrize("protocol", range(6))
def test_plain_values_and_arrays_load_as_saved(protocol, tmp_path):
    plain = OrderedDict(a=[1, "é", b"\xff", b"", (None,), {2}], b=[np.float32(-1.2), np.str_("é"), np.str_("")])
    values, arrays = load_pickle(dump((plain, ARRAYS), tmp_path / "data.pkl", protocol))
    assert values == plain
    for loaded, saved in zip(arrays, ARRAYS, strict=True):
        assert (loaded.tolist(), loaded.shape, loaded.dtype.kind) == (saved.tolist(), saved.shape, saved.dtype.kind)


@pytest.mark.parametrize("wrapping", ["bare", "object array", "nested pickle", "object scalar"])
def test_code_in_a_pickle_is_never_run(wrapping, tmp_path):
    call = Call(open, (str(tmp_path / "ran"), "w"))
    content = {
        "bare": call,
        "object array": np.array([call], dtype=object),
        "nested pickle": Call(pickle.loads, (pickle.dumps(call),)),
        "object scalar": Call(np.float32(0).__reduce__()[0], (np.dtype(object), pickle.dumps(call))),
    }[wrapping]
    with pytest.raises(InputError, match=r"data\.pkl"):
        load_pickle(dump({"train": content}, tmp_path / "data.pkl"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        Call(np.ndarray, ((1,), np.dtype(object), bytes(8))),
        Call(*np.empty(0).__reduce__()[:2], (1, (1,), np.dtype(object), False, bytes(8))),
        Call(*np.empty(0).__reduce__()[:2], (1, (9,), np.dtype(object), False, [])),
        np.zeros(1, dtype=[("field", object)]),
    ],
)
def test_bytes_never_become_object_arrays(content, tmp_path):
    with pytest.raises(InputError):
        load_pickle(dump(content, tmp_path / "data.pkl"))


@pytest.mark.parametrize("content", [b"", b"<html>", b"version https://git-lfs", pickle.dumps(ARRAYS)[:-40]])
def test_a_damaged_file_is_named(content, tmp_path):
    (tmp_path / "data.pkl").write_bytes(content)
    with pytest.raises(InputError, match=r"data\.pkl is cut off or is not a pickle"):
        load_pickle(tmp_path / "data.pkl")
