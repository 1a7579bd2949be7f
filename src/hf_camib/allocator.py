"""Keeps freed memory in the process while a model runs on a CPU.

Each step frees and reallocates its gradients and activations. glibc hands that memory back to the kernel, which
then zeroes it again page by page.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From malloc.h.
_LARGEST_REUSED = 32 * 2**20  # The most that glibc would choose by itself.
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def reusing_memory() -> Iterator[None]:
    if _libc is None:
        yield
        return
    _libc.mallopt(_MMAP_THRESHOLD, _LARGEST_REUSED)
    _libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        _libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_REUSED)
