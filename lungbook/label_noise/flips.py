"""Synthetic label noise."""

from __future__ import annotations

import numpy as np


def sample_flips(
    label: np.ndarray, rate: float, seed: int, propensity: np.ndarray | None = None
) -> np.ndarray:
    """Select the labels to flip, to simulate label noise.

    Args:
        label: 0 or 1, shape (n,).
        rate: The fraction to flip: of each class, or of all rows if there is a `propensity`.
        seed: Seeds the sampling.
        propensity: Relative sampling weights, shape (n,).

    Returns:
        A boolean mask of shape (n,).
    """
    rng, flipped = np.random.default_rng(seed), np.zeros(len(label), bool)
    if propensity is not None:
        probability = propensity / propensity.sum()
        flipped[rng.choice(len(label), round(rate * len(label)), False, probability)] = True
        return flipped
    for class_index in (0, 1):
        members = np.flatnonzero(label == class_index)
        flipped[rng.permutation(members)[: round(rate * len(members))]] = True
    return flipped
