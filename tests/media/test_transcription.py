import numpy as np
import pytest

from hf_camib.media import MediaExtractor, MediaSettings
from hf_camib.runtime.errors import InputError
from tests.media.clips import write_clip


def test_real_whisper_hears_speech_and_invents_nothing_for_noise(shared_data, tmp_path):
    """Downloads openai/whisper-tiny."""
    extractor = MediaExtractor(MediaSettings(streams=()))
    clip = shared_data / "mustard" / "originals" / "2_397.mp4"
    hiss = write_clip(tmp_path / "hiss.wav", sound=np.random.default_rng(0).normal(0, 0.01, 32_000))
    try:
        speech, noise = extractor.extract([{"video": clip}, {"audio": hiss}], cache=False)
    except InputError as error:
        if "openai/whisper-tiny" not in str(error):
            raise
        pytest.skip("openai/whisper-tiny cannot be downloaded")
    assert "still love me" in speech["text"]
    assert noise["text"] == ""
