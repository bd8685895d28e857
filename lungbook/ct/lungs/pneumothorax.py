"""Detect pleural air within a lung mask.

Pleural air, bullae and emphysema have the same density. Emphysema contains vessels and septa. A
bulla has none, and is spherical. Pleural air has none, and forms a crescent along the pleura.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from lungbook.ct.lungs.morphology import (
    close_mask,
    dilate_mask,
    erode_mask,
    fill_between,
    get_bounding_box,
    label_components,
    open_mask,
    propagate_labels,
)
from lungbook.ct.lungs.sides import find_midline_column
from lungbook.ct.scan import Scan

CORE_MAX_HU = -960
"""After smoothing. A sharp kernel's noise, clipped at -1024 HU, raises air to about -975."""
AIR_MAX_HU = -940
VESSEL_MIN_HU = -900
WALL_MIN_HU = -400
MIN_CORE_ML = 5.0
MAX_POCKET_COUNT = 8
MIN_CONTRAST_HU = 40
MAX_VESSEL_FRACTION = 0.015
"""Simulated pleural air has up to 0.01, and confluent emphysema 0.02 or more."""
MIN_PLEURAL_FRACTION = 0.42
MIN_FLATNESS = 8.0
"""Simulated bullae have up to 6."""
MIN_COLLAPSE_ML = 500.0
MIN_AMBIGUOUS_ML = 30.0


@dataclass(frozen=True, eq=False)
class AirPocket:
    """A connected region of the mask that is as dark as air.

    Attributes:
        box: The slices of the grid that hold it.
        mask: Its voxels within `box`.
        volume_ml: Its volume.
        contrast_hu: By how much its median is below that of the rest of the lungs.
        vessel_fraction: The fraction of its interior that is vessels or septa.
        pleural_fraction: The fraction of its surface that lies on the pleura.
        flatness: Its volume over that of the largest sphere within it; 4 for a hemisphere.
        is_central: Whether it lies where the trachea and bronchi do.
    """

    box: tuple[slice, ...]
    mask: np.ndarray
    volume_ml: float
    contrast_hu: float
    vessel_fraction: float
    pleural_fraction: float
    flatness: float
    is_central: bool

    @property
    def is_pleural(self) -> bool:
        """Whether it has the shape, density and lack of vessels of a pneumothorax."""
        # Around a collapsed lung the air is thick, but nearly all of its surface is pleura.
        if self.pleural_fraction > 0.9:
            has_pleural_shape = self.volume_ml >= MIN_COLLAPSE_ML
        else:
            is_flat = self.flatness >= MIN_FLATNESS
            has_pleural_shape = is_flat and self.pleural_fraction >= MIN_PLEURAL_FRACTION
        is_avascular = self.vessel_fraction <= MAX_VESSEL_FRACTION
        return has_pleural_shape and is_avascular and self.contrast_hu >= MIN_CONTRAST_HU

    @property
    def is_ambiguous(self) -> bool:
        """Whether it may be either a bulla or loculated pleural air."""
        may_be_pleural = self.pleural_fraction >= 0.25 and self.vessel_fraction <= 0.05
        return may_be_pleural and self.volume_ml >= MIN_AMBIGUOUS_ML and not self.is_pleural


def remove_pleural_air(
    grid: Scan, mask: np.ndarray, midline_x: float
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Remove pleural air from a lung mask.

    Args:
        grid: The scan on an isotropic grid along z, y and x.
        mask: Its lungs, which may include pleural air.
        midline_x: The LPS x in mm between the right lung and the left.

    Returns:
        The mask without pleural air, and notes on that air and on any that may be a bulla.
    """
    pockets = _find_air_pockets(grid, mask)
    notes = []
    pleural = [pocket for pocket in pockets if pocket.is_pleural]
    # Central air alone is an airway that the mask includes: it too is avascular and not round.
    if not all(pocket.is_central for pocket in pleural):
        air = _extend_along_pleura(grid, mask, pleural)
        notes.append(
            f"There seems to be pleural air (pneumothorax): {_format_volumes(grid, air, midline_x)}"
            ". It is left out of the lung mask and the densities."
        )
        mask = _subtract_air(grid.hu, mask, air)
    if ambiguous := [pocket for pocket in pockets if pocket.is_ambiguous and not pocket.is_central]:
        volumes = _format_volumes(grid, _merge_pockets(ambiguous, mask.shape), midline_x)
        notes.append(
            f"Air at the pleura may be bullae or a pneumothorax, which cannot be told apart here: "
            f"{volumes}. It is counted as lung, and raises LAA-950."
        )
    return mask, tuple(notes)


def _format_volumes(grid: Scan, air: np.ndarray, midline_x: float) -> str:
    # By partial volume, the voxels adjacent to the air are about half air.
    column_ml = (air.sum((0, 1)) + dilate_mask(air, 1).sum((0, 1))) / 2 * grid.spacing.prod() / 1000
    is_left = grid.voxel_to_world(np.outer(np.arange(len(column_ml)), [0, 0, 1]))[:, 0] > midline_x
    side_ml = {"right": column_ml[~is_left].sum(), "left": column_ml[is_left].sum()}
    # Air on one side can bulge a little across the midline.
    return " and ".join(
        f"about {volume_ml / 1000:.2f} l on the {side}"
        for side, volume_ml in side_ml.items()
        if volume_ml > 0.1 * column_ml.sum()
    )


def _merge_pockets(pockets: list[AirPocket], shape: tuple[int, ...]) -> np.ndarray:
    air = np.zeros(shape, bool)
    for pocket in pockets:
        air[pocket.box] |= pocket.mask
    return air


def _find_air_pockets(grid: Scan, mask: np.ndarray) -> list[AirPocket]:
    """Return the largest regions of `mask` that have air density and are 10 mm thick."""
    box, voxel_mm = get_bounding_box(mask), grid.spacing[0]
    labels = np.zeros(mask.shape, np.int32)
    smoothed = ndimage.uniform_filter(grid.hu[box], 3) if voxel_mm < 3 else grid.hu[box]
    cores = open_mask(mask[box] & (smoothed < CORE_MAX_HU), 1)
    labels[box] = label_components(cores, MIN_CORE_ML * 1000 / voxel_mm**3)
    pocket_count = min(labels[box].max(), MAX_POCKET_COUNT)
    if not pocket_count:
        return []
    parenchyma = erode_mask(mask, 2) & (grid.hu < WALL_MIN_HU)
    _, y, x = np.ogrid[tuple(slice(size) for size in mask.shape)]
    relative_y = (y - box[1].start) / (box[1].stop - box[1].start)
    near_midline = np.abs(x - find_midline_column(mask, grid.hu)) * voxel_mm < 20
    central = fill_between(parenchyma & ~dilate_mask(labels > 0, 3), 2) | near_midline
    central &= (relative_y > 0.2) & (relative_y < 0.8)
    return [
        _measure_pocket(grid, mask, labels == label, parenchyma, central)
        for label in range(1, pocket_count + 1)
    ]


def _measure_pocket(
    grid: Scan, mask: np.ndarray, core: np.ndarray, parenchyma: np.ndarray, central: np.ndarray
) -> AirPocket:
    other_hu, box = grid.hu[parenchyma & ~core], get_bounding_box(core, 8)
    hu, mask, core = grid.hu[box], mask[box], core[box]
    air = propagate_labels(core, mask & (hu < AIR_MAX_HU), 3)
    surface = dilate_mask(air, 3) & ~dilate_mask(air, 2)
    radius = 2 * max(ndimage.distance_transform_edt(air[::2, ::2, ::2]).max(), 1)
    return AirPocket(
        box,
        air,
        volume_ml=air.sum() * grid.spacing.prod() / 1000,
        contrast_hu=np.median(other_hu) - np.median(hu[core]) if len(other_hu) else 0,
        vessel_fraction=np.mean(hu[erode_mask(close_mask(air, 2), 1)] > VESSEL_MIN_HU),
        pleural_fraction=np.mean((~mask | (hu > WALL_MIN_HU))[surface]),
        is_central=central[box][core].mean() >= 0.8,
        flatness=air.sum() / (4 / 3 * np.pi * radius**3),
    )


def _extend_along_pleura(grid: Scan, mask: np.ndarray, pockets: list[AirPocket]) -> np.ndarray:
    """Grow the pockets into the edges of the crescent that are too thin to have a core."""
    air = _merge_pockets(pockets, mask.shape)
    subpleural = mask & ~erode_mask(mask, 10 / grid.spacing[0])
    return propagate_labels(air, subpleural & (grid.hu < AIR_MAX_HU), round(100 / grid.spacing[0]))


def _subtract_air(hu: np.ndarray, mask: np.ndarray, air: np.ndarray) -> np.ndarray:
    """Remove `air`, its partial-volume voxels and the adjacent rim of chest wall from `mask`."""
    # Dense voxels stay, so that a nodule on the visceral pleura is still searched.
    lung = mask & ~(dilate_mask(air, 1.5) & (hu < -700))
    return lung & (open_mask(lung, 2) | ~dilate_mask(air, 4))
