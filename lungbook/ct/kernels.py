"""Normalise the sharpness and noise of slices from different reconstruction kernels.

As in Gallardo-Estrella et al. (2016), each slice is decomposed into frequency bands, and each band
is scaled to a reference. Unlike there, only the lung is measured, and no band is amplified.
"""

from itertools import pairwise

import numpy as np
import torch
from scipy.stats import median_abs_deviation

from lungbook.ct.blobness import apply_gaussian_blur

BANDS_MM = (0.7, 1.4, 2.8)
REFERENCE_HU = (4.0, 15.0)
"""Maximum standard deviations of the two finest bands, tuned on twelve scans and on patches."""
PARENCHYMA_MAX_HU = -700
MAX_SAMPLE_COUNT = 100_000


def decompose_bands(hu: np.ndarray, pixel_mm: np.ndarray | float) -> list[np.ndarray]:
    """Decompose slices into difference-of-Gaussian bands and a low-pass residual.

    Args:
        hu: Slices in HU, shape (..., y, x).
        pixel_mm: The pixel spacing: a scalar, or (y, x).

    Returns:
        Three bands, finest first, and the residual. Their sum is `hu`.
    """
    image = torch.from_numpy(np.array(hu, np.float32))
    blurred = [image] + [
        apply_gaussian_blur(image, size / np.asarray(pixel_mm), 2) for size in BANDS_MM
    ]
    details = [finer - coarser for finer, coarser in pairwise(blurred)]
    return [band.numpy() for band in (*details, blurred[-1])]


def normalise_kernel(
    hu: np.ndarray, pixel_mm: np.ndarray | float, lung: np.ndarray | bool = True
) -> tuple[np.ndarray, float]:
    """Attenuate each frequency band to the noise level of a reference kernel.

    Args:
        hu: Slices in HU, shape (..., y, x).
        pixel_mm: The pixel spacing: a scalar, or (y, x).
        lung: A mask of the voxels in which to estimate the noise; True for all.

    Returns:
        The normalised slices, and the robust standard deviation of the input's finest band in HU.
        If there is no parenchyma, the unchanged slices and NaN.
    """
    fine, medium, coarse, residual = decompose_bands(hu, pixel_mm)
    parenchyma = np.flatnonzero(lung & (coarse + residual < PARENCHYMA_MAX_HU))
    if not len(parenchyma):
        return np.asarray(hu, np.float32), np.nan
    parenchyma = parenchyma[:: 1 + len(parenchyma) // MAX_SAMPLE_COUNT]
    deviations = [
        median_abs_deviation(band.flat[parenchyma], scale="normal") for band in (fine, medium)
    ]
    fine_gain, medium_gain = (REFERENCE_HU / np.maximum(deviations, REFERENCE_HU)).tolist()
    # The coarse band's variance is mostly vessels and disease, so its gain is not estimated.
    coarse_gain = medium_gain**0.5
    return fine_gain * fine + medium_gain * medium + coarse_gain * coarse + residual, float(
        deviations[0]
    )
