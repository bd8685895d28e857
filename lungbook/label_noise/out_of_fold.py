"""Out-of-fold predictions on noisy labels, on which the label error detectors are based."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lungbook.data.patch_set import PatchSet, Split
from lungbook.training import presets
from lungbook.training.cross_validation import assign_case_folds, fit_per_split
from lungbook.training.recipe import Recipe


class OutOfFold:
    """Out-of-fold predictions from cross-validation by patient, on the labels as they are.

    Args:
        recipe: The recipe to train on each fold's complement.
        patches: The labelled patches.
        folds: Number of folds.
        seed: Seeds the folds and the training.

    Attributes:
        fold: Each row's fold index, shape (n,).
        models: The classifier for each fold.
        logit: Each row's out-of-fold logit, shape (n,).
    """

    def __init__(self, recipe: Recipe, patches: PatchSet, folds: int, seed: int = 0) -> None:
        self.patches = patches
        self.fold = assign_case_folds(patches, folds, seed)
        splits = [
            Split(patches[self.fold != fold], None, patches[self.fold == fold])
            for fold in range(folds)
        ]
        self.models = fit_per_split(recipe, splits, seed)
        self.logit = np.empty(len(patches))
        for fold, model in enumerate(self.models):
            self.logit[self.fold == fold] = model.logits(patches[self.fold == fold])


def predict_out_of_fold(
    recipes: Sequence[Recipe], patches: PatchSet, folds: int, seed: int = 0
) -> list[OutOfFold]:
    """Cross-validate several recipes. A repeated recipe gets a new seed, and thus new folds.

    Args:
        recipes: The recipes, as `make_detector_recipes` returns them.
        patches: The labelled patches.
        folds: Number of folds.
        seed: The seed of each recipe's first occurrence.

    Returns:
        The predictions of each recipe.
    """
    seeds = [seed + 1000 * recipes[:index].count(recipe) for index, recipe in enumerate(recipes)]
    return [
        OutOfFold(recipe, patches, folds, recipe_seed)
        for recipe, recipe_seed in zip(recipes, seeds, strict=True)
    ]


def average_logits(held_out: Sequence[OutOfFold]) -> np.ndarray:
    """Ensemble several sets of out-of-fold predictions.

    Args:
        held_out: Predictions for the same patches.

    Returns:
        The mean logits, shape (n,).
    """
    return np.mean([predictions.logit for predictions in held_out], axis=0)


def make_detector_recipes(
    patches: PatchSet, profile: str = "quick", *, thorough: bool, pretrained: bool
) -> list[Recipe]:
    """Build the recipes of the two networks that all label error detectors share.

    Args:
        patches: The patches to be checked.
        profile: `smoke`, `quick` or `paper`.
        thorough: Use two full-size networks instead of the light one twice.
        pretrained: With `thorough`, allow ImageNet weights.

    Returns:
        The two recipes.
    """
    if thorough:
        return presets.make_label_check_recipes(patches, profile, pretrained=pretrained)
    return [presets.make_light_recipe(patches, profile)] * 2
