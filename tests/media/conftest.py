import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hf_camib.media import MediaExtractor, MediaSettings
from tests.media.clips import write_talk
from tests.media.encoders import VERSION_1, save_tiny_encoders


@pytest.fixture(scope="session")
def tiny_names(tmp_path_factory):
    return save_tiny_encoders(tmp_path_factory.mktemp("encoders"))


@pytest.fixture(scope="session")
def extractor(tiny_names):
    return MediaExtractor(MediaSettings(**tiny_names, **VERSION_1))


@pytest.fixture(scope="session")
def talk(tmp_path_factory):
    return write_talk(tmp_path_factory.mktemp("clips") / "talk.mp4")


@pytest.fixture
def assets(tmp_path, monkeypatch):
    """An empty feature cache."""
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.fixture
def server(monkeypatch):
    """A loopback server that answers from `files`, states no lengths, and records what it is `asked`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(self.path)
            if self.path == "/stall":
                time.sleep(0.3)
                return
            self.send_response(200 if self.path in served.files else 404)
            self.end_headers()
            self.wfile.write(served.files.get(self.path, b""))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.asked, served.url = {}, [], f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()
