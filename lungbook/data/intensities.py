"""Detection of patches that are not in Hounsfield units (HU): offset, windowed or normalised.

A normalised patch, or one that is 1024 too low, is recognised by its own values. One that is 1024
too high, or windowed to 0..255, has no air and no fat; but some correct patches of bone or of
contrast-filled vessels have none either. Those are distinguished by group: in the whole set, a
class or a patient, lung-shaped histograms are the exception among correct airless patches.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import betainc

from lungbook.ct.hounsfield import PADDING_MAX_HU

SAMPLE_SIZE = 1024
"""The maximum number of voxels that are sampled from a patch."""
CHUNK_SIZE = 1024
NULL_RATE = 0.04
"""A bound on the fraction of correct airless patches that resemble rescaled lung. Real patches of
bone and of soft tissue have up to 0.03, and rescaled patches of lung have 0.3 to 1."""
MIN_RATE = 0.2
"""The effect size that a group needs too, since the patches of one scan are not independent."""
ALPHA = 0.05
MAX_RANGES = 100


def describe_non_hu_patches(
    pixels: np.ndarray, groupings: Sequence[ArrayLike] = (), *, mixed_only: bool = False
) -> list[str]:
    """Find the patches whose values are not HU.

    Args:
        pixels: shape (n, y, x) or (n, z, y, x).
        groupings: arrays of shape (n,), such as the patients and the labels.
        mixed_only: report nothing unless some other patches are in HU.

    Returns:
        A sentence for each cause, which names the rows and the fix. Empty if all patches are HU.
    """
    if not len(pixels):
        return []
    chunks = (pixels[start : start + CHUNK_SIZE] for start in range(0, len(pixels), CHUNK_SIZE))
    features = pd.concat(map(_compute_features, chunks), ignore_index=True)
    is_normalised = features["normalised"]
    is_too_low = features["lung_too_low"] > (0.02 if features["lung_too_low"].max() > 0.25 else 1)
    is_too_high = _find_offset_patches(features[~is_normalised], groupings)
    is_too_high = is_too_high.reindex(features.index, fill_value=False)
    if mixed_only and not (features["lung"] & ~is_too_low).any():
        return []
    causes = [
        (is_too_high, "Subtract any offset of 1024 or 1000. Give 0..255 only as a uint8 array."),
        (is_too_low, "Add 1024: the rescale intercept may have been applied twice."),
        (is_normalised, "Give the values from before they were normalised."),
    ]
    return [_describe_rows(features[mask], len(pixels), fix) for mask, fix in causes if mask.any()]


def _compute_features(pixels: np.ndarray) -> pd.DataFrame:
    """Return a row of histogram features for each patch."""
    voxels = np.random.default_rng(0).permutation(pixels[0].size)[:SAMPLE_SIZE]
    indices: tuple = (slice(None), *np.unravel_index(np.sort(voxels), pixels.shape[1:]))
    values = np.sort(pixels[indices].astype(np.float32, order="C"), axis=1)
    ranks = np.array([0, 0.01, 0.05, 0.25, 0.75, 0.99, 1]) * (values.shape[1] - 1)
    minimum, p1, p5, p25, p75, p99, maximum = values[:, ranks.round().astype(int)].T

    def get_fraction(low: float, high: float) -> np.ndarray:
        return ((values > low) & (values < high)).mean(axis=1)

    is_airless = get_fraction(PADDING_MAX_HU, -300) <= 0.01
    is_fatless = is_airless & (get_fraction(PADDING_MAX_HU, -40) <= 0.05)
    # Parenchyma is a narrow mode at the bottom of the histogram, and vessels are a long tail.
    has_lung_shape = (p99 - p25 > 5 * (p25 - p5)) & (p99 - p75 > 2 * (p75 - p5))
    tissue = get_fraction(950, 1130)
    has_offset_tissue = tissue > np.maximum(0.05, 2 * get_fraction(700, 880))
    has_offset_lung = (p5 > 40) & (p5 < 350)  # Muscle has a lower 5th percentile.
    is_8_bit = (minimum >= 0) & (maximum <= 255)
    indicators = [
        has_offset_lung & ((has_lung_shape & (p25 > 75)) | has_offset_tissue),
        np.isin(minimum, (-24, 0, 24)) & (values[:, 2] == minimum),  # Clipped air, plus an offset.
        is_8_bit & (p5 < 70) & (has_lung_shape | (p99 - p5 > 120)),
        p75 > 4095,  # Windowed to 16 bits.
    ]
    return pd.DataFrame(
        {
            "minimum": minimum,
            "maximum": maximum,
            "airless": is_airless,
            "fatless": is_fatless,
            "rescaled_lung": is_fatless & np.any(indicators, axis=0),
            "lung": get_fraction(-950, -600) > 0.25,
            # The band excludes the padding values -1500, -2000 and -2048.
            "lung_too_low": get_fraction(-1970, -1550),
            "normalised": (p1 > -5) & (p99 < 5) & (maximum > minimum),
        }
    )


def _find_offset_patches(features: pd.DataFrame, groupings: Sequence[ArrayLike]) -> pd.Series:
    """Return a mask of the fatless patches of each group in which too many resemble lung."""
    is_fatless = features["fatless"]
    if is_fatless.all():
        return is_fatless
    is_offset = _test_groups(features["rescaled_lung"], np.where(features["airless"], 0, np.nan))
    for grouping in groupings:
        keys = pd.Series(grouping)[features.index]
        # A patient or a class that has air or fat in its other patches is in HU.
        is_testable = is_fatless.groupby(keys).transform("mean") >= 0.9
        is_offset |= _test_groups(features["rescaled_lung"], keys.where(is_testable))
    return is_offset & is_fatless


def _test_groups(is_rescaled: pd.Series, keys: ArrayLike) -> pd.Series:
    """Return a mask of the rows whose group exceeds `NULL_RATE`. A NaN key is in no group.

    The test is binomial and one-sided, with Bonferroni's correction for the number of groups.
    """
    groups = is_rescaled.groupby(keys)
    count, size = groups.transform("sum").astype(float), groups.transform("size")
    p_value = betainc(count, size - count + 1, NULL_RATE)  # P(X >= count).
    return (p_value * groups.ngroups < ALPHA) & (count > MIN_RATE * size)


def _describe_rows(features: pd.DataFrame, patch_count: int, fix: str) -> str:
    """Name the rows of `features` as ranges, such as "0-5, 9", with their values and `fix`."""
    rows = features.index.to_numpy()
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:MAX_RANGES]]
    return (
        f"{len(rows)} of {patch_count} patches are not in HU (data rows {', '.join(ranges)}"
        f"{', ...' if len(runs) > MAX_RANGES else ''}): their values typically run from "
        f"{features['minimum'].median():.4g} to {features['maximum'].median():.4g}, where lung is "
        f"near -850 and soft tissue near 0. {fix}"
    )
