"""Cubes: 3D patches that are centred on a nodule and have its segmentation mask."""

import numpy as np
import pandas as pd

from lungbook.ct.outline import compute_sphere_diameter
from lungbook.ct.scan import Scan
from lungbook.data.patch_set import PatchSet, Split
from lungbook.data.splits import SPLIT_NAMES, assign_splits
from lungbook.errors import InputError

RANGES = {
    "diameter_mm": (0.5, 200.0),
    "malignancy": (1.0, 5.0),
    "texture": (1.0, 5.0),
    "thickness_mm": (0.05, 20.0),
}
"""The valid range of each optional ground-truth column."""


def select_nodules(patches: PatchSet) -> PatchSet:
    """Select the patches that can train or evaluate a segmentation model.

    Args:
        patches: 3D patches with masks and spacings.

    Returns:
        The patches whose label is not 0, relabelled 1. An empty mask among them is an error.
    """
    source = patches.origin.display_name
    if patches.dims != 3:
        raise InputError(f"{source} has 2D patches. Measuring a volume needs 3D patches.")
    if np.isnan(patches.spacing).any():
        raise InputError(f"{source} needs the columns spacing_xy and spacing_z, in millimetres.")
    nodules = patches[patches.label != 0]
    if not len(nodules):
        raise InputError(f"{source} holds no nodule: every label is 0, or every mask is empty.")
    empty_rows = nodules.rows[~nodules.mask.any((1, 2, 3))]
    if len(empty_rows):
        raise InputError(
            f"{source}, data row {empty_rows[0]}: its mask is empty. Segment it, or label it 0."
        )
    return nodules.with_labels(np.ones(len(nodules)))


def split_cubes(cubes: PatchSet, seed: int = 0) -> Split:
    """Split nodules by patient, according to the column `split` if there is one.

    Args:
        cubes: the result of `select_nodules`.
        seed: the seed of the random assignment.

    Returns:
        The training, validation and test sets.
    """
    split_names = assign_splits(
        cubes.index, seed=seed, name=cubes.origin.display_name, single_class=True
    )
    return Split(*(cubes[split_names == name] for name in SPLIT_NAMES))


def get_ground_truth(cubes: PatchSet) -> pd.DataFrame:
    """Tabulate the reference measurements of each nodule.

    Args:
        cubes: the result of `select_nodules`.

    Returns:
        The columns of `RANGES` as floats (NaN where missing), and `mask_mm`, the mask's
        equivalent diameter, which also fills in a missing `diameter_mm`.
    """
    table = pd.DataFrame({name: cubes.get_numbers(name, within) for name, within in RANGES.items()})
    table["mask_mm"] = compute_sphere_diameter(cubes.mask.sum((1, 2, 3)) * cubes.spacing.prod(1))
    return table.fillna({"diameter_mm": table["mask_mm"]})


def as_scans(cubes: PatchSet) -> list[Scan]:
    """Wrap each cube in a `Scan`.

    Args:
        cubes: 3D patches with spacings.

    Returns:
        One scan for each cube, centred on the world position (0, 0, 0).
    """
    scans = []
    for row, spacing in zip(cubes.rows, cubes.spacing, strict=True):
        affine = np.diag([*spacing[::-1], 1.0])
        affine[:3, 3] = -(spacing * (np.array(cubes.shape) - 1) / 2)[::-1]
        scans.append(Scan(cubes.pixels[row], affine))
    return scans
