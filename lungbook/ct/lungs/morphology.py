"""Morphology on 3D boolean masks. Lengths are in voxels.

The CPU times in the docstrings were measured on the 2 mm lung mask of a LIDC-IDRI scan.
"""

import numpy as np
from scipy import ndimage


def dilate_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Dilate a mask by a sphere, with a separable squared distance transform in uint8.

    `scipy.ndimage.binary_dilation` takes 7 times the CPU time at radius 1 and 12 times at radius 2,
    and `skimage.morphology.isotropic_dilation` 17 times at radius 5.

    Args:
        mask: Booleans, shape (z, y, x).
        radius: At most 11, so that the squared distances fit in uint8.

    Returns:
        The dilated mask, of the same shape.
    """
    limit = int(radius**2) + 1
    steps = range(1, int(radius) + 1)
    # After padding, a step along any axis is a contiguous shift of the flat array.
    squared = np.pad(~mask * np.uint8(limit), [(0, len(steps))] * 3, constant_values=limit)
    squared = np.ascontiguousarray(squared)
    flat = squared.reshape(-1)
    for stride in (1, squared.shape[2], squared[0].size):
        previous = flat.copy()
        for step in steps:
            distances, shift = previous + np.uint8(step**2), step * stride
            np.minimum(flat[shift:], distances[:-shift], out=flat[shift:])
            np.minimum(flat[:-shift], distances[shift:], out=flat[:-shift])
    return squared[tuple(slice(size) for size in mask.shape)] < limit


def erode_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Erode a mask by a sphere. Voxels outside the array count as foreground.

    Args:
        mask: Booleans, shape (z, y, x).
        radius: At most 11.

    Returns:
        The eroded mask, of the same shape.
    """
    return ~dilate_mask(~mask, radius)


def open_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Open a mask by a sphere, which removes thinner structures.

    Args:
        mask: Booleans, shape (z, y, x).
        radius: At most 11.

    Returns:
        The opened mask, of the same shape.
    """
    return dilate_mask(erode_mask(mask, radius), radius)


def close_mask(mask: np.ndarray, radius: float, rim: int = 0) -> np.ndarray:
    """Close a mask by a sphere, and fill holes of any size.

    Args:
        mask: Booleans, shape (z, y, x), not all false.
        radius: At most 11.
        rim: The amount by which the erosion is smaller than the dilation.

    Returns:
        The closed mask, of the same shape.
    """
    margin = int(radius) + 2
    padded = np.pad(mask, margin)
    box = get_bounding_box(padded, margin)
    background, _ = ndimage.label(~dilate_mask(padded[box], radius))
    padded[box] = erode_mask(background != background[0, 0, 0], radius - rim)
    return padded[(slice(margin, -margin),) * 3]


def label_components(mask: np.ndarray, min_size: float) -> np.ndarray:
    """Label the 6-connected components in decreasing order of size.

    Args:
        mask: Booleans, shape (z, y, x).
        min_size: Components with fewer voxels become background.

    Returns:
        int32 labels of the same shape, with 1 for the largest component and 0 for the background.
    """
    labels, count = ndimage.label(mask)
    sizes = np.bincount(labels[mask], minlength=count + 1)
    selected = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes >= min_size)]
    new_labels = np.zeros(count + 1, np.int32)
    new_labels[selected] = np.arange(1, len(selected) + 1)
    return new_labels.take(labels)


def propagate_labels(labels: np.ndarray, mask: np.ndarray, steps: int) -> np.ndarray:
    """Grow labels through a mask by breadth-first search. A voxel keeps its first label.

    `skimage.segmentation.watershed` has no distance limit, and takes 3 times the CPU time.

    Args:
        labels: The seeds, with 0 for unlabelled voxels, shape (z, y, x).
        mask: The voxels that may be labelled, of the same shape.
        steps: The maximum geodesic distance, in 6-connected steps.

    Returns:
        The grown labels, of the same shape.
    """
    # The padding keeps neighbour indices within the array.
    padded = np.pad(labels, 1)
    free = np.pad(mask & (labels == 0), 1)
    frontier = np.flatnonzero(dilate_mask(free, 1) & (padded > 0))
    strides = (1, free.shape[2], free[0].size)
    flat, free = padded.reshape(-1), free.reshape(-1)
    for _ in range(steps):
        if not len(frontier):
            break
        reached = []
        for offset in (*strides, *np.negative(strides)):
            sources = frontier[free[frontier + offset]]
            flat[sources + offset] = flat[sources]
            free[sources + offset] = False
            reached.append(sources + offset)
        frontier = np.concatenate(reached)
    return flat.reshape(padded.shape)[1:-1, 1:-1, 1:-1]


def get_bounding_box(mask: np.ndarray, margin: int = 0) -> tuple[slice, ...]:
    """Find a mask's bounding box. `scipy.ndimage.find_objects` takes 9 times the CPU time.

    Args:
        mask: A mask or label map, shape (z, y, x), not all zero.
        margin: The margin to add on each side.

    Returns:
        One slice per axis. Its stop can exceed the array's size.
    """
    box = []
    for other_axes in ((1, 2), (0, 2), (0, 1)):
        indices = np.flatnonzero(mask.any(other_axes))
        box.append(slice(max(0, indices[0] - margin), indices[-1] + 1 + margin))
    return tuple(box)


def cast_rays(
    mask: np.ndarray, voxels: np.ndarray, directions: np.ndarray, length: float
) -> np.ndarray:
    """Test whether rays hit a mask, sampling every second voxel.

    Args:
        mask: Booleans, shape (z, y, x).
        voxels: The rays' origins, shape (n, 3).
        directions: Unit vectors, shape (m, 3), or (n, m, 3) for separate ones per origin.
        length: The rays' length.

    Returns:
        Booleans, shape (n, m).
    """
    steps = np.arange(1, length, 2)
    padded = np.pad(mask, 1)  # Samples outside the array are clipped to the padding.
    flat_indices = np.zeros((), np.int32)
    for axis, size in enumerate(padded.shape):
        offsets = (directions[..., axis, None] * steps).round().astype(np.int32)
        starts = voxels[:, axis, None, None].astype(np.int32) + 1
        flat_indices = flat_indices * size + np.clip(starts + offsets, 0, size - 1)
    return np.asarray(padded.take(flat_indices).any(-1))


def fill_forward(mask: np.ndarray, axis: int, *, reverse: bool = False) -> np.ndarray:
    """Fill each line along an axis from its first true voxel to its end.

    Args:
        mask: A boolean array.
        axis: The axis of the lines.
        reverse: Whether to fill from the line's start to its last true voxel instead.

    Returns:
        The filled mask, of the same shape.
    """
    flipped_axes = (axis,) if reverse else ()
    return np.flip(np.logical_or.accumulate(np.flip(mask, flipped_axes), axis), flipped_axes)


def fill_between(mask: np.ndarray, axis: int) -> np.ndarray:
    """Fill each line along an axis from its first true voxel to its last.

    Args:
        mask: A boolean array.
        axis: The axis of the lines.

    Returns:
        The filled mask, of the same shape.
    """
    return fill_forward(mask, axis) & fill_forward(mask, axis, reverse=True)
