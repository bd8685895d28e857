"""Label error detection by the inconsistency density function (Mobiny et al., section IV)."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lungbook.data.arrays import as_array, as_labels
from lungbook.errors import InputError
from lungbook.training.episodes import MemoryModel, as_vectors, fit_memory_network

TRUSTED_PER_CLASS = 20


def count_inconsistencies(
    model: MemoryModel,
    seeds: np.ndarray,
    seed_label: np.ndarray,
    trusted: np.ndarray,
    trusted_label: np.ndarray,
) -> np.ndarray:
    """Count the trusted cases that the network misclassifies after seeing one seed example.

    Args:
        model: A memory network trained with label shuffling.
        seeds: The cases under test, shape (n, features).
        seed_label: Their labels, shape (n,).
        trusted: Cases with reliable labels, shape (m, features).
        trusted_label: Their labels, shape (m,).

    Returns:
        The number of errors after each seed, shape (n,).
    """
    episodes, labels = seeds[:, None], seed_label[:, None]  # Each is an episode of one step.
    predictions = model.logits(episodes, labels, queries=trusted).argmax(axis=2)
    return (predictions != trusted_label).sum(axis=1)


def fit_gaussian_threshold(counts: np.ndarray, alpha: float = 0.05) -> float:
    """Fit a two-component Gaussian mixture, and take an upper quantile of the lower component.

    Args:
        counts: Inconsistency counts, shape (n,).
        alpha: The probability that the lower component exceeds the threshold.

    Returns:
        The threshold, or infinity if all counts are equal.
    """
    if len(np.unique(counts)) < 2:
        return np.inf
    # Counts are integers, so add the variance of rounding, 1/12.
    mixture = GaussianMixture(2, reg_covar=1 / 12, random_state=0)
    mixture.fit(counts[:, None].astype(float))
    lower = mixture.means_.argmin()
    mean, variance = mixture.means_[lower, 0], mixture.covariances_[lower, 0, 0]
    return norm.isf(alpha, mean, np.sqrt(variance))


def flag_inconsistent(counts: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Flag the counts above the paper's threshold, which is fitted separately for each class.

    Args:
        counts: Inconsistency counts, shape (n,).
        label: The seeds' labels, shape (n,).

    Returns:
        A boolean mask of shape (n,).
    """
    flagged = np.zeros(len(counts), bool)
    for c in np.unique(label):
        flagged[label == c] = counts[label == c] > fit_gaussian_threshold(counts[label == c])
    return flagged


def select_trusted_cases(error_probability: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Select a trusted set without access to the true labels.

    Args:
        error_probability: The estimated probability that each label is wrong, shape (n,).
        label: The noisy labels, 0 or 1, shape (n,).

    Returns:
        The indices of the `TRUSTED_PER_CLASS` lowest probabilities in each class.
    """
    order = np.argsort(error_probability, kind="stable")
    return np.concatenate([order[label[order] == c][:TRUSTED_PER_CLASS] for c in (0, 1)])


def inconsistency_density(
    inputs: ArrayLike,
    labels: ArrayLike,
    trusted: ArrayLike | None = None,
    *,
    steps: int = 300,
    seed: int = 0,
) -> pd.DataFrame:
    """Train a memory network on noisy labels, and use it to detect the label errors.

    Args:
        inputs: A feature vector or an image for each case, shape (n, ...).
        labels: The noisy labels, 0 or 1, shape (n,).
        trusted: A mask, or the indices, of cases with reliable labels. Defaults to the 20 cases of
            each class whose labels a cross-validated logistic regression supports most.
        steps: Training steps of the memory network.
        seed: Seeds its initial weights and its episodes.

    Returns:
        A DataFrame with a row for each case: `label`; `inconsistency`, the fraction of the trusted
        cases that the network misclassifies after seeing this case; and `flagged`. The histogram of
        `inconsistency` is the inconsistency density function (IDF).

    Raises:
        InputError: If the memory network is still at chance level after training.

    Example:
        >>> labels = np.arange(100) % 2
        >>> features = np.random.default_rng(0).normal(6 * labels[:, None], 1, (100, 8))
        >>> labels[0] = 1  # A label error.
        >>> result = inconsistency_density(features, labels, steps=80)  # doctest: +SKIP
        >>> bool(result.loc[0, "flagged"])  # doctest: +SKIP
        True
    """
    vectors = as_vectors(inputs)
    label = as_labels(labels, len(vectors), classes=2)
    if trusted is None:
        trusted_indices = _select_trusted_by_linear_model(vectors, label)
    else:
        trusted_indices = _parse_trusted(trusted, len(label))
    model = fit_memory_network(vectors, label, steps=steps, seed=seed)
    # An undertrained network can succeed on long episodes and still ignore a single example.
    trusted_cases = vectors[trusted_indices], label[trusted_indices]
    trusted_counts = count_inconsistencies(model, *trusted_cases, *trusted_cases)
    if not model.learnt or trusted_counts.mean() > 0.4 * len(trusted_indices):
        raise InputError(
            f"The memory network is still at chance level after steps={steps}, so it cannot score "
            "the labels. Increase `steps`, or pass features that separate the classes."
        )
    counts = count_inconsistencies(model, vectors, label, *trusted_cases)
    flagged = flag_inconsistent(counts, label)
    return pd.DataFrame(
        {"label": label, "inconsistency": counts / len(trusted_indices), "flagged": flagged}
    )


def _select_trusted_by_linear_model(vectors: np.ndarray, label: np.ndarray) -> np.ndarray:
    class_sizes = np.bincount(label, minlength=2).tolist()
    if min(class_sizes) < 3:
        raise InputError(f"labels must have at least 3 cases each of 0 and 1, got {class_sizes}.")
    linear = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
    positive = cross_val_predict(linear, vectors, label, cv=3, method="predict_proba")[:, 1]
    return select_trusted_cases(np.abs(label - positive), label)


def _parse_trusted(trusted: ArrayLike, case_count: int) -> np.ndarray:
    values = as_array(trusted)
    is_mask = values.shape == (case_count,) and np.isin(values, [0, 1]).all()
    indices = np.flatnonzero(values) if is_mask else values
    if not indices.size or values.ndim != 1 or not np.isin(indices, np.arange(case_count)).all():
        raise InputError(
            f"trusted must select at least one case, as a mask of shape ({case_count},) or as "
            f"indices in [0, {case_count - 1}], got {np.array2string(values, threshold=6)}."
        )
    return indices.astype(int)
