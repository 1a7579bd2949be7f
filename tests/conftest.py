import os
import tempfile
from pathlib import Path

import pytest

# Set before the libraries are imported, since they read these once.
CACHE = tempfile.TemporaryDirectory(prefix="hf-camib-tests-")
os.environ["HF_DATASETS_CACHE"] = f"{CACHE.name}/datasets"
os.environ["HF_ASSETS_CACHE"] = f"{CACHE.name}/assets"
os.environ["HF_MODULES_CACHE"] = f"{CACHE.name}/modules"


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real benchmark files are not beside this checkout, and cannot be distributed with it")
    return folder
