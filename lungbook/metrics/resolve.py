"""Resolution of a metric's name or function to one that takes a matrix of case weights."""

from inspect import Parameter, signature

import numpy as np
from sklearn import metrics as sklearn_metrics

from lungbook.errors import InputError, make_unknown_name_error
from lungbook.metrics.weighted import METRICS, Metric

SKLEARN_EQUIVALENTS = {
    sklearn_metrics.roc_auc_score: "auc",
    sklearn_metrics.average_precision_score: "average_precision",
    sklearn_metrics.recall_score: "recall",
    sklearn_metrics.precision_score: "precision",
    sklearn_metrics.f1_score: "f1",
    sklearn_metrics.accuracy_score: "accuracy",
    sklearn_metrics.balanced_accuracy_score: "balanced_accuracy",
}


def resolve_metric(metric: str | Metric) -> Metric:
    """Look a metric up by name, or adapt a user's function.

    Args:
        metric: as for `Scores.estimate`.

    Returns:
        A function of labels, scores and weights of shape (resamples, cases), which returns
        values of shape (resamples,).
    """
    if not callable(metric):
        if not isinstance(metric, str) or metric not in METRICS:
            raise make_unknown_name_error("metric", metric, METRICS)
        return METRICS[metric]
    for function, name in SKLEARN_EQUIVALENTS.items():
        if metric is function:
            return METRICS[name]
    if metric in METRICS.values():
        return metric
    parameters = signature(metric).parameters
    if "sample_weight" in parameters:
        return lambda label, score, weights: np.array(
            [metric(label, score, sample_weight=row) for row in weights], dtype=float
        )
    required = [
        parameter
        for parameter in parameters.values()
        if parameter.default is Parameter.empty and parameter.kind != Parameter.VAR_KEYWORD
    ]
    if len(required) == 3 or "weights" in parameters:
        return lambda label, score, weights: _check_shape(metric(label, score, weights), weights)

    def call_on_resamples(label: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
        counts = weights.astype(int)
        if (counts != weights).any():
            raise InputError("share needs a metric that has a `sample_weight` parameter.")
        return np.array([metric(label.repeat(row), score.repeat(row)) for row in counts], float)

    return call_on_resamples


def _check_shape(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if np.shape(values) != (len(weights),):
        raise InputError(
            f"The metric returned shape {np.shape(values)} for weights of shape {weights.shape}. "
            "Return one value for each row, or name the parameter `sample_weight` to get one row."
        )
    return np.asarray(values, dtype=float)
