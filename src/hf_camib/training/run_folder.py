"""A run's output folder: never overwritten unasked, and resumed only by the run that began it."""

import json
import shutil
from pathlib import Path
from typing import Any

from hf_camib.runtime.errors import InputError
from hf_camib.training.checkpoints import last_complete

RESULTS_FILE = "results.json"
PREDICTIONS_FILE = "predictions.csv"
SPLIT_FILE = "split.csv"
_WRITTEN = (RESULTS_FILE, PREDICTIONS_FILE, SPLIT_FILE, "README.md", "config.json", "model.safetensors")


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
        fresh = self.path / ".checkpoints"
        fresh.mkdir(parents=True, exist_ok=True)
        (fresh / self._identity_file.name).write_text(json.dumps(identity, indent=2))
        fresh.rename(self.checkpoints)

    def clear_checkpoints(self) -> None:
        """Renamed first, so that a kill cannot leave a part of them to be resumed from."""
        discarded = self.path / ".saving-discarded"
        shutil.rmtree(discarded, ignore_errors=True)
        if self.checkpoints.exists():
            self.checkpoints.rename(discarded)
        for leftover in self.path.glob(".saving-*"):
            shutil.rmtree(leftover)


def describe_changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    changed = sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))
    return "; ".join(f"{name} was {before.get(name)} and is now {now.get(name)}" for name in changed)
