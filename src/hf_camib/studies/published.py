"""Figures from the papers, for a study on the same data, split and modalities."""

from collections.abc import Collection
from typing import Any

_TEXT, _ALL = ("text",), ("text", "acoustic", "visual")
_VOICE, _FACE = ("text", "acoustic"), ("text", "visual")

# Table 4 of the CaMIB paper, all on DeBERTa-v3-base: acc2_non0 and mae for CaMIB, and then for ITHP.
_SENTIMENT = {
    "mosi": {
        _TEXT: ((0.878, 0.628), (0.870, 0.726)),
        _VOICE: ((0.882, 0.644), (0.867, 0.656)),
        _FACE: ((0.890, 0.635), (0.875, 0.695)),
        _ALL: ((0.898, 0.616), (0.882, 0.654)),
    },
    "mosei": {
        _TEXT: ((0.864, 0.516), (0.841, 0.553)),
        _VOICE: ((0.866, 0.517), (0.864, 0.522)),
        _FACE: ((0.866, 0.517), (0.872, 0.532)),
        _ALL: ((0.873, 0.517), (0.862, 0.556)),
    },
}
_MMSD2_TEXT = {"BERT-base": 0.765, "RoBERTa-base": 0.797}


def published_figures(dataset: str, modality_sets: Collection[tuple[str, ...]]) -> list[dict[str, Any]]:
    if dataset == "mmsd2" and _TEXT in modality_sets:
        return [{"Published model": name, "Reads": "text", "accuracy": value} for name, value in _MMSD2_TEXT.items()]
    return [
        {"Published model": f"{name} on DeBERTa-v3-base", "Reads": "+".join(chosen), "acc2_non0": acc2, "mae": mae}
        for chosen, figures in _SENTIMENT.get(dataset, {}).items()
        if chosen in modality_sets
        for name, (acc2, mae) in zip(("CaMIB", "ITHP"), figures, strict=True)
    ]
