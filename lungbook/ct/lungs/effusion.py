"""Detect pleural fluid or collapsed lung posterior to the lungs of a supine patient.

A healthy lung is adjacent to the ribs. Fluid is a thick layer of soft-tissue density between them.
"""

import numpy as np
from scipy import ndimage

from lungbook.ct.lungs.landmarks import BONE_MIN_HU, VOXEL_ML, VOXEL_MM
from lungbook.ct.lungs.morphology import (
    dilate_mask,
    erode_mask,
    fill_forward,
    label_components,
    open_mask,
)

FLUID_MIN_HU = -50
"""Fat is below this."""
RIB_PITCH_MM = 36
SPINE_HALF_WIDTH_MM = 28
MIN_LUNG_DEPTH_MM = 20
MIN_VOLUME_ML = 40
MIN_HEIGHT_MM = 60
"""The diaphragm of eleven scans without fluid gives layers up to 20 mm high."""


def measure_fluid_thickness(hu: np.ndarray, aerated: np.ndarray, midline_column: int) -> float:
    """Measure the layer of fluid or collapsed lung between one lung and the posterior ribs.

    Args:
        hu: Shape (z, y, x), on a grid of `VOXEL_MM` that reaches past the ribs.
        aerated: The aerated voxels of one lung, of the same shape.
        midline_column: The x index of the spine.

    Returns:
        The layer's thickness in mm, as the median over its slices; 0 if there is no such layer.
    """
    is_lateral = np.abs(np.arange(hu.shape[2]) - midline_column) * VOXEL_MM > SPINE_HALF_WIDTH_MM
    has_lung = aerated.sum(1, keepdims=True) * VOXEL_MM >= MIN_LUNG_DEPTH_MM
    not_in_front = ~fill_forward(aerated, 1, reverse=True)
    posterior = not_in_front & has_lung & is_lateral
    # The erosion removes the table's shell, and the filter bridges the intercostal spaces.
    ribs = (hu > BONE_MIN_HU) & not_in_front & erode_mask((hu > -700) | dilate_mask(aerated, 2), 2)
    rib_cage = posterior & ndimage.maximum_filter1d(ribs, round(RIB_PITCH_MM / VOXEL_MM), 0)
    fat = posterior & (hu < FLUID_MIN_HU) & ~dilate_mask(aerated, 1)
    layer = posterior & rib_cage.any(1, keepdims=True) & ~fill_forward(rib_cage | fat, 1)
    fluid = (
        label_components(open_mask(layer & (hu >= FLUID_MIN_HU), 1), MIN_VOLUME_ML / VOXEL_ML) == 1
    )
    thicknesses_mm = fluid.sum(1).max(1)[fluid.any((1, 2))] * VOXEL_MM
    is_tall = len(thicknesses_mm) * VOXEL_MM >= MIN_HEIGHT_MM
    return float(np.median(thicknesses_mm)) if is_tall else 0.0
