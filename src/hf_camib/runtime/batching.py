"""Batches that waste little on padding, for running a model over rows in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from hf_camib.runtime.errors import InputError

T = TypeVar("T")
R = TypeVar("R")


def in_length_order(
    items: Sequence[T],
    lengths: Sequence[int],
    run: Callable[[list[T]], Sequence[R]],
    *,
    max_rows: int,
    max_tokens: int,
) -> list[R]:
    """Call `run` on batches of items of like length, and return its results in the order of `items`.

    A batch has at most `max_rows` rows and `max_tokens` tokens once padded, unless one row alone is longer.
    """
    if max_rows < 1:
        raise InputError(f"The batch size must be at least 1, but is {max_rows}.")
    # Longest first: a batch too large for memory fails at once, and later ones reuse its buffers.
    order = sorted(range(len(items)), key=lengths.__getitem__, reverse=True)
    results: dict[int, R] = {}
    while (start := len(results)) < len(order):
        rows_that_fit = max(1, max_tokens // max(1, lengths[order[start]]))
        batch = order[start : start + min(max_rows, rows_that_fit)]
        results.update(zip(batch, run([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]


def windows(iterable: Iterable[T], size: int) -> Iterator[list[T]]:
    """Consecutive lists of `size` items, the last perhaps shorter, read only as they are asked for."""
    if size < 1:
        raise InputError(f"The window size must be at least 1, but is {size}.")
    iterator = iter(iterable)
    while window := list(islice(iterator, size)):
        yield window
