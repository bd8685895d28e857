"""The long and short axes of a lesion's cross-section, as the Fleischner Society defines them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.ndimage import binary_erosion
from scipy.spatial.distance import cdist

SAMPLE_COUNT = 96
"""Samples per side of a cross-section, which resolves a length to about 1%."""
ANGLES = np.radians(np.arange(0, 180, 10))
AREA_TOLERANCE = 0.97
"""Cross-sections with this fraction of the maximum area count as tied."""

IndicatorFunction = Callable[[np.ndarray], np.ndarray]
"""Maps LPS points of shape (..., 3) to whether each is inside the lesion."""


class Segment(NamedTuple):
    """A line segment between two LPS points, in mm."""

    start: np.ndarray
    end: np.ndarray

    @property
    def length_mm(self) -> float:
        """The Euclidean length in mm."""
        return float(np.linalg.norm(self.end - self.start))


def select_largest_section(points: np.ndarray, normal: int) -> np.ndarray:
    """Select the cross-section with the largest area; among ties, the most central one.

    Args:
        points: LPS positions of the lesion's voxels on a regular grid, shape (n, 3).
        normal: The axis perpendicular to the plane: 0 sagittal, 1 coronal, 2 axial.

    Returns:
        The points of that cross-section, shape (m, 3).
    """
    levels, areas = np.unique(points[:, normal], return_counts=True)
    tied = levels[areas >= AREA_TOLERANCE * areas.max()]
    level = tied[np.abs(tied - points[:, normal].mean()).argmin()]
    return points[points[:, normal] == level]


def select_longest_section(points: np.ndarray, normal: int) -> np.ndarray:
    """Select the cross-section with the largest caliper diameter.

    Args:
        points: LPS positions of the lesion's voxels on a regular grid, shape (n, 3).
        normal: The axis perpendicular to the plane: 0 sagittal, 1 coronal, 2 axial.

    Returns:
        The points of that cross-section, shape (m, 3).
    """
    points = points[points[:, normal].argsort()]
    levels, starts = np.unique(points[:, normal], return_index=True)
    projections = np.delete(points, normal, 1) @ np.array([np.cos(ANGLES), np.sin(ANGLES)])
    widths = np.maximum.reduceat(projections, starts) - np.minimum.reduceat(projections, starts)
    return points[points[:, normal] == levels[widths.max(1).argmax()]]


def find_long_axis(
    contains: IndicatorFunction, section: np.ndarray, normal: int, margin_mm: float
) -> Segment:
    """Find the longest line between two boundary points of a cross-section.

    Args:
        contains: The lesion's indicator function.
        section: LPS points that cover the cross-section, shape (m, 3).
        normal: The axis perpendicular to the plane.
        margin_mm: How far the lesion can extend beyond `section`.

    Returns:
        The long axis.
    """
    first, second = np.delete(np.eye(3), normal, 0)
    centre = (section.min(0) + section.max(0)) / 2
    width_mm = np.ptp(section, axis=0).max() + 2 * margin_mm
    offsets, step = np.linspace(-width_mm / 2, width_mm / 2, SAMPLE_COUNT, retstep=True)
    grid = centre + offsets[:, None, None] * first + offsets[:, None] * second
    inside = contains(grid)
    boundary = np.vstack([grid[inside & ~binary_erosion(inside)], section[:1]])
    distances = cdist(boundary, boundary)
    start, end = boundary[list(np.unravel_index(distances.argmax(), distances.shape))]
    # The outermost samples lie just inside the boundary.
    direction = (end - start) / distances.max() if distances.max() else first
    return Segment(start - direction * step / 4, end + direction * step / 4)


def find_short_axis(contains: IndicatorFunction, long_axis: Segment, normal: int) -> Segment:
    """Find the longest line that is perpendicular to the long axis, in the same plane.

    Args:
        contains: The lesion's indicator function.
        long_axis: The result of `find_long_axis`.
        normal: The axis perpendicular to the plane.

    Returns:
        The short axis.
    """
    perpendicular = np.cross(long_axis.end - long_axis.start, np.eye(3)[normal])
    offsets = np.linspace(-1, 1, 3 * SAMPLE_COUNT)[:, None] * perpendicular
    grid = np.linspace(long_axis.start, long_axis.end, SAMPLE_COUNT // 3 + 1)[:, None] + offsets
    inside = contains(grid)
    first, last = inside.argmax(1), len(offsets) - 1 - inside[:, ::-1].argmax(1)
    lengths = np.where(inside.any(1), last - first, 0)
    tied = np.flatnonzero(lengths == lengths.max())
    row = tied[len(tied) // 2]
    return Segment(grid[row, first[row]], grid[row, first[row] + lengths[row]])
