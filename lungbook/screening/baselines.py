"""Baseline classifiers that threshold one hand-crafted feature of each patch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from monai.transforms import Compose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from lungbook.augment import Frame, Window
from lungbook.ct.blobness import CLIP_HU, SCALES_MM, apply_gaussian_blur, compute_blobness
from lungbook.data.patch_set import PatchSet
from lungbook.metrics import youden
from lungbook.training.batch_loader import BatchLoader
from lungbook.training.presets import get_field_mm
from lungbook.utils.cache import cached

Feature = Callable[[PatchSet], np.ndarray]


@dataclass(frozen=True)
class ThresholdClassifier:
    """A logistic function of one feature.

    Attributes:
        feature: Maps N patches to values of shape (N,).
        threshold: The value at which the score is 0.5.
        slope: The change in log-odds per unit of the feature.
    """

    feature: Feature
    threshold: float
    slope: float

    def __call__(self, patches: PatchSet) -> np.ndarray:
        """Score patches.

        Args:
            patches: N patches.

        Returns:
            Scores in [0, 1], shape (N,).
        """
        return expit(self.slope * (self.feature(patches) - self.threshold))


def fit_threshold(
    feature: Feature, training: PatchSet, *, rising: bool = False
) -> ThresholdClassifier:
    """Fit the threshold by Youden's index, and the slope by logistic regression.

    Args:
        feature: Maps N patches to values of shape (N,).
        training: Labelled patches.
        rising: Constrain the score to increase with the feature. By default the sign is fitted.

    Returns:
        The classifier.
    """
    values = feature(training)
    std = values.std() or 1.0
    logistic = LogisticRegression(class_weight="balanced")
    slope = logistic.fit((values[:, None] - values.mean()) / std, training.label).coef_.item()
    slope = max(abs(slope), 1e-6) if rising else slope
    sign = -1.0 if slope < 0 else 1.0
    return ThresholdClassifier(feature, sign * youden(training.label, sign * values), slope / std)


def compute_central_mean(patches: PatchSet) -> np.ndarray:
    """Compute the mean attenuation of the central 6 mm.

    Args:
        patches: N patches.

    Returns:
        HU, shape (N,).
    """
    batches = BatchLoader(patches, Frame(size=6))
    return torch.cat([hu.flatten(1).mean(1) for hu in batches]).double().numpy()


def compute_border_mean(patches: PatchSet) -> np.ndarray:
    """Compute the mean attenuation of the border voxels, which are far from the candidate.

    Args:
        patches: N patches.

    Returns:
        HU, shape (N,).
    """
    return np.concatenate([border.mean(1) for border in _iterate_borders(patches)])


def compute_border_noise(patches: PatchSet) -> np.ndarray:
    """Estimate the noise as the median absolute difference of consecutive border voxels.

    Args:
        patches: N patches.

    Returns:
        HU, shape (N,).
    """
    return np.concatenate(
        [np.median(np.abs(np.diff(border)), 1) for border in _iterate_borders(patches)]
    )


def _iterate_borders(patches: PatchSet) -> Iterator[np.ndarray]:
    is_border = np.pad(np.zeros(np.array(patches.shape) - 2, bool), 1, constant_values=True)
    for start in range(0, len(patches), 256):
        yield patches[start : start + 256].hu[:, is_border].astype(float)


def make_thumbnails(patches: PatchSet) -> np.ndarray:
    """Window, blur and downsample each patch to 8 samples per axis.

    Args:
        patches: N patches.

    Returns:
        Flattened images, shape (N, 8 ** patches.dims).
    """
    subsampling: tuple = (..., *[slice(2, None, 4)] * patches.dims)
    batches = BatchLoader(patches, Frame(32, get_field_mm(patches) / 32), Compose([Window()]))
    blurred = (apply_gaussian_blur(batch, 2, patches.dims) for batch in batches)
    return torch.cat([batch[subsampling].flatten(1) for batch in blurred]).numpy()


@cached
def compute_central_blobness(patches: PatchSet) -> np.ndarray:
    """Compute the maximum Hessian blobness within 2.5 mm of the centre, over `SCALES_MM`.

    Args:
        patches: N patches.

    Returns:
        log(1 + blobness), shape (N,).
    """
    frame = Frame(size=25, voxel_mm=1.25)
    offsets = torch.cartesian_prod(*[torch.arange(-2, 3)] * patches.dims)
    points = offsets[offsets.square().sum(1) <= 4] + frame.size // 2
    sigmas = [scale / frame.voxel_mm for scale in SCALES_MM]
    max_scores = []
    for hu in BatchLoader(patches, frame):
        clipped = hu[:, 0].clamp(*CLIP_HU)
        scores = [
            compute_blobness(apply_gaussian_blur(clipped, sigma, patches.dims), points, sigma)
            for sigma in sigmas
        ]
        max_scores.append(torch.cat(scores, 1).amax(1))
    return torch.cat(max_scores).log1p().double().numpy()
