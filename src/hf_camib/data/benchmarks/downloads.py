"""Published files, fetched once into the Hugging Face cache."""

from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from filelock import FileLock

from hf_camib.runtime.errors import InputError

TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class WebFile:
    name: str
    url: str

    def fetch(self, benchmark: str) -> Path:
        """Return the folder that holds the file."""
        folder = huggingface_hub.cached_assets_path("hf_camib", benchmark)
        with FileLock(folder / f"{self.name}.lock"):  # Every process of a launch asks at once.
            if not (folder / self.name).is_file():
                self._download(folder / f"{self.name}.unchecked").rename(folder / self.name)
        return folder

    def _download(self, path: Path) -> Path:
        import gdown

        if huggingface_hub.is_offline_mode():
            raise _failure(self.name, self.url, "HF_HUB_OFFLINE is set")
        try:
            gdown.download(self.url, str(path), resume=True, use_cookies=False, timeout=TIMEOUT_SECONDS)
        except (gdown.DownloadError, OSError) as error:
            raise _failure(self.name, self.url, error) from error
        with path.open("rb") as file:
            start = file.read(1024).lstrip(b"\xef\xbb\xbf \t\r\n")
        if not start or start.startswith(b"<"):
            path.unlink()
            raise _failure(self.name, self.url, "the address returned a web page or nothing in place of the file")
        return path


@dataclass(frozen=True)
class HubFolder:
    repo: str
    revision: str
    name: str

    def fetch(self, benchmark: str) -> Path:
        url = f"https://huggingface.co/datasets/{self.repo}"
        try:
            snapshot = huggingface_hub.snapshot_download(
                self.repo, repo_type="dataset", revision=self.revision, allow_patterns=f"{self.name}/*"
            )
        except Exception as error:  # The Hub's client passes on the errors of two transports.
            raise _failure(f"{self.name}/", url, error) from error
        if not (folder := Path(snapshot) / self.name).is_dir():
            raise _failure(f"{self.name}/", url, "the repository has no such folder")
        return folder


def _failure(name: str, url: str, cause: object) -> InputError:
    reason = " ".join(str(cause).split()).rstrip(".")
    return InputError(f"Could not download {name}: {reason}.\nGet it from {url} and pass its folder as --data_dir.")
