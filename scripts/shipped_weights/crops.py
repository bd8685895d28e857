"""The real chest that the shipped networks learn from, and randomly transformed views of it."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import ndimage
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation
from torch import Tensor

from lungbook.augment import interpolate_linear
from lungbook.ct.candidates import POSITION_COLUMNS
from lungbook.ct.resample import resample_scan
from lungbook.ct.scan import Scan
from lungbook.data.patch_set import PatchSet
from lungbook.datasets.manifests import load_manifest
from lungbook.datasets.sources import luna16_3d, luna16_cubes

MASK_VOXEL_MM = 3.0
LUNG_RANGE_HU = (-990, -500)
MAX_FINDING_DISTANCE_MM = 10.0
MICRONODULE_DIAMETER_MM = 3.0
"""The diameter of an excluded finding that LUNA16 gives none for."""


@dataclass(frozen=True, eq=False)
class Crop:
    """One crop with its findings.

    Attributes:
        scan: the voxels, with axes parallel to LPS.
        row: its row of the dataset's index, which describes the central nodule.
        findings: the LPS position and the diameter in mm of all that any radiologist marked in the
            crop or near it, shape (n, 4).
    """

    scan: Scan
    row: pd.Series
    findings: np.ndarray

    @cached_property
    def centre(self) -> np.ndarray:
        """The central nodule's LPS position in mm."""
        return self.row[POSITION_COLUMNS].to_numpy(float)

    @cached_property
    def bounds(self) -> np.ndarray:
        """The minimum and maximum LPS corners in mm, shape (2, 3)."""
        return self.scan.get_bounds()

    @cached_property
    def lung_points(self) -> tuple[np.ndarray, np.ndarray]:
        """The lung's LPS positions on a coarse grid, and their distances to its surface in mm."""
        grid = resample_scan(self.scan, MASK_VOXEL_MM)
        mask = segment_crop_lungs(grid)
        depth = ndimage.distance_transform_edt(mask, MASK_VOXEL_MM)
        return grid.voxel_to_world(np.argwhere(mask)), depth[mask]

    def measure_clearance(self, positions: np.ndarray) -> np.ndarray:
        """Measure the distance to the surface of the nearest finding.

        Args:
            positions: LPS coordinates in mm, shape (n, 3).

        Returns:
            Distances in mm, negative inside a finding, shape (n,).
        """
        return (cdist(self.findings[:, :3], positions) - self.findings[:, 3:] / 2).min(0)


def segment_crop_lungs(grid: Scan) -> np.ndarray:
    """Segment the lung in a crop by thresholding, and close the mask over the vessels.

    Args:
        grid: a crop on a coarse isotropic grid.

    Returns:
        Booleans of the shape of `grid.hu`.
    """
    air = (grid.hu > LUNG_RANGE_HU[0]) & (grid.hu < LUNG_RANGE_HU[1])
    return ndimage.binary_closing(np.pad(air, 2, mode="edge"), iterations=2)[2:-2, 2:-2, 2:-2]


def make_crops(patches: PatchSet) -> list[Crop]:
    """Join crops to LUNA16's reference standard.

    Args:
        patches: `luna22-crops`, or a subset of it.

    Returns:
        One item for each patch.
    """
    columns = [*POSITION_COLUMNS, "diameter_mm"]
    findings = pd.concat(luna16_3d.load_reference_tables(load_manifest("luna16-3d")))
    findings["diameter_mm"] = findings["diameter_mm"].clip(lower=MICRONODULE_DIAMETER_MM)
    by_series = findings.groupby("series")[columns]
    index = patches.index.assign(**{name: patches.get_numbers(name) for name in columns})
    crops = []
    for number in patches.rows:
        scan, row = luna16_cubes.get_crop_scan(patches, number), index.loc[number]
        marks = by_series.get_group(row["series"]).to_numpy()
        distances = np.linalg.norm(marks[:, :3] - marks[:, :3].clip(*scan.get_bounds()), axis=1)
        crops.append(Crop(scan, row, marks[distances < marks[:, 3] + MAX_FINDING_DISTANCE_MM]))
    return crops


@cache
def make_offsets(side: int) -> Tensor:
    """Make the offsets of a cube's voxels from its centre.

    Args:
        side: the cube's side in voxels.

    Returns:
        (x, y, z) offsets in voxels, shape (side, side, side, 3).
    """
    indices = np.indices((side,) * 3, np.float32)[::-1] - (side - 1) / 2
    return torch.from_numpy(indices).movedim(0, -1).contiguous()


class View(NamedTuple):
    """A rotated, mirrored and zoomed frame of reference in a scan.

    Attributes:
        centre: the frame's LPS origin in mm, shape (3,).
        matrix: maps (x, y, z) offsets in the frame to LPS offsets, both in mm. Shape (3, 3).
    """

    centre: np.ndarray
    matrix: np.ndarray

    @classmethod
    def sample_random(cls, centre: np.ndarray, rng: np.random.Generator, zoom: float) -> "View":
        """Sample any rotation about the z axis, a small tilt, reflections and a zoom.

        Args:
            centre: the frame's LPS origin in mm.
            rng: the random number generator.
            zoom: the maximum absolute logarithm of the scale factor.

        Returns:
            The view.
        """
        angles = rng.uniform(-np.pi, np.pi), *rng.normal(0, 0.2, 2)
        scales = np.exp(rng.uniform(-zoom, zoom) + rng.normal(0, 0.04, 3)) * rng.choice([-1, 1], 3)
        return cls(centre, Rotation.from_euler("zyx", angles).as_matrix() * scales)

    def compute_positions(self, offsets: Tensor) -> Tensor:
        """Convert offsets in the frame to patient coordinates.

        Args:
            offsets: (x, y, z) in mm, shape (..., 3).

        Returns:
            LPS coordinates in mm, shape (..., 3).
        """
        return offsets @ offsets.new_tensor(self.matrix.T) + offsets.new_tensor(self.centre)

    def sample_image(self, scan: Scan, offsets: Tensor, bounds: np.ndarray) -> Tensor:
        """Interpolate a scan linearly, with reflection padding.

        Args:
            scan: a scan with axes parallel to LPS.
            offsets: a regular grid of (x, y, z) in mm, shape (z, y, x, 3).
            bounds: the LPS corners of the part of `scan` that is used, shape (2, 3).

        Returns:
            HU, shape (z, y, x).
        """
        reach = np.abs(self.matrix) @ offsets[-1, -1, -1].numpy() + scan.spacing[::-1]
        corners = np.clip([self.centre - reach, self.centre + reach], *bounds)
        low, high = scan.world_to_voxel(corners).round().astype(int)
        box: Any = tuple(map(slice, low, high + 1))
        volume = torch.from_numpy(scan.hu[box].astype(np.float32))
        steps = offsets.new_tensor(self.matrix[::-1] / scan.spacing[:, None])
        voxels = (steps @ offsets.flatten(0, 2).T).view(3, 1, *offsets.shape[:3])
        coordinates = []
        for axis, start in enumerate(scan.world_to_voxel(self.centre) - low):
            last = volume.shape[axis] - 1
            reflected = last - voxels[axis].add_(start).abs_().sub_(last).abs_()
            coordinates.append(reflected.clamp_(min=0))
        return interpolate_linear(volume[None, None], coordinates)[0, 0]
