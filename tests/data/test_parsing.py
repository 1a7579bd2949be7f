import pytest

from hf_camib.data.parsing import parse_time


@pytest.mark.parametrize("value", [3662.5, "3662,5", "61:02.5", "01:01:02,500"])
def test_a_time_means_the_same_however_it_is_spelt(value):
    assert parse_time(value) == 3662.5


@pytest.mark.parametrize("value", [-1, "noon", "1:2", float("nan"), None])
def test_what_is_no_time_is_refused(value):
    with pytest.raises(ValueError, match="must be a time"):
        parse_time(value)
