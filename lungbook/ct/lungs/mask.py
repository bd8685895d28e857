"""Segment the lungs, including juxtapleural nodules and excluding airways, table and bowel."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import ndimage

from lungbook.ct.directions import make_uniform_directions
from lungbook.ct.lungs import air_regions
from lungbook.ct.lungs.field_of_view import find_outside_fov
from lungbook.ct.lungs.mask_file import read_mask
from lungbook.ct.lungs.morphology import close_mask, dilate_mask, get_bounding_box, propagate_labels
from lungbook.ct.lungs.notes import list_mask_notes
from lungbook.ct.lungs.orientation import check_orientation
from lungbook.ct.lungs.pneumothorax import remove_pleural_air
from lungbook.ct.lungs.sides import find_midline_column, split_sides
from lungbook.ct.resample import get_mask_bounds, resample_mask, resample_scan
from lungbook.ct.scan import Scan
from lungbook.errors import InputError

VOXEL_MM = 2.0
COARSE_PIXEL_MM = 1.75
"""From this spacing on, the mask has 4 mm voxels: a finer grid adds time and no detail."""
GROWTH_STAGES = ((-900, 30.0), (-700, 30.0), (-400, 16.0))
"""The (maximum HU, distance in mm) of each region-growing stage.

Pure air comes first, so that the trachea's label fills the bronchi before the lung's label crosses
their thin walls.
"""
CLOSING_MM = 10.0
MIN_VOLUME_ML = 150.0


@dataclass(frozen=True, eq=False)
class Lungs:
    """A lung mask with its grid and warnings.

    Attributes:
        grid: The scan, resampled to an isotropic (z, y, x) grid.
        mask: Booleans of the shape of `grid.hu`.
        margin: The dilation in voxels that `contains` applies. An external mask ends at the chest
            wall, where the centre of a small nodule can lie.
        source_notes: The warnings from segmenting or reading the mask.
        cavity: `mask` together with any pleural air; None if it equals `mask`.
    """

    grid: Scan
    mask: np.ndarray
    margin: int = 0
    source_notes: tuple[str, ...] = ()
    cavity: np.ndarray | None = None

    @property
    def litres(self) -> float:
        """The mask's volume in litres."""
        return float(self.mask.sum() * self.grid.spacing.prod() / 1e6)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """Warnings about possible errors of the mask; empty for a normal scan."""
        return self.source_notes + list_mask_notes(self.grid, self._cavity)

    @property
    def _cavity(self) -> np.ndarray:
        return self.mask if self.cavity is None else self.cavity

    @cached_property
    def _search_mask(self) -> np.ndarray:
        return dilate_mask(self.mask, self.margin) if self.margin else self.mask

    @cached_property
    def midline_x(self) -> float:
        """The LPS x in mm between the lungs, or of the body's centre if there is one lung."""
        column = find_midline_column(self._cavity, self.grid.hu)
        return float(self.grid.voxel_to_world(np.array([0, 0, column + 0.5]))[0])

    def rasterise_sides(self, scan: Scan) -> np.ndarray:
        """Resample the mask to another grid, with a label for each side.

        Args:
            scan: The target grid.

        Returns:
            uint8 labels of the shape of `scan.hu`: 1 in the right lung and 2 in the left.
        """
        columns = np.outer(np.arange(self.mask.shape[2]), [0, 0, 1])
        left = self.grid.voxel_to_world(columns)[:, 0] > self.midline_x
        return resample_mask(scan, self.grid, self.mask * (left + np.uint8(1)))

    def get_bounds(self, margin_mm: float) -> np.ndarray:
        """Compute the lungs' bounding box, clipped to the scan.

        Args:
            margin_mm: The margin to add on each side.

        Returns:
            The minimum and maximum LPS corners in mm, shape (2, 3).
        """
        return get_mask_bounds(self.grid, self.mask, margin_mm)

    def contains(self, positions: np.ndarray, *, interior: bool = False) -> np.ndarray:
        """Test whether points lie in the mask.

        Args:
            positions: LPS coordinates in mm, shape (..., 3).
            interior: Whether to erode the mask by 2 voxels, which excludes the chest wall.

        Returns:
            Booleans, shape (...).
        """
        mask = (
            ndimage.binary_erosion(self._search_mask, iterations=2)
            if interior
            else self._search_mask
        )
        voxels = np.moveaxis(self.grid.world_to_voxel(positions), -1, 0)
        return ndimage.map_coordinates(mask, voxels, order=0, mode="nearest")

    def touches_spheres(self, positions: np.ndarray, radii_mm: np.ndarray) -> np.ndarray:
        """Test whether spheres have their centre, or part of their surface, in the mask.

        Args:
            positions: The centres in LPS mm, shape (n, 3).
            radii_mm: Shape (n,).

        Returns:
            Booleans, shape (n,).
        """
        surfaces = positions[:, None] + radii_mm[:, None, None] * make_uniform_directions(3, 48)
        return self.contains(positions) | self.contains(surfaces).any(1)


def find_lungs(scan: Scan, name: object = "The scan", *, trust_orientation: bool = False) -> Lungs:
    """Segment the lungs: their air, closed to include vessels and nodules.

    Args:
        scan: A chest CT.
        name: The scan's path, or what error messages should call it.
        trust_orientation: Skip the check of the header's orientation against the anatomy.

    Returns:
        The lung mask, without pleural air, on a grid of 2 mm (4 mm for coarse scans).

    Raises:
        InputError: If the scan shows no lungs, or its anatomy contradicts its header.
    """
    grid = _resample_for_mask(scan)
    voxel_mm = grid.spacing[0]
    in_fov = ~find_outside_fov(grid.hu)
    coarse = grid if voxel_mm == air_regions.VOXEL_MM else resample_scan(grid, air_regions.VOXEL_MM)
    cores = resample_mask(
        grid, coarse, air_regions.label_air_cores(coarse.hu, resample_mask(coarse, grid, in_fov))
    )
    mask = np.zeros(grid.hu.shape, bool)
    if (cores == air_regions.LUNG).any():
        box = get_bounding_box(cores == air_regions.LUNG, round(40 / voxel_mm))
        mask[box] = _grow_cores(cores[box], grid.hu[box], in_fov[box], voxel_mm)
    if mask.sum() * voxel_mm**3 / 1000 < MIN_VOLUME_ML:
        raise InputError(
            f"{name} shows no lungs: there is no region of lung density of {MIN_VOLUME_ML:g} ml or "
            "more inside the body. Use a chest CT."
        )
    return _finalise_mask(Lungs(grid, mask), in_fov, name, trust_orientation)


def read_lungs(
    path: str | Path, scan: Scan, name: object = "The scan", *, trust_orientation: bool = False
) -> Lungs:
    """Read another tool's lung mask, and close it to include vessels and nodules.

    Args:
        path: A NIfTI, MetaImage or NRRD label map on any grid, with 0 as its background. Labels
            and islands that are not lung are left out, and named in the notes.
        scan: The chest CT that the mask was made from.
        name: The scan's path, or what error messages should call it.
        trust_orientation: Skip the check of the header's orientation against the anatomy.

    Returns:
        The lung mask, without pleural air, on a grid of 2 mm (4 mm for coarse scans).

    Raises:
        InputError: If the file is not a mask of this scan's lungs, or the scan's anatomy
            contradicts its header.
    """
    grid = _resample_for_mask(scan)
    mask, notes = read_mask(Path(path).expanduser(), grid)
    lungs = Lungs(grid, _close_lungs(mask, grid.spacing[0], rim=0), margin=1, source_notes=notes)
    return _finalise_mask(lungs, ~find_outside_fov(grid.hu), name, trust_orientation)


def _finalise_mask(
    lungs: Lungs, in_fov: np.ndarray, name: object, trust_orientation: bool
) -> Lungs:
    """Check the scan's orientation, and remove pleural air from the mask."""
    notes = () if trust_orientation else check_orientation(lungs.grid, lungs.mask, in_fov, name)
    mask, air_notes = remove_pleural_air(lungs.grid, lungs.mask, lungs.midline_x)
    notes += lungs.source_notes + air_notes
    return replace(lungs, mask=mask, source_notes=notes, cavity=lungs.mask)


def _resample_for_mask(scan: Scan) -> Scan:
    return resample_scan(scan, VOXEL_MM * (2 if np.median(scan.spacing) >= COARSE_PIXEL_MM else 1))


def _grow_cores(
    labels: np.ndarray, hu: np.ndarray, in_fov: np.ndarray, voxel_mm: float
) -> np.ndarray:
    for max_hu, distance_mm in GROWTH_STAGES:
        labels = propagate_labels(labels, in_fov & (hu < max_hu), round(distance_mm / voxel_mm))
    # A rim of one voxel includes the lesions on the chest wall.
    mask = _close_lungs(labels == air_regions.LUNG, voxel_mm, rim=1)
    # Remove the airways again, then fill the holes that the lung encloses.
    return close_mask(mask & (labels != air_regions.OTHER), 0) & dilate_mask(in_fov, 1)


def _close_lungs(lung: np.ndarray, voxel_mm: float, rim: int) -> np.ndarray:
    """Close each lung separately, so that the mediastinum is not filled."""
    return np.logical_or.reduce(
        [close_mask(side, CLOSING_MM / voxel_mm, rim) for side in split_sides(lung)]
    )
