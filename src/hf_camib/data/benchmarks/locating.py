"""From a benchmark's name and a path, or none, to the one copy that will be read."""

import os
from collections.abc import Sequence
from pathlib import Path

from hf_camib.data.benchmarks.catalogue import BENCHMARKS
from hf_camib.data.benchmarks.source import Finder, Request, Source
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import logger


def locate(request: Request, path: Path | None) -> Source:
    benchmark = BENCHMARKS[request.name]
    if path is None:
        if not benchmark.downloads:
            raise InputError(
                f"{request.name} has no direct address. Get it from {benchmark.home} and pass its folder as --data_dir."
            )
        path, *_ = [download.fetch(request.name) for download in benchmark.downloads]
    if not path.exists():
        raise InputError(f"--data_dir {path} does not exist.")
    source = _holding_file(path, request) if path.is_file() else _best_in_folder(path, request)
    if source is None:
        raise InputError(
            f"Found no {request.name} data at {path}. Expected {benchmark.expects}. Get them from {benchmark.home}."
        )
    return source


def _holding_file(path: Path, request: Request) -> Source | None:
    """The layout that the file belongs to; one that it leads comes before one that only consults it."""
    benchmark = BENCHMARKS[request.name]
    named = [source for find in benchmark.finders for source in find(path.parent, request) if path in source.files]
    renamed = [source for find in benchmark.last_resorts for source in find(path.parent, request)]
    leading = [source for source in named or renamed if source.files[0] == path]
    return next(iter(leading or named), None)


def _best_in_folder(root: Path, request: Request) -> Source | None:
    benchmark = BENCHMARKS[request.name]
    if sources := _search(root, benchmark.finders, request, depth=2):
        best = sources[0][1]
        rivals = [source for rank, source in sources if rank == sources[0][0]]
        is_ambiguous = len({source.files[0].parent for source in rivals}) > 1
    elif sources := _search(root, benchmark.last_resorts, request, depth=0):
        best, rivals = sources[0][1], [source for _, source in sources]
        is_ambiguous = len(rivals) > 1
    else:
        return None
    if is_ambiguous:
        raise InputError(f"{root} holds several candidates: {_names(rivals, root)}. Pass one file as --data_dir.")
    if others := [source for _, source in sources if source.files[0] not in best.files]:
        logger.info(f"Reading {_names([best], root)}. To read {_names(others, root)}, pass it as --data_dir.")
    return best


def _search(
    root: Path, finders: Sequence[Finder], request: Request, depth: int
) -> list[tuple[tuple[int, int], Source]]:
    """Every copy down to `depth`, ranked by layout and then by nearness."""
    sibling = BENCHMARKS[request.name].sibling
    folders = [root, *(folder for level in range(1, depth + 1) for folder in sorted(root.glob("*/" * level)))]
    folders = [folder for folder in folders if os.access(folder, os.R_OK | os.X_OK)]
    found = []
    for rank, find in enumerate(finders):
        for source in (source for folder in folders for source in find(folder, request)):
            place = source.files[0].relative_to(root)
            is_siblings = sibling and any(sibling in part.lower() for part in place.parts)
            if not is_siblings and not any(part.startswith((".", "__MACOSX")) for part in place.parts):
                found.append(((rank, len(place.parts)), source))
    return sorted(found, key=lambda entry: entry[0])


def _names(sources: Sequence[Source], root: Path) -> str:
    return " or ".join(str(source.files[0].relative_to(root)) for source in sources)
