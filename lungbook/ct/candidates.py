"""Hand-crafted candidate detectors, and the peak finding that the learned detector shares.

Blob detection and thresholding serve as baselines, and as sources of non-nodules for training.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from scipy import ndimage
from scipy.spatial import KDTree

from lungbook.ct.blobness import CLIP_HU, SCALES_MM, apply_gaussian_blur, compute_blobness
from lungbook.ct.lungs.mask import Lungs
from lungbook.ct.resample import resample_scan
from lungbook.ct.scan import Scan
from lungbook.ct.spots import measure_diameter

VOXEL_MM = 1.25
MARGIN_MM = 10.0
MIN_PEAK_RESPONSE = 40.0
MAX_CANDIDATES = 200
AIR_HU = -400.0
"""The threshold of `detect_dense_components` with the best training recall on luna16-cubes."""
DIAMETER_RANGE_MM = (3.0, 30.0)
MIN_NMS_RADIUS_MM = 4.0
RAY_LENGTH_MM = 20.0
RADIUS_PER_SCALE = np.sqrt(3)
"""The response to a sphere is maximal at the scale of its radius divided by this."""
POSITION_COLUMNS = ["x", "y", "z"]


def resample_lungs(scan: Scan, lungs: Lungs) -> Scan:
    """Resample the lungs' bounding box to the isotropic grid that both detectors use.

    Args:
        scan: A chest CT.
        lungs: Its lung mask.

    Returns:
        The box with a margin of `MARGIN_MM`, at a spacing of `VOXEL_MM`.
    """
    return resample_scan(scan, VOXEL_MM, lungs.get_bounds(MARGIN_MM))


def detect_blobs(grid: Scan, lungs: Lungs, max_count: int = MAX_CANDIDATES) -> pd.DataFrame:
    """Detect multi-scale peaks of the Laplacian, and rank them by Hessian blobness.

    Args:
        grid: The result of `resample_lungs`.
        lungs: The scan's lung mask.
        max_count: The maximum number of candidates.

    Returns:
        A table of `x, y, z` (LPS mm), `diameter_mm` and `strength`, in decreasing strength.
    """
    tables = []
    for scale, image, voxels in iterate_scale_peaks(grid, SCALES_MM):
        voxels = voxels[lungs.contains(grid.voxel_to_world(voxels))]
        strength = compute_blobness(image, torch.from_numpy(voxels), scale / VOXEL_MM).numpy()
        diameter = np.full(len(voxels), 2 * RADIUS_PER_SCALE * scale)
        tables.append(_make_table(grid.voxel_to_world(voxels), diameter, strength.astype(float)))
    peaks = pd.concat(tables).query("strength > 0")
    peaks = peaks.sort_values("strength", ascending=False, kind="stable")
    radii = np.maximum(MIN_NMS_RADIUS_MM, peaks["diameter_mm"].to_numpy() / 2)
    selected = apply_nms(peaks[POSITION_COLUMNS].to_numpy(), radii, max_count)
    return peaks.iloc[selected].reset_index(drop=True)


def iterate_scale_peaks(
    grid: Scan, scales: Sequence[float]
) -> Iterator[tuple[float, torch.Tensor, np.ndarray]]:
    """Find the local maxima of the negated, scale-normalised Laplacian of Gaussian.

    Args:
        grid: A scan on an isotropic grid.
        scales: The Gaussian's standard deviations in mm, in increasing order.

    Yields:
        For each scale: the scale, the blurred image, and the peaks' voxel indices, shape (n, 3).
    """
    image, previous_sigma = torch.from_numpy(grid.hu).float().clamp(*CLIP_HU), 0.0
    for scale in scales:
        sigma = scale / grid.spacing[0]
        image = apply_gaussian_blur(image, np.sqrt(sigma**2 - previous_sigma**2), 3).contiguous()
        previous_sigma = sigma
        response = _compute_laplacian(image).mul_(-(sigma**2))
        yield scale, image, find_local_maxima(response.numpy(), MIN_PEAK_RESPONSE) + 1


def detect_dense_components(
    grid: Scan, lungs: Lungs, air_hu: float = AIR_HU, max_count: int = MAX_CANDIDATES
) -> pd.DataFrame:
    """Detect candidates by the paper's method: threshold, filter by size, rank by sphericity.

    Args:
        grid: The result of `resample_lungs`.
        lungs: The scan's lung mask.
        air_hu: Voxels above this threshold form the connected components.
        max_count: The maximum number of candidates.

    Returns:
        A table of `x, y, z` (LPS mm), `diameter_mm` and `strength`, in decreasing strength.
        `strength` is the ratio of the shortest principal axis to the longest.
    """
    voxels = np.argwhere(grid.hu > air_hu)
    voxels = voxels[lungs.contains(grid.voxel_to_world(voxels), interior=True)]
    dense = np.zeros(grid.hu.shape, bool)
    dense[tuple(voxels.T)] = True
    regions = pd.DataFrame(grid.voxel_to_world(voxels)).groupby(
        ndimage.label(dense)[0][tuple(voxels.T)]
    )
    diameter = np.cbrt(regions.size() * VOXEL_MM**3 * 6 / np.pi)
    labels = diameter.index[diameter.between(*DIAMETER_RANGE_MM)]
    # Add the variance of a uniform distribution over one voxel.
    covariances = [np.cov(regions.get_group(label).T, bias=True) for label in labels]
    voxel_covariance = np.eye(3) * VOXEL_MM**2 / 12
    eigenvalues = np.linalg.eigvalsh(np.reshape(covariances, (-1, 3, 3)) + voxel_covariance)
    sphericity = np.sqrt(eigenvalues[:, 0] / eigenvalues[:, -1])
    table = _make_table(
        regions.mean().loc[labels].to_numpy(), diameter[labels].to_numpy(), sphericity
    )
    table = table.sort_values("strength", ascending=False, kind="stable", ignore_index=True)
    return table[:max_count]


def measure_diameters(scan: Scan, positions: np.ndarray) -> np.ndarray:
    """Measure the diameter of the bright region at each position.

    Args:
        scan: A CT scan.
        positions: LPS coordinates in mm, shape (n, 3).

    Returns:
        Diameters in mm, shape (n,).
    """
    return np.array([measure_diameter(scan, position, RAY_LENGTH_MM) for position in positions])


def _make_table(positions: np.ndarray, diameter: np.ndarray, strength: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(positions, columns=POSITION_COLUMNS).assign(
        diameter_mm=diameter, strength=strength
    )


def _compute_laplacian(image: torch.Tensor) -> torch.Tensor:
    """Return the discrete Laplacian without the one-voxel border.

    `scipy.ndimage.laplace` takes 3.5 times the CPU time and rounds differently.
    """
    total = image[1:-1, 1:-1, 1:-1] * -6
    for axis in range(3):
        for side in (slice(None, -2), slice(2, None)):
            total += image[tuple(side if other == axis else slice(1, -1) for other in range(3))]
    return total


def find_local_maxima(response: np.ndarray, threshold: float) -> np.ndarray:
    """Find the interior voxels that are maximal in their 26-neighbourhood.

    Each comparison runs only on the voxels that passed the previous ones.
    `skimage.feature.peak_local_max` finds the same peaks in 3.3 times the CPU time.

    Args:
        response: Shape (z, y, x).
        threshold: The value that a maximum must exceed.

    Returns:
        Voxel indices, shape (n, 3).
    """
    flat = response.ravel()
    is_peak = response > threshold
    is_peak[[0, -1]] = is_peak[:, [0, -1]] = is_peak[:, :, [0, -1]] = False
    is_peak[..., 1:] &= response[..., 1:] >= response[..., :-1]
    is_peak[..., :-1] &= response[..., :-1] >= response[..., 1:]
    indices = np.flatnonzero(is_peak)
    strides = np.array([response[0].size, response.shape[2], 1])
    for offset in itertools.product((0, -1, 1), repeat=3):
        indices = indices[flat[indices] >= flat[indices + strides @ offset]]
    return np.column_stack(np.unravel_index(indices, response.shape))


def apply_nms(positions: np.ndarray, radii: np.ndarray, max_count: int) -> list[int]:
    """Apply greedy non-maximum suppression to points in decreasing order of priority.

    Args:
        positions: Coordinates, shape (n, dims).
        radii: The suppression radius of each point, in the same unit, shape (n,).
        max_count: The maximum number of points to select.

    Returns:
        The indices of the selected points, in increasing order.
    """
    tree, suppressed = KDTree(positions), np.zeros(len(positions), bool)
    selected: list[int] = []
    for index in range(len(positions)):
        if not suppressed[index] and len(selected) < max_count:
            selected.append(index)
            suppressed[tree.query_ball_point(positions[index], radii[index])] = True
    return selected
