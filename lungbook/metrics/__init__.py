"""Classifier metrics, and their estimates with 95% confidence intervals over patients."""

from lungbook.metrics.bootstrap import over_seeds
from lungbook.metrics.estimate import NO_VERDICT, Estimate
from lungbook.metrics.means import (
    DIFFERENCE,
    SHARE,
    balanced_mean,
    contrast,
    mean,
    ratio,
)
from lungbook.metrics.proportions import proportion
from lungbook.metrics.scores import Scores
from lungbook.metrics.weighted import (
    THRESHOLD,
    accuracy,
    auc,
    average_precision,
    balanced_accuracy,
    balanced_error,
    brier,
    error,
    f1,
    is_wrong,
    precision,
    rates_harmonic_mean,
    recall,
    reweight,
    specificity,
    youden,
)

__all__ = [
    "DIFFERENCE",
    "NO_VERDICT",
    "SHARE",
    "THRESHOLD",
    "Estimate",
    "Scores",
    "accuracy",
    "auc",
    "average_precision",
    "balanced_accuracy",
    "balanced_error",
    "balanced_mean",
    "brier",
    "contrast",
    "error",
    "f1",
    "is_wrong",
    "mean",
    "over_seeds",
    "precision",
    "proportion",
    "rates_harmonic_mean",
    "ratio",
    "recall",
    "reweight",
    "specificity",
    "youden",
]
