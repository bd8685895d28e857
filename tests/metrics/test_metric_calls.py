"""Metrics are called as in scikit-learn, and `Scores` accepts them by name or as functions."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sklearn_metrics

from lungbook import InputError, Scores, metrics
from lungbook.metrics import bootstrap

LABEL, SCORE, WEIGHT = [0, 0, 1, 1, 0], [0.125, 0.625, 0.375, 0.75, 0.5], [1, 2, 3, 1, 1]
PREDICTION = [0, 1, 0, 1, 1]


@pytest.fixture
def scores(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 100)
    label = np.arange(120) % 2
    score = 0.3 * label + 0.7 * np.random.default_rng(0).random(120)
    cases = pd.DataFrame({"label": label, "patient": np.arange(120) // 3})
    return Scores(cases, pd.DataFrame({"a": score, "b": score[::-1]}))


@pytest.mark.parametrize("container", [list, np.array, pd.Series, torch.tensor])
@pytest.mark.parametrize("weight", [None, WEIGHT])
def test_metrics_equal_scikit_learn(container, weight):
    for metric, reference, output in [
        (metrics.auc, sklearn_metrics.roc_auc_score, SCORE),
        (metrics.average_precision, sklearn_metrics.average_precision_score, SCORE),
        (metrics.recall, sklearn_metrics.recall_score, PREDICTION),
        (metrics.precision, sklearn_metrics.precision_score, PREDICTION),
        (metrics.f1, sklearn_metrics.f1_score, PREDICTION),
        (metrics.accuracy, sklearn_metrics.accuracy_score, PREDICTION),
        (metrics.error, sklearn_metrics.zero_one_loss, PREDICTION),
        (metrics.balanced_accuracy, sklearn_metrics.balanced_accuracy_score, PREDICTION),
    ]:
        value = metric(
            container(LABEL), container(SCORE), sample_weight=weight and container(weight)
        )
        assert type(value) is float
        assert value == pytest.approx(reference(LABEL, output, sample_weight=weight))


def test_column_tensor_with_gradients_is_accepted():
    score = torch.tensor(SCORE, requires_grad=True)[:, None]
    assert metrics.auc(y_true=torch.tensor(LABEL).bool(), y_score=score) == pytest.approx(2 / 3)
    assert metrics.youden(LABEL, score) == metrics.youden(LABEL, SCORE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((LABEL, SCORE[:3]), r"shape \(5,\) and y_score \(3,\)"),
        ((LABEL, np.ones((5, 2))), "that of the positive class"),
        ((SCORE, LABEL), "y_true must be 0 or 1, got 0.125 at index 0"),
        (([0, 1], [0.5, np.nan]), "y_score must be finite, got nan at index 1"),
        ((["no", "yes"], [0, 1]), "y_true must be an array of numbers"),
        ((LABEL, SCORE, [1, 1]), r"sample_weight has shape \(2,\)"),
        (([0, 1], [0, 1], [1, -1]), "sample_weight must be >= 0, got -1"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        metrics.auc(*arguments)


@pytest.mark.parametrize("name", metrics.weighted.METRICS)
def test_estimate_by_name_has_the_value_of_the_direct_call(scores, name):
    metric, estimate = getattr(metrics, name), scores.estimate(name, "a")
    assert estimate == scores.estimate(metric, "a")
    assert estimate.low < metric(scores.label, scores["a"]) == pytest.approx(estimate.value)
    expected = estimate.value - metric(scores.label, scores["b"])
    assert scores.difference(name, "a", "b").value == pytest.approx(expected)


def test_misspelt_name_gets_a_suggestion(scores):
    with pytest.raises(InputError, match="Did you mean 'recall'"):
        scores.estimate("recal", "a")


def test_scikit_learn_auc_gets_the_delong_interval(scores):
    assert scores.estimate(sklearn_metrics.roc_auc_score, "a") == scores.estimate("auc", "a")


def test_all_signatures_of_a_custom_metric_give_the_same_estimate(scores):
    def compute_vectorised(label, score, weights):
        return weights @ (label - score) ** 2 / weights.sum(1)

    def compute_unweighted(y_true, y_score, power=2):
        return np.mean((y_true - y_score) ** power)

    expected = scores.estimate(compute_vectorised, "a")
    assert expected.has_interval
    for metric in (compute_unweighted, sklearn_metrics.brier_score_loss):
        estimate = scores.estimate(metric, "a")
        assert (estimate.low, estimate.high) == pytest.approx((expected.low, expected.high))
    with pytest.raises(InputError, match="share needs a metric"):
        scores.estimate(compute_unweighted, "a", share=0.2)
    with pytest.raises(InputError, match="one value for each row"):
        scores.estimate(lambda label, score, weights: 0.5, "a")


def test_repr_is_one_line_with_counts(scores):
    assert repr(scores) == "<Scores of 'a', 'b': 120 cases (60 positive) from 40 patients>"
