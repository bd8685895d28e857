"""Select the cases for a second read, with matched controls."""

import numpy as np

MIN_CONTROLS = 10


def select_errors_and_controls(
    is_error: np.ndarray, label: np.ndarray, seed: int = 0
) -> np.ndarray:
    """Select all errors, and correctly classified controls that are matched to them by label.

    Matching keeps a case's label from revealing whether it is an error.

    Args:
        is_error: A mask of the misclassified cases, shape (n,).
        label: 0 or 1, shape (n,).
        seed: Seeds the sampling. Each class gets at least `MIN_CONTROLS // 2` controls, if it has
            that many.

    Returns:
        A boolean mask of shape (n,).
    """
    rng, selected = np.random.default_rng(seed), is_error.copy()
    for value in (0, 1):
        count = max(int((is_error & (label == value)).sum()), MIN_CONTROLS // 2)
        selected[rng.permutation(np.flatnonzero(~is_error & (label == value)))[:count]] = True
    return selected
