"""Means and proportions of values that were measured on each case."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from lungbook.errors import InputError
from lungbook.metrics.bootstrap import estimate_by_bootstrap
from lungbook.metrics.estimate import Estimate, Sample
from lungbook.metrics.proportions import Strata, compute_stratified_mean, estimate_proportion
from lungbook.metrics.samples import count_event_patients, has_enough_patients

Range = tuple[float, float]

SHARE: Range = (0.0, 1.0)
"""The range of a proportion."""
DIFFERENCE: Range = (-1.0, 1.0)
"""The range of a paired difference of two proportions."""


def mean(values: ArrayLike, patient: ArrayLike, *, within: Range | None = None) -> Estimate:
    """Estimate the mean over cases.

    Args:
        values: a number or a boolean for each case, shape (cases,).
        patient: the patient id of each case, shape (cases,).
        within: the range that every value must lie in. With `SHARE`, zeros and ones count as
            booleans. With `DIFFERENCE`, the values are paired differences and get a p-value.

    Returns:
        The mean, with a Clopper-Pearson interval for booleans and a bootstrap interval otherwise.
    """
    return _estimate_mean(values, [(np.ones(np.shape(values), bool), 1.0)], patient, within)


def balanced_mean(
    values: ArrayLike, label: ArrayLike, patient: ArrayLike, *, within: Range | None = None
) -> Estimate:
    """Estimate the mean of the classes' means: balanced accuracy, if `values` mark correct cases.

    Args:
        values: a number or a boolean for each case, shape (cases,).
        label: each case's class, from 0, shape (cases,).
        patient: the patient id of each case, shape (cases,).
        within: as for `mean`.

    Returns:
        The estimate, which is undefined if a class has no cases.
    """
    return _estimate_mean(values, _balance_classes(label), patient, within)


def contrast(
    values: ArrayLike, among: ArrayLike, patient: ArrayLike, *, within: Range | None = None
) -> dict[str, Estimate]:
    """Compare the mean of one group of cases with the mean of the rest.

    Args:
        values: a number or a boolean for each case, shape (cases,).
        among: a boolean mask of the group, shape (cases,).
        patient: the patient id of each case, shape (cases,).
        within: as for `mean`.

    Returns:
        The estimates `among`, `rest` and `difference`. The last has a p-value.
    """
    values, patient, group = np.asarray(values), np.asarray(patient), np.asarray(among, dtype=bool)
    difference = _estimate_mean(values, [(group, 1.0), (~group, -1.0)], patient, within)
    return {
        "among": mean(values[group], patient[group], within=within),
        "rest": mean(values[~group], patient[~group], within=within),
        "difference": difference,
    }


def ratio(
    numerator: ArrayLike, denominator: ArrayLike, label: ArrayLike, patient: ArrayLike
) -> Estimate:
    """Estimate the ratio of two balanced means that were measured on the same cases.

    Args:
        numerator: a value for each case, shape (cases,).
        denominator: a value for each case, shape (cases,).
        label: each case's class, from 0, shape (cases,).
        patient: the patient id of each case, shape (cases,).

    Returns:
        The ratio, with a bootstrap interval.
    """
    numerator, denominator = np.asarray(numerator, float), np.asarray(denominator, float)
    patient, strata = np.asarray(patient), _balance_classes(label)

    def compute_ratio(weights: np.ndarray) -> np.ndarray:
        numerator_mean = compute_stratified_mean(numerator, strata, weights)
        return numerator_mean / compute_stratified_mean(denominator, strata, weights)

    is_large = has_enough_patients(patient, *(mask for mask, _ in strata))
    event_count = count_event_patients(numerator - denominator, patient)
    return estimate_by_bootstrap(Sample(compute_ratio, patient, is_large, event_count))


def _balance_classes(label: ArrayLike) -> Strata:
    label = np.asarray(label)
    class_count = max(2, int(label.max(initial=0)) + 1)
    return [(label == index, 1 / class_count) for index in range(class_count)]


def _estimate_mean(
    values: ArrayLike, strata: Strata, patient: ArrayLike, within: Range | None
) -> Estimate:
    """The sum of the strata's means, each times its coefficient."""
    values, patient = np.asarray(values), np.asarray(patient)
    masks = [mask for mask, _ in strata]
    for name, column in (("patient ids", patient), ("labels", masks[0])):
        if column.shape != values.shape:
            raise InputError(
                f"There are {column.size} {name} for {values.size} values. Give one each."
            )
    numbers = values.astype(float)
    if within:
        _check_range(numbers, within)
    is_contrast = any(coefficient < 0 for _, coefficient in strata)
    is_binary = values.dtype == bool or (within == SHARE and np.isin(numbers, SHARE).all())
    if is_binary and not is_contrast:
        return estimate_proportion(numbers == 1, patient, strata=strata)
    sample = Sample(
        partial(compute_stratified_mean, numbers, strata),
        patient,
        has_enough_patients(patient, *masks),
        count_event_patients(numbers, patient),
        null=0 if is_contrast or within == DIFFERENCE else None,
    )
    return estimate_by_bootstrap(sample)


def _check_range(numbers: np.ndarray, within: Range) -> None:
    low, high = within
    outside = numbers[(numbers < low - 1e-6) | (numbers > high + 1e-6)]
    if len(outside):
        raise InputError(
            f"The value {outside[0]:g} is not within {low:g} to {high:g}. Give as `within` the "
            "whole range that a value could have."
        )
