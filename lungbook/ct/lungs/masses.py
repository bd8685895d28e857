"""Detect solid regions over 30 mm thick that protrude into a lung.

The heart, hila and diaphragm protrude too. A mass is surrounded by lung in more directions, or is
attached to the chest wall, where a healthy lung is convex.
"""

import numpy as np
from scipy import ndimage

from lungbook.ct.directions import make_uniform_directions
from lungbook.ct.lungs.morphology import cast_rays, erode_mask
from lungbook.ct.lungs.sides import find_midline, split_sides

RADIUS_MM = 16.0
RAY_LENGTH_MM = 64.0
DIRECTIONS = make_uniform_directions(3, 64)
# The minimum fraction of rays that hit lung. In ten LIDC-IDRI scans, healthy tissue has up to 0.70,
# and up to 0.41 at the chest wall.
MIN_ENCLOSURE = 0.78
MIN_WALL_ENCLOSURE = 0.5
MAX_SEED_COUNT = 150


def find_masses(solid: np.ndarray, lung: np.ndarray, voxel_mm: float) -> list[np.ndarray]:
    """Locate at most one mass in each lung.

    Args:
        solid: The voxels of soft-tissue density or more, shape (z, y, x).
        lung: The lung mask, of the same shape.
        voxel_mm: The isotropic spacing.

    Returns:
        The (z, y, x) index of one voxel inside each mass.
    """
    cores = erode_mask(solid, RADIUS_MM / voxel_mm)
    ray_length = RAY_LENGTH_MM / voxel_mm
    midline, masses = find_midline(lung), []
    for side in split_sides(lung):
        air = side & ~solid
        air_density = ndimage.uniform_filter(air * np.uint8(255), int(ray_length) + 1)
        voxels = np.argwhere(cores & (air_density > 0.15 * 255))
        voxels = voxels[np.argsort(255 - air_density[tuple(voxels.T)], kind="stable")]
        wall_voxels = voxels[_is_at_chest_wall(voxels, air, midline, ray_length)]
        for seeds, min_enclosure in ((voxels, MIN_ENCLOSURE), (wall_voxels, MIN_WALL_ENCLOSURE)):
            enclosure = cast_rays(air, seeds[:MAX_SEED_COUNT], DIRECTIONS, ray_length).mean(1)
            if enclosure.max(initial=0) >= min_enclosure:
                masses.append(seeds[enclosure.argmax()])
                break
    return masses


def _is_at_chest_wall(
    voxels: np.ndarray, air: np.ndarray, midline: int | None, ray_length: float
) -> np.ndarray:
    """Return whether each voxel has lung medially, above and below, but not laterally."""
    if midline is None or not air.any():
        return np.zeros(len(voxels), bool)
    row = np.average(np.arange(air.shape[1]), weights=air.sum((0, 2)))
    inward = np.arctan2(row - voxels[:, 1], midline - voxels[:, 2])

    def hits_lung(azimuth: float, elevation: float) -> np.ndarray:
        """Cast rays at an azimuth and elevation, in degrees, from the inward direction."""
        angle, slope = inward + np.radians(azimuth), np.radians(elevation)
        direction = [np.full_like(angle, np.tan(slope)), np.sin(angle), np.cos(angle)]
        directions = np.cos(slope) * np.column_stack(direction)[:, None]
        return cast_rays(air, voxels, directions, ray_length)[:, 0]

    lung_inward = hits_lung(0, 0) & hits_lung(0, 60) & hits_lung(0, -60)
    lung_outward = hits_lung(180, 0) | hits_lung(145, 0) | hits_lung(215, 0)
    return lung_inward & ~lung_outward
