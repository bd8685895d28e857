"""Detect the constant padding outside the scanner's field of view."""

import numpy as np
from scipy import ndimage

from lungbook.ct.lungs.morphology import dilate_mask

PURE_AIR_MAX_HU = -990
CORNERS = (slice(None), [0, 0, -1, -1], [0, -1, 0, -1])


def find_outside_fov(hu: np.ndarray) -> np.ndarray:
    """Find the voxels that are outside the field of view or next to its edge.

    Args:
        hu: The scan in HU, shape (z, y, x).

    Returns:
        A mask of the padding, dilated by 2 voxels, and of the 2-voxel border of every slice.
    """
    # Dilate, since interpolation blends the padding with its neighbours.
    outside_fov = dilate_mask(_find_padding(hu), 2)
    outside_fov[:, [0, 1, -2, -1]] = outside_fov[:, :, [0, 1, -2, -1]] = True
    return outside_fov


def _find_padding(hu: np.ndarray) -> np.ndarray:
    """Return the constant regions that touch a slice's corner. Measured voxels have noise."""
    is_constant = np.abs(hu[:, 1:, 1:] - hu[:, :-1, 1:]) < 0.01
    is_constant &= np.abs(hu[:, 1:, 1:] - hu[:, 1:, :-1]) < 0.01
    is_constant = np.pad(is_constant, [(0, 0), (1, 0), (1, 0)], mode="edge")
    if not is_constant[CORNERS].any():
        return np.zeros_like(is_constant)
    labels, count = ndimage.label(is_constant)
    is_padding = np.zeros(count + 1, bool)
    is_padding[labels[CORNERS][is_constant[CORNERS]]] = True
    # A tool may have added a second padding around the scanner's, which is read as air.
    outer = is_padding[labels]
    is_padding[labels[is_constant & ~outer & dilate_mask(outer, 4) & (hu < PURE_AIR_MAX_HU)]] = True
    return is_padding[labels]
