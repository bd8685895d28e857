"""Lung densitometry: LAA-950, Perc15, and a profile of density quantiles along z."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lungbook.ct import kernels
from lungbook.ct.blobness import apply_gaussian_blur
from lungbook.ct.hounsfield import AIR
from lungbook.ct.lungs.mask import Lungs
from lungbook.ct.lungs.morphology import get_bounding_box
from lungbook.ct.resample import resample_mask, resample_scan
from lungbook.ct.scan import Scan

LAA_THRESHOLD_HU = -950
TISSUE_MIN_HU = -400
"""Excludes the vessels and the chest wall that the lung mask includes."""
BINS_HU = np.arange(-1100, TISSUE_MIN_HU + 1)
SLICE_STEP_MM = 5.0
QUANTILES = (0.001, 0.01, 0.05, 0.15, 0.5, 0.85, 0.99)
FEATURE_MAPS = ("2 mm", "4 mm", "8 mm", "subpleural", "2-4 mm band", "4-8 mm band", "noise")
MIN_VOXELS = 150


def compute_laa_and_perc15(hu: np.ndarray, inside: np.ndarray) -> tuple[float, float]:
    """Compute the two clinical measures of emphysema.

    Args:
        hu: The image in HU, shape (z, y, x).
        inside: The lung mask, of the same shape.

    Returns:
        LAA-950, the fraction of lung voxels below -950 HU, and Perc15, their 15th percentile in HU.
        Both are NaN if the mask has no voxel below `TISSUE_MIN_HU`.
    """
    return _compute_histogram_measures(_compute_histograms(hu, inside.astype(np.uint8)).sum((0, 1)))


def compute_densities(
    scan: Scan, sides: np.ndarray, litres: float, expected_litres: float = np.nan
) -> dict[str, float]:
    """Compute the volume, LAA-950 and Perc15 of the lungs, of each side and of each third.

    Args:
        scan: A chest CT.
        sides: Labels on the scan's grid: 1 in the right lung and 2 in the left.
        litres: The measured lung volume.
        expected_litres: The lung volume to adjust to, or NaN.

    Returns:
        `litres`, `laa950`, `perc15` and `noise_hu`. The two densities are repeated with the
        suffixes `_normalised` (for the kernel) and `_adjusted` (also to `expected_litres`). All but
        `noise_hu` are repeated for `_right`, `_left`, and the thirds of equal volume: `_upper`,
        `_middle` and `_lower`.
    """
    sides = Scan(sides, scan.affine).reorient_to_lps().hu
    scan = scan.reorient_to_lps()
    box = get_bounding_box(sides, 8)
    hu, sides = scan.hu[box], sides[box]
    raw = _compute_histograms(hu, sides)
    # Kernel normalisation is slow, and adjacent slices are redundant in a histogram.
    sampled = slice(None, None, max(1, round(SLICE_STEP_MM / scan.spacing[0])))
    normalised_hu, noise = kernels.normalise_kernel(
        hu[sampled], scan.spacing[1:], sides[sampled] > 0
    )
    normalised = np.zeros_like(raw)
    normalised[sampled] = _compute_histograms(normalised_hu, sides[sampled])

    slice_counts = raw.sum((1, 2))
    third = (3 * (slice_counts.cumsum() - slice_counts / 2) / slice_counts.sum()).astype(int)
    regions: dict[str, Any] = {"": np.s_[:], "_right": np.s_[:, :1], "_left": np.s_[:, 1:]}
    regions |= {"_upper": third >= 2, "_middle": third == 1, "_lower": third == 0}
    measures = {}
    for region, part in regions.items():
        measures[f"litres{region}"] = float(litres * raw[part].sum() / raw.sum())
        for suffix, counts, density_scale in (
            ("", raw, 1.0),
            ("_normalised", normalised, 1.0),
            ("_adjusted", normalised, litres / expected_litres),
        ):
            laa950, perc15 = _compute_histogram_measures(counts[part].sum((0, 1)), density_scale)
            measures |= {f"laa950{suffix}{region}": laa950, f"perc15{suffix}{region}": perc15}
    return measures | {"noise_hu": noise}


def _compute_histograms(hu: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Count the lung voxels at each of `BINS_HU`, shape (slices, 2 sides, bins)."""
    counts = np.zeros((len(hu), 2 * len(BINS_HU)))
    for row, plane, side in zip(counts, hu, sides, strict=True):
        inside = (side > 0) & (plane < TISSUE_MIN_HU)
        bins = plane[inside].clip(min=BINS_HU[0]).round().astype(int) - BINS_HU[0]
        row[:] = np.bincount(bins + len(BINS_HU) * (side[inside] > 1), minlength=len(row))
    return counts.reshape(len(hu), 2, -1)


def _compute_histogram_measures(
    counts: np.ndarray, density_scale: float = 1.0
) -> tuple[float, float]:
    """Return LAA-950 and Perc15 after scaling the lung's density by `density_scale`.

    This is the sponge model: inspiration changes the lung's volume, not its mass (Dirksen 2008).
    """
    if not counts.any() or np.isnan(density_scale):
        return np.nan, np.nan
    scaled_bins = AIR + (BINS_HU - AIR) * density_scale
    cumulative_fraction = counts.cumsum() / counts.sum()
    laa950 = counts[scaled_bins < LAA_THRESHOLD_HU].sum() / counts.sum()
    return float(laa950), float(scaled_bins[np.searchsorted(cumulative_fraction, 0.15)])


def compute_profile(scan: Scan, lungs: Lungs, slabs: int) -> np.ndarray:
    """Compute the `QUANTILES` of each of `FEATURE_MAPS`, per axial slab and for the whole lung.

    The maps are the lung blurred at three scales, the finest of these near the pleura only, and the
    differences between adjacent scales, which do not depend on inspiration level or gravity.

    Args:
        scan: A chest CT.
        lungs: Its lung mask.
        slabs: The number of slabs of equal thickness.

    Returns:
        HU values, shape (slabs + 1, maps, quantiles). The last row is the whole lung. Slabs with
        fewer than `MIN_VOXELS` lung voxels are NaN.
    """
    steps = np.maximum(scan.spacing, (3, 2, 2))
    grid = resample_scan(scan, steps, lungs.get_bounds(4))
    hu = torch.from_numpy(grid.hu)
    region = torch.from_numpy(resample_mask(grid, lungs.grid, lungs.mask))
    inside = region & (hu < TISSUE_MIN_HU)

    def blur_lung(size_mm: float) -> tuple[Tensor, Tensor]:
        # Normalised convolution, so that the chest wall does not contribute.
        total, weight = apply_gaussian_blur(
            torch.stack([hu * inside, inside * 1.0]), size_mm / steps, 3
        )
        return total[inside] / weight[inside], weight[inside]

    (fine, _), (medium, _), (coarse, lung_fraction) = map(blur_lung, (2, 4, 8))
    subpleural = torch.where(lung_fraction < 0.85, fine, torch.nan)
    feature_maps = torch.stack(
        [fine, medium, coarse, subpleural, fine - medium, medium - coarse, hu[inside] - fine]
    )

    low, high = scan.get_bounds()[:, 2]
    heights = grid.voxel_to_world(np.arange(len(hu))[:, None] * [1, 0, 0])[:, 2]
    slab = np.minimum((heights - low) / (high - low) * slabs, slabs - 1).astype(int)
    ends = np.bincount(slab, inside.sum((1, 2)).numpy(), slabs).cumsum().astype(int)
    parts = [*np.split(feature_maps.numpy(), ends[:-1], axis=1), feature_maps.numpy()]
    return np.array([[_compute_quantiles(values) for values in part] for part in parts], np.float32)


def _compute_quantiles(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values[~np.isnan(values)])
    if len(ordered) < MIN_VOXELS:
        return np.full(len(QUANTILES), np.nan)
    return ordered[(np.array(QUANTILES) * len(ordered)).astype(int)]


def summarise_profiles(profiles: np.ndarray) -> pd.DataFrame:
    """Reduce density profiles to feature vectors.

    Args:
        profiles: Stacked results of `compute_profile`, shape (n, slabs + 1, maps, quantiles).

    Returns:
        One row per scan: the whole-lung quantiles, their minimum over a moving average of three
        slabs, and the lung's median, all in HU.
    """
    whole, slabs = profiles[:, -1], profiles[:, :-1]
    moving_average = (slabs[:, :-2] + slabs[:, 1:-1] + slabs[:, 2:]) / 3
    minimum = np.fmin.reduce(np.concatenate([moving_average, whole[:, None]], 1), 1)
    # Subtract the lung's median from the intensity maps, since it depends on inspiration level.
    median = whole[:, :1, QUANTILES.index(0.5), None]
    offset = median * (np.arange(len(FEATURE_MAPS)) <= FEATURE_MAPS.index("subpleural"))[:, None]
    values = np.stack([whole - offset, minimum - offset], 1).reshape(len(whole), -1)
    names = [
        f"{region}, {feature_map}, {quantile:.1%}"
        for region in ("whole", "darkest")
        for feature_map in FEATURE_MAPS
        for quantile in QUANTILES
    ]
    return pd.DataFrame(values, columns=names).assign(median=median[:, 0, 0]).fillna(0)
