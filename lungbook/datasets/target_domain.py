"""Target-domain data for few-shot adaptation: labelled feedback, and the patches to score."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lungbook.data.origin import Origin
from lungbook.data.patch_set import PatchSet
from lungbook.data.readers.patch_files import read_patch_set
from lungbook.datasets.registry import find_patch_set_directory
from lungbook.errors import InputError, raise_problems

DEFAULT_FEEDBACK_COUNT = 10
MAX_FEEDBACK_COUNT = 2000


class TargetDomain(NamedTuple):
    """The patches of another site, divided for adaptation.

    Attributes:
        feedback: the labelled patches to adapt on.
        scored: the patches to score. Their labels may be missing (-1).
    """

    feedback: PatchSet
    scored: PatchSet

    @property
    def measurable(self) -> np.ndarray:
        """A boolean mask of the scored rows that have a label and no patient in `feedback`."""
        return (self.scored.label >= 0) & ~np.isin(self.scored.patient, self.feedback.patient)


def read_target_domain(path: str | Path, dims: int, seed: int = 0) -> TargetDomain:
    """Read a target domain's patch set, and divide it into feedback and patches to score.

    Args:
        path: the patch set. Rows whose `split` is `train` are the feedback. Without that column,
            ten labelled rows are sampled.
        dims: the source domain's number of spatial dimensions. If it is 2, each 3D patch is
            reduced to its axial slice.
        seed: the seed for sampling the feedback.

    Returns:
        The feedback and the remaining patches.
    """
    path = Path(path).expanduser()
    patches = read_patch_set(find_patch_set_directory(path) or path, labelled=False).as_given()
    if patches.origin.name == Origin.name:  # The source domain may have the default name too.
        patches = replace(patches, origin=replace(patches.origin, name="your site"))
    if "split" in patches.index:
        is_feedback = (patches.index["split"] == "train").to_numpy()
        problem = "label is empty, but train rows are the feedback. Enter 0 or 1."
        unlabelled_rows = patches.rows[is_feedback & (patches.label < 0)]
        raise_problems([f"{path}, data row {row}: {problem}" for row in unlabelled_rows])
    else:
        labelled_rows = np.random.default_rng(seed).permutation(patches.rows[patches.label >= 0])
        is_feedback = np.isin(patches.rows, labelled_rows[:DEFAULT_FEEDBACK_COUNT])
    if is_feedback.all():
        raise InputError(f"{path}: every row is feedback, so none is left to score. Add rows.")
    if is_feedback.sum() > MAX_FEEDBACK_COUNT:
        raise InputError(
            f"{path} has {is_feedback.sum():,} train rows, over the limit of "
            f"{MAX_FEEDBACK_COUNT:,} for feedback. To train on them, pass the set as --nodules."
        )
    patches = patches.plane("axial") if dims == 2 else patches
    return TargetDomain(patches[is_feedback], patches[~is_feedback])
