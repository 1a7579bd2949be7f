"""From a benchmark's name and a path, or none, to the one copy that will be read."""

import os
from collections.abc import Sequence
from pathlib import Path

from hf_camib.data.benchmarks.catalogue import BENCHMARKS
from hf_camib.data.benchmarks.layout import BenchmarkCopy, Finder, Request
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import logger


def locate(request: Request, path: Path | None) -> BenchmarkCopy:
    benchmark = BENCHMARKS[request.name]
    if path is None:
        if not benchmark.downloads:
            raise InputError(
                f"{request.name} has no direct address. Get it from {benchmark.home} and pass its folder as --data_dir."
            )
        path, *_ = [download.fetch(request.name) for download in benchmark.downloads]
    if not path.exists():
        raise InputError(f"--data_dir {path} does not exist.")
    copy = _holding_file(path, request) if path.is_file() else _best_in_folder(path, request)
    if copy is None:
        raise InputError(
            f"Found no {request.name} data at {path}. Expected {benchmark.expects}. Get them from {benchmark.home}."
        )
    return copy


def _holding_file(path: Path, request: Request) -> BenchmarkCopy | None:
    """The layout that the file belongs to; one that it leads comes before one that only consults it."""
    benchmark = BENCHMARKS[request.name]
    named = [copy for find in benchmark.finders for copy in find(path.parent, request) if path in copy.files]
    renamed = [copy for find in benchmark.last_resorts for copy in find(path.parent, request)]
    leading = [copy for copy in named or renamed if copy.files[0] == path]
    return next(iter(leading or named), None)


def _best_in_folder(root: Path, request: Request) -> BenchmarkCopy | None:
    benchmark = BENCHMARKS[request.name]
    if copies := _search(root, benchmark.finders, request, depth=2):
        best = copies[0][1]
        rivals = [copy for rank, copy in copies if rank == copies[0][0]]
        is_ambiguous = len({copy.files[0].parent for copy in rivals}) > 1
    elif copies := _search(root, benchmark.last_resorts, request, depth=0):
        best, rivals = copies[0][1], [copy for _, copy in copies]
        is_ambiguous = len(rivals) > 1
    else:
        return None
    if is_ambiguous:
        raise InputError(f"{root} holds several candidates: {_names(rivals, root)}. Pass one file as --data_dir.")
    if others := [copy for _, copy in copies if copy.files[0] not in best.files]:
        logger.info(f"Reading {_names([best], root)}. To read {_names(others, root)}, pass it as --data_dir.")
    return best


def _search(
    root: Path, finders: Sequence[Finder], request: Request, depth: int
) -> list[tuple[tuple[int, int], BenchmarkCopy]]:
    """Every copy down to `depth`, ranked by layout and then by nearness."""
    sibling = BENCHMARKS[request.name].sibling
    folders = [root, *(folder for level in range(1, depth + 1) for folder in sorted(root.glob("*/" * level)))]
    folders = [folder for folder in folders if os.access(folder, os.R_OK | os.X_OK)]
    found = []
    for rank, find in enumerate(finders):
        for copy in (copy for folder in folders for copy in find(folder, request)):
            place = copy.files[0].relative_to(root)
            is_siblings = sibling and any(sibling in part.lower() for part in place.parts)
            if not is_siblings and not any(part.startswith((".", "__MACOSX")) for part in place.parts):
                found.append(((rank, len(place.parts)), copy))
    return sorted(found, key=lambda entry: entry[0])


def _names(copies: Sequence[BenchmarkCopy], root: Path) -> str:
    return " or ".join(str(copy.files[0].relative_to(root)) for copy in copies)
