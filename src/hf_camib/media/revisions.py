"""Which exact files a model name stands for: a Hub commit, or a hash of a local folder."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_camib.media.settings import OPTIONS_OF, MediaSettings
from hf_camib.media.sources import file_digest
from hf_camib.runtime.errors import InputError

FOLDER_PREFIX = "sha256:"
MODEL_SUFFIXES = (".json", ".txt", ".safetensors", ".bin")


def resolve(name: str, revision: str | None) -> tuple[str, str]:
    """The model's name from any working directory, and its exact revision. An exact one needs no network."""
    if revision is not None and revision.startswith(FOLDER_PREFIX):
        return name, revision
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise InputError(f"The folder {folder} hides the Hub model of that name. Rename it or work elsewhere.")
        return str(folder.resolve()), _folder_revision(folder)
    if revision is not None and len(revision) == 40:
        return name, revision

    from huggingface_hub import resolve_revision
    from huggingface_hub.errors import RevisionResolutionError

    try:
        return name, resolve_revision(name, revision=revision).resolved
    except (OSError, ValueError, RevisionResolutionError) as error:
        raise InputError(f"{name!r} is neither a folder nor a Hub model that can be reached: {error}") from error


def verify_folder(name: str, revision: str) -> None:
    remedy = "Restore it, or use a checkpoint that bundles its extractors."
    if not Path(name).is_dir():
        raise InputError(f"The extractor's folder {name} is missing. {remedy}")
    if _folder_revision(Path(name)) != revision:
        raise InputError(f"The extractor in {name} has changed since its features were made. {remedy}")


def _folder_revision(folder: Path) -> str:
    files = sorted(path for path in folder.iterdir() if path.suffix in MODEL_SUFFIXES and path.is_file())
    listing = "".join(f"{path.name} {file_digest(path)}\n" for path in files)
    return FOLDER_PREFIX + hashlib.sha256(listing.encode()).hexdigest()


def without_folders(settings: MediaSettings) -> MediaSettings:
    """The settings with each local folder's path cut to its name, as a checkpoint that bundles them records them."""
    names = {name: Path(name).name if Path(name).is_absolute() else name for name in settings.revisions}
    roles: dict[str, Any] = {
        role: Path(name).name for role in OPTIONS_OF if Path(name := getattr(settings, role) or "").is_absolute()
    }
    return replace(settings, **roles, revisions={names[name]: found for name, found in settings.revisions.items()})
