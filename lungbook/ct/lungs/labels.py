"""Select the labels and connected components of an external label map that are lung."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from lungbook.ct.lungs.morphology import dilate_mask, erode_mask, fill_between, label_components
from lungbook.ct.lungs.notes import SOLID_MIN_HU
from lungbook.ct.lungs.sides import find_midline_column
from lungbook.ct.scan import Scan

MAX_LUNG_LABELS = 24
"""Enough for the twenty segments of the lungs. A map with more labels holds other organs."""
LOBE_COUNT = 5
MIN_LOBE_ML = 100
MAX_AIRWAY_ML = 120
MIN_ISLAND_ML = 1.0
GAS_MAX_HU = -900


@dataclass(frozen=True, eq=False)
class Region:
    """One label, or one connected component, of a label map.

    Attributes:
        indices: The z, y and x indices of its voxels.
        volume_ml: Its volume.
        parenchyma_count: How many of its voxels have the density of healthy lung.
        air_fraction: The fraction of it that is not solid.
        air_hu: The median of the interior of that air; NaN if it has no interior.
        vessel_fraction: The fraction of its interior that is 100 HU denser than `air_hu`.
    """

    indices: tuple[np.ndarray, ...]
    volume_ml: float
    parenchyma_count: int
    air_fraction: float
    air_hu: float
    vessel_fraction: float

    @property
    def contains_air(self) -> bool:
        """Whether at least a quarter of the region is air, and that air has an interior."""
        return self.air_fraction >= 0.25 and not np.isnan(self.air_hu)

    @property
    def is_airway(self) -> bool:
        """Whether the region is smaller and less dense than any lobe."""
        is_dark = self.air_fraction > 0.5 and self.air_hu < GAS_MAX_HU
        return is_dark and self.volume_ml < MAX_AIRWAY_ML

    def is_aerated_lung(self, lung_hu: float) -> bool:
        """Test whether the region is aerated lung.

        Emphysema has the density of bowel gas or ambient air, but has vessels and no solid content.

        Args:
            lung_hu: The median HU of the air in the reference lung.

        Returns:
            True for normal or emphysematous lung.
        """
        if not self.contains_air or self.is_airway:
            return False
        is_dark = self.air_hu < min(GAS_MAX_HU, lung_hu - 25)
        return not is_dark or (self.air_fraction > 0.75 and self.vessel_fraction > 0.01)


def select_lung_labels(labels: np.ndarray, grid: Scan) -> tuple[list[int], list[int]]:
    """Sort a label map's labels into lung, consolidated lobes included, and other organs.

    Args:
        labels: Non-negative integers on the voxels of `grid`, of which some are not 0.
        grid: The scan on an isotropic grid along z, y and x.

    Returns:
        The lung's labels, and the other organs'. An airway's label is in neither list.
    """
    regions = _measure_regions(labels, grid)
    aerated = _select_aerated(regions)
    others = [label for label in regions if label not in aerated and not regions[label].is_airway]
    if not others:
        return aerated, []
    lung = np.isin(labels, aerated)
    column = find_midline_column(lung, grid.hu)
    consolidated = [
        label for label in others if _completes_lobes(label, regions[label], aerated, column)
    ]
    if len(regions) <= MAX_LUNG_LABELS:
        consolidated += _select_consolidated(
            {label: regions[label] for label in others}, lung, grid.hu
        )
    return sorted({*aerated, *consolidated}), sorted(set(others) - set(consolidated))


def remove_islands(mask: np.ndarray, grid: Scan) -> np.ndarray:
    """Remove the connected components of a mask that are not lung.

    Args:
        mask: A lung mask that is not empty, on the voxels of `grid`.
        grid: The scan on an isotropic grid along z, y and x.

    Returns:
        The mask without islands in the room's air, the table, the bowel or the chest wall.
    """
    min_voxel_count = MIN_ISLAND_ML * 1000 / grid.spacing.prod()
    components = label_components(mask, min_voxel_count)
    regions = _measure_regions(components, grid)
    if not regions:
        return mask
    aerated = _select_aerated(regions)
    others = {label: region for label, region in regions.items() if label not in aerated}
    lung = np.isin(components, aerated)
    near_lung = dilate_mask(lung, 2)
    # A fissure or a vessel can detach a solid fragment. Adjacent air may be bowel gas.
    fragments = [
        label
        for label, region in others.items()
        if near_lung[region.indices].any() and not region.contains_air
    ]
    small_components = mask & near_lung & (components == 0)
    consolidated = _select_consolidated(others, lung, grid.hu)
    return lung | small_components | np.isin(components, fragments + consolidated)


def _measure_regions(labels: np.ndarray, grid: Scan) -> dict[int, Region]:
    regions = {}
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        if box is None:
            continue
        inside, hu = labels[box] == label, grid.hu[box]
        air = inside & (hu < SOLID_MIN_HU)
        air_values = hu[erode_mask(air, 1)]
        air_hu = np.median(air_values) if len(air_values) else np.nan
        interior = erode_mask(inside, 2)
        offsets = zip(np.nonzero(inside), box, strict=True)
        regions[label] = Region(
            indices=tuple(index + axis.start for index, axis in offsets),
            volume_ml=inside.sum() * grid.spacing.prod() / 1000,
            parenchyma_count=int(np.sum(air & (hu > -960))),
            air_fraction=air.sum() / inside.sum(),
            air_hu=air_hu,
            vessel_fraction=np.sum(hu[interior] > air_hu + 100) / max(interior.sum(), 1),
        )
    return regions


def _select_aerated(regions: dict[int, Region]) -> list[int]:
    """Select the region with the most parenchyma, and the regions that are similarly aerated."""
    reference = max(regions.values(), key=lambda region: region.parenchyma_count)
    return [
        label
        for label, region in regions.items()
        if region is reference or region.is_aerated_lung(reference.air_hu)
    ]


def _select_consolidated(regions: dict[int, Region], lung: np.ndarray, hu: np.ndarray) -> list[int]:
    """Select the solid regions outside the mediastinum whose mirror image is aerated lung."""
    if not regions:
        return []
    column, between_lungs = find_midline_column(lung, hu), fill_between(lung, 2)
    labels = []
    for label, region in regions.items():
        z, y, x = region.indices
        mirrors_lung = lung[z, y, np.clip(2 * column - x, 0, lung.shape[2] - 1)].mean() > 0.4
        is_soft_tissue = SOLID_MIN_HU < np.median(hu[region.indices]) < 120
        if mirrors_lung and is_soft_tissue and between_lungs[region.indices].mean() < 0.5:
            labels.append(label)
    return labels


def _completes_lobes(label: int, region: Region, aerated: list[int], midline_column: int) -> bool:
    """Return whether a region is a missing one of five consecutively numbered lobes."""
    is_in_sequence = 3 <= len(aerated) < LOBE_COUNT and np.ptp([*aerated, label]) < LOBE_COUNT
    left_fraction = np.mean(region.indices[2] > midline_column)
    is_unilateral = not 0.1 < left_fraction < 0.9
    return bool(is_in_sequence and is_unilateral and region.volume_ml >= MIN_LOBE_ML)
