"""DeLong's variance of an AUC, with Obuchowski's (1997) correction for clustered cases."""

from dataclasses import replace

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri
from scipy.stats import rankdata

from lungbook.metrics.estimate import TAILS, Estimate, Sample
from lungbook.metrics.proportions import compute_clopper_pearson
from lungbook.metrics.samples import (
    MIN_DELONG_PATIENTS,
    MIN_EXTREME_AUC_PATIENTS,
    count_event_patients,
    has_enough_patients,
    index_patients,
)
from lungbook.metrics.weighted import auc

DELONG = "DeLong with Obuchowski's correction"
BINOMIAL_BOUND = "Clopper-Pearson over disjoint pairs of patients"


def estimate_auc(
    label: np.ndarray, patient: np.ndarray, score: np.ndarray, baseline: np.ndarray | None = None
) -> Estimate:
    """Estimate an AUC, or its paired difference from a baseline's.

    Args:
        label: 0 or 1, shape (cases,).
        patient: the patient id of each case, shape (cases,).
        score: the model's scores, shape (cases,).
        baseline: another model's scores for the same cases.

    Returns:
        The AUC with an interval on the logit scale, or the difference with a Wald interval and a
        p-value. If the sample is too small or has no variance, an AUC gets a conservative
        binomial interval, and a difference gets none.
    """
    positive, index = label == 1, index_patients(patient)
    if positive.all() or not positive.any():
        return Estimate(np.nan, n=len(label))

    def compute_statistic(weights: np.ndarray) -> np.ndarray:
        subtrahend = 0 if baseline is None else auc(label, baseline, weights)
        return auc(label, score, weights) - subtrahend

    scores = [score] if baseline is None else [score, baseline]
    by_model = [compute_placements(positive, column) for column in scores]
    aucs = np.array([placements[positive].mean() for placements in by_model])
    placements = by_model[0] - sum(by_model[1:])
    value, patient_count = float(aucs[0] - aucs[1:].sum()), index.max() + 1
    is_moderate = patient_count * np.minimum(aucs, 1 - aucs).max() >= 1
    minimum = MIN_DELONG_PATIENTS if is_moderate else MIN_EXTREME_AUC_PATIENTS
    is_large = has_enough_patients(index, positive, ~positive, minimum=minimum)
    sample = Sample(compute_statistic, patient, is_large, count_event_patients(placements, index))
    if baseline is None:
        # A pair of a positive and a negative patient is ranked correctly with probability AUC,
        # and pairs that share no patient are independent trials. No AUC varies more than that.
        class_counts = [len(np.unique(index[mask])) for mask in (positive, ~positive)]
        sample = replace(sample, effective_size=min(*class_counts, patient_count // 2) or np.nan)
    else:
        sample = replace(sample, null=0)

    variance = compute_variance(placements - value, positive, index) if is_large else 0
    if variance < 1e-24:
        bound = compute_clopper_pearson(value, sample.effective_size, len(label))
        return replace(bound, method=BINOMIAL_BOUND, sample=sample)
    margins = ndtri(TAILS) * np.sqrt(variance)
    if baseline is None:
        limits, p_value = expit(logit(value) + margins / (value * (1 - value))), np.nan
    else:
        limits, p_value = np.clip(value + margins, -1, 1), 2 * ndtr(-abs(value) / np.sqrt(variance))
    low, high = map(float, limits)
    return Estimate(value, low, high, len(label), float(p_value), DELONG, sample)


def compute_placements(positive: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Compute DeLong's structural components from midranks.

    Args:
        positive: a boolean mask, shape (cases,).
        score: shape (cases,).

    Returns:
        For each case, the fraction of the other class against which it is ranked correctly.
        A tie counts half. The mean over either class is the AUC.
    """
    placements = rankdata(score).astype(float)
    for mask in (positive, ~positive):
        placements[mask] = (placements[mask] - rankdata(score[mask])) / (~mask).sum()
    return np.where(positive, placements, 1 - placements)


def compute_variance(residuals: np.ndarray, positive: np.ndarray, index: np.ndarray) -> float:
    """Compute Obuchowski's variance. With one case for each patient, it is DeLong's.

    Args:
        residuals: the placements minus their mean, shape (cases,).
        positive: a boolean mask, shape (cases,).
        index: each case's patient index, from 0.

    Returns:
        The variance of the AUC, or of the difference if the placements are differences.
    """
    variance, totals = 0.0, []
    for mask in (positive, ~positive):
        total = np.bincount(index, residuals * mask) / mask.sum()
        patient_count = len(np.unique(index[mask]))
        variance += patient_count / (patient_count - 1) * (total @ total)
        totals.append(total)
    patient_count = index.max() + 1
    return variance + 2 * patient_count / (patient_count - 1) * (totals[0] @ totals[1])
