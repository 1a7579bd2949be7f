"""Scores a trained model: validation, TFCD's calibration on it, and then test, once."""

from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from hf_camib.example import Example, Labels
from hf_camib.inference.predictor import Predictor
from hf_camib.metrics import baseline_outputs, decide, probabilities, score
from hf_camib.tfcd import CalibrationReport, TFCDConfig
from hf_camib.tfcd.masking import text_of
from hf_camib.training.rows import Splits


@dataclass
class Scored:
    scores: dict[str, dict[str, float]]
    tfcd: dict[str, CalibrationReport]  # Each way of debiasing, on validation and on test.
    outputs: dict[str, NDArray]  # Under the same names as the scores.
    predictions: list[dict[str, Any]]


def score_run(predictor: Predictor, splits: Splits, tfcd: TFCDConfig | None) -> Scored:
    labels, validation, test = predictor.labels, splits["validation"], splits["test"]
    targets = {name: [example["label"] for example in examples] for name, examples in splits.items()}
    outputs = {"validation": predictor.outputs(validation), "test": predictor.outputs(test)}
    reports = {}
    if tfcd is not None:
        report = predictor.calibrate(validation, tfcd, outputs["validation"])
        # The label bias is a constant, so test needs only the word pass.
        only_words = replace(tfcd, label_bias=False, alpha=None)
        stored = predictor.tfcd(only_words).collect(test, outputs=outputs["test"])
        reports = {"validation": report, "test": report.on(stored)}
        outputs["test_debiased"] = report.corrections[report.method].debias(stored.outputs, stored.word_outputs)
    if predictor.processor.streams:
        outputs["test_text_only"] = predictor.outputs(map(text_of, test))
    outputs["baseline"] = baseline_outputs(targets["train"], len(test), labels)
    scores = {name: score(found, targets.get(name, targets["test"]), labels) for name, found in outputs.items()}
    return Scored(scores, reports, outputs, _prediction_rows(test, outputs, labels))


def _prediction_rows(test: list[Example], outputs: dict[str, NDArray], labels: Labels) -> list[dict[str, Any]]:
    columns: dict[str, Any] = {
        "id": [example["id"] for example in test],
        "label": [labels.decode(example["label"]) for example in test],
    }
    for column, part in (("prediction", "test"), ("prediction_debiased", "test_debiased")):
        if part in outputs:
            columns[column] = [labels.decode(value) for value in decide(outputs[part], labels)]
    if not labels.is_regression:
        probs = probabilities(outputs["test"]).T.tolist()
        columns |= {f"probability_{name}": values for name, values in zip(labels.names, probs, strict=True)}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
