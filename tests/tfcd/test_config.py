import pytest

from hf_camib.runtime.errors import InputError
from hf_camib.tfcd import TFCDConfig


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "best"}, "shrunk, grid, fixed"),
        ({"masking": "some"}, "lexicon, none, all, random"),
        ({"method": "fixed", "alpha": 0.6}, "needs a number for beta"),
        ({"alpha": 0.6}, "only with method='fixed'"),
        ({"method": "fixed", "alpha": 0.6, "beta": 0.4, "word_bias": False}, "word_bias=True"),
        ({"prior_sd": 0}, "above 0"),
        ({"lexicon": "words.txt"}, "list of one or more words"),
        ({"lexicon": []}, "list of one or more words"),
        ({"lexicon": ["fed up"]}, "one word"),
        ({"lexicon": ["good"], "masking": "all"}, "uses no lexicon"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        TFCDConfig(**settings)
