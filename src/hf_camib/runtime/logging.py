"""Progress notes, from the main process alone."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


logger = logging.getLogger("hf_camib")
logger.addHandler(logging.StreamHandler())
logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
logger.propagate = False

_QUIET = RLock()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back transformers' warnings, where we check the same thing ourselves.

    Threads take turns, since the level is the whole process's, as is what `from_pretrained` patches while it loads.
    """
    library = logging.getLogger("transformers")
    with _QUIET:
        level = library.level
        library.setLevel(logging.ERROR)
        try:
            yield
        finally:
            library.setLevel(level)
