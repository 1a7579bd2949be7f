"""What the library says to its user: progress notes, and errors that the user can put right."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from safetensors import SafetensorError


class InputError(ValueError):
    """Bad input. The message names the file, row or setting, and the remedy."""


class NonFiniteLossError(ArithmeticError):
    """Training has diverged."""


def require_extra(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise InputError(f'This needs {module}. In a clone of hf-camib, run: pip install ".[{extra}]"')


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


logger = logging.getLogger("hf_camib")
logger.addHandler(logging.StreamHandler())
logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
logger.propagate = False


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back transformers' warnings, where we check the same thing ourselves."""
    library = logging.getLogger("transformers")
    level = library.level
    library.setLevel(logging.ERROR)
    try:
        yield
    finally:
        library.setLevel(level)


@contextmanager
def loading(what: str, name: object) -> Iterator[None]:
    """Turn the libraries' many ways of not finding a model into one message."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the {what} {name}: check its name, its files and the network. {reason}"
        ) from error
