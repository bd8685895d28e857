"""The radial sphericity classifier of Mobiny et al., reimplemented from their description."""

from functools import partial

import numpy as np
from scipy.ndimage import distance_transform_edt, map_coordinates
from sklearn.metrics import roc_auc_score

from lungbook.augment import Frame
from lungbook.ct.directions import make_uniform_directions
from lungbook.data.patch_set import PatchSet
from lungbook.screening.baselines import ThresholdClassifier, fit_threshold
from lungbook.training.batch_loader import BatchLoader
from lungbook.utils.cache import cached

FRAME = Frame(size=31, voxel_mm=1.0)
SEARCH_RADIUS_MM = 3
RAY_COUNT = 96
RAY_OFFSETS_MM = np.arange(0, 15, 0.5)
AIR_THRESHOLDS_HU = (-800.0, -700.0, -600.0, -500.0, -400.0, -300.0, -200.0)
"""The paper uses the last, which ground-glass nodules do not reach."""


def select_air_threshold(training: PatchSet) -> float:
    """Select the air threshold at which sphericity has the highest AUC.

    Args:
        training: Labelled patches. A sample of up to 600 is used.

    Returns:
        One of `AIR_THRESHOLDS_HU`.
    """
    subset = training.sample(600)
    return max(
        AIR_THRESHOLDS_HU,
        key=lambda hu: roc_auc_score(subset.label, compute_sphericity(subset, hu)),
    )


def fit_radial_classifier(training: PatchSet, air_hu: float) -> ThresholdClassifier:
    """Fit a threshold on sphericity.

    Args:
        training: Labelled patches.
        air_hu: The air threshold of `compute_sphericity`.

    Returns:
        The classifier.
    """
    return fit_threshold(partial(compute_sphericity, air_hu=air_hu), training)


@cached
def compute_sphericity(patches: PatchSet, air_hu: float = -200.0) -> np.ndarray:
    """Compute the sphericity of the structure at the centre of each patch.

    Rays are cast from the point near the centre that is farthest from air, and stop at air.
    Sphericity is the ratio of the shortest to the longest principal axis of their end points.

    Args:
        patches: N patches.
        air_hu: Voxels at or below this value are air.

    Returns:
        Shape (N,): 1 for a sphere, near 0 for a cylinder, and 0 if the centre is all air.
    """
    directions = make_uniform_directions(patches.dims, RAY_COUNT)
    rays = directions.T[:, :, None] * RAY_OFFSETS_MM
    batches = BatchLoader(patches, FRAME)
    images = (image for batch in batches for image in batch[:, 0].numpy())
    return np.array([_compute_axis_ratio(image, air_hu, directions, rays) for image in images])


def _compute_axis_ratio(
    hu: np.ndarray, air_hu: float, directions: np.ndarray, rays: np.ndarray
) -> float:
    middle, half_width = FRAME.size // 2, 3 * SEARCH_RADIUS_MM
    is_tissue = hu[(slice(middle - half_width, middle + half_width + 1),) * hu.ndim] > air_hu
    if is_tissue.all():
        return 0.0
    search_window = (slice(2 * SEARCH_RADIUS_MM, -2 * SEARCH_RADIUS_MM),) * hu.ndim
    depth = distance_transform_edt(is_tissue)[search_window]
    if not depth.any():
        return 0.0
    peak_offsets = np.argwhere(depth == depth.max()) - SEARCH_RADIUS_MM
    centre = middle + peak_offsets[np.argmin((peak_offsets**2).sum(1))]
    inside = map_coordinates(hu, centre[:, None, None] + rays, order=1, mode="nearest") > air_hu
    end_points = directions * inside.cumprod(1).sum(1)[:, None]
    variances = np.linalg.eigvalsh(np.cov(end_points.T))
    return float(np.sqrt(max(variances[0], 0) / variances[-1]))
