"""A prediction as the caller sees it: labels, scores, notes and an explanation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_camib.example import Labels, context_words_of, words_of
from hf_camib.inference.predictor import UNKNOWN_SCALE, Prediction
from hf_camib.metrics import probabilities


def answers_to(prediction: Prediction, labels: Labels) -> list[dict[str, Any]]:
    """Each class with its probability, best first; or a score with its side of the scale's midpoint."""
    scores, names = _scores(prediction.outputs, labels), labels.names
    if labels.range is not None:
        side = "positive" if scores[0] >= sum(labels.range) / 2 else "negative"
        names = ("score" if labels == UNKNOWN_SCALE else side,)
    answers = [{"label": name, "score": score, **prediction.notes} for name, score in zip(names, scores, strict=True)]
    if prediction.ablated is not None:
        without = {part: _scores(outputs, labels) for part, outputs in prediction.ablated.items()}
        for index, answer in enumerate(answers):
            effects = {part: scores[index] - left[index] for part, left in without.items()}
            answer["explanation"] = _explanation(prediction, effects)
    return sorted(answers, key=lambda answer: -answer["score"])


def with_answer(cells: dict[str, Any], prediction: Prediction, labels: Labels) -> dict[str, Any]:
    """A table's row with the answer's columns added. Where a name is taken, ours gets a prefix."""
    best, scores = answers_to(prediction, labels)[0], _scores(prediction.outputs, labels)
    notes = "; ".join(_describe(name, note) for name, note in prediction.notes.items())
    columns = {"prediction": best["label"], "score": best["score"], "notes": notes}
    columns |= {f"probability_{name}": score for name, score in zip(labels.names, scores, strict=False)}
    cells = dict(cells)
    for name, value in columns.items():
        while name in cells:
            name = f"camib_{name}"
        cells[name] = value
    return cells


def _scores(outputs: NDArray, labels: Labels) -> list[float]:
    return (outputs if labels.is_regression else probabilities(outputs)).tolist()


def _explanation(prediction: Prediction, effects: dict[int | str, float]) -> dict[str, Any]:
    word_index = prediction.encoded["word_index"]
    reads_text = prediction.encoded["input_ids"]
    all_words = [*context_words_of(prediction.example), *words_of(prediction.example)] if reads_text else []
    words = [{"word": word, "effect": effects.get(index)} for index, word in enumerate(all_words)]
    if prediction.causal_share is not None:
        shares = prediction.causal_share[: len(word_index)]
        for index, word in enumerate(words):
            word["causal_share"] = float(np.mean(shares[word_index == index])) if index in effects else None
    modalities = {name: effect for name, effect in effects.items() if isinstance(name, str)}
    return {"logits": prediction.raw_outputs.tolist(), "words": words, "modalities": modalities} | prediction.tfcd_terms


def _describe(name: str, note: Any) -> str:
    return name if note is True else f"{name}: {note if isinstance(note, str) else ', '.join(note)}"
