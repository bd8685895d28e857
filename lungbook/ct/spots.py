"""Estimate the size of a bright region by casting rays from a point inside it."""

import numpy as np

from lungbook.ct.blobness import CLIP_HU
from lungbook.ct.directions import make_uniform_directions
from lungbook.ct.resample import sample_points
from lungbook.ct.scan import Scan

DIRECTIONS = make_uniform_directions(3, 48)
STEP_MM = 0.5


def measure_diameter(scan: Scan, position: np.ndarray, ray_length_mm: float) -> float:
    """Measure a bright region's diameter as twice its median radius at half maximum.

    Args:
        scan: A CT scan.
        position: An LPS point inside the region in mm, shape (3,).
        ray_length_mm: The maximum radius.

    Returns:
        The diameter in mm, at least 1.
    """
    lengths, terminated = _measure_radii(scan, position, ray_length_mm)
    return max(1.0, 2 * float(np.median(lengths[terminated] if terminated.any() else lengths)))


def _measure_radii(
    scan: Scan, position: np.ndarray, ray_length_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the radius in mm along each of `DIRECTIONS`, and whether each ray reached lung.

    A ray that does not reach lung runs into the chest wall or along a vessel.
    """
    steps = np.arange(0, ray_length_mm, STEP_MM)
    hu = sample_points(scan, position + DIRECTIONS[:, None] * steps[:, None]).clip(*CLIP_HU)
    centre_hu, lung_hu = hu[:, :3].mean(), np.quantile(hu, 0.2)
    lengths = ((hu >= (centre_hu + lung_hu) / 2).cumprod(1).sum(1) - 0.5) * STEP_MM
    return lengths, lengths < steps[-1]
