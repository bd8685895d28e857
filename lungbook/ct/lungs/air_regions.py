"""Classify the air in a scan as lung or other.

The air is split at its constrictions into 3D regions: ambient air, table foam, each lung and bowel
loops. Each region is classified as a whole, so a leak between two does not merge them. Volumes
refer to the regions' eroded cores, which are about half of the full volume.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from lungbook.ct.lungs.morphology import (
    cast_rays,
    dilate_mask,
    erode_mask,
    fill_between,
    label_components,
    open_mask,
    propagate_labels,
)

VOXEL_MM = 4.0
VOXEL_ML = VOXEL_MM**3 / 1000
WALL_MIN_HU = -500
FOAM_MAX_HU = -890
"""Most lung is above this, and most table foam below."""
PURE_AIR_MAX_HU = -970
LUNG, OTHER = 1, 2
ANGLES = np.linspace(0, np.pi, 8, endpoint=False)
AXIAL_DIRECTIONS = np.column_stack([0 * ANGLES, np.sin(ANGLES), np.cos(ANGLES)])
"""Axial unit vectors that span a half circle."""


@dataclass(frozen=True, eq=False)
class AirRegion:
    """The core of one connected region of air.

    Attributes:
        label: Its value in the label map.
        sample: The indices of up to 64 of its voxels, shape (n, 3).
        volume_ml: Its volume.
        hu: Its median.
        enclosure: The fraction of `sample` that has the body on two opposite sides: near 0 for
            ambient air, and 1 for a lung unless the field of view truncates it.
        vessel_fraction: The fraction of its voxels that are local maxima along z.
        is_uniform: Whether it has a constant cross-section through the scan, as a mattress has.
    """

    label: int
    sample: np.ndarray
    volume_ml: float
    hu: float
    enclosure: float
    vessel_fraction: float
    is_uniform: bool

    @property
    def has_vessels(self) -> bool:
        """Whether the region has the texture of vessels."""
        return self.vessel_fraction > 0.015

    @property
    def is_enclosed(self) -> bool:
        """Whether the body surrounds nearly all of the region."""
        return self.enclosure > 0.9

    @property
    def mean_z(self) -> float:
        """The mean z index."""
        return float(self.sample[:, 0].mean())

    @property
    def is_inside_body(self) -> bool:
        """Whether it is inside the body. The nearer `hu` is to air, the more enclosure it needs."""
        if self.hu < PURE_AIR_MAX_HU:
            return self.enclosure > 0.6
        if self.hu < FOAM_MAX_HU:
            return self.enclosure > (0.15 if self.has_vessels else 0.35)
        return self.enclosure > (0.03 if self.has_vessels else 0.1)

    @property
    def is_lung_like(self) -> bool:
        """Whether its own density, volume and enclosure are those of a lung."""
        if not self.has_vessels:  # A phantom's lung, or one blurred by very thick slices.
            return (
                self.is_inside_body
                and self.hu > -960
                and self.volume_ml > 100
                and not self.is_uniform
            )
        # A low-density region must be larger than a bowel loop, whose folds resemble vessels.
        return self.is_inside_body and self.volume_ml > (300 if self.hu < -930 else 25)


def label_air_cores(hu: np.ndarray, in_fov: np.ndarray) -> np.ndarray:
    """Classify the core of each air region.

    Args:
        hu: The scan on a grid of `VOXEL_MM`, shape (z, y, x).
        in_fov: The voxels within the field of view, of the same shape.

    Returns:
        A uint8 label map of the same shape: `LUNG` or `OTHER` in each core, and 0 elsewhere.
    """
    solid = in_fov & (hu > WALL_MIN_HU)
    airways = _segment_airways(hu, in_fov, solid)
    labels = _label_regions(hu, in_fov, solid | dilate_mask(airways, 1))
    regions = _measure_regions(labels, hu, solid)
    classes = np.full(labels.max() + 1, OTHER, np.uint8)
    classes[0] = 0
    classes[_select_lung_labels(regions, labels)] = LUNG
    return np.where(airways, np.uint8(OTHER), classes[labels])


def _segment_airways(hu: np.ndarray, in_fov: np.ndarray, solid: np.ndarray) -> np.ndarray:
    """Segment long tubes of pure air, since the tracheal wall can be too thin to threshold."""
    # Require tissue in front and behind, or a mouth or tracheostomy connects them to ambient air.
    components = label_components(in_fov & fill_between(solid, 1) & (hu < -900), 2 / VOXEL_ML)
    directions = np.vstack([AXIAL_DIRECTIONS, -AXIAL_DIRECTIONS])
    tubes = []
    for label, voxels in _iterate_regions(components):
        is_long = np.ptp(voxels[:, 0]) * VOXEL_MM > 20
        if is_long and len(voxels) * VOXEL_ML < 100:
            hits_wall = cast_rays(solid, _subsample_voxels(voxels), directions, 28 / VOXEL_MM)
            if hits_wall.mean() > 0.75 and np.median(hu[tuple(voxels.T)]) < -930:
                tubes.append(label)
    return np.isin(components, tubes)


def _label_regions(hu: np.ndarray, in_fov: np.ndarray, solid: np.ndarray) -> np.ndarray:
    """Return a label map with one label for the core of each air region."""
    # Partial volume blurs a thin wall, such as the diaphragm, to a ridge below the threshold.
    z_ridge = _compute_ridge(hu, 0)
    ridge = (z_ridge > 150) | (_compute_ridge(hu, 1) > 150) | (_compute_ridge(hu, 2) > 150)
    wall = solid | (in_fov & ridge)
    core = erode_mask(~wall, 1) & in_fov
    # Label wide regions first, so that a leak of up to 20 mm connects nothing. Only thick
    # structures bound them, since vessels would fragment a lung.
    boundary = (wall | (in_fov & (z_ridge > 60))).astype(np.uint8)
    sheets = ndimage.convolve(boundary, np.ones((3, 3, 3)), mode="nearest") >= 9
    wide = label_components(core & erode_mask(~sheets, 2.3), 10 / VOXEL_ML)
    wide = propagate_labels(wide, core, max(hu.shape))
    narrow = label_components(core & (wide == 0), 0.2 / VOXEL_ML)
    return np.where(narrow > 0, narrow + wide.max(), wide)


def _measure_regions(labels: np.ndarray, hu: np.ndarray, solid: np.ndarray) -> list[AirRegion]:
    # Opening separates the body from the table's shell and from blankets.
    body = label_components(open_mask(solid, 1), 1) == 1
    is_vessel = _compute_ridge(hu, 0) > 30
    regions = []
    for label, voxels in _iterate_regions(labels):
        sample, indices = _subsample_voxels(voxels), tuple(voxels.T)
        forward_hits = cast_rays(body, sample, AXIAL_DIRECTIONS, 300 / VOXEL_MM)
        backward_hits = cast_rays(body, sample, -AXIAL_DIRECTIONS, 300 / VOXEL_MM)
        footprint = np.zeros(hu.shape[1:], bool)
        footprint[indices[1:]] = True
        region = AirRegion(
            label,
            sample,
            volume_ml=len(voxels) * VOXEL_ML,
            hu=np.median(hu[indices]),
            enclosure=(forward_hits & backward_hits).any(1).mean(),
            vessel_fraction=is_vessel[indices].mean(),
            is_uniform=len(voxels) > 0.6 * len(hu) * footprint.sum(),
        )
        regions.append(region)
    return regions


def _select_lung_labels(regions: list[AirRegion], labels: np.ndarray) -> list[int]:
    """Classify large regions by their own features, and small ones also by their position."""
    enclosed = [region for region in regions if region.is_enclosed]
    lung_like = [region for region in regions if region.is_lung_like]
    # Lungs without parenchymal density or vessels are still larger than any bowel loop.
    lung_like = lung_like or [region for region in enclosed if region.volume_ml > 500]
    if not lung_like:
        return []
    reference = max(lung_like, key=lambda region: region.volume_ml * region.enclosure)
    min_hu = min(-910, reference.hu - 40)
    similar = [region for region in regions if region.hu > min_hu]
    # Air under a blanket resembles a truncated lung, but is less dense than the reference.
    accepted = [region for region in lung_like if region.is_enclosed or region in similar]
    # A narrow field of view may show no chest wall around the other lung.
    if reference.enclosure < 0.5:
        vascular = [region for region in similar if region.has_vessels]
        accepted += [region for region in vascular if abs(region.hu - reference.hu) < 40]
    selected = [region.label for region in accepted if region.volume_ml > 0.2 * reference.volume_ml]
    selected += _select_fragments(similar, labels, np.isin(labels, selected))
    similar_enclosed = [region.label for region in enclosed if region in similar]
    cranial_sign = _find_cranial_sign(np.isin(labels, selected + similar_enclosed))
    return selected + _select_apices_and_bullae(enclosed, np.isin(labels, selected), cranial_sign)


def _select_fragments(similar: list[AirRegion], labels: np.ndarray, lung: np.ndarray) -> list[int]:
    """Select the fragments that vessels or the field of view have separated from a lung."""
    touching = np.unique(labels[dilate_mask(lung, 1)])
    base = np.quantile(np.nonzero(lung)[0], 0.2)
    selected = []
    for region in similar:
        # A bowel loop with gas bubbles has similar features, but is small or caudal.
        bowel = region.is_enclosed and (region.volume_ml < 20 or region.mean_z < base)
        is_plausible = region.label in touching or (region.volume_ml > 10 and not bowel)
        if region.has_vessels and region.is_inside_body and is_plausible:
            selected.append(region.label)
    return selected


def _select_apices_and_bullae(
    enclosed: list[AirRegion], lung: np.ndarray, cranial_sign: int
) -> list[int]:
    """Select regions above a lung, or large and level with one. Gas lies below or between them."""
    base, top = np.quantile(np.nonzero(lung)[0], [0.2, 0.8])
    directions = np.array([[-cranial_sign, 0, 0], [0, 0, 1], [0, 0, -1]])
    selected = []
    for region in enclosed:
        below, left, right = cast_rays(lung, region.sample, directions, 100 / VOXEL_MM).T
        on_top = (below & ~(left & right)).mean() > 0.6
        if on_top or (region.volume_ml > 200 and base < region.mean_z < top):
            selected.append(region.label)
    return selected


def _find_cranial_sign(lung: np.ndarray) -> int:
    """Return the sign of the cranial direction: -1 if the lungs are clearly wider at high z."""
    heights, _, columns = np.nonzero(lung)
    low, high = np.quantile(heights, [0.15, 0.85])
    return -1 if np.ptp(columns[heights >= high]) > 1.1 * np.ptp(columns[heights <= low]) else 1


def _compute_ridge(hu: np.ndarray, axis: int) -> np.ndarray:
    """Return each voxel minus the maximum of the two voxels 8 mm from it along `axis`."""
    ridge = np.zeros_like(hu)
    planes = np.moveaxis(hu, axis, 0)
    np.moveaxis(ridge, axis, 0)[2:-2] = planes[2:-2] - np.maximum(planes[:-4], planes[4:])
    return ridge


def _iterate_regions(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for label, indices in ndimage.value_indices(labels, ignore_value=0).items():
        yield label, np.column_stack(indices)


def _subsample_voxels(voxels: np.ndarray) -> np.ndarray:
    return voxels[:: 1 + len(voxels) // 64]
