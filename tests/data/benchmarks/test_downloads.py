import io

import huggingface_hub
import PIL.Image
import pytest
from datasets import Dataset, Image

from hf_camib.data.benchmarks import load_benchmark
from hf_camib.runtime.errors import InputError
from tests.data import layouts

ROWS = layouts.utterances()


@pytest.mark.parametrize("name", ["mosi", "mosei", "ur_funny", "mustard"])
def test_a_benchmark_downloads_once(name, published):
    write = layouts.write_mag_bert if name.startswith("mos") else layouts.write_hkt
    write(ROWS, published.folder, f"{name}.pkl")
    layouts.write_mustard(ROWS, published.folder)

    assert load_benchmark(name)["test"][0]["acoustic"] == ROWS[-8].acoustic.tolist()
    published.requests.clear()
    assert load_benchmark(name, fold=1 if name == "mustard" else None)["test"].features["visual"].shape[1] == 47
    assert published.requests == []


@pytest.mark.parametrize("fault", ["absent", "web page", "cut off", "offline"])
def test_a_failed_download_names_the_remedy_and_is_not_kept(fault, published, monkeypatch):
    path = layouts.write_mag_bert(ROWS, published.folder, "mosei.pkl")
    if fault == "absent":
        path.unlink()
    if fault == "web page":
        path.write_text("\n<!DOCTYPE html><title>Quota exceeded</title>")
    published.cuts_off = fault == "cut off"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", fault == "offline")

    with pytest.raises(
        InputError, match=rf"download mosei\.pkl: .*\nGet it from {published.url}/mosei\.pkl .*--data_dir"
    ):
        load_benchmark("mosei")

    published.cuts_off = False
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    layouts.write_mag_bert(ROWS, published.folder, "mosei.pkl")
    assert load_benchmark("mosei").num_rows == {"train": 16, "validation": 8, "test": 8}


def test_a_benchmark_with_no_address_says_where_to_go(published):
    with pytest.raises(InputError, match=r"no direct address\. Get it from https://.* --data_dir"):
        load_benchmark("mosi_ood")


@pytest.mark.parametrize(("name", "folder"), [("mmsd", "mmsd-v1"), ("mmsd2", "mmsd-v2")])
def test_mmsd_comes_from_the_hub_with_its_pictures(name, folder, published):
    PIL.Image.new("RGB", (4, 4), "red").save(picture := io.BytesIO(), "JPEG")
    image = {"bytes": picture.getvalue(), "path": "1.jpg"}
    for config in ("mmsd-v1", "mmsd-v2"):
        for split in ("train", "validation", "test"):
            rows = Dataset.from_list([{"image": image, "text": config, "label": 1, "id": split}])
            rows.cast_column("image", Image()).to_parquet(published.folder / config / f"{split}-00000-of-00001.parquet")

    splits = load_benchmark(name)
    assert list(splits) == ["train", "validation", "test"]
    assert splits["test"][0] == {"id": "test", "text": folder, "image": image, "label": 1}
    assert all(folder in request for request in published.requests if "/resolve/" in request)


def test_a_hub_copy_without_the_folder_names_the_remedy(published):
    with pytest.raises(InputError, match=r"download mmsd-v2/: .*\nGet it from https://.*--data_dir"):
        load_benchmark("mmsd2")
