"""Tells whole training checkpoints from those that a kill or a full disk cut short."""

import shutil
from pathlib import Path

_MARK = "whole"


def _by_step(folder: Path) -> list[Path]:
    return sorted(folder.glob("checkpoint-[0-9]*"), key=lambda path: int(path.name.removeprefix("checkpoint-")))


def last_complete(folder: Path) -> Path | None:
    return next((path for path in reversed(_by_step(folder)) if (path / _MARK).exists()), None)


def unmark(checkpoint: Path) -> None:
    (checkpoint / _MARK).unlink(missing_ok=True)


def mark_complete(checkpoint: Path, keep_last: int | None, best: str | None) -> None:
    """Mark a checkpoint that every process has finished, and only then remove the ones that it makes needless."""
    (checkpoint / _MARK).touch()
    if keep_last:
        earlier = [path for path in _by_step(checkpoint.parent) if path != checkpoint and (path / _MARK).exists()]
        for path in earlier[: max(len(earlier) - keep_last + 1, 0)]:
            if best is None or path.name != Path(best).name:
                unmark(path)
                shutil.rmtree(path)
