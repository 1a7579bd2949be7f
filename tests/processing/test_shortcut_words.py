import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_camib.example import context_words_of, words_of
from hf_camib.processing.shortcut_words import read_words, remove_words, terms_of
from hf_camib.runtime.errors import InputError


@pytest.mark.parametrize(
    ("words", "text", "expected"),
    [
        (["monday"], 'I love "MONDAY", don\'t you', "I love don't you"),
        (["Monday,"], "see you monday.", "see you"),
        (["monday"], "mondays #Monday @monday", "mondays @monday"),
        (["#not"], "not great #NOT!", "not great"),
        (["can't"], "I can’t\nwait", "I wait"),
        (["👍"], "fine👍🏽👍 ok👍then 👍", "fine ok,then"),
        (["❤️"], "so ❤ it 😂❤️", "so it 😂"),
        ([":D"], "plan d :D", "plan d"),
        (["emoji_12", "<user>"], "<user> a user emoji_12 emoji_123", "a user emoji_123"),
        (["अच्छा"], "बहुत अच्छा!", "बहुत"),
        (["monday"], "Monday!", ""),
    ],
)
def test_words_go_whatever_their_case_and_punctuation(words, text, expected):
    assert remove_words({"text": text}, words) == {"text": expected}


def test_aligned_rows_go_with_their_words():
    example = {
        "words": ["on", "Monday,", "then"],
        "context": ["Monday again"],
        "acoustic": np.arange(5)[:, None],
        "visual": [[0], [1], [2]],
        "word_times": [[0, 1], [1, 2], [2, 3]],
    }
    shorter = remove_words(example, ["monday"], aligned=["acoustic"])
    assert shorter.pop("acoustic").tolist() == [[1], [2], [4]]
    assert shorter == {
        "words": ["on", "then"],
        "context": ["again"],
        "visual": [[0], [1], [2]],
        "word_times": [[0, 1], [2, 3]],
    }
    assert example["words"][1] == "Monday,"
    assert remove_words(example, ["tuesday"]) is example
    assert remove_words({"words": ["monday"], "visual": [[1]]}, ["monday"]) == {"text": ""}


TEXTS = st.lists(st.sampled_from(["a", "B", "day", " ", " ", "#", ",", "😂", "'", "\n", "_", "-"])).map("".join)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(TEXTS, TEXTS, st.lists(st.sampled_from(["a", "b", "day", "😂", "#a"]), min_size=1))
def test_a_stream_still_fits_and_a_second_removal_changes_nothing(context, text, words):
    example = {"text": text, "context": [context], "visual": np.ones((len(f"{context} {text}".split()), 1))}
    shorter = remove_words(example, words)
    assert len(shorter.get("visual", [])) == len(context_words_of(shorter) + words_of(shorter))
    assert set(words).isdisjoint(terms_of(shorter["text"]))
    assert remove_words(shorter, words) is shorter


def test_an_entry_may_name_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "words.txt").write_text("#not\r\n😂\r\n", encoding="utf-16")
    (tmp_path / "monday").write_text("listed", encoding="utf-8-sig")
    assert read_words(["monday", "words.txt", "./monday", ":/", "/s"]) == ["monday", "#not", "😂", "listed", ":/", "/s"]
    with pytest.raises(InputError, match=r"word list wrods\.txt"):
        read_words(["wrods.txt"])
