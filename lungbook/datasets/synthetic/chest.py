"""A synthetic chest scan with known nodules, and with air spaces that a lung mask must exclude.

The volume is rendered on a 1 mm grid. Positions in this module are (z, y, x) in mm from its corner.
"""

import numpy as np
import pandas as pd

from lungbook.ct.hounsfield import AIR
from lungbook.ct.scan import Scan
from lungbook.datasets.synthetic.nodules import Scanner
from lungbook.datasets.synthetic.shapes import Grid, sample_direction
from lungbook.utils.cache import cached

SHAPE = (200, 200, 260)
LUNG_CENTRES = (np.array([105.0, 95, 72]), np.array([105.0, 95, 188]))
LUNG_RADII = np.array([78.0, 58, 42])
TRACHEA_CENTRE = np.array([170.0, 85, 130])
BOWEL_CENTRE = np.array([13.0, 80, 160])
TABLE_CENTRE = np.array([100.0, 188, 130])
NODULES = (
    # Type, lung index, offset as a fraction of `LUNG_RADII`, diameter in mm, HU.
    ("solid", 0, (0.5, -0.3, -0.1), 14.0, 20),
    ("solid", 1, (-0.4, 0.4, 0.3), 9.0, 0),
    ("solid", 1, (0.6, 0.2, 0.1), 6.0, -50),
    ("sub-pleural", 0, (0.0, 0.0, -0.92), 10.0, 20),
    ("ground-glass", 0, (-0.5, 0.35, 0.0), 11.0, -500),
)
SLICE_SPACING_MM = 2


@cached
def make_phantom_chest(seed: int = 0) -> tuple[Scan, pd.DataFrame]:
    """Generate a chest scan with five nodules.

    Args:
        seed: the random seed of the vessels and the noise. The nodules do not depend on it.

    Returns:
        The scan, of shape (100, 200, 260) with voxels of 2 x 1 x 1 mm, and its nodules: `x`, `y`,
        `z` (LPS, in mm), `diameter_mm` and `kind`.
    """
    rng = np.random.default_rng(seed)
    scanner = Scanner(lung_hu=-840, noise_hu=30, blur_mm=0.6, thickness_mm=SLICE_SPACING_MM)
    lung_hu = np.full(SHAPE, scanner.lung_hu, np.float32)
    for centre, lateral_sign in zip(LUNG_CENTRES, (-1, 1), strict=True):
        hilum = centre - lateral_sign * np.array([0, 0, LUNG_RADII[2] + 4])
        for direction in ([1.2, 0, 0.7], [-1.2, 0, 0.7], [0, 1, 0.8], [0, -1, 0.8]):
            _add_vessel_tree(lung_hu, hilum, np.multiply(direction, (1, 1, lateral_sign)), 3.6, rng)
    rows = []
    for kind, lung_index, offset, diameter, density in NODULES:
        centre = LUNG_CENTRES[lung_index] + LUNG_RADII * offset
        _add_tube(lung_hu, centre, centre + 1e-3, diameter / 2, density)
        rows.append((*(centre - np.array(SHAPE) / 2)[::-1], diameter, kind))

    hu = np.full(SHAPE, AIR, np.float32)
    hu[_make_ellipsoid_mask(np.array([100, 95, 130]), np.array([1e6, 80, 120]))] = 30
    for centre in LUNG_CENTRES:
        np.copyto(hu, lung_hu, where=_make_ellipsoid_mask(centre, LUNG_RADII))
    hu[:, 182:195, 30:230], hu[:, 184:193, 32:228] = 200, -900  # The foam-filled patient table.
    _add_tube(hu, TRACHEA_CENTRE - (40, 0, 0), TRACHEA_CENTRE + np.array([40, 0, 0]), 8, AIR)
    for centre in LUNG_CENTRES:  # The main bronchi.
        _add_tube(
            hu,
            TRACHEA_CENTRE - (40, 0, 0),
            (centre * 2 + TRACHEA_CENTRE - (40, 0, 0)) / 3,
            4.5,
            AIR,
        )
    _add_tube(hu, BOWEL_CENTRE - (0, 0, 25), BOWEL_CENTRE + np.array([0, 10, 25]), 10, AIR)

    affine = np.diag([1.0, 1.0, SLICE_SPACING_MM, 1.0])
    affine[:3, 3] = -np.array(SHAPE[::-1]) / 2
    image = scanner.simulate_acquisition(hu, rng)[::SLICE_SPACING_MM].astype(np.float32)
    nodules = pd.DataFrame(rows, columns=["x", "y", "z", "diameter_mm", "kind"])
    return Scan(image, affine, "phantom"), nodules


def _make_ellipsoid_mask(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
    axes = np.ogrid[tuple(slice(size) for size in SHAPE)]
    z, y, x = (((axes[i] - centre[i]) / radii[i]) ** 2 for i in range(3))
    return z + y + x < 1


def _add_vessel_tree(
    hu: np.ndarray,
    start: np.ndarray,
    direction: np.ndarray,
    radius: float,
    rng: np.random.Generator,
) -> None:
    """Add a vessel to `hu` in place. It bifurcates recursively while its radius exceeds 0.8 mm."""
    direction = direction / np.linalg.norm(direction)
    end = start + direction * rng.uniform(5, 9) * (radius + 0.5)
    _add_tube(hu, start, end, radius, 30)
    for _ in range(2 if radius > 0.8 else 0):
        branch_direction = direction + 0.8 * sample_direction(rng)
        _add_vessel_tree(hu, end, branch_direction, radius * rng.uniform(0.6, 0.8), rng)


def _add_tube(
    hu: np.ndarray, start: np.ndarray, end: np.ndarray, radius: float, tube_hu: float
) -> None:
    """Blend a tube into `hu` in place. Only its bounding cube is rasterised, for speed."""
    half_size = int(np.abs(end - start).max() / 2 + radius) + 3
    midpoint = ((start + end) / 2).round().astype(int)
    grid = Grid(2 * half_size + 1)
    occupancy = grid.render_tube(start - midpoint, end - midpoint, radius).reshape(grid.shape)
    local_voxels = np.argwhere(occupancy)
    voxels = local_voxels + midpoint - half_size
    in_bounds = ((voxels >= 0) & (voxels < SHAPE)).all(1)
    indices = tuple(voxels[in_bounds].T)
    hu[indices] += occupancy[tuple(local_voxels[in_bounds].T)] * (tube_hu - hu[indices])
