from tests import tiny
from tests.data import layouts
from tests.data.loopback import published  # noqa: F401


def test_a_benchmark_is_downloaded_and_trained_by_its_recipe(published, backbone, tmp_path):  # noqa: F811
    layouts.write_mag_bert(layouts.utterances(widths=(74, 35)), published.folder, "mosei.pkl")
    tiny.command(
        "train", "--dataset", "mosei", "--text_backbone", backbone, "--output_dir", tmp_path, "--num_train_epochs", "2"
    )
    results = tiny.results_of(tmp_path)
    assert published.requests
    assert results["data"]["rows"] == {"train": 16, "validation": 8, "test": 8}
    assert results["settings"].items() >= {"modalities": ["text", "acoustic", "visual"], "lambda2": 0.7}.items()
    assert "It refuses raw pictures, audio and video" in (tmp_path / "README.md").read_text()
