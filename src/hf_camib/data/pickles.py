"""Pickles of plain values and NumPy arrays, loaded without running any code that they name.

A file never gets hold of NumPy's own constructors: a forged dtype or buffer would let it treat bytes as pointers.
"""

import math
import pickle
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from hf_camib.runtime.errors import InputError


def load_pickle(path: Path) -> Any:
    """Load a pickle from Python 2 or 3. Arrays come back as a subclass of `np.ndarray`."""
    try:
        with path.open("rb") as file:
            return _Unpickler(file, encoding="latin1").load()
    except _Refused as error:
        raise InputError(
            f"{path} was not loaded: it asks for {error}, and a data file may hold only plain values and NumPy arrays."
        ) from error
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise InputError(
            f"{path} is cut off or is not a pickle ({type(error).__name__}: {error}). Delete it and download it "
            "again; a very small file is often a web page or a Git LFS pointer."
        ) from error


class _Refused(Exception):
    pass


class _Dtype:
    """Stands in for a dtype, taking only its code and byte order from the file."""

    def __init__(self, code: str, *flags: bool) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def build(self) -> np.dtype:
        dtype = np.dtype(str(self.code))
        if dtype.kind not in "biufSUO":
            raise _Refused(f"an array of {dtype}")
        return dtype if self.order == "|" else dtype.newbyteorder(self.order)  # type: ignore[arg-type]


class _Array(np.ndarray):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, stand_in, fortran, content = state[-4:]
        dtype = _Dtype.build(stand_in)
        # Refilling an array would free memory that a view of it still uses.
        if self.size or (dtype.hasobject and (type(content) is not list or len(content) != math.prod(shape))):
            raise _Refused("a malformed array")
        super().__setstate__((1, shape, dtype, fortran, content))


def _empty_array(*ignored: Any) -> _Array:
    return _Array((0,), np.int8)


def _from_buffer(content: Any, dtype: _Dtype, shape: Any, order: Any, axes: Any = None) -> _Array:
    flat = np.frombuffer(memoryview(content).tobytes(), _Dtype.build(dtype))
    array = flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)
    return array.view(_Array)


def _scalar(dtype: _Dtype, content: bytes | str) -> Any:
    raw, kind = _latin1(content) if isinstance(content, str) else content, _Dtype.build(dtype)
    return np.frombuffer(raw, kind)[0] if kind.itemsize else kind.type()


def _latin1(text: str = "", codec: str = "latin1") -> bytes:
    """How protocol 2 spells bytes."""
    if codec != "latin1":
        raise _Refused(f"the codec {codec}")
    return text.encode("latin1")


ALLOWED = {
    "numpy.ndarray": None,  # Only ever an argument of `_reconstruct`.
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": _latin1,
    "builtins.bytes": _latin1,
    "builtins.dict": dict,
    "builtins.list": list,
    "builtins.set": set,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": defaultdict,
}


class _Unpickler(pickle._Unpickler):
    """Built on the Python unpickler, since the C one fills as much memory as a few damaged bytes ask for."""

    def _load_bytearray(self: Any) -> None:
        self.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    dispatch: ClassVar = {**pickle._Unpickler.dispatch, pickle.BYTEARRAY8[0]: _load_bytearray}

    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if key not in ALLOWED:
            raise _Refused(f"{module}.{name}")
        return ALLOWED[key]
