"""A small untrained DeBERTa with a vocabulary of whole words, for runs that must need no download."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import BertTokenizer, DebertaV2Config, DebertaV2Model

_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

# DeBERTa-v3's attention, as its published configuration has it.
DEBERTA_V3_SETTINGS: dict[str, Any] = {
    "relative_attention": True,
    "position_buckets": 256,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_biased_input": False,
}


def save_small_backbone(folder: Path, words: Iterable[str], hidden_size: int = 64) -> None:
    splitter = BertTokenizer().backend_tokenizer
    pieces = splitter.pre_tokenizer.pre_tokenize_str(splitter.normalizer.normalize_str(" ".join(set(words))))
    vocabulary = {token: index for index, token in enumerate([*_SPECIAL_TOKENS, *sorted(dict(pieces))])}
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    config = DebertaV2Config(
        vocab_size=len(vocabulary),
        hidden_size=hidden_size,
        intermediate_size=2 * hidden_size,
        num_hidden_layers=2,
        num_attention_heads=2,
        **DEBERTA_V3_SETTINGS,
    )
    DebertaV2Model(config).save_pretrained(folder)
