import dataclasses
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from hf_camib.media import MediaExtractor, MediaSettings
from hf_camib.media.encoders import VisionEncoder
from hf_camib.runtime.errors import InputError
from tests.media.encoders import save_vision


@pytest.fixture
def names(tiny_names, tmp_path):
    return {role: shutil.copytree(name, tmp_path / "own" / Path(name).name) for role, name in tiny_names.items()}


def extracted(extractor, video):
    return next(extractor.extract([{"video": video}], cache=False))


def test_pinned_settings_survive_json(extractor):
    pinned = extractor.pin()
    restored = MediaSettings(**json.loads(json.dumps(dataclasses.asdict(pinned))))
    assert restored == pinned
    assert len(pinned.revisions) == 3
    assert MediaExtractor(restored).feature_source == extractor.feature_source
    assert MediaExtractor(dataclasses.replace(pinned, patch_grid=1)).feature_source != extractor.feature_source


@pytest.mark.parametrize("wrong", [{"streams": ["text"]}, {"max_frames": 0}, {"version": 3}])
def test_bad_settings_are_refused(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        MediaSettings(**wrong)


def test_a_hub_model_is_loaded_at_its_pinned_commit(tiny_names, talk, monkeypatch):
    monkeypatch.setattr("huggingface_hub.resolve_revision", lambda *_, **__: SimpleNamespace(resolved="a" * 40))
    pinned = MediaExtractor(MediaSettings(**{**tiny_names, "vision_backbone": "org/vit"}, streams=["visual"])).pin()
    monkeypatch.setattr("huggingface_hub.resolve_revision", lambda *_, **__: SimpleNamespace(resolved="b" * 40))
    asked, build = [], VisionEncoder.__init__

    def from_folder(self, files, settings):
        asked.append((files.name, files.revision))
        build(self, dataclasses.replace(files, name=tiny_names["vision_backbone"]), settings)

    monkeypatch.setattr(VisionEncoder, "__init__", from_folder)
    extracted(MediaExtractor(pinned), talk)
    assert asked == [("org/vit", "a" * 40)]


def test_a_changed_folder_is_refused(names, talk):
    pinned = MediaExtractor(MediaSettings(**names)).pin()
    save_vision(names["vision_backbone"])
    with pytest.raises(InputError, match="has changed"):
        extracted(MediaExtractor(pinned), talk)


def test_a_bundle_works_without_the_originals(names, talk, tmp_path):
    extractor = MediaExtractor(MediaSettings(**names, aligned=True))
    expected, pinned = extracted(extractor, talk), extractor.pin()
    extractor.save_bundle(tmp_path / "bundle")
    shutil.rmtree(tmp_path / "own")
    MediaExtractor(pinned, bundle=tmp_path / "bundle").save_bundle(tmp_path / "again")
    np.testing.assert_equal(extracted(MediaExtractor(pinned, bundle=tmp_path / "again"), talk), expected)
    assert {path.suffix for path in (tmp_path / "again").rglob("*.*")} <= {".safetensors", ".json", ".txt"}
    with pytest.raises(InputError, match="is missing"):
        extracted(MediaExtractor(pinned), talk)
    other = dataclasses.replace(pinned, revisions=dict.fromkeys(pinned.revisions, "c" * 40))
    with pytest.raises(InputError, match="holds another"):
        extracted(MediaExtractor(other, bundle=tmp_path / "again"), talk)


def test_missing_weights_are_not_made_up(names, talk):
    path = names["vision_backbone"] / "model.safetensors"
    save_file(dict(list(load_file(path).items())[3:]), path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)
    with pytest.raises(InputError, match="lacks 3 of its weights"):
        extracted(MediaExtractor(MediaSettings(**names)), talk)


@pytest.mark.parametrize(
    ("role", "other"),
    [("vision_backbone", "transcriber"), ("speech_backbone", "vision_backbone"), ("transcriber", "speech_backbone")],
)
def test_a_model_of_the_wrong_kind_is_named(tiny_names, talk, role, other):
    with pytest.raises(InputError, match="is not a"):
        extracted(MediaExtractor(MediaSettings(**{**tiny_names, role: tiny_names[other]})), talk)
