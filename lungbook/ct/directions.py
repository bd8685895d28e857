"""Uniformly distributed directions for ray casting."""

import numpy as np


def make_uniform_directions(dims: int, count: int) -> np.ndarray:
    """Distribute unit vectors uniformly on a circle, or on a sphere as a Fibonacci lattice.

    Args:
        dims: 2 or 3.
        count: The number of vectors.

    Returns:
        Unit vectors, shape (count, dims).
    """
    fraction = (np.arange(count) + 0.5) / count
    if dims == 2:
        return np.stack([np.sin(2 * np.pi * fraction), np.cos(2 * np.pi * fraction)], 1)
    height, angle = 1 - 2 * fraction, np.pi * (1 + 5**0.5) * np.arange(count)
    radius = np.sqrt(1 - height**2)
    return np.stack([height, radius * np.sin(angle), radius * np.cos(angle)], 1)
