"""The pretrained models that settings name: pinned, loaded on first use, and bundled."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_camib.media.settings import OPTIONS_OF, MediaSettings
from hf_camib.runtime.digests import file_digest
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.logging import logger, quiet_transformers

MANIFEST = "extractors.json"
FOLDER_PREFIX = "sha256:"
MODEL_SUFFIXES = (".json", ".txt", ".safetensors", ".bin")


class Backbones:
    """A model's role is the setting that names it, such as "vision_backbone"."""

    def __init__(self, settings: MediaSettings, device: Any, bundle: Path | None) -> None:
        self._settings, self._device, self._bundle = settings, device, bundle
        self._pins: dict[str, tuple[str, str]] = {}
        self._loaded: dict[str, Any] = {}

    def pinned(self, role: str) -> tuple[str, str]:
        """The model's name and exact revision."""
        if role not in self._pins:
            name = getattr(self._settings, role)
            revision = self._settings.revisions.get(name)
            if self._bundle is None:
                self._pins.setdefault(role, _resolve(name, revision))  # The first thread's answer stands.
            else:
                self._pins[role] = name, _bundled_revision(self._bundle, role, revision)
        return self._pins[role]

    def pinned_settings(self) -> MediaSettings:
        names: dict[str, Any] = {}
        revisions = {}
        for role in self._settings.roles:
            try:
                names[role], revision = self.pinned(role)
                revisions[names[role]] = revision
            except InputError as error:
                # Rows with text train without Whisper, so an offline machine need not have it.
                if role != "transcriber" or self._settings.aligned:
                    raise
                logger.warning(f"The transcriber's revision is not recorded. {error}")
        return replace(self._settings, **names, revisions=revisions)

    def identity(self, role: str) -> list[object]:
        """All that decides the model's output, and nothing that depends on where its files lie."""
        options = [getattr(self._settings, option) for option in OPTIONS_OF[role]]
        numbers_alike = [float(option) if isinstance(option, int) else option for option in options]
        return [role, self._settings.version, self.pinned(role)[1], *numbers_alike]

    def __getitem__(self, role: str) -> Any:
        if role not in self._loaded:
            # Threads take turns from the first import on: transformers' lazy modules break if two enter at once.
            with quiet_transformers():
                self._loaded[role] = self._loaded.get(role) or self._load(role)
        return self._loaded[role]

    def save_bundle(self, folder: Path) -> None:
        if self._bundle is not None and folder.resolve() == self._bundle.resolve():
            return
        settings = self._settings
        # Training on rows with text goes ahead without a Whisper that it cannot reach.
        is_unreached = bool(settings.revisions) and settings.transcriber not in settings.revisions
        roles = [role for role in settings.roles if role != "transcriber" or not is_unreached]
        for role in roles:
            self[role].save(folder / role)
        revisions = {role: self.pinned(role)[1] for role in roles}
        (folder / MANIFEST).write_text(json.dumps(revisions, indent=2) + "\n")

    def _load(self, role: str) -> Any:
        from hf_camib.media.encoders import Pretrained, SpeechEncoder, VisionEncoder
        from hf_camib.media.transcription import Transcriber

        name, revision = self.pinned(role)
        if self._bundle is not None:
            files = Pretrained(str(self._bundle / role), None, self._device)
        elif revision.startswith(FOLDER_PREFIX):
            _verify_folder(name, revision)
            files = Pretrained(name, None, self._device)
        else:
            files = Pretrained(name, revision, self._device)
        kinds = {"vision_backbone": VisionEncoder, "speech_backbone": SpeechEncoder, "transcriber": Transcriber}
        return kinds[role](files, self._settings)


def _bundled_revision(bundle: Path, role: str, expected: str | None) -> str:
    manifest = bundle / MANIFEST
    revision = json.loads(manifest.read_text()).get(role) if manifest.is_file() else None
    if revision is None and role == "transcriber" and manifest.is_file():
        raise InputError("This checkpoint was bundled without Whisper, so give each clip its text.")
    if revision is None or not (bundle / role).is_dir():
        raise InputError(f"The bundle {bundle} lacks its {role}. Copy the whole checkpoint again.")
    if expected not in (None, revision):
        raise InputError(f"The bundle {bundle} holds another {role} than the one that made the features.")
    return str(revision)


def _resolve(name: str, revision: str | None) -> tuple[str, str]:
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


def _verify_folder(name: str, revision: str) -> None:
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

    def cut(name: Any) -> Any:
        return Path(name).name if name and Path(name).is_absolute() else name

    names = {role: cut(getattr(settings, role)) for role in OPTIONS_OF}
    return replace(settings, **names, revisions={cut(name): found for name, found in settings.revisions.items()})
