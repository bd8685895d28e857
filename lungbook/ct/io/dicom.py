"""Read one CT series from DICOM files as an evenly spaced volume.

Only pixels, geometry and protocol values are passed on, never a patient's identifiers.
"""

import warnings
from functools import partial
from pathlib import Path

import numpy as np

from lungbook.ct.io import dicom_series
from lungbook.ct.io.dicom_files import DirectoryContents, Slice, check_pixels, read_headers
from lungbook.ct.io.dicom_series import Series
from lungbook.ct.io.stored_scan import ScanMetadata, StoredScan
from lungbook.ct.io.validation import MIN_SLICES, check_shape
from lungbook.ct.io.volume_files import ITK_FORMATS, NIFTI
from lungbook.errors import InputError, raise_problems

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar", ".iso", ".dcm.gz")
TABLE_FORMATS = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls")
TOLERANCE = 0.1
"""The maximum deviation of a slice from an even grid, as a fraction of the slice spacing."""
ROUNDING_MM = 0.101
"""The minimum tolerance, since some headers round positions to 0.1 mm."""

# pydicom warns once for each file with an odd value, and quotes the value.
_ignore_warnings = partial(warnings.catch_warnings, action="ignore")


def find_series(path: Path, query: str | None = None) -> list[Slice]:
    """Select one CT series, without validating its geometry.

    Args:
        path: A DICOM directory or a multi-frame file.
        query: A substring that identifies the series; None if there is only one.

    Returns:
        The series' slices, unsorted.
    """
    with _ignore_warnings():
        return _select_series(path, query).slices


def open_series(path: Path, query: str | None = None) -> StoredScan:
    """Select one CT series and validate its headers. Only slices at equal positions are decoded.

    Args:
        path: A DICOM directory or a multi-frame file.
        query: A substring that identifies the series; None if there is only one.

    Returns:
        The geometry, and a function that reads the voxels.

    Raises:
        InputError: If the series is ambiguous, incomplete, inconsistent or unevenly spaced.
    """
    with _ignore_warnings():
        series = _select_series(path, query)
        _check_consistency(series.slices)
        check_pixels(series.slices)
        slices = _sort_slices(series.slices)
    first = slices[0]
    shape = (len(slices), first.header.Rows, first.header.Columns)
    check_shape(path, shape)
    affine = np.eye(4)
    affine[:3, :2], affine[:3, 3] = first.axes.T, first.position
    # Use the step between positions, not the normal: gantry tilt shears the stack.
    affine[:3, 2] = (slices[-1].position - first.position) / (len(slices) - 1)
    _check_even_spacing(path, slices, affine[:3, 2])
    read = partial(_read_slices, slices, shape)
    numbers = tuple(image.instance_number for image in slices)
    metadata = ScanMetadata(
        kernel=series.kernel,
        thickness_mm=series.thickness_mm,
        instance_numbers=numbers if len(set(numbers)) == len(numbers) else (),
        lossy_ratio=max(image.lossy_ratio for image in slices),
    )
    return StoredScan(shape, affine, read, series.uid, metadata)


def _select_series(path: Path, query: str | None) -> Series:
    contents = read_headers(path)
    all_series = dicom_series.group_slices(contents.slices)
    if not all_series:
        raise InputError(f"{path} {_explain_missing_series(contents)}")
    return dicom_series.select_series(path, all_series, "" if query is None else str(query).strip())


def _explain_missing_series(contents: DirectoryContents) -> str:
    names = [file.name.lower() for file in contents.not_dicom]
    if contents.missing_tags and len(contents.slices) < MIN_SLICES:
        return (
            f"contains CT images with no valid {' or '.join(sorted(contents.missing_tags))}, so "
            "they have no geometry. Export the series again, and have any anonymiser keep that tag."
        )
    if any(name.endswith(ARCHIVES) for name in names):
        return "is or contains an archive. Unpack it, and pass the scan's directory."
    if any(name.endswith(NIFTI + ITK_FORMATS) for name in names):
        return "contains NIfTI, MetaImage or NRRD among other files. Pass the path of one volume."
    if len(names) == 1 and names[0].endswith(TABLE_FORMATS):
        return "is or contains a table and no scan. Pass one scan, or pass the table to `scan`."
    other_content = sorted(contents.modalities - {"CT", ""})
    if contents.slices:
        other_content.append(f"{len(contents.slices)} CT image(s)")
    note = f" (it contains {', '.join(other_content)})" if other_content else ""
    return (
        f"contains no CT series of {MIN_SLICES} or more slice positions{note}. Pass the directory "
        "of a complete CT series, or a NIfTI, MetaImage or NRRD file."
    )


def _read_slices(slices: list[Slice], shape: tuple[int, ...]) -> np.ndarray:
    hu = np.empty(shape, np.float32)
    problems = []
    with _ignore_warnings():
        for plane, image in zip(hu, slices, strict=True):
            try:
                image.read_into(plane)
            except InputError as error:
                problems += error.problems
    raise_problems(problems)
    return hu


def _check_consistency(slices: list[Slice]) -> None:
    first = slices[0]
    if not np.cross(*first.axes).any():
        raise InputError(f"{first.path} has no valid spacing or orientation. Export it again.")
    if first.header.get("SamplesPerPixel", 1) != 1:
        raise InputError(f"{first.path} is a colour image, not HU. Use the original CT series.")
    size = (first.header.Rows, first.header.Columns)
    all_axes = np.array([image.axes for image in slices])
    has_other_axes = np.abs(all_axes - first.axes).max((1, 2)) > 1e-3
    raise_problems(
        [
            f"{image.path} differs from {first.path.name} in size, spacing or orientation. Keep "
            "the slices of one reconstruction only."
            for image, differs in zip(slices, has_other_axes, strict=True)
            if differs or (image.header.Rows, image.header.Columns) != size
        ]
    )
    # A missing slope is 1 and a missing intercept 0, unless other slices have another value.
    for name, default in (("slope", 1), ("intercept", 0)):
        values = [getattr(image, name) for image in slices]
        if None in values and set(values) - {None, default}:
            raise InputError(
                f"{slices[values.index(None)].path} has no rescale {name}, though other slices "
                "have one, so its HU are unknown. Export the series again."
            )


def _sort_slices(slices: list[Slice]) -> list[Slice]:
    """Sort by increasing LPS position (axial: from the feet), and drop duplicate files."""
    normal = np.cross(*slices[0].axes)
    normal *= np.sign(normal[np.abs(normal).argmax()]) / np.linalg.norm(normal)
    ordered: list[Slice] = []
    for image in sorted(slices, key=lambda image: image.position @ normal):
        if not ordered or (image.position - ordered[-1].position) @ normal > 1e-3:
            ordered.append(image)
        elif not np.array_equal(image.decode_pixels(), ordered[-1].decode_pixels()):
            raise InputError(
                f"{image.path} and {ordered[-1].path} are different images at one position. Keep "
                "the slices of one acquisition only."
            )
    return ordered


def _check_even_spacing(path: Path, slices: list[Slice], step: np.ndarray) -> None:
    positions = np.array([image.position for image in slices])
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    median_gap = np.quantile(gaps, 0.5, method="lower")
    is_wide = gaps > 1.6 * median_gap
    spacing = float(gaps[~is_wide].mean())
    tolerance = max(TOLERANCE * spacing, ROUNDING_MM)
    steps = np.round(gaps / spacing)
    if is_wide.any() and np.allclose(gaps, steps * spacing, rtol=0.01, atol=tolerance):
        axis = np.abs(step).argmax()
        descriptions = [
            f"{image.path.name} ({'xyz'[axis]} = {image.position[axis]:g})" for image in slices
        ]
        raise_problems(
            [
                f"{path}: {steps[i] - 1:.0f} slice(s) missing between {descriptions[i]} and "
                f"{descriptions[i + 1]}, a gap of {gaps[i]:g} mm where the spacing is "
                f"{spacing:.3g} mm. Copy the complete series again."
                for i in np.flatnonzero(is_wide)
            ]
        )
    deviations = positions - positions[0] - np.arange(len(slices))[:, None] * step
    if is_wide.any() or np.linalg.norm(deviations, axis=1).max() > tolerance:
        raise InputError(
            f"{path} has uneven spacing: its slices are {gaps.min():g} to {gaps.max():g} mm apart, "
            "or not collinear. Export one evenly spaced reconstruction."
        )
