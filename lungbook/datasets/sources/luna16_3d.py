"""3D patches of nodules and non-nodules, found by one blob detector in `luna16-cubes`.

Both classes come from the same scans and are centred in the same way, so neither the scanner nor
the cropping is a shortcut to the label.
"""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from lungbook.ct.blobness import SCALES_MM, compute_blobness
from lungbook.ct.candidates import POSITION_COLUMNS, apply_nms, iterate_scale_peaks
from lungbook.data.patch_set import PatchSet
from lungbook.data.readers.patch_files import read_patch_set, write_patch_set
from lungbook.datasets.downloads import download_dataset
from lungbook.datasets.manifests import Manifest, load_manifest
from lungbook.datasets.sources import luna16, luna16_cubes
from lungbook.utils.progress import track_progress

PATCH_SIZE = 18
"""The edge length in voxels of 1 mm: about the paper's padded bounding box of a 6 mm nodule."""
MAX_DIAMETER_MM = 12.0
FINDING_MARGIN_MM = 3.0
"""The minimum distance between a non-nodule's patch and the centre of any known finding."""
MIN_LUNG_FRACTION = 0.3
LUNG_THRESHOLD_HU = -500
NMS_RADIUS_MM = 4.0
NEGATIVES_PER_NODULE = 2
VOXEL_COLUMNS = ["slice", "row", "column"]
SCAN_COLUMNS = ["patient", "series", "split", "thickness_mm", "spacing_xy", "spacing_z"]


def build_patch_set(manifest: Manifest, output_directory: Path) -> None:
    """Write a patch at each small nodule's strongest peak, and at the strongest other peaks.

    Args:
        manifest: the manifest of `luna16-3d`.
        output_directory: the directory of the patch set.
    """
    cubes = read_patch_set(download_dataset("luna16-cubes"))
    index = _select_candidates(cubes, pd.concat(load_reference_tables(manifest)))
    boxes = [(row, *_get_box(voxel)) for row, *voxel in index[["cube", *VOXEL_COLUMNS]].to_numpy()]
    hu, masks = (np.stack([array[box] for box in boxes]) for array in (cubes.pixels, cubes.mask))
    index = index.drop(columns=[*VOXEL_COLUMNS, "strength"])
    write_patch_set(PatchSet.of(hu, index, manifest.origin, masks), output_directory)


def load_reference_tables(manifest: Manifest) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Download LUNA16's reference standard, which covers all that any radiologist marked.

    Args:
        manifest: the manifest of `luna16-3d`.

    Returns:
        The nodules, and the excluded findings, which count as neither true nor false positives.
        Both have `series`, `x`, `y`, `z` (LPS, in mm) and `diameter_mm`, which is -1 if unmeasured.
    """
    excluded = pd.read_csv(io.BytesIO(luna16.read_excluded_findings(manifest)))
    nodules = luna16_cubes.load_annotations(load_manifest("luna16-cubes"))
    return nodules, excluded.rename(columns=luna16.COLUMNS)


def _select_candidates(cubes: PatchSet, findings: pd.DataFrame) -> pd.DataFrame:
    peaks = pd.concat(
        _find_labelled_peaks(cubes, row, findings) for row in track_progress(cubes.rows, "blobs")
    )
    peaks = peaks.join(cubes.index[SCAN_COLUMNS], on="cube")
    peaks = peaks.sort_values("strength", ascending=False, kind="stable", ignore_index=True)

    diameters = cubes.get_numbers("diameter_mm")
    positives = peaks.query("label == 1").drop_duplicates("cube")
    positives = positives.assign(diameter_mm=diameters[positives["cube"]].to_numpy())
    positives = positives[positives["diameter_mm"] <= MAX_DIAMETER_MM]

    # One structure has a peak at several scales, and in every cube that contains it.
    distinct_rows = []
    for _, rows in peaks.query("label == 0").groupby("series"):
        radii = np.full(len(rows), NMS_RADIUS_MM)
        distinct_rows += list(
            rows.index[apply_nms(rows[POSITION_COLUMNS].to_numpy(), radii, len(rows))]
        )
    negatives = peaks.loc[sorted(distinct_rows)[: NEGATIVES_PER_NODULE * len(positives)]]
    return pd.concat([positives, negatives]).sort_values(["cube", *VOXEL_COLUMNS])


def _get_box(voxel: list[int] | np.ndarray) -> tuple[slice, ...]:
    return tuple(slice(centre - PATCH_SIZE // 2, centre + PATCH_SIZE // 2) for centre in voxel)


def _find_labelled_peaks(cubes: PatchSet, row: int, findings: pd.DataFrame) -> pd.DataFrame:
    """Find one cube's peaks that are in its nodule (label 1), or far from any finding (label 0)."""
    cube, mask = luna16_cubes.get_crop_scan(cubes, row), cubes.at_rows([row]).mask[0]
    scan_findings = findings[findings["series"] == cubes.index.loc[row, "series"]]
    finding_voxels = cube.world_to_voxel(scan_findings[POSITION_COLUMNS].to_numpy())
    half_size = PATCH_SIZE // 2

    def is_negative(voxel: np.ndarray) -> bool:
        distances = np.abs(finding_voxels - voxel).max(1)
        if (distances < half_size + FINDING_MARGIN_MM).any() or mask[_get_box(voxel)].any():
            return False
        return bool(np.mean(cube.hu[_get_box(voxel)] < LUNG_THRESHOLD_HU) >= MIN_LUNG_FRACTION)

    peaks = []
    for scale, image, voxels in iterate_scale_peaks(cube, SCALES_MM[:4]):
        voxels = voxels[((voxels >= half_size) & (voxels <= len(mask) - half_size)).all(1)]
        strengths = compute_blobness(image, torch.from_numpy(voxels), scale).tolist()
        for voxel, strength in zip(voxels, strengths, strict=True):
            if (label := int(mask[tuple(voxel)])) or is_negative(voxel):
                peaks.append([row, label, strength, *voxel, *cube.voxel_to_world(voxel).round(2)])
    columns = ["cube", "label", "strength", *VOXEL_COLUMNS, *POSITION_COLUMNS]
    integer_types = dict.fromkeys(["cube", "label", *VOXEL_COLUMNS], int)
    return pd.DataFrame(peaks, columns=columns, dtype=float).astype(integer_types)
