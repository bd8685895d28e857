"""Synthetic emphysema texture in axial slices, calibrated to real patches of each grade."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri

from lungbook.ct.blobness import apply_gaussian_blur
from lungbook.data.patch_set import PatchSet
from lungbook.datasets.synthetic.nodules import ORIGIN

CLASSES = ("normal", "mild", "moderate", "severe", "panlobular", "paraseptal")
LESION_PARAMETERS = {
    # The fraction of the lung that is destroyed, and the lesions' Gaussian sigma in mm.
    "mild": (0.06, 1.2),
    "moderate": (0.31, 1.8),
    "severe": (0.66, 2.5),
    "panlobular": (0.93, 4.0),
    "paraseptal": (0.6, 2.5),
}
"""Tuned so that each grade's median LAA-950 is near its value in `emphysema-patches`."""
LESION_HU = -982
PATCH_SIZE = 31
PIXEL_MM = 0.7
"""A typical pixel spacing for chest CT. The real patches do not state theirs."""


def blur_slices(slices: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian filter within each slice.

    Args:
        slices: an array of shape (..., y, x).
        sigma: the filter's standard deviation, in pixels.

    Returns:
        A float32 array of the same shape.
    """
    return apply_gaussian_blur(torch.from_numpy(np.array(slices, np.float32)), sigma, 2).numpy()


def make_correlated_noise(
    shape: tuple[int, ...], sigma: float, rng: np.random.Generator
) -> np.ndarray:
    """Sample Gaussian noise that is correlated within each slice, and independent between slices.

    Args:
        shape: the shape, as (..., y, x).
        sigma: the standard deviation of the smoothing filter, in pixels.
        rng: the random number generator.

    Returns:
        A float32 array with a standard deviation of 1.
    """
    noise = blur_slices(rng.standard_normal(shape, np.float32), sigma)
    return noise / noise.std()


def sample_tissue_loss(
    grade: str, shape: tuple[int, ...], pixel_mm: float, rng: np.random.Generator
) -> np.ndarray:
    """Sample emphysematous lesions, by soft thresholding of correlated noise.

    Args:
        grade: a key of `LESION_PARAMETERS`.
        shape: the shape, as (..., y, x).
        pixel_mm: the pixel spacing.
        rng: the random number generator.

    Returns:
        The fraction of tissue lost in each pixel, in [0, 1].
    """
    destroyed_fraction, sigma_mm = LESION_PARAMETERS[grade]
    noise = make_correlated_noise(shape, sigma_mm / pixel_mm, rng)
    threshold = float(ndtri(1 - destroyed_fraction))
    return np.clip(2 * (noise - threshold) + 0.5, 0, 1)


def apply_tissue_loss(hu: np.ndarray, tissue_loss: np.ndarray) -> np.ndarray:
    """Blend the parenchyma towards `LESION_HU`. Pixels above -550 HU, such as vessels, are spared.

    Args:
        hu: the image.
        tissue_loss: the fraction of tissue lost in each pixel, of the same shape.

    Returns:
        The new image in HU.
    """
    return hu + tissue_loss * np.clip((-550 - hu) / 250, 0, 1) * (LESION_HU - hu)


def make_tissue_phantoms(count_per_class: int, seed: int = 0) -> PatchSet:
    """Generate a synthetic counterpart of `emphysema-patches`.

    Args:
        count_per_class: the number of patches of each of the six `CLASSES`.
        seed: the random seed.

    Returns:
        Patches of shape (6 * count_per_class, 31, 31), sorted by label.
    """
    rng, shape = np.random.default_rng(seed), (count_per_class, PATCH_SIZE, PATCH_SIZE)
    scalar_shape = (count_per_class, 1, 1)
    depth = np.linspace(-1, 1, PATCH_SIZE)[:, None] + rng.uniform(-0.3, 0.3, scalar_shape)
    patches = []
    for name in CLASSES:
        hu = rng.normal(-897, 18, scalar_shape) + 7 * make_correlated_noise(shape, 2, rng)
        hu += 400 * np.clip(make_correlated_noise(shape, 1.3, rng) - 2, 0, None)  # Vessels.
        if name == "paraseptal":  # The lesions line the chest wall, which starts at depth 0.4.
            tissue_loss = sample_tissue_loss(name, shape, PIXEL_MM, rng) * (depth > -0.2)
            hu = np.where(depth > 0.4, 20, apply_tissue_loss(hu, tissue_loss))
        elif name != "normal":
            hu = apply_tissue_loss(hu, sample_tissue_loss(name, shape, PIXEL_MM, rng))
        patches.append(hu + 18 * make_correlated_noise(shape, 0.6, rng))
    labels = np.repeat(range(len(CLASSES)), count_per_class)
    index = pd.DataFrame({"patient": [f"phantom-{n}" for n in range(len(labels))], "label": labels})
    hu = np.concatenate(patches).round().astype(np.int16)
    return PatchSet.of(hu, index, replace(ORIGIN, classes=CLASSES))
