import subprocess
import sys

import numpy as np
import pytest

from hf_camib.tfcd import TFCDConfig
from hf_camib.tfcd.masking import masker_for


def masked(text, **settings):
    return masker_for(TFCDConfig(**settings), "#").counterfactual({"text": text})["text"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I love this good weather", "I # this # weather"),
        ('"GREAT!!"  (Love)\nit', '"#!!"  (#)\nit'),
        ("“great”…just _great_,terrible", "“#”…just _#_,#"),
        ("plan d :D <3 3", "plan d # # 3"),
        ("gloves in Goodwood", "gloves in Goodwood"),
    ],
)
def test_vader_words_are_masked_whatever_their_case_and_punctuation(text, expected):
    assert masked(text) == expected


def test_a_users_lexicon_replaces_vaders():
    lexicon = {"Monday!", "can't", "अच्छा"}
    assert masked("I love MONDAY, can’t wait. अच्छा!", lexicon=lexicon) == "I love #, # wait. #!"


def test_a_counterfactual_holds_masked_text_alone():
    example = {
        "id": "1",
        "words": ["Great,", "thanks", "Tom"],
        "context": ["I hate rain.", "It rains."],
        "acoustic": np.ones((3, 2)),
        "image": "a.jpg",
        "feature_source": "covarep",
        "label": 1,
    }
    masker = masker_for(TFCDConfig(), "#")
    assert masker.counterfactual(example) == {"words": ["#,", "#", "Tom"], "context": ["I # rain.", "It rains."]}
    assert example["words"][0] == "Great,"
    assert masker.counterfactual({"image": "a.jpg", "text": None}) == {"text": ""}


def test_none_and_all_masking():
    assert masked("I love it!", masking="none") == "I love it!"
    assert masked("I love it!", masking="all") == "# # #"


def test_random_masking_depends_on_the_seed_and_text_alone():
    text = " ".join(map(str, range(400)))
    here = masked(text, masking="random")
    assert 40 < here.count("#") < 80
    assert masked(text, masking="random", seed=1) != here
    code = (
        "from hf_camib.tfcd.masking import Masker;"
        f"print(Masker(masking='random', mask_token='#').counterfactual({{'text': {text!r}}})['text'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == here
