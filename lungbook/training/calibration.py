"""Calibrate a network's logits on held-out cases."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax, logit


def compute_log_likelihoods(logits: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Compute the log-probability of each case's label.

    Args:
        logits: Log-odds of shape (n,), or class logits of shape (n, classes).
        label: Class indices, shape (n,).

    Returns:
        Natural logarithms, shape (n,).
    """
    if logits.ndim == 1:
        return log_expit(logits * (2 * label - 1))
    return log_softmax(logits, axis=1)[np.arange(len(label)), label]


def fit_calibration(logits: np.ndarray, label: np.ndarray) -> tuple[float, float]:
    """Fit Platt scaling or, for more than two classes, temperature scaling.

    Classes are weighted equally. A Gaussian prior keeps the result near (1, 0) for few cases.

    Args:
        logits: Log-odds of shape (n,), or class logits of shape (n, classes).
        label: Class indices, shape (n,).

    Returns:
        The slope and the intercept to apply to the logits.
    """
    counts = np.bincount(label)
    weights = counts.min() / counts[label]

    def compute_objective(theta: np.ndarray) -> float:
        scaled = np.exp(theta[0]) * logits + theta[1]
        return float(-weights @ compute_log_likelihoods(scaled, label) + theta @ theta / 2)

    log_slope, intercept = minimize(compute_objective, np.zeros(2)).x
    return float(np.exp(log_slope)), float(intercept)


def adjust_to_prevalence(score: np.ndarray, prevalence: float) -> np.ndarray:
    """Convert probabilities that assume balanced classes to another class prior.

    Args:
        score: Probabilities of label 1 at a prevalence of 0.5.
        prevalence: The fraction of positive cases.

    Returns:
        The adjusted probabilities, of the same shape.
    """
    return expit(logit(np.clip(score, 1e-9, 1 - 1e-9)) + logit(prevalence))
