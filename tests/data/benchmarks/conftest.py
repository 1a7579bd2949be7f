import huggingface_hub
import pytest

from tests.data.layouts import VOCABULARY
from tests.data.loopback import published  # noqa: F401


@pytest.fixture
def vocabulary(tmp_path_factory, monkeypatch):
    """Stands in for BERT's vocabulary on the Hub, and lists the requests for it."""
    path, requests = tmp_path_factory.mktemp("bert") / "vocab.txt", []
    path.write_text("\n".join(VOCABULARY), encoding="utf-8")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *name: requests.append(name) or path)
    return requests
