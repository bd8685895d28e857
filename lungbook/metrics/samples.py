"""The smallest samples that get an approximate interval.

`scripts/simulate_coverage.py` measures the coverage at these limits.
"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

MIN_PATIENTS = 30
MIN_DELONG_PATIENTS = 20
MIN_EXTREME_AUC_PATIENTS = 100
"""With fewer, DeLong's method needs an AUC that is at least 1 / patients from 0 and from 1."""
MIN_CLASS_PATIENTS = 10
MIN_EVENT_PATIENTS = 6
"""With fewer, not even a unanimous sign test reaches p < 0.05."""


def index_patients(patient: ArrayLike) -> np.ndarray:
    """Number the patients from 0, in the order of their ids as text.

    Args:
        patient: the patient id of each case, shape (cases,).

    Returns:
        Each case's patient index, shape (cases,).
    """
    return np.unique(np.asarray(patient, dtype=str), return_inverse=True)[1]


def has_enough_patients(
    patient: np.ndarray, *classes: np.ndarray, minimum: int = MIN_PATIENTS
) -> bool:
    """Check a sample against a minimum size, and each class against `MIN_CLASS_PATIENTS`.

    Args:
        patient: the patient id of each case, shape (cases,).
        *classes: a boolean mask of shape (cases,) for each class that the statistic needs.
        minimum: the minimum number of patients in the whole sample.

    Returns:
        Whether the sample and every class have enough distinct patients.
    """
    return len(pd.unique(patient)) >= minimum and all(
        len(pd.unique(patient[mask])) >= MIN_CLASS_PATIENTS for mask in classes
    )


def count_event_patients(values: np.ndarray, patient: np.ndarray) -> int:
    """Count the patients who have a case that differs from the most common value.

    A bootstrap's variance depends on them alone: the patients with an error, for example, or
    those on whom two models disagree.

    Args:
        values: each case's outcome, shape (cases,).
        patient: the patient id of each case, shape (cases,).

    Returns:
        The number of such patients.
    """
    if not len(values):
        return 0
    distinct, counts = np.unique(values, return_counts=True)
    return len(pd.unique(patient[values != distinct[counts.argmax()]]))
