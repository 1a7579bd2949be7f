"""A run's output folder: never overwritten unasked, and resumed only by the run that began it."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hf_camib.data.corpus import Corpus
from hf_camib.data.manifest import MANIFEST_FILE, SPLIT_FILE, row_key
from hf_camib.example import MEDIA
from hf_camib.runtime.atomic import STAGING_PREFIX, staging_for
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import is_main_process
from hf_camib.training.arguments import Settings

RESULTS_FILE = "results.json"
PREDICTIONS_FILE = "predictions.csv"
_WRITTEN = (RESULTS_FILE, PREDICTIONS_FILE, SPLIT_FILE, MANIFEST_FILE, "README.md", "config.json", "model.safetensors")
_COMPLETE = "whole"  # Marks a training checkpoint that no kill or full disk has cut short.


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system frees the lock of a killed process, and a folder left empty is removed."""
    if not is_main_process():
        yield
        return
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Wait for it, or choose another --output_dir.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file, and deletes this one on release.
            Path(lock.lock_file).unlink()
        lock.release()
        with suppress(OSError):
            for path in created:
                path.rmdir()


class RunFolder:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        self.checkpoints = path / "checkpoints"
        self._identity_file = self.checkpoints / "run.json"

    def refuse_if_taken(self) -> None:
        if self.checkpoints.exists() and not self._identity_file.exists():
            raise InputError(f"{self.checkpoints} was not made by a run here. Choose another --output_dir.")
        if self._overwrite:
            return
        if (self.path / RESULTS_FILE).exists():
            raise InputError(f"{self.path} holds a finished run. Choose another --output_dir, or pass --overwrite.")
        taken = [name for name in _WRITTEN if (self.path / name).exists()]
        if taken and not self._identity_file.exists():
            raise InputError(f"{self.path} already has a {taken[0]}. Choose another --output_dir, or pass --overwrite.")

    def continues(self, identity: dict[str, Any]) -> bool:
        """Whether this same run has begun here. Another unfinished run is an error, unless it is to be replaced."""
        if not self._identity_file.exists():
            return False
        changes = describe_changes(json.loads(self._identity_file.read_bytes()), identity)
        if changes and not self._overwrite and last_complete(self.checkpoints):
            raise InputError(
                f"{self.path} holds an unfinished run that differs from this one: {changes}. "
                "Repeat its command to resume it, or pass --overwrite to start again."
            )
        return not changes

    def begin(self, identity: dict[str, Any]) -> None:
        self.clear_checkpoints()
        with staging_for(self.path) as stage:
            (stage / self.checkpoints.name).mkdir()
            (stage / self._identity_file.relative_to(self.path)).write_text(json.dumps(identity, indent=2))

    def clear_checkpoints(self) -> None:
        """Renamed first, so that a kill cannot leave a part of them to be resumed from."""
        discarded = self.path / f"{STAGING_PREFIX}discarded"
        shutil.rmtree(discarded, ignore_errors=True)
        if self.checkpoints.exists():
            # Trackers, such as TensorBoard, write their logs beside the checkpoints.
            ours = {self._identity_file, *self.checkpoints.glob("checkpoint-[0-9]*")}
            for log in set(self.checkpoints.iterdir()) - ours:
                copy: Any = partial(shutil.copytree, dirs_exist_ok=True) if log.is_dir() else shutil.copy
                copy(log, self.path / log.name)
            self.checkpoints.rename(discarded)
        for leftover in self.path.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(leftover)


def identity_of(settings: Settings, corpus: Corpus) -> dict[str, Any]:
    """What must be the same for a run, a study or a search to resume."""
    identity = settings.experiment | {"the data's fingerprint": corpus.fingerprint}
    columns = [(key, rows[key]) for rows in corpus.splits.values() for key in MEDIA if key in rows.column_names]
    # The data's fingerprint knows a file by its name alone.
    files = "".join(row_key({key: cell}) for key, column in columns for cell in column)  # type: ignore[misc]
    return identity | ({"the media's fingerprint": hashlib.sha256(files.encode()).hexdigest()[:16]} if files else {})


def describe_changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    changed = sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))
    return "; ".join(f"{name} was {before.get(name)} and is now {now.get(name)}" for name in changed)


def last_complete(folder: Path) -> Path | None:
    return next(reversed(_complete(folder)), None)


def mark_incomplete(checkpoint: Path) -> None:
    (checkpoint / _COMPLETE).unlink(missing_ok=True)


def mark_complete(checkpoint: Path, keep_last: int | None, best: str | None) -> None:
    """Mark a checkpoint that every process has finished, and only then remove the ones that it makes needless."""
    older = _complete(checkpoint.parent)
    (checkpoint / _COMPLETE).touch()
    for path in older[: max(len(older) - keep_last + 1, 0)] if keep_last else ():
        if best is None or path.name != Path(best).name:
            mark_incomplete(path)
            shutil.rmtree(path)


def _complete(folder: Path) -> list[Path]:
    found = (mark.parent for mark in folder.glob(f"checkpoint-[0-9]*/{_COMPLETE}"))
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))
