"""Reading of `patches.npz`. An array's header is validated before its memory is allocated."""

import math
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from lungbook.ct.hounsfield import from_8_bit
from lungbook.ct.io.stored_scan import (
    check_decompressed_size,
    check_file_size,
    exceeds_compression_ratio,
    iterate_chunks,
)
from lungbook.data.intensities import describe_non_hu_patches
from lungbook.errors import InputError, raise_problems

MAX_PATCHES = 1_000_000
MAX_VOXELS = 4 * 10**9
SIDE_RANGE = (8, 256)


def read_pixels(path: Path, row_count: int) -> np.ndarray:
    """Read the array `hu`.

    Args:
        path: the `.npz` file.
        row_count: the expected number of patches.

    Returns:
        HU as int16 or float32, shape (n, y, x) or (n, z, y, x). `uint8` is converted from the
        window -1000..400 HU.
    """
    try:
        pixels = _read_array(path, "hu", row_count)
        if pixels.dtype == np.uint8:
            return from_8_bit(pixels)
        return pixels if pixels.dtype == np.int16 else pixels.astype(np.float32, copy=False)
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Use fewer or smaller patches.") from None


def read_masks(path: Path, shape: tuple[int, ...]) -> np.ndarray | None:
    """Read the optional array `mask`.

    Args:
        path: the `.npz` file.
        shape: the shape of `hu`.

    Returns:
        Booleans of that shape. None if the array is absent, unreadable or of another shape, since a
        user's file may store something unrelated under that name.
    """
    try:
        masks = _read_array(path, "mask", shape[0])
    except InputError:
        return None
    return masks > 0 if masks.shape == shape else None


def _read_array(path: Path, key: str, row_count: int) -> np.ndarray:
    try:
        with ZipFile(path) as archive:
            if f"{key}.npy" not in archive.namelist():
                names = ", ".join(name.removesuffix(".npy") for name in archive.namelist())
                raise InputError(
                    f"{path} contains {names}, but no array {key!r}. Save it as {key}=..."
                )
            with archive.open(f"{key}.npy") as file:
                version = np.lib.format.read_magic(file)
                read_header = getattr(np.lib.format, f"read_array_header_{min(version[0], 2)}_0")
                shape, _, dtype = read_header(file)
                check_shape(path, shape, dtype, row_count)
                declared_bytes = math.prod(shape) * dtype.itemsize
                check_file_size(
                    path, declared_bytes, archive.getinfo(f"{key}.npy").file_size - file.tell()
                )
                if exceeds_compression_ratio(
                    path, declared_bytes
                ):  # The zip directory may be wrong too.
                    check_decompressed_size(path, declared_bytes, iterate_chunks(file))
                file.seek(0)
                return np.lib.format.read_array(file)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib and NumPy's parser raise unrelated types.
        raise InputError(
            f"{path} is corrupt or cut off ({error}). Save or copy it again."
        ) from None


def check_hounsfield_patches(path: object, pixels: np.ndarray) -> None:
    """Raise InputError, naming the rows, if any patch is not in HU.

    Args:
        path: the dataset's name in the message.
        pixels: shape (n, y, x) or (n, z, y, x).
    """
    raise_problems([f"{path}: {problem}" for problem in describe_non_hu_patches(pixels)])


def check_shape(path: Path, shape: tuple[int, ...], dtype: np.dtype, row_count: int) -> None:
    """Raise InputError unless an array is valid as the pixels of a patch set.

    Args:
        path: the file's name in the message.
        shape: the array's shape.
        dtype: the array's data type.
        row_count: the number of rows in the index.
    """
    has_valid_sides = all(SIDE_RANGE[0] <= side <= SIDE_RANGE[1] for side in shape[1:])
    if len(shape) not in (3, 4) or not has_valid_sides or dtype.kind not in "biuf":
        raise InputError(
            f"{path}: 'hu' is {dtype} of shape {shape}. Give numbers of shape (n, y, x) or "
            f"(n, z, y, x), with no channel axis and sides of {SIDE_RANGE[0]} to {SIDE_RANGE[1]}."
        )
    if shape[0] > MAX_PATCHES or math.prod(shape) > MAX_VOXELS:
        raise InputError(
            f"{path}: shape {shape} is over the limit of {MAX_PATCHES:,} patches or "
            f"{MAX_VOXELS:,} voxels. Use fewer or smaller patches."
        )
    if shape[0] != row_count:
        raise InputError(
            f"{path} has {shape[0]} patches but its index has {row_count} rows. Give one row for "
            "each patch, in the same order."
        )
