"""Conversion of in-memory arrays and tensors to patch sets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lungbook.ct.hounsfield import from_8_bit
from lungbook.data.cohort import Cohort
from lungbook.data.intensities import describe_non_hu_patches
from lungbook.data.origin import Origin
from lungbook.data.patch_set import PatchSet
from lungbook.errors import InputError, raise_problems

Cases = PatchSet | Cohort
ARRAY_INPUT_NAME = "The arrays"
MAX_CLASSES = 1000


def from_arrays(
    images: ArrayLike,
    labels: ArrayLike | None = None,
    patients: ArrayLike | None = None,
    *,
    spacing_mm: ArrayLike | None = None,
    classes: Sequence[str] | None = None,
) -> PatchSet:
    """Create a patch set from arrays or tensors.

    Args:
        images: HU, of shape (n, y, x) or (n, z, y, x). A singleton channel axis is dropped.
            `uint8` is interpreted as windowed to -1000..400 HU.
        labels: class indices from 0, shape (n,). By default the patches are unlabelled.
        patients: the patient id of each image, shape (n,). By default each image is a separate
            patient, so give it if any two images share one.
        spacing_mm: a scalar, one value for each axis, or a row of those for each image.
        classes: the name of each class.

    Returns:
        The patch set.

    Raises:
        InputError: some images are in HU and others are not. The message names the rows.

    Example:
        >>> import numpy as np, lungbook
        >>> hu = np.random.default_rng(0).normal(-850, 40, (4, 32, 32))
        >>> patches = lungbook.from_arrays(hu, [0, 1, 0, 1], ["a", "a", "b", "b"], spacing_mm=0.7)
        >>> len(patches), patches.shape
        (4, (32, 32))
    """
    hu = as_array(images)
    if hu.ndim > 3 and hu.shape[1] == 1:
        hu = hu[:, 0]
    if hu.ndim not in (3, 4) or hu.dtype.kind not in "iuf" or min(hu.shape[1:]) < 2:
        raise InputError(
            f"images must be numbers of shape (n, y, x) or (n, z, y, x), got {hu.dtype} of shape "
            f"{hu.shape}."
        )
    if not np.isfinite(hu).all():
        raise InputError("images contains NaN or infinite values. Replace them, or drop the cases.")
    label = np.full(len(hu), -1) if labels is None else as_labels(labels, len(hu))
    patient = np.arange(len(hu)) if patients is None else _as_column("patients", patients, len(hu))
    index = pd.DataFrame({"patient": patient.astype(str), "label": label})
    if spacing_mm is not None:
        spacing = _broadcast_spacing(spacing_mm, len(hu), hu.ndim - 1)
        index["spacing_xy"] = spacing[:, -1]
        if hu.ndim == 4:
            index["spacing_z"] = spacing[:, 0]
    max_label = label.max(initial=1)
    names = classes or (Origin.classes if max_label == 1 else map(str, range(max_label + 1)))
    hu = from_8_bit(hu) if hu.dtype == np.uint8 else hu
    hu = hu.astype(np.int16 if hu.dtype == np.int16 else np.float32)
    # A recipe without `Window` accepts any uniform scale, so only mixed scales are rejected here.
    problems = describe_non_hu_patches(hu, [index["patient"], label], mixed_only=True)
    raise_problems([f"{ARRAY_INPUT_NAME}: {problem}" for problem in problems])
    return PatchSet.of(hu, index, Origin(classes=tuple(names), path=ARRAY_INPUT_NAME))


def as_cases(data: Any) -> Cases:
    """Convert an argument of a public function to cases.

    Args:
        data: a patch set, a cohort, an array of images, or a tuple of `from_arrays`'s arguments.

    Returns:
        A patch set or a cohort unchanged; otherwise a new patch set.
    """
    if isinstance(data, Cases):
        return data
    return from_arrays(*data) if isinstance(data, tuple) else from_arrays(data)


def as_cases_like(data: Any, shape: Sequence[int], spacings: ArrayLike) -> Cases:
    """Convert to cases, and give bare arrays the spacing of the training patches.

    Args:
        data: as for `as_cases`.
        shape: the shape of one training patch.
        spacings: the training patches' spacings in mm, shape (n, dims).

    Returns:
        The cases. Arrays inherit the spacing only if it is uniform, and if they have the shape of
        the training patches or of their slices.
    """
    cases = as_cases(data)
    if isinstance(data, Cases) or isinstance(cases, Cohort):
        return cases
    spacing = np.array(spacings, np.float32)
    matches_patches = cases.shape == tuple(shape) and (spacing == spacing[0]).all()
    matches_slices = cases.shape == tuple(shape[1:]) and (spacing == spacing[0, 0]).all()
    if matches_patches or matches_slices:
        return replace(cases, voxel_mm=np.tile(spacing[0, -cases.dims :], (len(cases), 1)))
    return cases


def as_array(values: Any) -> np.ndarray:
    """Convert to a NumPy array.

    Args:
        values: an array, a list, or a tensor on any device.

    Returns:
        The array. A floating-point tensor becomes float32.
    """
    if hasattr(values, "detach"):  # NumPy has no bfloat16.
        values = (values.float() if values.is_floating_point() else values).detach().cpu()
    return np.asarray(values)


def as_labels(labels: ArrayLike, case_count: int, classes: int = MAX_CLASSES) -> np.ndarray:
    """Validate class indices.

    Args:
        labels: shape (case_count,) or (case_count, 1).
        case_count: the expected number of labels.
        classes: the number of classes, which is the exclusive upper bound of a label.

    Returns:
        Integers of shape (case_count,).
    """
    label = _as_column("labels", labels, case_count)
    invalid = label[~np.isin(label, np.arange(classes))] if label.dtype.kind in "biuf" else label
    if len(invalid):
        raise InputError(f"labels must be integers in [0, {classes}), got {invalid.tolist()[0]!r}.")
    return label.astype(int)


def _as_column(name: str, values: ArrayLike, case_count: int) -> np.ndarray:
    column = as_array(values)
    if column.shape not in ((case_count,), (case_count, 1)):
        raise InputError(f"{name} has shape {column.shape}, but there are {case_count} cases.")
    if pd.isna(column).any():
        raise InputError(f"{name} has missing values. Fill them in, or drop those cases.")
    return column.ravel()


def _broadcast_spacing(spacing_mm: ArrayLike, case_count: int, dims: int) -> np.ndarray:
    spacing = as_array(spacing_mm).astype(float)
    if spacing.shape in ((), (dims,), (case_count, dims)):
        spacing = np.broadcast_to(spacing, (case_count, dims))
        if (spacing > 0).all() and np.allclose(spacing[:, -1], spacing[:, -2]):
            return spacing
    raise InputError(
        f"spacing_mm must be positive, equal for y and x, and of shape (), ({dims},) or "
        f"({case_count}, {dims}); got {np.array2string(spacing, threshold=6)}."
    )
