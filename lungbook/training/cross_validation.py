"""Cross-validation grouped by patient, and training of several models in parallel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from lungbook.data.arrays import Cases, as_cases
from lungbook.data.indexed import check_labels
from lungbook.data.patch_set import PatchSet, Split
from lungbook.data.splits import assign_patient_folds, select_validation_rows
from lungbook.errors import InputError
from lungbook.training.classifier import Classifier
from lungbook.training.fitting import fit
from lungbook.training.recipe import Recipe
from lungbook.utils.fingerprint import UnhashableError, compute_fingerprint
from lungbook.utils.parallel import run_trainings

K = TypeVar("K")
MIN_STEPS = 200
MAX_COPIED_BYTES = 2**30
"""Trainings with fewer steps, or with more data to copy, are not worth a worker process."""


class CrossValidation(NamedTuple):
    """The result of `cross_validate`.

    Attributes:
        cases: The cases that were scored, in input order.
        scores: Out-of-fold probabilities, shape (n,), or (n, classes) for more than two classes.
        fold: Each case's fold index, shape (n,).
        models: For each fold, the classifier trained on the other folds.
    """

    cases: Cases
    scores: np.ndarray
    fold: np.ndarray
    models: list[Classifier]

    def __repr__(self) -> str:
        name = self.models[0].recipe.name
        return f"<CrossValidation of {name!r}: {len(self.cases):,} cases, {len(self.models)} folds>"


def cross_validate(
    recipe: Recipe, cases: Cases | tuple, folds: int = 5, *, seed: int = 0, **options: Any
) -> CrossValidation:
    """Assign the patients to folds, and score each fold with a model trained on the others.

    One eighth of each model's patients form its validation set. Rows that a column `split` marks
    as `test` are excluded.

    Args:
        recipe: The network, transforms, schedule and loss.
        cases: A patch set, a cohort, or `(images, labels, patients)`.
        folds: The number of folds, from 2 to the number of patients.
        seed: Seeds the fold assignment and each training.
        **options: Keyword arguments for `fit`.

    Returns:
        A named tuple of the scored `cases`, their out-of-fold `scores`, their `fold` indices, and
        the `models`, one per fold.

    Example:
        >>> import lungbook
        >>> hu = np.random.default_rng(0).normal(-800, 100, (12, 32, 32))
        >>> patches = lungbook.from_arrays(hu, [0, 1] * 6)
        >>> recipe = lungbook.recipe("alexnet_2d", patches, "smoke")
        >>> result = lungbook.cross_validate(recipe, patches, folds=2)
        >>> result.scores.shape, len(result.models)
        ((12,), 2)
    """
    cases = as_cases(cases)
    if "split" in cases.index:
        cases = cases[cases.index["split"] != "test"]
    # Validate and score on the original labels, even where training labels have been corrected.
    original = cases.as_given()
    fold = assign_case_folds(original, folds, seed)
    splits = []
    for fold_index in range(folds):
        is_test = fold == fold_index
        is_val = np.isin(cases.rows, select_validation_rows(original.index[~is_test], seed))
        splits.append(Split(cases[~is_test & ~is_val], original[is_val], original[is_test]))
    models = fit_per_split(recipe, splits, seed, **options)
    scores = np.concatenate([model(s.test) for model, s in zip(models, splits, strict=True)])
    input_order = np.argsort(np.argsort(fold, kind="stable"))
    return CrossValidation(original, scores[input_order], fold, models)


def assign_case_folds(cases: Cases, folds: int, seed: int) -> np.ndarray:
    """Assign cases to folds, grouped by patient and stratified by label.

    Args:
        cases: Labelled cases.
        folds: The number of folds.
        seed: Seeds the assignment.

    Returns:
        Each case's fold index, shape (n,).

    Raises:
        InputError: If `folds` is out of range, or a fold's training set would lack a class.
    """
    patient_count, class_count = len(set(cases.patient)), len(cases.origin.classes)
    check_labels(cases.label, f"{cases.origin.display_name}: cross-validation", class_count)
    if folds not in range(2, patient_count + 1):
        raise InputError(
            f"folds is {folds}, but there are {patient_count} patients: give 2 to {patient_count}."
        )
    fold = assign_patient_folds(cases.index["patient"], cases.index["label"], folds, seed)
    if any(len(set(cases.label[fold != fold_index])) < class_count for fold_index in range(folds)):
        raise InputError(
            f"{cases.origin.display_name}: too few patients for {folds} folds. The training set of "
            "every fold must contain every class. Add patients."
        )
    return fold


def fit_jobs(jobs: Mapping[K, Mapping[str, Any]]) -> dict[K, Classifier]:
    """Train several classifiers, in parallel where that is faster.

    Args:
        jobs: The keyword arguments of each call of `fit`, under any key.

    Returns:
        The classifiers, under the same keys.
    """
    return run_trainings(fit, jobs, long=all(map(_is_parallelisable, jobs.values())))


def _is_parallelisable(job: Mapping[str, Any]) -> bool:
    """Return whether a job is long enough, cheap to copy, and free of user code.

    User code may have side effects that a worker would lose, such as a hook that fills a list.
    """
    try:
        compute_fingerprint(job["recipe"])
    except UnhashableError:
        return False
    cases = as_cases(job["training"])
    is_small = not isinstance(cases, PatchSet) or cases.pixels.nbytes < MAX_COPIED_BYTES
    return is_small and job["recipe"].schedule.steps >= MIN_STEPS


def fit_on_splits(
    recipes: Mapping[str, Recipe], splits: Sequence[Split], seeds: Iterable[int], **options: Any
) -> dict[tuple[str, int], list[Classifier]]:
    """Train every recipe on every split with every seed.

    Args:
        recipes: The recipes by name.
        splits: Their `train` and `val` parts are used.
        seeds: The training seeds.
        **options: Keyword arguments for `fit`.

    Returns:
        For each `(name, seed)`, one classifier per split.
    """
    jobs = {}
    for seed, name in product(seeds, recipes):
        for index, split in enumerate(splits):
            cases = {"training": split.train, "validation": split.val or None}
            jobs[name, seed, index] = {"recipe": recipes[name], "seed": seed, **cases, **options}
    models: dict[tuple[str, int], list[Classifier]] = {}
    for (name, seed, _), model in fit_jobs(jobs).items():
        models.setdefault((name, seed), []).append(model)
    return models


def fit_per_split(
    recipe: Recipe, splits: Sequence[Split], seed: int = 0, **options: Any
) -> list[Classifier]:
    """Train one recipe on every split.

    Args:
        recipe: The recipe.
        splits: Their `train` and `val` parts are used.
        seed: The training seed.
        **options: Keyword arguments for `fit`.

    Returns:
        One classifier per split.
    """
    return fit_on_splits({"": recipe}, splits, [seed], **options)["", seed]


def compute_held_out_scores(
    models: Sequence[Callable[[Any], np.ndarray]], splits: Sequence[Split]
) -> pd.Series:
    """Score each split's test set with the model of that split.

    Args:
        models: One binary classifier per split.
        splits: Splits with disjoint test sets.

    Returns:
        The scores, indexed by row number.
    """
    pairs = zip(models, splits, strict=True)
    return pd.concat(pd.Series(model(split.test), split.test.rows) for model, split in pairs)
