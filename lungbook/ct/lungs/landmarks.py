"""Anatomical measurements that show the direction of each axis of a chest.

Arrays are (z, y, x) on a grid of `VOXEL_MM`. Each `measure_` function is positive if its axis runs
as in LPS, negative if it is reversed, and 0 if its landmark is not in view. None uses the table or
gravity, so prone and supine patients measure alike.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from lungbook.ct.lungs.morphology import erode_mask, fill_between, fill_forward

VOXEL_MM = 4.0
VOXEL_ML = VOXEL_MM**3 / 1000
PIXEL_CM2 = VOXEL_MM**2 / 100
BONE_MIN_HU = 150
SOFT_TISSUE_MIN_HU = -30
"""Fat is below this."""


@dataclass(frozen=True, eq=False)
class Thorax:
    """A chest with two lungs side by side along x.

    Attributes:
        hu: The scan, with air where it was not measured.
        lung: The lung mask.
        midline_column: The column between the lungs.
    """

    hu: np.ndarray
    lung: np.ndarray
    midline_column: int

    @cached_property
    def indices(self) -> tuple[np.ndarray, ...]:
        """The z, y and x indices, as arrays that broadcast."""
        return tuple(np.ogrid[tuple(slice(size) for size in self.lung.shape)])

    @cached_property
    def relative_zy(self) -> list[np.ndarray]:
        """The z and y indices, scaled so that the lungs span 0 to 1."""
        bounds = np.quantile(np.nonzero(self.lung)[:2], [0.005, 0.995], axis=1).T
        return [
            (index - low) / max(high - low, 1)
            for index, (low, high) in zip(self.indices[:2], bounds, strict=True)
        ]

    @cached_property
    def is_left(self) -> np.ndarray:
        """A mask of the columns left of the midline, which broadcasts to the volume."""
        return self.indices[2] > self.midline_column

    @cached_property
    def is_central(self) -> np.ndarray:
        """A mask of the columns within 40 mm of the midline, which broadcasts to the volume."""
        return np.abs(self.indices[2] - self.midline_column) * VOXEL_MM <= 40

    @cached_property
    def cavity(self) -> np.ndarray:
        """The rows that cross both lungs, from one lateral chest wall to the other."""
        right, left = self.lung & ~self.is_left, self.lung & self.is_left
        return fill_forward(right, 2) & fill_forward(left, 2, reverse=True)

    @cached_property
    def mediastinum(self) -> np.ndarray:
        """The voxels of `cavity` that are not lung."""
        return self.cavity & ~self.lung

    @cached_property
    def bone(self) -> np.ndarray:
        """Bone and contrast medium near the midline. The erosion removes the table's shell."""
        return (self.hu > BONE_MIN_HU) & erode_mask(self.hu > -700, 2) & self.is_central

    @cached_property
    def bone_areas_cm2(self) -> tuple[float, float]:
        """The area of `bone` that 80% of the lungs' slices have at high y, and at low y."""
        y, has_lung = self.relative_zy[1], self.lung.any((1, 2))
        counts = [(self.bone & end).sum((1, 2))[has_lung] for end in (y > 0.7, y < 0.3)]
        posterior, anterior = np.quantile(counts, 0.2, axis=1) * PIXEL_CM2
        return posterior, anterior

    @cached_property
    def airway(self) -> np.ndarray:
        """Air in the middle of the mediastinum, in slices that hold 0.8 cm² of it or more."""
        y = self.relative_zy[1]
        air = (self.hu < -800) & self.mediastinum & self.is_central & (y > 0.2) & (y < 0.8)
        return air & (air.sum((1, 2), keepdims=True) * PIXEL_CM2 >= 0.8)


def measure_spine(thorax: Thorax) -> float:
    """Measure the y direction: the spine has a larger cross-section than the sternum.

    Args:
        thorax: The chest to measure.

    Returns:
        The posterior-anterior contrast of bone area, in (-1, 1).
    """
    return _compute_contrast(*thorax.bone_areas_cm2, floor=2)


def measure_lung_height(thorax: Thorax) -> float:
    """Measure the y direction: the lungs are taller at the posterior costophrenic recesses.

    Args:
        thorax: The chest to measure.

    Returns:
        The posterior minus the anterior lung height, in mm.
    """
    heights, y = thorax.lung.any(2).sum(0), thorax.relative_zy[1].ravel()
    posterior, anterior = np.interp([0.82, 0.18], y, heights)
    return float((posterior - anterior) * VOXEL_MM)


def measure_lung_volume(thorax: Thorax) -> float:
    """Measure the y direction: the heart displaces the anterior lung.

    Args:
        thorax: The chest to measure.

    Returns:
        The posterior-anterior contrast of lung volume, in (-1, 1).
    """
    counts, y = thorax.lung.sum((0, 2)), thorax.relative_zy[1].ravel()
    return _compute_contrast(counts[y > 0.6].sum(), counts[y < 0.4].sum(), floor=100 / VOXEL_ML)


def measure_junction(thorax: Thorax) -> float:
    """Measure the y direction: the lungs nearly meet at the sternum, but not at the spine.

    Args:
        thorax: The chest to measure.

    Returns:
        The posterior minus the anterior gap between the lungs, in mm.
    """
    gaps, y = thorax.mediastinum.sum(2), thorax.relative_zy[1][..., 0]
    samples = [gaps[thorax.cavity.any(2) & end] for end in (y > 0.75, y < 0.25)]
    if min(map(len, samples)) < 30:
        return 0.0
    posterior, anterior = (np.quantile(sample, 0.15) for sample in samples)
    return float((posterior - anterior) * VOXEL_MM)


def measure_diaphragm(thorax: Thorax) -> float:
    """Measure the z direction: the lung bases are concave, and the apices convex.

    Args:
        thorax: The chest to measure.

    Returns:
        The inferior-superior contrast of concavity volume, in (-1, 1).
    """
    lung = thorax.lung
    concavity = (fill_between(lung, 2) | fill_between(lung, 1)) & ~lung
    lung_above, lung_below = fill_forward(lung, 0, reverse=True), fill_forward(lung, 0)
    at_base, at_apex = concavity & lung_above & ~lung_below, concavity & lung_below & ~lung_above
    return _compute_contrast(at_base.sum(), at_apex.sum(), floor=300 / VOXEL_ML)


def measure_taper(thorax: Thorax) -> float:
    """Measure the z direction: the thoracic cavity narrows towards the apices.

    Args:
        thorax: The chest to measure.

    Returns:
        The width of the lower third minus that of the upper third, in mm.
    """
    widths = thorax.cavity.sum(2).max(1)
    widths = widths[widths > 0]
    if len(widths) < 9:
        return 0.0
    lower, _, upper = np.array_split(widths, 3)
    return float((np.median(lower) - np.median(upper)) * VOXEL_MM)


def measure_trachea(thorax: Thorax) -> float:
    """Measure the z direction: the trachea and main bronchi lie between the upper lungs.

    Args:
        thorax: The chest to measure.

    Returns:
        The superior-inferior contrast of the number of slices with an airway, in (-1, 1).
    """
    z = thorax.relative_zy[0].ravel()[thorax.airway.any((1, 2))]
    return _compute_contrast(len(z[z > 0.5]), len(z[z < 0.5]), floor=5)


def measure_descending_aorta(thorax: Thorax) -> float:
    """Measure the x direction: the descending aorta lies left of the vertebral bodies.

    Args:
        thorax: The chest to measure.

    Returns:
        The left-right contrast of the number of slices with more soft tissue, in (-1, 1).
    """
    (z, y), x = thorax.relative_zy, thorax.indices[2]
    spine = thorax.bone & (y > 0.75)
    # Averaged over nine slices, so that it follows a scoliosis and not a single rib.
    moment, count = ndimage.uniform_filter1d([(spine * x).sum((1, 2)), spine.sum((1, 2)) * 1.0], 9)
    offset_mm = (x - (moment / count.clip(1e-3))[:, None, None]) * VOXEL_MM
    tissue = thorax.mediastinum & (thorax.hu > SOFT_TISSUE_MIN_HU) & (np.abs(offset_mm) < 40)
    tissue &= (z > 0.25) & (z < 0.85) & (y > 0.55) & (y < 0.8)
    left, right = ((tissue & side).sum((1, 2)) for side in (offset_mm > 12, offset_mm < -12))
    return _compute_contrast(np.sum(left > 1.3 * right + 4), np.sum(right > 1.3 * left + 4), 5)


def measure_aortic_arch(thorax: Thorax) -> float:
    """Measure the x direction: the aortic arch lies left of and posterior to the trachea.

    Args:
        thorax: The chest to measure.

    Returns:
        The left-right contrast of paratracheal soft tissue, in (-1, 1).
    """
    trachea = thorax.airway & (thorax.relative_zy[0] > 0.6)
    left = right = 0
    for index in np.flatnonzero(trachea.any((1, 2))):
        rows, columns = np.nonzero(trachea[index])
        if np.ptp(columns) * VOXEL_MM <= 24:  # Wider air is the carina.
            row, column = int(np.median(rows)), round(columns.mean())
            tissue = thorax.hu[index, max(row - 1, 0) : row + 6] > SOFT_TISSUE_MIN_HU
            left += tissue[:, column + 1 : column + 11].sum()
            right += tissue[:, max(column - 10, 0) : column].sum()
    return _compute_contrast(left, right, floor=100)


def measure_heart_axis(thorax: Thorax) -> float:
    """Measure the x direction: the ventricles lie left of the ascending aorta.

    This also holds in a mediastinal shift.

    Args:
        thorax: The chest to measure.

    Returns:
        The x offset of the lower anterior mediastinum from the upper, in mm.
    """
    (z, y), x, cavity = thorax.relative_zy, thorax.indices[2], thorax.cavity
    row_centres = (cavity * x).sum(2, keepdims=True) / cavity.sum(2, keepdims=True).clip(1)
    offsets, anterior = x - row_centres, thorax.mediastinum & (y < 0.5)
    lower = offsets[anterior & (z > 0.3) & (z < 0.55)]
    upper = offsets[anterior & (z > 0.65) & (z < 0.85)]
    if min(len(lower), len(upper)) * VOXEL_ML < 15:
        return 0.0
    return float((lower.mean() - upper.mean()) * VOXEL_MM)


def measure_liver(thorax: Thorax) -> float:
    """Measure the x direction: the liver is more homogeneous than the stomach, fat and bowel.

    Args:
        thorax: The chest to measure.

    Returns:
        The left-right contrast of subdiaphragmatic heterogeneity, in (-1, 1).
    """
    lung = thorax.lung
    below_base_mm = (lung.argmax(0) - thorax.indices[0]) * VOXEL_MM
    abdomen = (lung.sum(0) * VOXEL_MM > 60) & (below_base_mm > 8) & (below_base_mm <= 60)
    abdomen &= (thorax.relative_zy[1] < 0.75) & ~thorax.is_central
    abdomen &= erode_mask(fill_between(lung.max(0, keepdims=True), 2), 4)
    samples = [thorax.hu[abdomen & side] for side in (thorax.is_left, ~thorax.is_left)]
    if min(map(len, samples)) * VOXEL_ML < 40:
        return 0.0
    left, right = (np.mean(np.abs(hu - np.median(hu)) > 35) for hu in samples)
    return _compute_contrast(left, right, floor=0.1)


def _compute_contrast(first: float, second: float, floor: float) -> float:
    """Return the difference over the sum, in (-1, 1). `floor` shrinks it if both are small."""
    return float((first - second) / (first + second + floor))
