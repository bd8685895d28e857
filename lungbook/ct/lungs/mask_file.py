"""Read an external lung mask, resample it by its geometry, and validate it against the scan."""

from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec

from lungbook.ct.io.validation import check_geometry
from lungbook.ct.io.volume_files import open_volume
from lungbook.ct.lungs.labels import (
    MAX_LUNG_LABELS,
    MIN_ISLAND_ML,
    remove_islands,
    select_lung_labels,
)
from lungbook.ct.lungs.landmarks import VOXEL_MM
from lungbook.ct.lungs.morphology import label_components
from lungbook.ct.lungs.notes import SOLID_MIN_HU, measure_open_boundary
from lungbook.ct.resample import resample_mask, resample_scan
from lungbook.ct.scan import Scan, resolve_scan_files
from lungbook.errors import InputError

MAX_LABEL = 2**16 - 1
VOLUME_RANGE_ML = (150, 15_000)
LABEL_ADVICE = "Use 0 for the background, and a positive integer for each lung or lobe."


def read_mask(path: Path, grid: Scan) -> tuple[np.ndarray, tuple[str, ...]]:
    """Read the lungs from a label map.

    Args:
        path: A NIfTI, MetaImage or NRRD file, on any grid.
        grid: The scan on an isotropic grid along z, y and x.

    Returns:
        The lung mask on the voxels of `grid`, and notes on the labels and islands left out of it.

    Raises:
        InputError: If the file cannot be read, or is not a mask of this scan's lungs.
    """
    labels, notes = _read_labels(path, grid), []
    mask = labels > 0
    if mask.any():
        lung_labels, other_labels = select_lung_labels(labels, grid)
        if len(lung_labels) > MAX_LUNG_LABELS:
            raise InputError(
                f"{path} is not a lung mask: it has {len(lung_labels):,} labels within the "
                f"lungs. {LABEL_ADVICE}"
            )
        if other_labels:
            notes.append(
                "Labels of the given mask that are not lung are left out: "
                f"{_format_labels(other_labels)}."
            )
        with_islands = np.isin(labels, lung_labels)
        mask = remove_islands(with_islands, grid)
        island_ml = (with_islands.sum() - mask.sum()) * grid.spacing.prod() / 1000
        if island_ml >= MIN_ISLAND_ML:
            x, y, z = grid.voxel_to_world(_find_largest_centroid(with_islands & ~mask))
            notes.append(
                f"Islands of the given mask that are not lung are left out: {island_ml:.0f} ml, "
                f"the largest near x = {x:.0f}, y = {y:.0f}, z = {z:.0f} mm (LPS)."
            )
    if problem := _describe_mismatch(mask, grid):
        raise InputError(
            f"{path} does not lie on this scan's lungs: {problem}. Use a lung mask that was "
            "made from this scan and saved with its origin, spacing and orientation."
        )
    return mask, tuple(notes)


def _read_labels(path: Path, grid: Scan) -> np.ndarray:
    """Resample the file's labels to `grid`, with 0 outside the file's extent."""
    file = resolve_scan_files(path)[0]
    stored = open_volume(file)
    check_geometry(file, stored.shape, stored.affine)
    values = np.nan_to_num(stored.read(), copy=False)
    if not values.any():
        raise InputError(f"{path} is an empty lung mask: every voxel is 0. Regenerate it.")
    labels = values.clip(0, MAX_LABEL).astype(np.uint16)
    if not np.array_equal(labels, values):
        raise InputError(
            f"{path} is not a lung mask: its values, from {values.min():g} to {values.max():g}, "
            f"are not all integers in [0, {MAX_LABEL}]. {LABEL_ADVICE}"
        )
    # `resample_mask` repeats the outermost voxels, so they must be background.
    affine = stored.affine @ from_matvec(np.eye(3), [-1, -1, -1])
    affine[:3, 3] -= 0.001  # Break nearest-neighbour ties equally in every axis order.
    padded = Scan(np.pad(labels, 1), affine).reorient_to_lps()
    return resample_mask(grid, padded, padded.hu)


def _format_labels(labels: list[int]) -> str:
    """Format sorted labels with consecutive runs as ranges: "1 to 9, 15"."""
    runs = np.split(labels, np.flatnonzero(np.diff(labels) > 1) + 1)
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _find_largest_centroid(mask: np.ndarray) -> np.ndarray:
    return np.argwhere(label_components(mask, 1) == 1).mean(0)


def _describe_mismatch(mask: np.ndarray, grid: Scan) -> str:
    """Return why `mask` cannot be this scan's lungs, or an empty string."""
    volume_ml = mask.sum() * grid.spacing.prod() / 1000
    if not VOLUME_RANGE_ML[0] <= volume_ml <= VOLUME_RANGE_ML[1]:
        return f"it covers {volume_ml / 1000:.2f} l of the scan"
    if np.quantile(grid.hu[mask], 0.75) < -985:
        return "it covers empty air"
    # Diseased lung can be solid too, but a misaligned mask also has its boundary in air.
    solid_fraction = np.mean(grid.hu[mask] > SOLID_MIN_HU)
    coarse = resample_scan(grid, VOXEL_MM)
    open_area_cm2 = measure_open_boundary(
        resample_mask(coarse, grid, mask), coarse.hu < SOLID_MIN_HU
    )
    if solid_fraction > 0.7 or (solid_fraction > 0.1 and open_area_cm2 > 100):
        return f"{solid_fraction:.0%} of it is on solid tissue"
    return ""
