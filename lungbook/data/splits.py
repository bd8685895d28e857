"""Splits by patient, so that no patient's cases leak from one set into another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lungbook.errors import InputError

SPLIT_NAMES = ("train", "val", "test")
FOLD_COUNT = 5
VALIDATION_FOLDS = 8
"""If no row is marked `val`, one training patient in this many is used for validation."""


def assign_patient_folds(
    patient: pd.Series, label: pd.Series, fold_count: int, seed: int
) -> np.ndarray:
    """Assign each patient to a fold, stratified by having no, some or only positive cases.

    Unlike scikit-learn's `StratifiedGroupKFold`, the result depends on neither the library version
    nor the row order. The held-out test set of the shipped networks relies on that.

    Args:
        patient: the patient id of each case, shape (cases,).
        label: the class index of each case, shape (cases,).
        fold_count: the number of folds.
        seed: the seed of the patients' order.

    Returns:
        Each case's fold index, shape (cases,).
    """
    ids, patient_index = np.unique(patient.to_numpy(str), return_inverse=True)
    labels = pd.Series(np.asarray(label, int)).groupby(patient_index)
    stratum = (labels.min() + labels.max()).to_numpy()
    shuffled = np.random.default_rng(seed).permutation(len(ids))
    fold = np.empty(len(ids), int)
    fold[shuffled[np.argsort(stratum[shuffled], kind="stable")]] = np.arange(len(ids)) % fold_count
    return fold[patient_index]


def assign_splits(
    cases: pd.DataFrame,
    *,
    seed: int,
    fold: int = 0,
    name: str = "The data",
    single_class: bool = False,
) -> pd.Series:
    """Assign each case to the training, validation or test set, by patient.

    Args:
        cases: a table with `patient`, `label` and, optionally, a predefined `split`.
        seed: the seed of the random assignment.
        fold: which of `FOLD_COUNT` folds is the test set, if the split is not predefined.
        name: the dataset's name in error messages.
        single_class: whether all cases have one label by design, as for segmentation.

    Returns:
        One of `SPLIT_NAMES` for each row. Every set contains every class.
    """
    label = cases["label"]
    if label.nunique() == 1 and not single_class:
        raise InputError(f"{name}: every row has label {label.iloc[0]}. Add the other class.")
    if "split" in cases:
        assigned = cases["split"].astype(object)
    else:
        is_test = assign_patient_folds(cases["patient"], label, FOLD_COUNT, seed) == fold
        assigned = pd.Series(np.where(is_test, "test", "train"), cases.index, dtype=object)
    if not (assigned == "val").any():
        rows = select_validation_rows(cases[assigned == "train"], seed, 1 if single_class else 2)
        assigned = assigned.mask(assigned.index.isin(rows), "val")
    expected = set(label if single_class else range(max(2, label.max() + 1)))
    for split_name in SPLIT_NAMES:
        present = set(label[assigned == split_name])
        if not present or present != expected:
            content = f"only label {' and '.join(map(str, present))}" if present else "no rows"
            raise InputError(
                f"{name}: too few patients to split. With {cases['patient'].nunique()} patients, "
                f"the {split_name} set would have {content}. Each of train, val and test needs all "
                "labels: add patients, or set the column 'split'."
            )
    return assigned


def count_split_cases(parts: Sequence[Any], unit: str) -> pd.DataFrame:
    """Count the patients, and the cases of each class, in each set of a split.

    Args:
        parts: the training, validation and test sets of a patch set or a cohort.
        unit: the word for cases in the column names, such as "scans".

    Returns:
        A table indexed by `SPLIT_NAMES`.
    """
    classes = parts[0].origin.classes
    rows = [
        [len(set(part.patient)), *np.bincount(part.label, minlength=len(classes))] for part in parts
    ]
    return pd.DataFrame(rows, SPLIT_NAMES, ["patients", *(f"{name} {unit}" for name in classes)])


def select_validation_rows(training: pd.DataFrame, seed: int, min_classes: int = 2) -> pd.Index:
    """Hold out an eighth of the patients, or up to half if both sets need that to have each class.

    Args:
        training: a table with `patient` and `label`.
        seed: the seed of the random assignment.
        min_classes: the minimum number of classes in each set.

    Returns:
        The index labels of the validation rows; empty if no such split exists.
    """
    label = training["label"]
    class_count = max(min_classes, label.nunique())
    for fold_count in range(VALIDATION_FOLDS, 1, -1) if len(training) else ():
        is_val = assign_patient_folds(training["patient"], label, fold_count, seed) == 0
        if label[is_val].nunique() == label[~is_val].nunique() == class_count:
            return training.index[is_val]
    return training.index[:0]
