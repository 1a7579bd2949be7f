"""Keeps freed memory in the process. The setting cannot be undone, so only the command line makes it.

Each step frees and reallocates its gradients and activations. glibc hands that memory back to the kernel, which
then zeroes it again page by page.
"""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From malloc.h.
_LARGEST_REUSED = 32 * 2**20  # The most that glibc would choose by itself.


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, _LARGEST_REUSED)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
