"""The package's metrics as `evaluate` metrics. Instantiate them directly: `evaluate.load` by name needs the Hub."""

from typing import Any

import evaluate
from datasets import Features, List, Value

from hf_camib.example import SENTIMENT_SCORES
from hf_camib.metrics import classification_metrics, regression_metrics


class _InMemoryMetric(evaluate.Metric):
    def __init__(self, **options: Any) -> None:
        # Processes share their rows through files, so only a lone one can keep them in memory.
        super().__init__(**{"keep_in_memory": options.get("num_process", 1) == 1, **options})


class SentimentMetrics(_InMemoryMetric):
    """Acc7, Acc2, F1, MAE and correlation of scores."""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="Acc7, Acc2, weighted F1, MAE and Pearson correlation, as reported on CMU-MOSI and CMU-MOSEI.",
            citation="",
            inputs_description="`predictions` and `references` are scores within `label_range`, by default (-3, 3).",
            features=Features(predictions=Value("float64"), references=Value("float64")),
        )

    def _compute(
        self,
        predictions: list[float],
        references: list[float],
        label_range: tuple[float, float] | None = SENTIMENT_SCORES.range,
    ) -> dict[str, float]:
        return regression_metrics(predictions, references, label_range)


class ClassificationMetrics(_InMemoryMetric):
    """Accuracy, precision, recall, F1 and calibration error of class probabilities."""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="Accuracy, precision, recall, F1 and expected calibration error.",
            citation="",
            inputs_description="`predictions` holds each row's class probabilities, and `references` its class index.",
            features=Features(predictions=List(Value("float64")), references=Value("int64")),
        )

    def _compute(self, predictions: list[list[float]], references: list[int]) -> dict[str, float]:
        return classification_metrics(predictions, references)
