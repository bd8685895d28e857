"""Lesion measurements, two baseline segmentation methods, and agreement with a reference."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lungbook import metrics
from lungbook.ct.candidates import RAY_LENGTH_MM
from lungbook.ct.outline import Outline, compute_dice, compute_sphere_volume
from lungbook.ct.resample import resample_scan
from lungbook.ct.scan import Scan
from lungbook.ct.spots import measure_diameter
from lungbook.data import cubes as cube_data
from lungbook.data.patch_set import PatchSet
from lungbook.metrics import Estimate

TEXTURES = ("ground-glass", "part-solid", "solid")
TEXTURE_LIMITS = (7 / 3, 11 / 3)
"""LIDC rates texture from 1 to 5. These limits divide that range into equal thirds."""
GUIDELINE_LIMITS_MM = (6, 8)
THRESHOLDS_HU = (-700, -600, -500, -400, -300, -200)


def _classify_texture(rating: float) -> str:
    return "" if np.isnan(rating) else TEXTURES[np.searchsorted(TEXTURE_LIMITS, rating)]


def measure_lesion(outline: Outline, scan: Scan) -> dict[str, float | str]:
    """Measure a segmented lesion.

    Args:
        outline: The segmentation.
        scan: The scan. The mean attenuation is taken over its voxels, without resampling.

    Returns:
        `diameter_mm`, `volume_mm3`, `long_axis_mm`, `short_axis_mm`, `mean_hu` and `texture`,
        which is one of `TEXTURES`, or empty if the segmenter does not predict it.
    """
    long_mm, short_mm = outline.axes()
    return {
        "diameter_mm": outline.diameter_mm,
        "volume_mm3": compute_sphere_volume(outline.diameter_mm),
        "long_axis_mm": long_mm,
        "short_axis_mm": short_mm,
        "mean_hu": float(scan.hu[tuple(outline.voxels(scan).T)].mean()),
        "texture": _classify_texture(outline.texture),
    }


def segment_by_threshold(cube: Scan, hu: float) -> Outline:
    """Segment the connected component above a threshold at the centre of a cube.

    Args:
        cube: A cube around one nodule.
        hu: The threshold.

    Returns:
        The segmentation.
    """
    return Outline.of(Scan(cube.hu.astype(np.float32) - hu, cube.affine))


def select_threshold(cubes: PatchSet) -> int:
    """Select the threshold of `segment_by_threshold` with the highest mean Dice.

    Args:
        cubes: 3D patches with reference masks.

    Returns:
        One of `THRESHOLDS_HU`.
    """
    scans, mean_dice = cube_data.as_scans(cubes), {}
    for hu in THRESHOLDS_HU:
        masks = [segment_by_threshold(scan, hu).depth.hu > 0 for scan in scans]
        mean_dice[hu] = np.mean(list(map(compute_dice, masks, cubes.mask)))
    return max(mean_dice, key=lambda hu: mean_dice[hu])


def segment_by_rays(cube: Scan) -> Outline:
    """Segment a nodule as a sphere whose radius is the median length of rays cast to the lung.

    Args:
        cube: A cube with the nodule at the origin of its coordinates.

    Returns:
        The segmentation.
    """
    diameter, grid = measure_diameter(cube, np.zeros(3), RAY_LENGTH_MM), resample_scan(cube, 1.0)
    positions = grid.voxel_to_world(np.moveaxis(np.indices(grid.hu.shape), 0, -1))
    depth = max(diameter / 2, 1) - np.linalg.norm(positions, axis=-1)
    return Outline(Scan(depth, grid.affine), diameter)


def compare_with_truth(outlines: Sequence[Outline], cubes: PatchSet) -> pd.DataFrame:
    """Tabulate predicted segmentations beside the reference.

    Args:
        outlines: One segmentation for each cube.
        cubes: 3D patches with reference masks.

    Returns:
        A row for each cube: the columns of `get_ground_truth`, `patient`, and the prediction's
        `measured_mm`, `dice`, `rated_texture` and `suspicion`.
    """
    pairs = zip(outlines, cube_data.as_scans(cubes), cubes.mask, strict=True)
    return cube_data.get_ground_truth(cubes).assign(
        patient=cubes.patient,
        measured_mm=[outline.diameter_mm for outline in outlines],
        dice=[compute_dice(outline.drawn(scan), mask) for outline, scan, mask in pairs],
        rated_texture=[outline.texture for outline in outlines],
        suspicion=[outline.suspicion for outline in outlines],
    )


def estimate_agreement(table: pd.DataFrame) -> dict[str, Estimate]:
    """Estimate the agreement of predicted and reference segmentations.

    Args:
        table: The result of `compare_with_truth`.

    Returns:
        The mean `dice`, the diameter's mean absolute error `error_mm` and its `bias_mm`.
        `across_6_mm` and `across_8_mm` are the fractions of nodules whose two diameters lie on
        opposite sides of that guideline limit.
    """
    error, patient = table["measured_mm"] - table["diameter_mm"], table["patient"]
    estimates = {
        "dice": metrics.mean(table["dice"], patient, within=metrics.SHARE),
        "error_mm": metrics.mean(error.abs(), patient),
        "bias_mm": metrics.mean(error, patient),
    }
    for limit in GUIDELINE_LIMITS_MM:
        crosses_limit = (table["measured_mm"] >= limit) != (table["diameter_mm"] >= limit)
        estimates[f"across_{limit}_mm"] = metrics.mean(crosses_limit, patient)
    return estimates


def estimate_texture_recalls(table: pd.DataFrame) -> dict[str, Estimate]:
    """Estimate the recall of each texture class.

    Args:
        table: The result of `compare_with_truth`.

    Returns:
        An estimate for each of `TEXTURES` that occurs and, for two or more, their `mean_recall`.
    """
    table = table.dropna(subset=["texture", "rated_texture"])
    texture = table["texture"].map(_classify_texture)
    is_correct = texture == table["rated_texture"].map(_classify_texture)
    estimates = {}
    for name in TEXTURES:
        if (in_class := texture == name).any():
            estimates[name] = metrics.mean(is_correct[in_class], table["patient"][in_class])
    if len(estimates) > 1:
        estimates["mean_recall"] = metrics.balanced_mean(
            is_correct, pd.factorize(texture)[0], table["patient"]
        )
    return estimates


def split_subgroups(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Split nodules into subgroups by diameter, by texture and by slice thickness.

    Args:
        table: Nodules with `diameter_mm`, and optionally `texture` and `thickness_mm`.

    Returns:
        The rows of each non-empty subgroup, by its name.
    """
    columns = table.reindex(columns=["diameter_mm", "texture", "thickness_mm"])
    size, texture, thickness = (column for _, column in columns.items())
    groups = {
        "under 6 mm": size < 6,
        "6 to 8 mm": size.between(6, 8, "left"),
        "8 to 15 mm": size.between(8, 15, "left"),
        "15 mm or more": size >= 15,
        **{name: texture.map(_classify_texture) == name for name in TEXTURES},
        "slices under 2 mm": thickness < 2,
        "slices of 2 mm or more": thickness >= 2,
    }
    return {name: table[rows] for name, rows in groups.items() if rows.any()}
