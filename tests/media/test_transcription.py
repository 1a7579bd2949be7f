import shutil
import subprocess

import numpy as np
import pytest
import torch

from hf_camib.media import MediaExtractor, MediaSettings
from hf_camib.runtime.errors import InputError
from tests.media.clips import tone, write_clip
from tests.media.encoders import save_whisper


@pytest.fixture(scope="module")
def transcribe():
    """Downloads openai/whisper-tiny."""
    extractor = MediaExtractor(MediaSettings(streams=()))

    def run(audio):
        try:
            return next(extractor.extract([{"audio": audio}], cache=False))["text"]
        except InputError as error:
            if "openai/whisper-tiny" not in str(error):
                raise
            pytest.skip("openai/whisper-tiny cannot be downloaded")

    return run


def test_real_whisper_hears_speech_and_invents_nothing_for_noise(transcribe, shared_data, tmp_path):
    assert "still love me" in transcribe(shared_data / "mustard" / "originals" / "2_397.mp4")
    assert transcribe(write_clip(tmp_path / "hiss.wav", sound=np.random.default_rng(0).normal(0, 0.01, 32_000))) == ""


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng, which makes the speech, is not installed")
def test_speech_in_another_language_does_not_become_english(transcribe, tmp_path):
    sentence = "Je suis vraiment très content de vous voir aujourd'hui, merci beaucoup."
    subprocess.run(["espeak-ng", "-v", "fr", "-s", "150", "-w", tmp_path / "a.wav", sentence], check=True)
    assert "content de vous voir" in transcribe(tmp_path / "a.wav")


def test_a_loop_is_decoded_again_the_same_way_each_time(tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        folder = save_whisper(tmp_path, max_target_positions=64)  # Greedy search repeats one word.
    extractor = MediaExtractor(MediaSettings(streams=(), transcriber=folder))
    state = torch.get_rng_state()
    first, second = extractor.extract([{"audio": (tone(4), 16_000)}] * 2, cache=False)
    assert len(set(first["words"])) > 10
    assert first["words"] == second["words"]
    assert torch.equal(torch.get_rng_state(), state)


def test_an_unknown_language_is_refused(tiny_names, talk):
    extractor = MediaExtractor(MediaSettings(streams=(), transcriber=tiny_names["transcriber"], language="elvish"))
    with pytest.raises(InputError, match="'language' must be one that Whisper knows"):
        next(extractor.extract([{"audio": talk}], cache=False))
