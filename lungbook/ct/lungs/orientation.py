"""Check a header's orientation against the anatomy.

Several landmarks vote on each axis, each with a weight of at most 1. Disease or a normal variant
can reverse any one of them, so a scan is rejected only if several agree.
"""

import itertools
import shlex
from collections.abc import Callable
from pathlib import PurePath

import numpy as np

from lungbook.ct.hounsfield import AIR
from lungbook.ct.io.validation import CONVERSION_ADVICE
from lungbook.ct.lungs import landmarks
from lungbook.ct.lungs.landmarks import Thorax
from lungbook.ct.lungs.sides import find_midline
from lungbook.ct.resample import get_mask_bounds, resample_mask, resample_scan
from lungbook.ct.scan import Scan
from lungbook.errors import InputError

AXIS_NAMES = {"x": "left-right", "y": "anterior-posterior", "z": "superior-inferior"}
LANDMARKS: dict[str, dict[Callable[[Thorax], float], float]] = {
    "x": {
        landmarks.measure_descending_aorta: 0.6,
        landmarks.measure_aortic_arch: 0.4,
        landmarks.measure_heart_axis: 10.0,
        landmarks.measure_liver: 0.5,
    },
    "y": {
        landmarks.measure_spine: 0.4,
        landmarks.measure_lung_height: 50.0,
        landmarks.measure_lung_volume: 0.2,
        landmarks.measure_junction: 30.0,
    },
    "z": {
        landmarks.measure_diaphragm: 0.35,
        landmarks.measure_taper: 40.0,
        landmarks.measure_trachea: 0.6,
    },
}
"""For each axis, its measurements and the value at which each casts a full vote."""
MIN_SCORES = {"x": 2.25, "y": 1.75, "z": 1.75}
"""The sum of votes that decides an axis. For x it exceeds the two of a right-sided aortic arch."""
MIN_SUSPECT_SCORES = {"x": 1.5, "y": 1.0, "z": 1.0}
"""Cropped and diseased variants of eleven correct scans score down to -1.2, 0 and -0.6."""
MIN_TRANSPOSED_TOTAL = 7.5
TRANSPOSED_MARGIN = 3.0
"""Whole chests total 8.5 to 11 over the three axes, and under 5 with two axes exchanged."""
MIN_SPINE_CM2 = 3.0
"""Adults have 8 or more. Without a spine the volume is a phantom, or too small a view to judge."""
OVERRIDE_OPTIONS = (
    "--trust-orientation, or trust_orientation as a table's column or a Python argument"
)


def score_axes(hu: np.ndarray, lung: np.ndarray) -> dict[str, float]:
    """Sum the landmarks' votes on the direction of each axis.

    Args:
        hu: Shape (z, y, x), on a grid of `landmarks.VOXEL_MM`.
        lung: The lung mask, of the same shape.

    Returns:
        A score for "x", "y" and "z": positive if the axis runs as in LPS, negative if it is
        reversed, and 0 unless two lungs and a spine are in view.
    """
    scores = dict.fromkeys(AXIS_NAMES, 0.0)
    column = find_midline(lung)
    if column is None:
        return scores
    thorax = Thorax(hu, lung, column)
    if max(thorax.bone_areas_cm2) < MIN_SPINE_CM2:
        return scores
    scores |= {axis: _sum_votes(thorax, axis) for axis in "yz"}
    # Left is defined only once anterior and superior are known.
    if min(abs(scores["y"]), abs(scores["z"])) >= 1:
        reversed_axes = tuple(index for index, axis in enumerate("zy") if scores[axis] < 0)
        corrected = Thorax(np.flip(hu, reversed_axes), np.flip(lung, reversed_axes), column)
        scores["x"] = _sum_votes(corrected, "x")
    return scores


def _sum_votes(thorax: Thorax, axis: str) -> float:
    votes = [measure(thorax) / scale for measure, scale in LANDMARKS[axis].items()]
    return float(np.clip(votes, -1, 1).sum())


def check_orientation(
    grid: Scan, mask: np.ndarray, in_fov: np.ndarray, name: object
) -> tuple[str, ...]:
    """Check that a scan's anatomy agrees with the orientation in its header.

    Args:
        grid: The scan on an isotropic grid along z, y and x.
        mask: Its lungs, on that grid.
        in_fov: The voxels within the field of view, on that grid.
        name: The scan's path, or what messages should call it.

    Returns:
        A note if an axis may be reversed on evidence too weak for an error; otherwise none.

    Raises:
        InputError: If an axis is reversed, or axes are transposed.
    """
    coarse = resample_scan(grid, landmarks.VOXEL_MM, get_mask_bounds(grid, mask, 60))
    hu = np.where(resample_mask(coarse, grid, in_fov), coarse.hu, np.float32(AIR))
    lung = resample_mask(coarse, grid, mask)
    scores = score_axes(hu, lung)
    if transposed := _find_transposed_axes(hu, lung, scores):
        raise InputError(
            f"{name} has anatomy that contradicts its header: its {_format_axes(transposed)} "
            f"transposed. {CONVERSION_ADVICE} If the header is right, "
            f"confirm it with {OVERRIDE_OPTIONS}."
        )
    suspect = [axis for axis in AXIS_NAMES if scores[axis] <= -MIN_SUSPECT_SCORES[axis]]
    if not suspect:
        return ()
    if all(scores[axis] > -MIN_SCORES[axis] for axis in suspect):
        return (
            f"The anatomy suggests that the {_format_axes(suspect)} reversed in the scan's header. "
            "Check the orientation before you use any side or position.",
        )
    path = shlex.quote(str(name)) if isinstance(name, PurePath) else "PATH"
    undecided = [axis for axis in AXIS_NAMES if abs(scores[axis]) < MIN_SUSPECT_SCORES[axis]]
    caveat = f"Its {_format_axes(undecided)} uncertain: check in a viewer. " if undecided else ""
    raise InputError(
        f"{name} has anatomy that contradicts its header: its {_format_axes(suspect)} reversed. "
        f"{caveat}Correct it with `lungbook data flip {path} --axes {' '.join(suspect)} --save "
        f"FILE.nii.gz`. If the header is right, as in situs inversus, "
        f"confirm it with {OVERRIDE_OPTIONS}."
    )


def _find_transposed_axes(hu: np.ndarray, lung: np.ndarray, scores: dict[str, float]) -> list[str]:
    """Return the axes moved by a permutation that fits the anatomy far better than the header."""
    min_total = max(MIN_TRANSPOSED_TOTAL, sum(map(abs, scores.values())) + TRANSPOSED_MARGIN)
    if min_total > sum(map(len, LANDMARKS.values())):  # No permutation can reach it.
        return []
    for order in list(itertools.permutations(range(3)))[1:]:
        permuted_scores = score_axes(hu.transpose(order), lung.transpose(order))
        if sum(map(abs, permuted_scores.values())) >= min_total:
            return sorted(axis for index, axis in enumerate("zyx") if order[index] != index)
    return []


def _format_axes(axes: list[str]) -> str:
    """Format axes as the subject and verb of a clause, such as "left-right axis is"."""
    names = " and ".join(AXIS_NAMES[axis] for axis in axes)
    return f"{names} axes are" if len(axes) > 1 else f"{names} axis is"
