"""The paper's patch extraction: the candidate's bounding box is padded, then resized."""

from dataclasses import replace

import numpy as np

from lungbook.ct.candidates import measure_diameters
from lungbook.ct.resample import PATCH_SIZE
from lungbook.ct.scan import Scan
from lungbook.data.patch_set import PatchSet
from lungbook.utils.cache import cached

PADDING_MM = 8 * 0.7
"""Eight voxels of a typical chest CT, on each side."""


def as_padded_boxes(patches: PatchSet) -> PatchSet:
    """Rescale patches so that each candidate's padded box spans the network's 32 voxels.

    Only the spacing changes. The pixels are resampled once, when a batch is loaded.

    Args:
        patches: 3D patches, each centred on a candidate.

    Returns:
        A patch set that shares the pixels of `patches`.
    """
    frame_mm = float(PATCH_SIZE)
    spacing = np.nan_to_num(patches.spacing, nan=frame_mm / patches.pixels.shape[-1])
    voxel_mm = patches.voxel_mm.copy()
    side_mm = _measure_central_diameters(patches, spacing) + 2 * PADDING_MM
    voxel_mm[patches.rows] = spacing * (frame_mm / side_mm)[:, None]
    return replace(patches, voxel_mm=voxel_mm)


@cached
def _measure_central_diameters(patches: PatchSet, spacing: np.ndarray) -> np.ndarray:
    centre = (np.array(patches.pixels.shape[1:]) - 1) / 2
    scans = (
        Scan(patches.pixels[row], np.diag([*patch_spacing[::-1], 1]))
        for row, patch_spacing in zip(patches.rows, spacing, strict=True)
    )
    return np.array(
        [measure_diameters(scan, scan.voxel_to_world(centre[None]))[0] for scan in scans]
    )
