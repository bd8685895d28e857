"""Validate that a volume's shape, geometry and intensities are those of a chest CT."""

import math
from pathlib import Path

import numpy as np

from lungbook.ct.hounsfield import AIR
from lungbook.errors import InputError

MIN_SLICES = 4
MAX_VOXELS = 2**30
"""512 x 512 x 4,096, or 1,024 cubed."""
SPACING_RANGE_MM = (0.1, 20)
MAX_EXTENT_MM = (1000, 1000, 2500)
"""Along x, y and z. Scanner bores are less than 1 m wide."""
SCANNER_MATRICES = (512, 768, 1024)
MAX_LUNG_WIDTH_MM = 360
MIN_LUNG_ASPECT_RATIO = 0.45
"""Height over width: 0.8 to 1.2 in ten real scans, and 0.2 to 0.3 if 2.5 mm is read as 1 mm."""
DOWNSAMPLE_ADVICE = (
    "Keep the whole lungs in view, and use larger voxels: reconstruct or resample the scan with a "
    "512 x 512 matrix, or with slices of 1 mm."
)
CONVERSION_ADVICE = "Convert it from DICOM again, keeping its spacing, origin and orientation."


def check_shape(path: Path, shape: tuple[int, ...]) -> None:
    """Check that a volume is 3D and within the size limits.

    Args:
        path: The file, for error messages.
        shape: The volume's shape.

    Raises:
        InputError: If it is not 3D, has a side below `MIN_SLICES`, or exceeds `MAX_VOXELS`.
    """
    if len(shape) != 3 or min(shape) < MIN_SLICES:
        raise InputError(
            f"{path} has shape {tuple(shape)}, but must be one 3D volume with at least "
            f"{MIN_SLICES} voxels per axis."
        )
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(
            f"{path} has shape {shape}, over the limit of {MAX_VOXELS:,} voxels. "
            f"{DOWNSAMPLE_ADVICE}"
        )


def check_geometry(path: Path, shape: tuple[int, ...], affine: np.ndarray) -> None:
    """Check that the spacing, extent and orientation are possible, which detects a wrong unit.

    Args:
        path: The file, for error messages.
        shape: The (slice, row, column) shape.
        affine: From (column, row, slice) to LPS millimetres, shape (4, 4).

    Raises:
        InputError: If the spacing or extent is out of range, or the affine is degenerate.
    """
    spacing = _get_spacing(affine)
    extent_mm = _compute_extent_mm(shape, affine)
    is_valid_spacing = (
        SPACING_RANGE_MM[0] <= spacing.min().round(4) and spacing.max() <= SPACING_RANGE_MM[1]
    )
    if not (is_valid_spacing and (extent_mm <= MAX_EXTENT_MM).all()):
        raise InputError(
            f"{path} has voxels of {_format_sizes(spacing)} mm and spans "
            f"{_format_sizes(extent_mm)} mm, which is implausible for a chest: its spacing or its "
            f"unit is wrong. {CONVERSION_ADVICE}"
        )
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine[:3, :3] / spacing)) < 0.1:
        raise InputError(f"{path} has an impossible origin or orientation. {CONVERSION_ADVICE}")


def has_default_geometry(shape: tuple[int, ...], affine: np.ndarray) -> bool:
    """Test for a scanner's matrix size with the default spacing of 1 mm and origin of 0.

    Args:
        shape: The (slice, row, column) shape.
        affine: From (column, row, slice) to LPS millimetres, shape (4, 4).

    Returns:
        True if the volume was probably saved without its geometry.
    """
    sides = np.array(shape)[_get_spacing(affine)[::-1] == 1].tolist()
    return not affine[:3, 3].any() and any(sides.count(side) >= 2 for side in SCANNER_MATRICES)


def check_not_default_spacing(path: Path, hu: np.ndarray, affine: np.ndarray) -> None:
    """Check that a spacing of 1 mm is the true spacing, and not a writer's default.

    Args:
        path: The file, for error messages.
        hu: The volume in HU, shape (slice, row, column).
        affine: From (column, row, slice) to LPS millimetres, shape (4, 4).

    Raises:
        InputError: If the field of view or the size of the lungs contradicts the spacing.
    """
    spacing = _get_spacing(affine)
    prefix = f"{path} states voxels of {_format_sizes(spacing)} mm"
    if has_default_geometry(hu.shape, affine) and _fills_matrix(hu):
        raise InputError(
            f"{prefix} and an origin of 0 for a scanner matrix of "
            f"{_format_sizes(hu.shape[::-1])}: its true spacing was lost. {CONVERSION_ADVICE}"
        )
    is_default = spacing == 1
    if is_default.all() or (is_default.any() and not affine[:3, 3].any()):
        width, _, height = _compute_extent_mm(_estimate_lung_box_shape(hu), affine)
        if width > MAX_LUNG_WIDTH_MM or height < MIN_LUNG_ASPECT_RATIO * width:
            raise InputError(
                f"{prefix}, which make its lungs {width:.0f} mm wide and {height:.0f} mm high, "
                f"which is implausible: its true spacing was lost. {CONVERSION_ADVICE}"
            )


def check_double_intercept(path: Path, hu: np.ndarray) -> None:
    """Check for an offset of -1024. Call this before `replace_padding`, which would hide it.

    Args:
        path: The file, for error messages.
        hu: The volume, shape (slice, row, column).

    Raises:
        InputError: If the rescale intercept seems to have been applied twice.
    """
    sample = hu[:: len(hu) // 16 + 1, ::4, ::4].copy()
    below_air = sample < -1300
    # Padding is constant, whereas measured voxels have noise.
    measured = below_air[..., 1:] & below_air[..., :-1] & (sample[..., 1:] != sample[..., :-1])
    if np.count_nonzero(measured) > max(_count_near(sample, 0), sample.size / 100):
        raise InputError(
            f"{path} is not CT in Hounsfield units: its air and lungs lie near "
            f"{np.median(sample[..., 1:][measured]):.0f}, not {AIR}, as when the rescale intercept "
            "is applied twice. Use the original CT, or convert it again."
        )


def check_hounsfield(path: Path, hu: np.ndarray) -> None:
    """Check that a volume has air near -1000 and soft tissue near 0.

    Args:
        path: The file, for error messages.
        hu: The volume after `replace_padding`, shape (slice, row, column).

    Raises:
        InputError: If the values are not in HU.
    """
    sample = hu[::2, ::4, ::4].copy()  # A contiguous copy makes the counts faster.
    # In an offset volume, padding can resemble air, so test the soft tissue peak too.
    tissue, offset_tissue = _count_near(sample, 0), _count_near(sample, 1024)
    too_high = sample.min() > -500 or offset_tissue > max(tissue / 5, sample.size / 10)
    # With an offset of -1024, only dense bone reaches 0.
    too_low = tissue <= min(sample.size / 200, _count_near(sample, -400) / 2)
    if too_high or too_low:
        raise InputError(
            f"{path} is not CT in Hounsfield units: its values run from {sample.min():g} to "
            f"{sample.max():g}, where air should be -1000 and tissue near 0. Use the original CT, "
            "not a windowed, rescaled or offset copy, or an MR."
        )


def _count_near(sample: np.ndarray, hu: int) -> int:
    return int(np.count_nonzero((sample > hu - 200) & (sample < hu + 200)))


def _fills_matrix(hu: np.ndarray) -> bool:
    """Return False for a constant margin: a true 1 mm matrix exceeds the 500 mm field of view."""
    for axis, side in enumerate(hu.shape):
        if side in SCANNER_MATRICES and hu.shape.count(side) >= 2:
            planes = np.moveaxis(hu, axis, 0)
            if np.ptp(planes[4]) == 0 or np.ptp(planes[-5]) == 0:
                return False
    return True


def _estimate_lung_box_shape(hu: np.ndarray) -> tuple[int, ...]:
    """Return the bounding box shape of the air enclosed by the body; zeros for truncated lungs."""
    from scipy import ndimage  # Slow to import, and rarely needed.

    step = 4
    # Blur, so that the trachea does not connect the lungs to the ambient air.
    blurred = ndimage.uniform_filter(hu[::step, ::step, ::step].clip(AIR, 0), 7, mode="nearest")
    air = blurred < -600
    inside = np.argwhere(air & ndimage.binary_fill_holes(~air))
    if len(inside) * step**3 < 400_000:  # Less could be the stomach or the bowel.
        return (0, 0, 0)
    return tuple((np.ptp(inside, axis=0) + 1) * step)


def _get_spacing(affine: np.ndarray) -> np.ndarray:
    return np.linalg.norm(affine[:3, :3], axis=0)


def _compute_extent_mm(shape: tuple[int, ...], affine: np.ndarray) -> np.ndarray:
    """Return the extent in mm along x, y and z of a (slice, row, column) box."""
    return (np.abs(affine[:3, :3]) * shape[::-1]).max(axis=1)


def _format_sizes(sizes: np.ndarray | tuple[int, ...]) -> str:
    return " x ".join(f"{size:.4g}" for size in sizes)
