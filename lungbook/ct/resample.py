"""Resample scans and masks onto grids that are aligned with the patient's LPS axes."""

import numpy as np
import torch
from scipy.ndimage import affine_transform, map_coordinates

from lungbook.ct.hounsfield import AIR
from lungbook.ct.lungs.morphology import get_bounding_box
from lungbook.ct.scan import Scan

PATCH_SIZE = 32


def resample_scan(scan: Scan, voxel_mm: float | np.ndarray, box: np.ndarray | None = None) -> Scan:
    """Resample a scan linearly onto a (z, y, x) grid, with anti-aliasing unless it is oblique.

    Args:
        scan: A CT scan in any orientation.
        voxel_mm: The output spacing: a scalar, or (z, y, x).
        box: The minimum and maximum LPS corners in mm, shape (2, 3); None for the whole scan.

    Returns:
        The resampled scan, as float32.
    """
    scan = scan.reorient_to_lps()
    box = scan.get_bounds() if box is None else box
    step = np.broadcast_to(voxel_mm, 3)[::-1]
    shape = (np.floor((box[1] - box[0]) / step + 1e-3).astype(int) + 1)[::-1]
    affine = np.diag([*step, 1.0])
    affine[:3, 3] = box[0]
    if aligned := _get_axis_alignment(scan.affine, affine):
        return Scan(_resample_separable(scan.hu, *aligned, shape), affine, scan.series)
    grid = Scan(np.empty(shape, np.float32), affine, scan.series)
    voxels = np.indices((1, *shape[1:])).transpose(1, 2, 3, 0)[0]
    for index, plane in enumerate(grid.hu):
        plane[:] = sample_points(scan, grid.voxel_to_world(voxels + np.array([index, 0, 0])))
    return grid


def resize_scan(scan: Scan, shape: tuple[int, int, int]) -> Scan:
    """Resample a whole scan to a fixed shape.

    Args:
        scan: A CT scan in any orientation.
        shape: The output size along z, y and x.

    Returns:
        The resampled scan, as float32.
    """
    low, high = scan.get_bounds()
    step = (high - low)[::-1] / shape
    return resample_scan(scan, step, np.array([low + step[::-1] / 2, high - step[::-1] / 2]))


def get_mask_bounds(grid: Scan, mask: np.ndarray, margin_mm: float) -> np.ndarray:
    """Compute a mask's bounding box in world coordinates, clipped to its grid.

    Args:
        grid: A scan on an isotropic (z, y, x) grid.
        mask: A non-empty mask on that grid.
        margin_mm: The margin to add on each side.

    Returns:
        The minimum and maximum LPS corners in mm, shape (2, 3).
    """
    box = get_bounding_box(mask, round(margin_mm / grid.spacing[0]))
    corners = [[axis.start for axis in box], [axis.stop for axis in box]]
    return grid.voxel_to_world(np.minimum(corners, np.array(mask.shape) - 1))


def resample_mask(grid: Scan, source: Scan, mask: np.ndarray) -> np.ndarray:
    """Resample a mask or label map by nearest-neighbour interpolation.

    Grids with parallel axes are indexed directly, with the border replicated:
    `scipy.ndimage.affine_transform` takes 31 times the CPU time at a scan's full resolution.

    Args:
        grid: The target grid.
        source: The grid of `mask`.
        mask: An array of the shape of `source.hu`.

    Returns:
        An array of the shape of `grid.hu` and the dtype of `mask`.
    """
    if aligned := _get_axis_alignment(source.affine, grid.affine):
        for axis, (start, step) in enumerate(zip(*aligned, strict=True)):
            nearest = (start + step * np.arange(grid.hu.shape[axis])).round().astype(int)
            mask = mask.take(nearest, axis, mode="clip")
        return mask
    matrix = np.linalg.inv(source.affine) @ grid.affine
    return affine_transform(mask, matrix[2::-1, 2::-1], matrix[2::-1, 3], grid.hu.shape, order=0)


def _get_axis_alignment(
    source: np.ndarray, target: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the start and step of `target` in `source` voxels, if their axes are parallel."""
    matrix = np.linalg.inv(source) @ target
    if np.abs(matrix[:3, :3] - np.diag(np.diag(matrix)[:3])).max() >= 1e-5:
        return None
    return matrix[2::-1, 3], np.diag(matrix)[2::-1]


def _resample_separable(
    hu: np.ndarray, starts: np.ndarray, steps: np.ndarray, shape: np.ndarray
) -> np.ndarray:
    """Resample by separable triangle filters, which widen to anti-alias when downsampling.

    `scipy.ndimage.affine_transform` takes 6.7 times the CPU time, without anti-aliasing.
    """
    bands, crop = [], []
    for size, start, step, count in zip(hu.shape, starts, steps, shape, strict=True):
        centres = np.clip(start + step * np.arange(count), 0, size - 1)
        weights = np.maximum(
            1 - np.abs(centres[:, None] - np.arange(size)) / max(1, 0.75 * step), 0
        )
        crop.append(_get_nonzero_columns(weights))
        bands.append(split_banded_matrix(weights[:, crop[-1]] / weights.sum(1, keepdims=True)))
    cropped, planes = hu[tuple(crop)], []
    for first in range(0, len(cropped), 16):
        chunk = torch.from_numpy(cropped[first : first + 16].astype(np.float32, "C"))
        chunk = torch.cat([weights @ chunk[:, rows] for rows, weights in bands[1]], 1)
        planes.append(torch.cat([chunk[..., span] @ weights.T for span, weights in bands[2]], 2))
    stack = torch.cat(planes).flatten(1)
    result = torch.cat([weights @ stack[slices] for slices, weights in bands[0]])
    return result.view(*shape.tolist()).numpy()


def split_banded_matrix(
    weights: np.ndarray, block_rows: int = 32
) -> list[tuple[slice, torch.Tensor]]:
    """Split a banded matrix into dense blocks of rows, so that products skip its zeros.

    Args:
        weights: Shape (outputs, inputs), with no row of zeros.
        block_rows: The number of rows per block.

    Returns:
        For each block, the slice of its non-zero columns and its float32 weights.
    """
    bands = []
    for first in range(0, len(weights), block_rows):
        rows = weights[first : first + block_rows]
        columns = _get_nonzero_columns(rows)
        bands.append((columns, torch.from_numpy(rows[:, columns]).float()))
    return bands


def _get_nonzero_columns(weights: np.ndarray) -> slice:
    columns = np.flatnonzero(weights.any(0))
    return slice(columns[0], columns[-1] + 1)


def sample_points(scan: Scan, positions: np.ndarray) -> np.ndarray:
    """Sample a scan by trilinear interpolation.

    Args:
        scan: A CT scan.
        positions: LPS coordinates in mm, shape (..., 3).

    Returns:
        HU as float32, shape (...). Positions outside the scan are air.
    """
    voxels = np.moveaxis(scan.world_to_voxel(positions), -1, 0)
    hu = map_coordinates(scan.hu, voxels, np.float32, order=1, mode="nearest")
    limits = np.reshape(scan.hu.shape, (3, *[1] * hu.ndim)) - 0.5
    return np.where(((voxels >= -0.5) & (voxels <= limits)).all(0), hu, np.float32(AIR))


def extract_patches(
    scan: Scan,
    positions: np.ndarray,
    voxel_mm: float | np.ndarray = 1.0,
    shape: tuple[int, ...] = (PATCH_SIZE,) * 3,
) -> np.ndarray:
    """Extract patches centred on points. Patches at the border are padded with air, not shifted.

    Args:
        scan: A CT scan.
        positions: LPS coordinates in mm, shape (n, 3).
        voxel_mm: The spacing: a scalar, (z, y, x), or one such row per patch.
        shape: The patch size along z, y and x.

    Returns:
        HU as int16 in [-1024, 3071], shape (n, z, y, x).
    """
    offsets = np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2
    steps = np.broadcast_to(voxel_mm, (len(positions), 3))
    patches = np.empty((len(positions), *shape), np.int16)
    scan = scan.reorient_to_lps()
    for patch, position, step in zip(patches, positions, steps, strict=True):
        affine = np.diag([*step[::-1], 1.0])
        affine[:3, 3] = position + (offsets[0, 0, 0] * step)[::-1]
        if aligned := _get_axis_alignment(scan.affine, affine):
            hu = _interpolate_separable(scan.hu, *aligned, shape)
        else:
            hu = sample_points(scan, position + (offsets * step)[..., ::-1])
        patch[:] = hu.round().clip(-1024, 3071)
    return patches


def _interpolate_separable(
    hu: np.ndarray, starts: np.ndarray, steps: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Interpolate a small aligned grid separably, 7 times as fast as `sample_points`."""
    axis_weights, box = [], []
    for size, start, step, count in zip(hu.shape, starts, steps, shape, strict=True):
        centres = start + step * np.arange(count)
        clipped = centres.clip(0, size - 1)
        indices = np.arange(int(clipped.min()), int(np.ceil(clipped.max())) + 1)
        weights = np.maximum(1 - np.abs(clipped[:, None] - indices), 0)
        axis_weights.append(weights * (np.abs(centres - clipped) <= 0.5)[:, None])
        box.append(slice(indices[0], indices[-1] + 1))
    above_air = hu[tuple(box)] - float(AIR)
    for weights in axis_weights:
        above_air = np.tensordot(above_air, weights, (0, 1))
    return above_air + AIR
