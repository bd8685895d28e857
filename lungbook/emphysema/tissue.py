"""Classify emphysema subtypes in axial patches, and map them over a scan by a sliding window."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from monai.transforms import Compose
from sklearn.base import ClassifierMixin
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression

from lungbook.augment import Batch, Frame, RandomTransform, RandTurn, Window
from lungbook.ct import kernels
from lungbook.ct.densitometry import LAA_THRESHOLD_HU, TISSUE_MIN_HU
from lungbook.ct.lungs.mask import Lungs
from lungbook.ct.resample import sample_points
from lungbook.ct.scan import Scan
from lungbook.data.indexed import check_labels
from lungbook.data.origin import Origin
from lungbook.data.patch_set import PatchSet
from lungbook.datasets.synthetic.tissue import PIXEL_MM, blur_slices
from lungbook.errors import InputError
from lungbook.models.compact import CentredNet
from lungbook.training.fitting import fit
from lungbook.training.recipe import Recipe
from lungbook.training.trainer import Schedule
from lungbook.utils.hardware import Hardware
from lungbook.utils.parallel import run_trainings

Model = Callable[[PatchSet], np.ndarray]
"""Maps patches to class probabilities of shape (n, classes)."""
FOLDS = 5
QUANTILES = (0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95)
STEPS = {"smoke": 3, "quick": 2500, "paper": 6000}
WIDTHS = (16, 32, 48, 64)
WINDOW = (-1030, -750)
WALL_PROBABILITY = 0.2
HOLE_BELOW_HU = -930
"""A map labels a patch with no lower value as normal, because dense lung is out of distribution."""
MAP_STEP = 12
"""The stride of the sliding window, in pixels."""


def assign_contiguous_folds(patches: PatchSet) -> np.ndarray:
    """Split each class into `FOLDS` contiguous blocks, keeping each patient in one fold.

    Args:
        patches: The labelled patches.

    Returns:
        Each row's fold index, shape (n,).
    """
    by_class = patches.index.groupby("label")["label"]
    fold = FOLDS * by_class.cumcount() // by_class.transform("size")
    return fold.groupby(patches.patient).transform("first").to_numpy()


def compute_laa950(hu: np.ndarray) -> np.ndarray:
    """Compute the square root of each patch's fraction of pixels below -950 HU.

    Args:
        hu: Shape (n, y, x), in HU.

    Returns:
        A feature matrix of shape (n, 1).
    """
    return np.sqrt(np.mean(hu < LAA_THRESHOLD_HU, axis=(1, 2)))[:, None]


def compute_minimum_hu(hu: np.ndarray) -> np.ndarray:
    """Take the minimum over the centre of each patch, after a blur that suppresses the noise.

    Args:
        hu: Shape (n, y, x), in HU.

    Returns:
        Shape (n,), in HU.
    """
    margin = hu.shape[1] // 4
    return blur_slices(hu, 1)[:, margin:-margin, margin:-margin].min((1, 2))


def compute_histogram_features(hu: np.ndarray) -> np.ndarray:
    """Compute quantiles of each patch and its centre: raw, at two blurs, and in two bands.

    Args:
        hu: Shape (n, y, x), in HU.

    Returns:
        A feature matrix of shape (n, 10 * len(QUANTILES)), in HU.
    """
    fine, coarse = blur_slices(hu, 1), blur_slices(hu, 2.5)
    margin = hu.shape[1] // 4
    columns = []
    for view in (hu, fine, coarse, hu - fine, fine - coarse):
        for part in (view, view[:, margin:-margin, margin:-margin]):
            columns.append(np.quantile(part, QUANTILES, axis=(1, 2)).T)
    return np.hstack(columns)


def _fit_on_features(
    compute_features: Callable[[np.ndarray], np.ndarray],
    estimator: ClassifierMixin,
    training: PatchSet,
) -> Model:
    estimator.fit(compute_features(training.hu), training.label)
    return lambda patches: estimator.predict_proba(compute_features(patches.hu))


class RandWall(RandomTransform):
    """Overlay a synthetic chest wall on one side of a patch, with `WALL_PROBABILITY`.

    Nearly all patches that contain chest wall are paraseptal, so a network would otherwise learn
    the wall as a shortcut.
    """

    def apply_to_batch(self, data: Batch) -> Batch:
        """Apply the augmentation.

        Args:
            data: Images windowed to [0, 1], shape (n, 1, y, x).

        Returns:
            The batch with augmented images.
        """
        image = data.image
        uniform = torch.rand(2, len(image), 1, 1, 1, device=image.device)
        x_coordinate = torch.linspace(-1, 1, image.shape[-1], device=image.device)
        wall = (8 * (x_coordinate - 0.15 - 0.7 * uniform[0])).clamp(0, 1) * (
            uniform[1] < WALL_PROBABILITY
        )
        return replace(data, image=image.lerp(torch.ones_like(image), wall))


def make_cnn_recipe(training: PatchSet, profile: str) -> Recipe:
    """Build the recipe of the tissue CNN.

    Args:
        training: Supplies the classes. Synthetic patches converge in a tenth of the steps.
        profile: `smoke`, `quick` or `paper`.

    Returns:
        The recipe.
    """
    classes = len(training.origin.classes)
    steps = max(3, STEPS[profile] // (10 if training.origin.synthetic else 1))
    return Recipe(
        name="cnn",
        network=partial(CentredNet, 2, WIDTHS, classes),
        dims=2,
        frame=Frame(32, PIXEL_MM),
        preprocess=Compose([Window(*WINDOW)]),
        augment=Compose([RandWall(), RandTurn(180, mirror=True, zoom=0.15, shift_mm=1.5)]),
        schedule=Schedule(steps=steps, batch_size=24, learning_rate=4e-3, weight_decay=0.05),
        views=8,
    )


def fit_tissue_classifiers(
    training: PatchSet, profile: str = "quick", seed: int = 0, hardware: Hardware | None = None
) -> dict[str, Model]:
    """Train the four tissue classifiers.

    Args:
        training: Labelled axial patches.
        profile: `smoke`, `quick` or `paper`.
        seed: Seeds the trees and the CNN.
        hardware: Where the CNN runs. Detected by default.

    Returns:
        Models under `laa950` (logistic regression), `histograms` (extra trees), `cnn`, and
        `recommended` (the mean of the last two).
    """
    logistic_regression = LogisticRegression(C=100, class_weight="balanced", max_iter=1000)
    trees = ExtraTreesClassifier(
        200, min_samples_leaf=2, class_weight="balanced", random_state=seed
    )
    forest = _fit_on_features(compute_histogram_features, trees, training)
    classifier = fit(make_cnn_recipe(training, profile), training, seed=seed, hardware=hardware)

    def predict_with_cnn(patches: PatchSet) -> np.ndarray:
        scores = classifier(patches)  # A binary classifier returns only P(label 1).
        return np.column_stack([1 - scores, scores]) if scores.ndim == 1 else scores

    return {
        "laa950": _fit_on_features(compute_laa950, logistic_regression, training),
        "histograms": forest,
        "cnn": predict_with_cnn,
        "recommended": lambda patches: (forest(patches) + predict_with_cnn(patches)) / 2,
    }


def predict_out_of_fold(patches: PatchSet, profile: str = "quick", seed: int = 0) -> pd.DataFrame:
    """Cross-validate `fit_tissue_classifiers` on the folds of `assign_contiguous_folds`.

    Args:
        patches: Labelled axial patches.
        profile: `smoke`, `quick` or `paper`.
        seed: Seeds the trees and the CNN.

    Returns:
        The predicted class indices, with a row for each patch and a column for each classifier.
    """
    fold, jobs = assign_contiguous_folds(patches), {}
    _check_folds(patches, fold)
    for fold_index in np.unique(fold):
        parts = {"training": patches[fold != fold_index], "test": patches[fold == fold_index]}
        jobs[fold_index] = {"profile": profile, "seed": seed, **parts}
    predictions = run_trainings(_predict_fold, jobs, long=profile != "smoke")
    return pd.concat(predictions.values()).loc[patches.rows]


def _check_folds(patches: PatchSet, fold: np.ndarray) -> None:
    """Raise `InputError` unless each class lies in two folds, so that every training has it."""
    check_labels(
        patches.label, f"{patches.origin.display_name}: tissue", len(patches.origin.classes)
    )
    for label, name in enumerate(patches.origin.classes):
        if len(set(fold[patches.label == label])) < 2:
            raise InputError(
                f"{patches.origin.display_name}: all patches of the class {name!r} fall in one "
                f"of the {FOLDS} folds, which keep a patient's rows together. Add patients of that "
                "class."
            )


def _predict_fold(
    training: PatchSet, test: PatchSet, profile: str, seed: int, hardware: Hardware
) -> pd.DataFrame:
    models = fit_tissue_classifiers(training, profile, seed, hardware)
    return pd.DataFrame({name: model(test).argmax(1) for name, model in models.items()}, test.rows)


def normalise_patches(patches: PatchSet) -> PatchSet:
    """Normalise the reconstruction kernel, treating the patches as the slices of one scan.

    Args:
        patches: Axial patches with a spacing of `PIXEL_MM`.

    Returns:
        A normalised copy.
    """
    hu, _ = kernels.normalise_kernel(patches.hu, PIXEL_MM)
    return PatchSet.of(hu, patches.index, patches.origin)


@dataclass(frozen=True)
class TissueMap:
    """Sliding-window tissue predictions on axial slices.

    Attributes:
        hu: The slices, shape (slices, y, x), in HU.
        classes: The class index at every `MAP_STEP` pixels, or -1 outside the lungs.
    """

    hu: np.ndarray
    classes: np.ndarray

    def compute_class_fractions(self, class_count: int) -> np.ndarray:
        """Compute the fraction of the lung in each class.

        Args:
            class_count: Number of classes.

        Returns:
            Fractions of shape (class_count,).
        """
        lung_classes = self.classes[self.classes >= 0]
        return np.bincount(lung_classes, minlength=class_count) / len(lung_classes)


def map_tissue(
    model: Model, scan: Scan, lungs: Lungs, side: int, *, normalise: bool, slice_count: int = 8
) -> TissueMap:
    """Classify the lung tissue by a sliding window on evenly spaced axial slices.

    Args:
        model: A classifier from `fit_tissue_classifiers`.
        scan: The scan.
        lungs: Its lung mask.
        side: The side of a patch, in pixels of `PIXEL_MM`.
        normalise: Normalise the reconstruction kernel before classifying.
        slice_count: Number of slices.

    Returns:
        The slices and their predicted classes.
    """
    low, high = lungs.get_bounds(side * PIXEL_MM / 2)
    bottom, top = lungs.get_bounds(0)[:, 2]
    heights = np.linspace(bottom, top, slice_count + 2)[1:-1]
    # Snap to acquired slices, because interpolating between slices would reduce the noise.
    scan = scan.reorient_to_lps()
    corners = np.column_stack([np.tile(low[:2], (slice_count, 1)), heights])
    heights = scan.voxel_to_world(scan.world_to_voxel(corners).round())
    y, x = np.meshgrid(*(np.arange(low[a], high[a], PIXEL_MM) for a in (1, 0)), indexing="ij")
    points = np.array([np.stack([x, y, np.full_like(x, z)], -1) for z in heights[:, 2]])
    hu, lung = sample_points(scan, points), lungs.contains(points)
    input_hu = kernels.normalise_kernel(hu, PIXEL_MM, lung)[0] if normalise else hu

    half = side // 2
    padded = np.pad(input_hu, [(0, 0), (half, half), (half, half)], mode="edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), axis=(1, 2))
    grid = np.s_[:, MAP_STEP // 2 : hu.shape[1] : MAP_STEP, MAP_STEP // 2 : hu.shape[2] : MAP_STEP]
    is_lung = (lung & (blur_slices(hu, 2) < TISSUE_MIN_HU))[grid]
    patches = PatchSet.of(
        windows[grid][is_lung], pd.DataFrame(index=range(is_lung.sum())), Origin()
    )
    classes = np.full(is_lung.shape, -1)
    classes[is_lung] = np.where(
        compute_minimum_hu(patches.hu) < HOLE_BELOW_HU, model(patches).argmax(1), 0
    )
    return TissueMap(hu, classes)
