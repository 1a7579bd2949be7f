import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoProcessor, RobertaTokenizer

from hf_camib import CamibProcessor, InputError
from tests import tiny

UNSCALED = {"acoustic": {"aligned": True, "mean": [0.0], "deviation": [1.0]}}
sentences = st.lists(st.sampled_from([*tiny.WORDS, "unheard", "film,"]), min_size=1, max_size=12).map(" ".join)


def tokens_and_rows(processor, example):
    batch = processor(example)
    tokens = processor.tokenizer.convert_ids_to_tokens(batch["input_ids"][0].tolist())
    return list(zip(tokens, batch["acoustic"][0, :, 0].tolist(), strict=True))


def byte_tokenizer():
    symbols = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *"abcdefghijklmnopqrstuvwxyz,", "Ġa"]
    return RobertaTokenizer(vocab={symbol: index for index, symbol in enumerate(symbols)}, merges=[("Ġ", "a")])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(sentences, st.none() | sentences, st.sampled_from([tiny.tokenizer(), byte_tokenizer()]))
def test_tokens_equal_the_tokenizers_own(text, context, tokenizer):
    batch = CamibProcessor(tokenizer)({"text": text, "context": context})
    expected = tokenizer(text) if context is None else tokenizer(context, text)
    for name, values in expected.items():
        assert batch[name][0].tolist() == values


def test_each_piece_takes_its_words_row_and_special_tokens_take_zeros():
    processor = CamibProcessor(tiny.tokenizer(), streams=UNSCALED)
    example = {"words": ["playing", "", "\u200b", "a film", "good"], "acoustic": [[1], [2], [3], [4], [5]]}
    assert tokens_and_rows(processor, example) == [
        *[("[CLS]", 0), ("play", 1), ("##ing", 1), ("a", 4), ("film", 4), ("good", 5), ("[SEP]", 0)]
    ]


def test_a_lone_space_token_belongs_to_the_word_after_it():
    processor = CamibProcessor(byte_tokenizer(), streams=UNSCALED)
    found = tokens_and_rows(processor, {"text": "so b a", "acoustic": [[1], [2], [3]]})
    assert found == [("<s>", 0), ("s", 1), ("o", 1), ("Ġ", 2), ("b", 2), ("Ġa", 3), ("</s>", 0)]


@pytest.mark.parametrize(
    ("max_length", "expected"),
    [
        (8, "[CLS]0 the1 day2 was3 [SEP]0 very4 good5 [SEP]0"),
        (6, "[CLS]0 was3 [SEP]0 very4 good5 [SEP]0"),
        (5, "[CLS]0 very4 good5 [SEP]0"),
    ],
)
def test_overlong_input_loses_the_oldest_context_first(max_length, expected):
    processor = CamibProcessor(tiny.tokenizer(), max_length, UNSCALED)
    example = {"context": ["the day", "was"], "text": "very good", "acoustic": [[1], [2], [3], [4], [5]]}
    assert " ".join(f"{token}{row:g}" for token, row in tokens_and_rows(processor, example)) == expected
    assert processor.encode([example])[0]["truncated"] == (max_length < 8)


def test_a_long_text_keeps_its_start_and_features_may_skip_the_context():
    processor = CamibProcessor(tiny.tokenizer(), 4, UNSCALED)
    example = {"context": "day", "text": "not very good", "acoustic": [[1], [2], [3]]}
    assert tokens_and_rows(processor, example) == [("[CLS]", 0), ("not", 1), ("very", 2), ("[SEP]", 0)]
    processor.max_length = 20
    assert [row for _, row in tokens_and_rows(processor, example)] == [0, 0, 0, 1, 2, 3, 0]


def test_scaling_uses_the_training_rows_and_survives_saving(tmp_path):
    rows = tiny.examples(20, unaligned=["acoustic"])
    rows[0]["acoustic"][0, 0], rows[1]["acoustic"][2, 1] = np.nan, -np.inf
    for row in rows:
        row["acoustic"][:, 4] = 7.3
    CamibProcessor.fit(tiny.tokenizer(), rows).save_pretrained(tmp_path)
    processor = AutoProcessor.from_pretrained(tmp_path)
    assert processor.stream_shapes == {
        "acoustic": {"width": 5, "aligned": False},
        "visual": {"width": 3, "aligned": True},
    }
    frames = np.ma.masked_invalid(np.vstack([row["acoustic"] for row in rows]).astype(float))[:, :4]
    for row in rows[:2]:
        expected = ((np.ma.masked_invalid(row["acoustic"][:, :4]) - frames.mean(0)) / frames.std(0)).filled(0)
        found = processor(row)["acoustic"][0].numpy()
        np.testing.assert_allclose(found, np.c_[expected, np.zeros(len(expected))], atol=1e-5)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"text": "a day", "acoustic": np.ones((2, 4))}, "4 wide, but the model expects 5"),
        ({"id": "k7", "text": "a day", "acoustic": np.ones((3, 5))}, "k7.*3 rows, but the model expects one a word: 2"),
        ({"text": "a day", "acoustic": np.ones(5)}, r"shape \(5,\)"),
        ({"text": "a day", "acoustic": [[1], [1, 2]]}, "one width"),
        ({"text": "a", "visual": np.ones((20_001, 3))}, "past the limit"),
        ({"text": "a" * 1_000_001}, "past the limit"),
        ({"txt": "a"}, "Did you mean 'text'"),
        ({"text": 3}, "must be a string"),
        ({"acoustic": np.ones((1, 5))}, "no 'text'"),
        ({"text": "a", "acoustic": np.ones((1, 5)), "feature_source": "mmsa"}, "'mmsa'.*'misa'"),
        ({"text": "a", "video": "clip.mp4"}, "ready-made features .misa.*table with an image, audio or video column"),
    ],
)
def test_bad_input_says_what_was_expected(example, message):
    rows = [row | {"feature_source": "misa"} for row in tiny.examples(4)]
    with pytest.raises(InputError, match=message):
        CamibProcessor.fit(tiny.tokenizer(), rows)(example)


def test_an_unread_context_takes_no_rows_from_a_stream_that_is_not_aligned():
    streams = {"acoustic": UNSCALED["acoustic"] | {"aligned": False}}
    processor = CamibProcessor(tiny.tokenizer(), streams=streams, reads_context=False)
    batch = processor({"text": "good film", "context": "a bad day", "acoustic": [[1], [2], [3], [4], [5]]})
    assert batch["acoustic"].flatten().tolist() == [1, 2, 3, 4, 5]


def test_an_emoji_does_not_hide_the_word_that_it_touches():
    processor = CamibProcessor(tiny.tokenizer(), streams=UNSCALED)
    found = tokens_and_rows(processor, {"text": "very great🙄 day", "acoustic": [[1], [2], [3]]})
    assert found[1:-1] == [("very", 1), ("great", 2), ("[UNK]", 2), ("day", 3)]


@pytest.mark.parametrize(
    ("text", "unreadable"),
    [
        ("", True),
        ("\u200b", True),
        ("🙄", True),
        ("หนังดีมากเลย good", True),
        ("great🙄", False),
        ("a good film zz", False),
    ],
)
def test_a_text_is_unreadable_when_most_of_it_is_unknown(text, unreadable):
    assert CamibProcessor(tiny.tokenizer()).encode([{"text": text}])[0]["unreadable"] is unreadable


def test_shortcut_words_are_removed_and_remembered(tmp_path):
    CamibProcessor(tiny.tokenizer(), streams=UNSCALED, shortcut_words=["very"]).save_pretrained(tmp_path)
    found = tokens_and_rows(
        AutoProcessor.from_pretrained(tmp_path), {"text": "a VERY day", "acoustic": [[1], [2], [3]]}
    )
    assert found[1:-1] == [("a", 1), ("day", 3)]


@pytest.mark.parametrize("streams", [(), ("acoustic", "visual")])
def test_columns_from_a_mapped_data_set_collate_to_the_same_batch(streams):
    rows = tiny.examples(7, streams, unaligned=["visual"])
    processor = CamibProcessor.fit(tiny.tokenizer(), rows)
    table = Dataset.from_list([row | {name: row[name].tolist() for name in streams} | {"note": "x"} for row in rows])
    mapped = table.map(processor, batched=True, batch_size=3)
    torch.testing.assert_close(processor.collate(list(mapped)), dict(processor(rows)), check_dtype=False)
    texts = table.map(lambda batch: processor(batch["text"], truncation=True, padding=True), batched=True)
    assert texts["input_ids"][:] == processor(rows)["input_ids"].tolist()


def test_a_processor_without_text_reloads_and_needs_no_words(tmp_path):
    rows = tiny.examples(4, streams=["acoustic"])
    CamibProcessor.fit(None, rows).save_pretrained(tmp_path)
    processor = AutoProcessor.from_pretrained(tmp_path)
    assert processor.modalities == ["acoustic"]
    assert processor.ignored(rows[0]) == ["text"]
    assert set(processor({"acoustic": rows[0]["acoustic"]})) == {"acoustic", "acoustic_mask"}
