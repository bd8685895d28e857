"""Readers for NIfTI, MetaImage and NRRD volumes."""

import logging
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from lungbook.ct.io.stored_scan import (
    SURPLUS_BYTES,
    StoredScan,
    check_decompressed_size,
    check_file_size,
    decompress_chunks,
    exceeds_compression_ratio,
    iterate_chunks,
)
from lungbook.ct.io.validation import CONVERSION_ADVICE, check_shape
from lungbook.errors import InputError

NIFTI = (".nii", ".nii.gz")
ITK_FORMATS = (".mhd", ".mha", ".nrrd", ".nhdr")
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
NIFTI_UNITS = {1: "m", 2: "mm", 3: "um"}
MM_PER_UNIT = {"m": 1000, "meter": 1000, "cm": 10, "centimeter": 10, "um": 0.001, "micron": 0.001}
"""Other or missing units are read as millimetres; `check_geometry` then validates the extent."""
MAX_HEADER_BYTES = 2**20


def is_volume_file(path: Path) -> bool:
    """Test whether a path is a file with a NIfTI, MetaImage or NRRD suffix.

    Args:
        path: Any path.

    Returns:
        True if `open_volume` has a reader for it.
    """
    return path.name.lower().endswith(NIFTI + ITK_FORMATS) and path.is_file()


def open_volume(path: Path) -> StoredScan:
    """Read the header of a scan or a label map, in the format that its suffix names.

    Args:
        path: A NIfTI, MetaImage or NRRD file.

    Returns:
        Its shape and LPS affine, and a function that reads its voxels as float32.
    """
    if not is_volume_file(path):
        raise InputError(f"{path} is not a NIfTI, MetaImage or NRRD file. Convert it to one.")
    return open_nifti(path) if path.name.lower().endswith(NIFTI) else open_itk(path)


def open_nifti(path: Path) -> StoredScan:
    """Read and validate a NIfTI header.

    Args:
        path: A `.nii` or `.nii.gz` file.

    Returns:
        Its shape and LPS affine, and a function that reads its voxels as float32.

    Raises:
        InputError: If the file is truncated or corrupt, or has no geometry.
    """
    with _translate_read_errors(path, "NIfTI"), ImageOpener(str(path)) as stream:
        image: Any = nibabel.load(path, mmap=False)
        # Parse the raw header too, since nibabel replaces a spacing of 0 with 1.
        header = image.header_class.from_fileobj(stream, check=False)
        shape = image.shape[:3] if math.prod(image.shape[3:]) == 1 else image.shape
        check_shape(path, shape)
        if image.get_data_dtype().kind not in "iuf":
            raise InputError(f"{path} has RGB or complex voxels. Use the original CT.")
        if not image.header["sform_code"]:
            if not image.header["qform_code"]:
                raise InputError(f"{path} states no orientation. {CONVERSION_ADVICE}")
            if not header["pixdim"][1:4].all():
                raise InputError(f"{path} states no spacing. {CONVERSION_ADVICE}")
        declared_bytes = image.dataobj.offset + math.prod(shape) * image.get_data_dtype().itemsize
        if path.suffix.lower() != ".gz":
            check_file_size(path, declared_bytes, path.stat().st_size)
        elif exceeds_compression_ratio(path, declared_bytes):
            stream.seek(0)
            check_decompressed_size(path, declared_bytes, iterate_chunks(stream))
    unit = NIFTI_UNITS.get(int(header["xyzt_units"]) & 0b111, "")  # The other bits are for time.
    affine = LPS_TO_RAS @ image.affine
    affine[:3] *= MM_PER_UNIT.get(unit, 1)

    def read_voxels() -> np.ndarray:
        with _translate_read_errors(path, "NIfTI"), ImageOpener(str(path)) as stream:
            files = image.make_file_map({"image": stream.fobj})
            hu = image.from_file_map(files, mmap=False).get_fdata(dtype=np.float32)
            stream.read(SURPLUS_BYTES)  # gzip compares its checksum only at the end.
        return hu.reshape(shape, order="F").T

    return StoredScan(shape[::-1], affine, read_voxels)


@dataclass(frozen=True)
class TextHeader:
    """A raw MetaImage or NRRD header. ITK hides some fields, and fills in defaults for others.

    Attributes:
        path: The header's file.
        fields: The values by field name, in lower case and without spaces.
        length: The header's size in bytes.
    """

    path: Path
    fields: dict[str, str]
    length: int

    @classmethod
    def from_file(cls, path: Path) -> "TextHeader":
        """Parse the header at the start of a file.

        Args:
            path: A MetaImage or NRRD file.

        Returns:
            The parsed header.
        """
        with path.open("rb") as file:
            start = file.read(MAX_HEADER_BYTES)
        is_nrrd = start.startswith(b"NRRD")
        end = re.search(rb"\n\r?\n" if is_nrrd else rb"ElementDataFile.*\n", start)
        length = end.end() if end else len(start)
        fields = {}
        for line in start[:length].decode("utf-8", "replace").splitlines():
            name, _, value = line.partition(": " if is_nrrd else "=")
            fields[name.replace(" ", "").lower()] = value.strip()
        return cls(path, fields, length)

    def get_field(self, *names: str) -> str:
        """Get the first of several alternative fields that is present.

        Args:
            *names: Field names, in lower case and without spaces.

        Returns:
            The field's value, or an empty string.
        """
        return next((self.fields[name] for name in names if name in self.fields), "")

    @property
    def data_file(self) -> Path | None:
        """The file that contains the voxels; None if there is one file per slice."""
        name = self.get_field("elementdatafile", "datafile")
        if name.upper() in ("", "LOCAL"):
            return self.path
        if re.match(r"LIST\b|.*%\d*d.* \d", name):
            return None
        return self.path.parent / name

    @property
    def is_compressed(self) -> bool:
        """Whether the voxels are compressed with zlib or gzip."""
        return self.get_field("compresseddata", "encoding").lower() in ("true", "gzip", "gz")

    @property
    def is_text(self) -> bool:
        """Whether the voxels are encoded as ASCII text."""
        return self.get_field("binarydata", "encoding").lower() in ("false", "ascii", "text", "txt")


def open_itk(path: Path) -> StoredScan:
    """Read and validate a MetaImage or NRRD header.

    Args:
        path: A file with a suffix in `ITK_FORMATS`.

    Returns:
        Its shape and LPS affine, and a function that reads its voxels as float32.

    Raises:
        InputError: If the file or its data file is missing, truncated or corrupt, or has no
            geometry.
    """
    import SimpleITK as sitk  # Slow to import, and rarely needed.

    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    with _translate_read_errors(path, "MetaImage or NRRD"):
        header = TextHeader.from_file(path)
        file = header.data_file
        if file and not file.is_file():
            raise InputError(f"{path} stores its voxels in {file}, which is missing. Copy it too.")
        reader.ReadImageInformation()
        channels = reader.GetNumberOfComponents()
        check_shape(path, reader.GetSize() + (channels,) * (channels > 1))
        if not re.search(
            r"\d", header.get_field("elementspacing", "elementsize", "spacedirections")
        ):
            raise InputError(f"{path} states no spacing or no orientation. {CONVERSION_ADVICE}")
        sample_voxel = sitk.GetArrayFromImage(sitk.Image([1, 1, 1], reader.GetPixelID()))
        declared_bytes = math.prod(reader.GetSize()) * (
            1 if header.is_text else sample_voxel.nbytes
        )
        if file and (not header.is_compressed or exceeds_compression_ratio(file, declared_bytes)):
            _check_data_size(header, file, declared_bytes)
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(reader.GetDirection(), (3, 3)) * reader.GetSpacing()
    affine[:3, 3] = reader.GetOrigin()
    affine[:3] *= _get_unit_scale(header)

    def read_voxels() -> np.ndarray:
        with _translate_read_errors(path, "MetaImage or NRRD"):
            if file and header.is_compressed:  # ITK does not verify the checksum.
                _check_data_size(header, file, declared_bytes)
            image = reader.Execute()
        return sitk.GetArrayViewFromImage(image).astype(np.float32)

    return StoredScan(reader.GetSize()[::-1], affine, read_voxels)


def _check_data_size(header: TextHeader, file: Path, declared_bytes: int) -> None:
    start = header.length if file == header.path else 0
    if header.is_compressed:
        with file.open("rb") as stream:
            stream.seek(start)
            check_decompressed_size(file, declared_bytes, decompress_chunks(stream))
    else:
        check_file_size(file, declared_bytes, file.stat().st_size - start)


def _get_unit_scale(header: TextHeader) -> np.ndarray:
    """Return the factors from the header's units to mm, shape (3, 1) or (1, 1)."""
    units = re.findall(r"\w+", header.get_field("spaceunits", "distanceunits", "units").lower())
    if len(units) != 3:
        units = units[:1] or ["mm"]
    return np.array([[MM_PER_UNIT.get(unit.removesuffix("s"), 1)] for unit in units])


@contextmanager
def _translate_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert the libraries' exceptions to `InputError`, and silence nibabel's logger."""
    logger = nibabel.imageglobals.logger
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except InputError:
        raise
    except (
        EOFError,
        HeaderDataError,
        ImageFileError,
        OSError,
        OverflowError,
        RuntimeError,
        ValueError,
        zlib.error,
    ):
        raise InputError(
            f"{path} is cut off, damaged or not {format_name}. Copy it again."
        ) from None
    finally:
        logger.setLevel(level)
