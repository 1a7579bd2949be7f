"""Saves a checkpoint with its card, and publishes one to the Hub."""

from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import httpx, validate_repo_id

from hf_camib.hub.cards import model_card
from hf_camib.model.modeling import CamibForSequenceClassification
from hf_camib.processing.processor import BUNDLE_FOLDER, CamibProcessor
from hf_camib.runtime.atomic import staging_for
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.remote_code import SHIM_MODULE

CARD_FILE = "README.md"
_WEIGHTS = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json", f"{BUNDLE_FOLDER}/*"]
_PUBLISHED = [CARD_FILE, "config.json", "processor_config.json", "tokenizer*.json", f"{SHIM_MODULE}.py", *_WEIGHTS]


def save_checkpoint(
    model: CamibForSequenceClassification, processor: CamibProcessor, folder: str | PathLike[str], name: str = ""
) -> None:
    with staging_for(folder) as stage:
        model.save_pretrained(stage)
        processor.save_pretrained(stage)
        card = model_card(model.config, processor, name or Path(folder).resolve().name)
        (stage / CARD_FILE).write_text(card, encoding="utf-8")


def check_can_publish(repo_id: str, token: str | None) -> None:
    """Find, with no request, what would make an upload fail after a long run."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise InputError(f"{repo_id!r} cannot name a Hub repository. {error}") from error
    if not (token or get_token()):
        raise InputError("Publishing needs a Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")


def publish(
    model: CamibForSequenceClassification,
    processor: CamibProcessor,
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    card: str | None = None,
) -> str:
    """Upload the weights, processor and card, and nothing else, in one commit. Returns its address."""
    check_can_publish(repo_id, token)
    api = HfApi(token=token)
    try:
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if private and not api.model_info(repo_id).private:
            raise InputError(f"{repo_id} exists and is public, so nothing was uploaded. Make it private first.")
        if revision is not None and not revision.startswith("refs/pr/"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        with TemporaryDirectory() as folder:
            save_checkpoint(model, processor, folder, name=repo_id)
            if card is not None:
                Path(folder, CARD_FILE).write_text(card, encoding="utf-8")
            commit = api.upload_folder(
                repo_id=repo_id,
                folder_path=folder,
                revision=revision,
                commit_message=commit_message or "Upload CaMIB checkpoint",
                allow_patterns=_PUBLISHED,
                delete_patterns=_WEIGHTS,  # An earlier model's files must not shadow these.
            )
    except httpx.HTTPError as error:
        raise InputError(f"The upload to {repo_id} failed; `hf-camib push` tries it again. {error}") from error
    return commit.commit_url
