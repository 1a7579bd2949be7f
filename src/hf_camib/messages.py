"""What the library says to its user: progress notes, and errors that the user can put right."""

import logging
import os


class InputError(ValueError):
    """Bad input. The message names the file, row or setting, and the remedy."""


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


logger = logging.getLogger("hf_camib")
logger.addHandler(logging.StreamHandler())
logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
logger.propagate = False
