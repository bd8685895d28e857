"""Detect label errors by confident learning. A higher score always means a more likely error."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit

from lungbook.data.arrays import from_arrays
from lungbook.data.indexed import check_labels
from lungbook.data.patch_set import PatchSet
from lungbook.errors import InputError
from lungbook.label_noise.out_of_fold import (
    average_logits,
    make_detector_recipes,
    predict_out_of_fold,
)
from lungbook.training.calibration import adjust_to_prevalence

MIN_CLASS_SIZE = 15
SMALL_CLASS_SIZE = (50, 200)
SMALL_CLASS_PREVALENCE = 0.2
"""A class is small if it has under this fraction of the cases, clipped to `SMALL_CLASS_SIZE`."""
MAX_SMALL_CLASS_FLAG_RATE = 0.2
"""On real patches, cleanlab flags 20% to 55% of the correct labels of a class of 8 to 60 cases, and
under 20% of a class of 80 or more."""


class LabelIssues(NamedTuple):
    """The output of a label error detector.

    Attributes:
        score: Shape (n,). Higher means a more likely error.
        flagged: The boolean decisions of the detector's own rule, shape (n,).
    """

    score: np.ndarray
    flagged: np.ndarray


def compute_error_probability(logit: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Compute the predicted probability of the other label, at the observed class prevalence.

    Args:
        logit: Out-of-fold logits from class-balanced training, shape (n,).
        label: The noisy labels, 0 or 1, shape (n,).

    Returns:
        Probabilities of shape (n,).
    """
    return np.abs(label - adjust_to_prevalence(expit(logit), label.mean()))


def run_confident_learning(logit: np.ndarray, label: np.ndarray) -> pd.DataFrame:
    """Run confident learning on out-of-fold predictions.

    Args:
        logit: shape (n,), from networks that were trained on balanced classes.
        label: shape (n,), 0 or 1.

    Returns:
        A row for each case, with the columns of `find_wrong_labels`.
    """
    from cleanlab.filter import find_label_issues

    score = compute_error_probability(logit, label)
    positive = np.abs(label - score)
    flagged = find_label_issues(label, np.column_stack([1 - positive, positive]), n_jobs=1)
    # Recall is low on a small class, and each false negative looks like a label error.
    sizes, flag_counts = np.bincount(label, minlength=2), np.bincount(label[flagged], minlength=2)
    is_small = sizes < np.clip(SMALL_CLASS_PREVALENCE * len(label), *SMALL_CLASS_SIZE)
    is_overflagged = flag_counts > MAX_SMALL_CLASS_FLAG_RATE * sizes
    is_unreliable = (sizes < MIN_CLASS_SIZE) | (is_small & is_overflagged)
    notes = np.full(2, "", object)
    for class_index in np.flatnonzero(is_unreliable):
        # With almost no cases of one class, a flag in the other class has no support either.
        affected = slice(None) if sizes[class_index] < MIN_CLASS_SIZE else class_index
        notes[affected] = (
            f"Not judged: class {class_index} is too small ({sizes[class_index]} of {len(label)} "
            "cases) to tell a wrong label from a network's error."
        )
    columns = {
        "label": label,
        "chance_wrong": np.where(is_unreliable[label], np.nan, score),
        "flagged": flagged & (notes[label] == ""),
        "note": notes[label],
    }
    return pd.DataFrame(columns)


def find_wrong_labels(
    cases: PatchSet | ArrayLike,
    labels: ArrayLike | None = None,
    patients: ArrayLike | None = None,
    *,
    thorough: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """Detect label errors by confident learning (cleanlab), with folds that separate patients.

    The out-of-fold logits of two networks are averaged.

    Args:
        cases: A patch set, or images in HU of shape (n, [z,] y, x).
        labels: For images, their labels: 0 or 1, shape (n,).
        patients: For images, their patient identifiers, shape (n,).
        thorough: Use larger networks, which take minutes instead of seconds.
        seed: Seeds the folds and the networks' initial weights.

    Returns:
        A DataFrame with a row for each case: `label`; `chance_wrong`, the predicted probability of
        the other label; `flagged`, true for as many of the likeliest errors as cleanlab estimates
        to exist; and `note`. A class that is too small or too rare to assess has no flags, a
        `chance_wrong` of NaN, and the reason in `note`.

    Example:
        >>> labels = np.arange(40) % 2
        >>> hu = np.random.default_rng(0).normal(-800 + 600 * labels[:, None, None], 30, (40, 8, 8))
        >>> labels[0] = 1  # A label error.
        >>> result = find_wrong_labels(hu, labels)  # doctest: +SKIP
        >>> result.nlargest(5, "chance_wrong")  # doctest: +SKIP
    """
    if not isinstance(cases, PatchSet):
        cases = from_arrays(cases, labels, patients)
    elif labels is not None or patients is not None:
        raise InputError(
            "labels and patients must be None when cases is a PatchSet, which has both."
        )
    check_labels(cases.label, "find_wrong_labels")
    recipes = make_detector_recipes(cases, thorough=thorough, pretrained=False)
    logit = average_logits(predict_out_of_fold(recipes, cases, 3, seed))
    return run_confident_learning(logit, cases.label).set_axis(cases.rows)
