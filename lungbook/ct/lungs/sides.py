"""Separate the right lung from the left, in a mask whose last axis points to the patient's left."""

import numpy as np


def find_midline(lung: np.ndarray) -> int | None:
    """Find the deepest local minimum of the mask's projection onto x.

    Args:
        lung: The lung mask, shape (z, y, x).

    Returns:
        The x index between the two lungs, or None if there is only one.
    """
    columns = lung.sum((0, 1))
    from_right = np.maximum.accumulate(columns)
    from_left = np.maximum.accumulate(columns[::-1])[::-1]
    envelope = np.minimum(from_right, from_left)
    midline = int((envelope - columns).argmax())
    return midline if columns[midline] < 0.6 * envelope[midline] else None


def split_sides(lung: np.ndarray) -> list[np.ndarray]:
    """Split a lung mask at its midline.

    Args:
        lung: The lung mask, shape (z, y, x).

    Returns:
        The masks of the right and the left lung, or only `lung` if it has no midline.
    """
    midline = find_midline(lung)
    if midline is None:
        return [lung]
    left = np.arange(lung.shape[2]) > midline
    return [lung & ~left, lung & left]


def find_midline_column(lung: np.ndarray, hu: np.ndarray) -> int:
    """Find the midline, falling back to the body's centroid if there is only one lung.

    Args:
        lung: The lung mask, shape (z, y, x).
        hu: The scan in HU, of the same shape.

    Returns:
        The midline's x index.
    """
    column = find_midline(lung)
    if column is not None:
        return column
    tissue_counts = (hu > -300).sum((0, 1))
    return round(np.average(np.arange(len(tissue_counts)), weights=tissue_counts))
