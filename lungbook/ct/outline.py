"""A lesion's segmentation, and the measurements derived from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import ndimage

from lungbook.ct.axes import (
    Segment,
    find_long_axis,
    find_short_axis,
    select_largest_section,
    select_longest_section,
)
from lungbook.ct.lungs.morphology import get_bounding_box
from lungbook.ct.resample import sample_points
from lungbook.ct.scan import Scan, ScanInput, to_scan

AXIAL = 2
FINE_VOXELS = 24
"""The number of voxels per equivalent diameter in the measurement grid."""


def compute_sphere_diameter(volume_mm3: Any) -> Any:
    """Compute the equivalent diameter: that of a sphere with a given volume.

    Args:
        volume_mm3: A scalar or an array, in mm³.

    Returns:
        The diameter in mm, of the same shape.
    """
    return np.cbrt(6 / np.pi * volume_mm3)


def compute_sphere_volume(diameter_mm: Any) -> Any:
    """Compute the volume of a sphere.

    Args:
        diameter_mm: A scalar or an array, in mm.

    Returns:
        The volume in mm³, of the same shape.
    """
    return np.pi / 6 * diameter_mm**3


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    """Compute the Dice coefficient of two masks.

    Args:
        first: A boolean array.
        second: A boolean array of the same shape.

    Returns:
        Twice the intersection over the sum of the sizes; 0 if both masks are empty.
    """
    return float(2 * np.sum(first & second) / max(first.sum() + second.sum(), 1))


def _select_central_component(mask: np.ndarray) -> np.ndarray:
    """Return the connected component of `mask` that is nearest to the array's centre."""
    labels, count = ndimage.label(mask)
    if count < 2:
        return mask
    voxels = np.argwhere(mask)
    distances = np.linalg.norm(voxels - (np.array(mask.shape) - 1) / 2, axis=1)
    return labels == labels[tuple(voxels[distances.argmin()])]


@dataclass(frozen=True, eq=False)
class Outline:
    """The segmentation of one lesion.

    Attributes:
        depth: A level-set function on a small (z, y, x) grid: positive inside the predicted mask,
            and decreasing outwards.
        diameter_mm: The diameter of a sphere with the lesion's volume. It can be less than the
            predicted mask's, if the network was trained on oversized masks.
        texture: The predicted texture rating from 1 to 5, or NaN.
        suspicion: The predicted malignancy rating from 1 to 5, or NaN.

    Example:
        >>> logits = np.pad(np.ones((8, 8, 8)), 4, constant_values=-1)
        >>> outline = Outline.of(Scan(logits, np.eye(4)))
        >>> round(outline.diameter_mm, 1), outline.centre.tolist()
        (9.9, [7.5, 7.5, 7.5])
    """

    depth: Scan
    diameter_mm: float
    texture: float = np.nan
    suspicion: float = np.nan

    @classmethod
    def of(cls, logits: Scan) -> "Outline":
        """Segment the positive connected component that is nearest to the grid's centre.

        If fewer than two voxels are positive, the threshold is lowered, so the mask is never empty.

        Args:
            logits: Segmentation logits on a small (z, y, x) grid.

        Returns:
            The segmentation, without ratings.
        """
        depth = logits.hu - min(0, np.sort(logits.hu, None)[-2] - 1e-3)
        inside = _select_central_component(depth > 0)
        depth = np.where(inside | (depth <= 0), depth, depth.min())
        diameter = compute_sphere_diameter(inside.sum() * logits.spacing.prod())
        return cls(Scan(depth, logits.affine), float(diameter))

    @cached_property
    def centre(self) -> np.ndarray:
        """The centroid of the predicted mask in LPS mm, shape (3,)."""
        return self.depth.voxel_to_world(np.argwhere(self.depth.hu > 0).mean(0))

    @cached_property
    def _samples(self) -> tuple[np.ndarray, float]:
        """The LPS positions of the lesion's voxels on `_fine_grid`, and `depth` at its surface."""
        voxels, depths = self._select_innermost_voxels(self._fine_grid)
        return self._fine_grid.voxel_to_world(voxels), float(depths[-1])

    @cached_property
    def _fine_grid(self) -> Scan:
        """An empty grid that covers `depth`, with a spacing proportional to the diameter."""
        step = self.diameter_mm / FINE_VOXELS
        low, high = self.depth.get_bounds()
        affine = np.diag([step, step, 2 * step, 1])
        affine[:3, 3] = low
        shape = np.ceil((high - low) / np.diag(affine)[:3]).astype(int)[::-1] + 1
        return Scan(np.broadcast_to(np.float32(0), shape), affine)

    def contains(self, positions: np.ndarray) -> np.ndarray:
        """Test whether points lie inside the lesion.

        Args:
            positions: LPS coordinates in mm, shape (..., 3).

        Returns:
            Booleans, shape (...).
        """
        return sample_points(self.depth, positions) >= self._samples[1]

    def overlaps(self, other: "Outline") -> bool:
        """Test whether two segmentations cover the same lesion.

        Args:
            other: A segmentation in the same scan.

        Returns:
            True if over 25% of the smaller mask lies inside the larger.
        """
        if math.dist(self.centre, other.centre) > 2 * max(self.diameter_mm, other.diameter_mm):
            return False
        small, large = sorted([self, other], key=lambda outline: outline.diameter_mm)
        points = small.depth.voxel_to_world(np.argwhere(small.depth.hu > 0))
        return bool(np.mean(sample_points(large.depth, points) > 0) > 0.25)

    def drawn(self, grid: "ScanInput | Scan") -> np.ndarray:
        """Rasterise the predicted mask.

        Args:
            grid: A scan's path, or a tensor from `read_ct`.

        Returns:
            A boolean array with the shape (i, j, k) of `read_ct`'s tensor.
        """
        if not isinstance(grid, Scan):
            return self.drawn(to_scan(grid)).T
        voxels, depth = self._sample_depth(grid)
        mask = np.zeros(grid.hu.shape, bool)
        mask[tuple(voxels[depth > 0].T)] = True
        return mask

    def voxels(self, grid: "ScanInput | Scan") -> np.ndarray:
        """Select the innermost voxels, as many as make up the lesion's volume.

        Args:
            grid: A scan's path, or a tensor from `read_ct`.

        Returns:
            Indices (i, j, k) into `read_ct`'s tensor, shape (n, 3).
        """
        if not isinstance(grid, Scan):
            return self.voxels(to_scan(grid))[:, ::-1]
        return self._select_innermost_voxels(grid)[0]

    def axes(self) -> tuple[float, float]:
        """Measure the largest axial cross-section.

        Returns:
            Its longest diameter and the longest diameter perpendicular to that, in mm.
        """
        long_axis, short_axis = self.axial_axes
        return long_axis.length_mm, short_axis.length_mm

    @cached_property
    def axial_axes(self) -> tuple[Segment, Segment]:
        """The lines that `axes` measures, each as its two LPS end points."""
        long_axis = self._find_long_axis(select_largest_section, AXIAL)
        return long_axis, find_short_axis(self.contains, long_axis, AXIAL)

    @cached_property
    def max_diameter_mm(self) -> float:
        """The longest diameter in any axial, coronal or sagittal slice."""
        lines = [self._find_long_axis(select_longest_section, normal) for normal in range(3)]
        return max(line.length_mm for line in (*lines, *self.axial_axes))

    def locate_section(self, normal: int) -> np.ndarray:
        """Locate the largest cross-section in one plane.

        Args:
            normal: The LPS axis perpendicular to the plane: 0 sagittal, 1 coronal, 2 axial.

        Returns:
            The LPS centre of its bounding box in mm, shape (3,).
        """
        section = select_largest_section(self._samples[0], normal)
        return (section.min(0) + section.max(0)) / 2

    def _find_long_axis(self, select_section: Callable, normal: int) -> Segment:
        section = select_section(self._samples[0], normal)
        return find_long_axis(self.contains, section, normal, 2 * self._fine_grid.spacing.max())

    def _select_innermost_voxels(self, grid: Scan) -> tuple[np.ndarray, np.ndarray]:
        voxels, depth = self._sample_depth(grid)
        count = max(1, round(compute_sphere_volume(self.diameter_mm) / grid.spacing.prod()))
        order = np.argsort(-depth, kind="stable")[:count]
        return voxels[order], depth[order]

    def _sample_depth(self, grid: Scan) -> tuple[np.ndarray, np.ndarray]:
        """Return the voxels of `grid` in the mask's bounding box, and `depth` at each."""
        box = get_bounding_box(self.depth.hu > 0, 2)
        corner_indices = np.stack(np.meshgrid(*[[side.start, side.stop - 1] for side in box]), -1)
        corners = grid.world_to_voxel(self.depth.voxel_to_world(corner_indices.reshape(-1, 3)))
        last = np.array(grid.hu.shape) - 1
        low, high = np.floor(corners.min(0)).clip(0, last), np.ceil(corners.max(0)).clip(0, last)
        voxels = np.indices((high - low + 1).astype(int)).reshape(3, -1).T + low.astype(int)
        return voxels, sample_points(self.depth, grid.voxel_to_world(voxels))
