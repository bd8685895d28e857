"""Sensitivity of the paper's threshold and size filter, measured on cubes around known nodules.

The estimate is optimistic: cropping can reduce a vessel tree to a size that passes the filter, and
a nodule does not have to outrank the other candidates of its scan.
"""

import numpy as np
import pandas as pd

from lungbook.ct.candidates import POSITION_COLUMNS, VOXEL_MM, detect_dense_components
from lungbook.ct.lungs import mask as lung_mask
from lungbook.ct.lungs.morphology import close_mask
from lungbook.ct.resample import resample_scan
from lungbook.ct.scan import Scan
from lungbook.data.patch_set import PatchSet
from lungbook.errors import InputError
from lungbook.screening.radial import AIR_THRESHOLDS_HU
from lungbook.utils.cache import cached
from lungbook.utils.progress import track_progress

MAX_LUNG_HU = -400
PADDING_VOXELS = 8
"""Reflection padding, so that the closing does not treat a cube's border as the chest wall."""


def evaluate_candidate_filter(cubes: PatchSet) -> pd.DataFrame:
    """Test whether the filter yields a candidate inside each nodule's mask.

    Args:
        cubes: 3D patches with masks and a known spacing.

    Returns:
        Booleans, with a row for each cube and a column for each of `AIR_THRESHOLDS_HU`.
    """
    if cubes.dims != 3 or np.isnan(cubes.spacing).any():
        raise InputError(
            f"{cubes.origin.display_name}: the candidate filter needs 3D patches with the columns "
            f"spacing_xy and spacing_z, got {cubes.dims}D patches with spacing {cubes.spacing[0]}."
        )
    return pd.DataFrame(_compute_hits(cubes, cubes.mask), cubes.rows, AIR_THRESHOLDS_HU)


@cached
def _compute_hits(cubes: PatchSet, masks: np.ndarray) -> np.ndarray:
    hits = np.zeros((len(cubes), len(AIR_THRESHOLDS_HU)), bool)
    for index in track_progress(range(len(cubes)), "filtering"):
        cube = Scan(cubes[[index]].hu[0].astype("f4"), np.diag([*cubes.spacing[index][::-1], 1]))
        grid = resample_scan(cube, VOXEL_MM)
        lungs = _segment_lungs(grid)
        for column, air_hu in enumerate(AIR_THRESHOLDS_HU):
            positions = detect_dense_components(grid, lungs, air_hu)[POSITION_COLUMNS].to_numpy()
            voxels = cube.world_to_voxel(positions).round().astype(int)
            hits[index, column] = masks[index][tuple(voxels.T)].any()
    return hits


def _segment_lungs(grid: Scan) -> lung_mask.Lungs:
    """Threshold a cube, and apply the same morphological closing as for a whole scan."""
    air = np.pad(grid.hu < MAX_LUNG_HU, PADDING_VOXELS, mode="reflect")
    mask = close_mask(air, lung_mask.CLOSING_MM / VOXEL_MM, rim=1) if air.any() else air
    return lung_mask.Lungs(grid, mask[(slice(PADDING_VOXELS, -PADDING_VOXELS),) * 3])
