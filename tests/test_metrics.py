import json

import numpy as np
import pytest
from scipy.stats import pearsonr
from sklearn.metrics import accuracy_score, f1_score, mean_absolute_error, precision_score, recall_score

from hf_camib.example import SARCASM_CLASSES, SENTIMENT_SCORES, Labels
from hf_camib.metrics import baseline_outputs, classification_metrics, decide, probabilities, score, weighted_scores
from hf_camib.runtime.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def generated_scores(seed):
    random = np.random.default_rng(seed)
    true = random.integers(-9, 10, 200) / 3
    return (true + random.normal(size=200)).round(1), true


@pytest.mark.parametrize("seed", range(3))
def test_sentiment_metrics_equal_scikit_learn_and_scipy(seed):
    predicted, true = generated_scores(seed)
    polar = true != 0
    assert score(predicted[:, None], true, SENTIMENT_SCORES) == pytest.approx(
        {
            "acc7": accuracy_score([round(x) for x in true], [max(-3, min(3, round(x))) for x in predicted]),
            "acc2_has0": accuracy_score(true >= 0, predicted >= 0),
            "f1_has0": f1_score(true >= 0, predicted >= 0, average="weighted"),
            "acc2_non0": accuracy_score(true[polar] > 0, predicted[polar] > 0),
            "f1_non0": f1_score(true[polar] > 0, predicted[polar] > 0, average="weighted"),
            "mae": mean_absolute_error(true, predicted),
            "corr": pearsonr(true, predicted).statistic,
            "mae_non0": mean_absolute_error(true[polar], predicted[polar]),
            "corr_non0": pearsonr(true[polar], predicted[polar]).statistic,
        }
    )


@pytest.mark.parametrize(("classes", "present"), [(2, 2), (3, 3), (5, 3)])
def test_class_metrics_equal_scikit_learn(classes, present):
    random = np.random.default_rng(classes)
    true = random.integers(0, present, 200)
    logits = random.normal(size=(200, classes)) + np.eye(classes)[true]
    logits[:, 4:] = -50  # A class that is neither a label nor a prediction.
    predicted = logits.argmax(axis=1)
    expected = {
        "accuracy": accuracy_score(true, predicted),
        "f1_macro": f1_score(true, predicted, average="macro"),
        "f1_weighted": f1_score(true, predicted, average="weighted"),
    }
    if classes == 2:
        for name, metric in {"precision": precision_score, "recall": recall_score, "f1": f1_score}.items():
            expected[name] = metric(true, predicted)
    metrics = score(logits, true, Labels(names=tuple("abcde"[:classes])))
    assert {type(value) for value in metrics.values()} == {float}
    del metrics["ece"]
    assert metrics == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", [SENTIMENT_SCORES, SARCASM_CLASSES, Labels(names=tuple("abc"))])
def test_a_weighting_scores_as_its_rows_repeated_would(labels):
    random = np.random.default_rng(0)
    outputs, true = random.normal(size=(5, len(labels.names) or 1)), np.array([0, 0, 0, 1, 1])
    weights = random.multinomial(5, [0.2] * 5, 30)
    found = weighted_scores(outputs, true, labels, weights)
    assert np.isnan(list(found.values())).any() == (len(labels.names) < 3)
    for draw, counts in enumerate(weights):
        defined = {name: values[draw] for name, values in found.items() if not np.isnan(values[draw])}
        assert defined == pytest.approx(score(outputs.repeat(counts, axis=0), true.repeat(counts), labels))


def test_calibration_error_weighs_each_bin_by_its_rows():
    # Three rows at 0.9 are right twice; one row at 0.55 is right.
    shares = [[0.9, 0.1], [0.1, 0.9], [0.9, 0.1], [0.45, 0.55]]
    assert classification_metrics(shares, [0, 1, 1, 1])["ece"] == pytest.approx(0.75 * (0.9 - 2 / 3) + 0.25 * 0.45)


def test_only_metrics_that_suit_the_scale_are_given():
    predicted, true = generated_scores(0)
    everything = set(score(predicted[:, None], true, SENTIMENT_SCORES))
    assert set(score(predicted[:, None], true, Labels(range=(-1, 1)))) == everything - {"acc7"}
    assert set(score(predicted[:, None], true, Labels(range=(1, 5)))) == {"mae", "corr"}


def test_undefined_metrics_are_left_out():
    neutral = score([[0.1], [0.1], [0.1]], [0, 0, 0], SENTIMENT_SCORES)
    assert set(neutral) == {"acc7", "acc2_has0", "f1_has0", "mae"}
    negative = score([[1, 0], [2, 0]], [0, 0], SARCASM_CLASSES)
    assert set(negative) == {"accuracy", "f1_macro", "f1_weighted", "ece"}
    json.dumps([neutral, negative], allow_nan=False)


def test_baselines_give_the_mean_or_the_majority():
    assert decide(baseline_outputs([1, 2, -1.5], 2, SENTIMENT_SCORES), SENTIMENT_SCORES).tolist() == [0.5, 0.5]
    labels = Labels(names=("a", "b", "c"))
    outputs = baseline_outputs([1, 1, 1, 0], 2, labels)
    assert decide(outputs, labels).tolist() == [1, 1]
    assert probabilities(outputs)[0] == pytest.approx([0.25, 0.75, 0])
    assert score(outputs, [1, 2], labels)["accuracy"] == 0.5


def test_probabilities_survive_large_logits():
    logits = np.array([[1000, 999, -1000], [0, 0, 0]])
    assert probabilities(logits) == pytest.approx(np.array([[0.731059, 0.268941, 0], [1 / 3] * 3]), abs=1e-6)


@pytest.mark.parametrize(
    ("outputs", "targets", "message"),
    [
        ([[0, 1]], [0, 1], "one label each"),
        ([[0, 1]], [2], "from 0 to 1"),
        ([[0, 1]], [None], "missing"),
        ([[np.nan, 1]], [1], "diverged"),
    ],
)
def test_rows_that_cannot_be_scored_are_refused(outputs, targets, message):
    with pytest.raises(InputError, match=message):
        score(outputs, targets, SARCASM_CLASSES)


def test_evaluate_metrics_accumulate_batches():
    from hf_camib.evaluate_metrics import ClassificationMetrics, SentimentMetrics

    predicted, true = generated_scores(0)
    metric = SentimentMetrics()
    for half in (slice(100), slice(100, None)):
        metric.add_batch(predictions=predicted[half], references=true[half])
    assert metric.compute() == score(predicted[:, None], true, SENTIMENT_SCORES)
    assert metric.compute(predictions=[1, 4], references=[2, 5], label_range=(1, 5)) == pytest.approx(
        {"mae": 1, "corr": 1}
    )
    assert ClassificationMetrics().compute(predictions=[[0.2, 0.8], [0.3, 0.7]], references=[1, 0])["precision"] == 0.5
