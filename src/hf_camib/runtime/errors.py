"""Errors that the user can put right."""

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


@contextmanager
def error_context(name: str) -> Iterator[None]:
    """Put the name of a file or an example in front of what went wrong with it."""
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"{name}: {error}") from error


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
