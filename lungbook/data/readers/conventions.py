"""Detection of a table whose coordinates have their axes permuted or reversed.

A misread point usually still lies inside its scan, and would be trained on. So each nodule is
looked up under all 48 axis conventions, and the table is refused if another convention puts far
more of them on isolated opacities. Faint or pleural nodules fail that test under every convention,
so they are no evidence against the table.
"""

from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from lungbook.ct.resample import sample_points
from lungbook.ct.scan import Scan

MAX_POINTS_PER_SCAN = 50
RADII_MM = np.array([1, 4, 6, 9, 13, 19, 28, 40])
NEIGHBOURS = np.array([step for step in product((-1, 0, 1), repeat=3) if any(step)])
SHELLS = RADII_MM[:, None, None] * NEIGHBOURS / np.linalg.norm(NEIGHBOURS, axis=1, keepdims=True)
"""Offsets in mm, of shape (radii, directions, 3)."""
MIN_CONTRAST_HU = 150
OUTSIDE_LUNGS, NEAR_LUNG, OPACITY, ISOLATED_OPACITY = range(4)
"""The grades of a point. Four in five LUNA16 nodules, and 2% of random points, have the last."""


class Convention(NamedTuple):
    """Axis `i` is in the table's column `order[i]`, and runs backwards if `reversed_axes[i]`."""

    order: tuple[int, ...]
    reversed_axes: tuple[bool, ...]

    @property
    def error_count(self) -> int:
        """The number of independent errors: a permutation, a reversal, or both."""
        return (self.order != (0, 1, 2)) + any(self.reversed_axes)


CONVENTIONS = sorted(
    map(Convention._make, product(permutations(range(3)), product((False, True), repeat=3))),
    key=lambda convention: (convention.error_count, sum(convention.reversed_axes)),
)
"""All 48 axis conventions. The first is the documented one."""


def grade_points(scan: Scan, points: np.ndarray, by_voxel: bool) -> np.ndarray:
    """Grade what the scan shows at each point, under each of `CONVENTIONS`.

    Args:
        scan: the scan that the points refer to.
        points: shape (n, 3). Only the first `MAX_POINTS_PER_SCAN` are graded.
        by_voxel: whether the columns are (slice, row, column), and not LPS (x, y, z) in mm.

    Returns:
        The grades, of shape (points, conventions).
    """
    grades = []
    for order, reversed_axes in CONVENTIONS:
        permuted = points[:MAX_POINTS_PER_SCAN, order]
        mirrored = np.array(scan.hu.shape) - 1 - permuted if by_voxel else -permuted
        converted = np.where(reversed_axes, mirrored, permuted)
        grades.append(
            _grade_positions(scan, scan.voxel_to_world(converted) if by_voxel else converted)
        )
    return np.column_stack(grades)


def _grade_positions(scan: Scan, positions: np.ndarray) -> np.ndarray:
    hu = sample_points(scan, positions[:, None, None] + SHELLS)
    centre, shells = np.median(hu[:, 0], axis=1)[:, None, None], hu[:, 1:]
    is_aerated = shells < -500
    # A shell in the air around the patient has a lower 75th percentile than one in the lung.
    is_in_body = np.quantile(shells, 0.75, axis=2) > -980
    darker_fraction = (is_aerated & (shells < centre - MIN_CONTRAST_HU)).mean(axis=2) * is_in_body
    conditions = [
        darker_fraction[:, :-1].max(axis=1) >= 0.75,
        darker_fraction[:, :-2].max(axis=1) >= 0.35,
        (is_aerated & (shells > -980)).mean(axis=2).max(axis=1) >= 0.2,
    ]
    grades = np.select(conditions, [ISOLATED_OPACITY, OPACITY, NEAR_LUNG], OUTSIDE_LUNGS)
    return np.where(scan.contains(positions), grades, OUTSIDE_LUNGS)


def describe_convention_error(grades: np.ndarray, by_voxel: bool) -> str | None:
    """Decide whether a table follows another convention than the documented one.

    Args:
        grades: from `grade_points`, for the nodules of all scans.
        by_voxel: as for `grade_points`.

    Returns:
        A message that names the cause, or None if the table is plausible as given.
    """
    nodule_count, documented_grades = len(grades), grades[:, 0]
    if (documented_grades >= OPACITY).sum() >= 0.75 * nodule_count:
        return None
    hit_counts = (grades == ISOLATED_OPACITY).sum(axis=0)
    gains = hit_counts - hit_counts[0]
    # Each error that a convention assumes costs one hit, to offset the number of conventions.
    margins = gains - [convention.error_count for convention in CONVENTIONS]
    min_margin = 0 if (documented_grades == OUTSIDE_LUNGS).all() else 1
    is_better = (margins >= min_margin) & (gains > min(nodule_count / 2, 2 + nodule_count / 5))
    if not is_better.any():
        return None
    best = (hit_counts * is_better).argmax()
    return (
        f"only {hit_counts[0]} of {nodule_count} nodules lie on an isolated opacity in the lungs, "
        f"but {hit_counts[best]} would with {_describe_convention(CONVENTIONS[best], by_voxel)}. "
        "Convert the positions."
    )


def _describe_convention(convention: Convention, by_voxel: bool) -> str:
    names = np.array(["slice", "row", "column"] if by_voxel else ["x", "y", "z"])
    moved = names[np.array(convention.order) != (0, 1, 2)]
    reversed_names = names[list(convention.reversed_axes)]
    changes = []
    if len(moved) == 2:
        changes.append(f"{' and '.join(moved)} swapped")
    elif len(moved) == 3:
        sources = ", ".join(names[list(convention.order)])
        changes.append(f"{', '.join(names)} taken from the columns {sources}")
    if len(reversed_names) and by_voxel:
        changes.append(f"{'s and '.join(reversed_names)}s counted from the other end")
    elif len(reversed_names):
        hint = " (LPS, not RAS)" if list(reversed_names) == ["x", "y"] else ""
        changes.append(f"{' and '.join(reversed_names)} negated{hint}")
    return ", and then ".join(changes)
