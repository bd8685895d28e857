"""A binary classifier's metrics, called as in scikit-learn: `auc(y_true, y_score)`.

Each also takes a matrix of case weights, so that a batch of resamples costs one array operation.
"""

from collections.abc import Callable
from inspect import cleandoc
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import roc_curve

from lungbook.errors import InputError

THRESHOLD = 0.5

Metric = Callable[..., Any]
METRICS: dict[str, Metric] = {}
"""This module's metrics, by name."""
METRIC_DOCSTRING = """

Args:
    y_true: the labels, 0 or 1, shape (cases,): a list, array, Series or tensor.
    y_score: the scores, shape (cases,). A score of 0.5 or more predicts the positive class.
    sample_weight: case weights, shape (cases,) or (resamples, cases).

Returns:
    A float, or one for each resample. It is NaN where the metric is undefined.
"""


def _register_metric(compute: Callable[[np.ndarray, np.ndarray, np.ndarray], Any]) -> Metric:
    """Give `compute(label, score, weights)`, whose weights are 2D, scikit-learn's interface."""

    def call_metric(
        y_true: ArrayLike, y_score: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Any:
        label, score = _check_cases(y_true, y_score)
        weights = _check_weights(sample_weight, len(label))
        with np.errstate(divide="ignore", invalid="ignore"):
            values = compute(label, score, np.atleast_2d(weights))
        return values if weights.ndim == 2 else float(values[0])

    call_metric.__name__ = call_metric.__qualname__ = compute.__name__
    call_metric.__doc__ = cleandoc(compute.__doc__ or "") + METRIC_DOCSTRING
    METRICS[compute.__name__] = call_metric
    return call_metric


def _to_array(name: str, values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # A tensor may be on a GPU, need gradients, or be bfloat16.
        values = values.detach().cpu().double()
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}.") from None


def _check_cases(y_true: ArrayLike, y_score: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    label, score = _to_array("y_true", y_true), _to_array("y_score", y_score)
    if not {label.shape, score.shape} <= {(label.size,), (label.size, 1)}:
        raise InputError(
            f"y_true has shape {label.shape} and y_score {score.shape}. Give one label and one "
            "score, that of the positive class, for each case."
        )
    label, score = label.ravel(), score.ravel()
    for name, values, is_valid, expected in (
        ("y_true", label, (label == 0) | (label == 1), "0 or 1"),
        ("y_score", score, np.isfinite(score), "finite"),
    ):
        if not is_valid.all():
            index = is_valid.argmin()
            raise InputError(f"{name} must be {expected}, got {values[index]:g} at index {index}.")
    return label, score


def _check_weights(sample_weight: ArrayLike | None, case_count: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(case_count)
    weights = _to_array("sample_weight", sample_weight)
    if weights.ndim > 2 or weights.shape[-1:] != (case_count,):
        raise InputError(f"sample_weight has shape {weights.shape}, for {case_count} cases.")
    if (weights < 0).any():
        raise InputError(f"sample_weight must be >= 0, got {weights.min():g}.")
    return weights


@_register_metric
def auc(label: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The area under the ROC curve: the probability that a positive outscores a negative."""
    order = np.argsort(score)
    positive, negative = order[label[order] == 1], order[label[order] != 1]
    positives, negatives = weights.take(positive, 1), weights.take(negative, 1)
    # Column k holds the weight of the k lowest negatives.
    cumulative = np.pad(negatives.cumsum(1), [(0, 0), (1, 0)])
    below = cumulative.take(np.searchsorted(score[negative], score[positive], "left"), 1)
    up_to = cumulative.take(np.searchsorted(score[negative], score[positive], "right"), 1)
    return (positives * (below + up_to)).sum(1) / (2 * positives.sum(1) * cumulative[:, -1])


@_register_metric
def average_precision(label: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The mean, over the positives, of the precision at each one's score."""
    order = np.argsort(-score)
    positive = order[label[order] == 1]
    positives = weights.take(positive, 1)

    def sum_from_top(indices: np.ndarray) -> np.ndarray:
        last = np.searchsorted(-score[indices], -score[positive], "right") - 1
        return weights.take(indices, 1).cumsum(1).take(last, 1)

    precisions = sum_from_top(positive) / sum_from_top(order)
    return np.nansum(precisions * positives, axis=1) / positives.sum(1)


@_register_metric
def recall(label: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sensitivity: the fraction of positives that are predicted positive."""
    return _compute_proportion(recall, label, score, weights)


@_register_metric
def specificity(label: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The fraction of negatives that are predicted negative."""
    return _compute_proportion(specificity, label, score, weights)


@_register_metric
def precision(label: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The fraction of positive predictions that are correct."""
    return _compute_proportion(precision, label, score, weights)


@_register_metric
def accuracy(label: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The fraction of predictions that are correct."""
    return _compute_proportion(accuracy, label, score, weights)


@_register_metric
def error(label: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The fraction of predictions that are wrong."""
    return _compute_proportion(error, label, score, weights)


@_register_metric
def balanced_accuracy(label: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The mean of recall and specificity."""
    return accuracy(label, score, reweight(label, weights, 0.5))


@_register_metric
def balanced_error(label: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The mean of the two classes' error rates."""
    return error(label, score, reweight(label, weights, 0.5))


@_register_metric
def f1(label: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The harmonic mean of precision and recall."""
    positive, predicted = label == 1, score >= THRESHOLD
    return 2 * (weights @ (positive & predicted)) / (weights @ positive + weights @ predicted)


@_register_metric
def rates_harmonic_mean(label: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The harmonic mean of recall and specificity, which Braman et al. call F1."""
    return 2 / (1 / recall(label, score, weights) + 1 / specificity(label, score, weights))


@_register_metric
def brier(label: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The scores' mean squared error. Unlike scikit-learn's, it weights both classes equally."""
    return reweight(label, weights, 0.5) @ (score - label) ** 2


PROPORTIONS: dict[Metric, Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    # From the masks of actual and predicted positives, to those of successes and eligible cases.
    recall: lambda actual, predicted: (predicted, actual),
    specificity: lambda actual, predicted: (~predicted, ~actual),
    precision: lambda actual, predicted: (actual, predicted),
    accuracy: lambda actual, predicted: (actual == predicted, np.ones_like(actual)),
    error: lambda actual, predicted: (actual != predicted, np.ones_like(actual)),
}
BALANCED = {balanced_accuracy: accuracy, balanced_error: error}
"""Each is the other metric at a prevalence of 0.5."""


def _compute_proportion(
    metric: Metric, label: np.ndarray, score: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    success, eligible = PROPORTIONS[metric](label == 1, score >= THRESHOLD)
    return weights @ (1.0 * (success & eligible)) / (weights @ (1.0 * eligible))


def youden(y_true: ArrayLike, y_score: ArrayLike) -> float:
    """Find the threshold that maximises recall plus specificity.

    Args:
        y_true: the labels, 0 or 1, shape (cases,).
        y_score: the scores, shape (cases,).

    Returns:
        The threshold, midway between two scores.
    """
    fpr, tpr, thresholds = roc_curve(*_check_cases(y_true, y_score), drop_intermediate=False)
    best = 1 + int(np.argmax((tpr - fpr)[1:]))
    return float(thresholds[best : best + 2].mean())


def is_wrong(label: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Find the misclassified cases, at the threshold 0.5.

    Args:
        label: 0 or 1, shape (cases,).
        score: shape (cases,).

    Returns:
        A boolean mask, shape (cases,).
    """
    return (score >= THRESHOLD) != (label == 1)


def reweight(label: np.ndarray, weights: np.ndarray, prevalence: float | None) -> np.ndarray:
    """Rescale case weights to a target prevalence.

    Args:
        label: 0 or 1, shape (cases,).
        weights: shape (..., cases).
        prevalence: the positives' total weight, in (0, 1). None keeps the class proportions.

    Returns:
        Weights of the same shape, which sum to one over the cases.
    """
    if prevalence is None:
        return weights / weights.sum(-1, keepdims=True)
    positives, negatives = (weights @ (label == 1))[..., None], (weights @ (label == 0))[..., None]
    return weights * np.where(label == 1, prevalence / positives, (1 - prevalence) / negatives)
