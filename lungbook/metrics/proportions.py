"""Clopper-Pearson intervals, at the effective sample size if patients have several cases."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import betaincinv, stdtrit

from lungbook.errors import InputError
from lungbook.metrics.estimate import TAILS, Estimate, Sample
from lungbook.metrics.samples import (
    MIN_CLASS_PATIENTS,
    MIN_PATIENTS,
    count_event_patients,
    has_enough_patients,
    index_patients,
)

CLOPPER_PEARSON = "Clopper-Pearson at the effective sample size"

Strata = Sequence[tuple[np.ndarray, float]]


def proportion(hits: int, total: int) -> Estimate:
    """Estimate a proportion of independent cases. If patients repeat, use `mean`.

    Args:
        hits: the number of successes.
        total: the number of cases.

    Returns:
        `hits / total`, with its exact Clopper-Pearson interval.
    """
    if not 0 <= hits <= total:
        raise InputError(f"hits must be between 0 and total = {total}, got {hits}.")
    if not total:
        return Estimate(np.nan)
    sample = Sample(
        lambda weights: weights[:, :hits].sum(1) / weights.sum(1),
        range(total),
        total >= MIN_PATIENTS,
        min(hits, total - hits),
        effective_size=total,
    )
    return replace(compute_clopper_pearson(hits / total, total, total), sample=sample)


def compute_clopper_pearson(value: float, effective_size: float, case_count: int) -> Estimate:
    """Attach a Clopper-Pearson interval to a proportion.

    Args:
        value: the proportion, in [0, 1].
        effective_size: the number of independent trials, which may be fractional. NaN gives no
            interval.
        case_count: the estimate's `n`.

    Returns:
        The estimate.
    """
    # NaN propagates to both limits, since it fails both comparisons.
    successes, failures = value * effective_size, (1 - value) * effective_size
    low = 0.0 if successes <= 0 else betaincinv(successes, failures + 1, TAILS[0])
    high = 1.0 if failures <= 0 else betaincinv(successes + 1, failures, TAILS[1])
    return Estimate(value, float(low), float(high), case_count, method=CLOPPER_PEARSON)


def estimate_proportion(
    success: np.ndarray,
    patient: np.ndarray,
    eligible: np.ndarray | None = None,
    strata: Strata | None = None,
) -> Estimate:
    """Estimate a proportion of clustered cases, by the method of Korn and Graubard (1998).

    Args:
        success: a boolean for each case, shape (cases,).
        patient: the patient id of each case, shape (cases,).
        eligible: a boolean mask of the cases in the denominator; by default, all.
        strata: a boolean mask and a target fraction for each class, to reweight the classes.

    Returns:
        The proportion, which is undefined if the denominator or a stratum is empty.
    """
    eligible = np.ones(len(success), bool) if eligible is None else eligible
    strata = strata or [(np.ones(len(success), bool), 1.0)]
    masks = [mask for mask, _ in strata]
    if not eligible.any() or not all(mask.any() for mask in masks):
        return Estimate(np.nan, n=len(success))

    def compute_statistic(weights: np.ndarray) -> np.ndarray:
        successes = compute_stratified_mean(success & eligible, strata, weights)
        return successes / compute_stratified_mean(eligible, strata, weights)

    value = float(compute_statistic(np.ones(len(success))))
    weight = sum(mask * fraction / mask.sum() for mask, fraction in strata) * eligible
    weight /= weight.sum()
    # Each case's term in the Taylor linearisation of the proportion.
    residual = weight * (success - value)
    for mask in masks:
        residual[mask] -= residual[mask].mean()
    index = index_patients(patient)
    # Kish's effective size if each patient were one observation: the conservative case.
    effective_size = 1 / (np.bincount(index, weight) ** 2).sum()
    patient_count, case_count = len(np.unique(index[eligible])), eligible.sum()
    variance = (np.bincount(index, residual) ** 2).sum()
    if 0 < value < 1 and patient_count >= MIN_CLASS_PATIENTS:
        # The design effect is at least that of the weights alone.
        min_variance = value * (1 - value) * (weight**2).sum()
        variance *= patient_count / (patient_count - 1) * (case_count - 1) / case_count
        t_ratio = stdtrit(case_count - 1, TAILS[1]) / stdtrit(patient_count - 1, TAILS[1])
        effective_size = value * (1 - value) / max(variance, min_variance) * t_ratio**2
    is_large = has_enough_patients(patient, eligible, *masks)
    event_count = count_event_patients(success[eligible], patient[eligible])
    sample = Sample(
        compute_statistic, patient, is_large, event_count, effective_size=effective_size
    )
    return replace(compute_clopper_pearson(value, effective_size, len(success)), sample=sample)


def compute_stratified_mean(values: np.ndarray, strata: Strata, weights: np.ndarray) -> np.ndarray:
    """Sum the strata's weighted means, each times its coefficient.

    Args:
        values: shape (cases,).
        strata: a boolean mask of shape (cases,) and a coefficient for each stratum.
        weights: case weights, shape (..., cases).

    Returns:
        The sum, shape (...).
    """
    terms = [
        coefficient * (weights @ np.where(mask, values, 0.0)) / (weights @ (1.0 * mask))
        for mask, coefficient in strata
    ]
    return np.sum(terms, axis=0)
