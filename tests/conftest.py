import os
import re
import tempfile
from collections import Counter
from pathlib import Path

import pytest

# Set before the libraries are imported, since they read these once.
CACHE = tempfile.TemporaryDirectory(prefix="hf-camib-tests-")
os.environ["HF_DATASETS_CACHE"] = f"{CACHE.name}/datasets"
os.environ["HF_ASSETS_CACHE"] = f"{CACHE.name}/assets"
os.environ["HF_MODULES_CACHE"] = f"{CACHE.name}/modules"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run the tests that take the `device` fixture, on CUDA.")


def pytest_configure(config):
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Commands and pipelines take any GPU that they see.
        return
    import torch

    if not torch.cuda.is_available():
        raise pytest.UsageError(f"--gpu needs a CUDA GPU, and PyTorch {torch.__version__} finds none.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu"):
        items[:] = [item for item in items if "device" in item.fixturenames]


@pytest.fixture(scope="session")
def device(pytestconfig):
    return "cuda" if pytestconfig.getoption("gpu") else "cpu"


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real benchmark files are not beside this checkout, and cannot be distributed with it")
    return folder


def save_backbone(folder, words):
    from transformers import set_seed

    from hf_camib.training.small_backbone import save_small_backbone

    set_seed(0)  # Or its weights would depend on which tests had run before.
    save_small_backbone(folder, words, hidden_size=16)
    return folder


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """A folder with a tiny untrained DeBERTa and its tokenizer, which knows the generated rows' words."""
    from tests import tiny
    from tests.data import layouts

    return save_backbone(tmp_path_factory.mktemp("backbones") / "tiny-deberta", [*tiny.WORDS, *layouts.PIECES])


@pytest.fixture(scope="session")
def english_backbone(shared_data, tmp_path_factory):
    """The same with the commonest words of real speech, since a run refuses text that its backbone cannot read."""
    words = Counter(re.findall(r"[a-z']+", (shared_data / "mosi" / "label.csv").read_text().lower()))
    return save_backbone(tmp_path_factory.mktemp("backbones"), dict(words.most_common(1500)))


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    """A table of generated rows, whose label is 1 when they hold a kind word."""
    from tests import tiny

    path = tmp_path_factory.mktemp("tables") / "reviews.csv"
    rows = [(row["id"], row["text"]) for row in tiny.examples(160, streams=())]
    lines = [f"{id_},{text},{int('good' in text or 'great' in text)}" for id_, text in rows]
    path.write_text("\n".join(["id,text,label", *lines, ""]))
    return path


@pytest.fixture(scope="session")
def quick(backbone):
    """Flags for a run of a second or two."""
    flags = "--fusion_size 16 --num_train_epochs 2 --learning_rate 5e-3 --head_learning_rate 5e-3 --disable_tqdm true"
    return ["--text_backbone", backbone, *flags.split()]


@pytest.fixture(scope="session")
def trained(reviews, quick, tmp_path_factory):
    """The output folder of a run on `reviews`. Copy it before changing it."""
    from tests.tiny import command

    folder = tmp_path_factory.mktemp("runs") / "reviews-model"
    fixed = "--tfcd_method fixed --tfcd_alpha 0.6 --tfcd_beta 0.4 --num_train_epochs 6 --max_length 12"
    command("train", "--dataset", reviews, "--task", "sarcasm", "--output_dir", folder, *quick, *fixed.split())
    return folder


@pytest.fixture
def said(caplog):
    """What the library tells its user; its logger does not propagate to pytest's."""
    from hf_camib.runtime.logging import logger

    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
