"""Correct a volume whose header has a reversed axis."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lungbook.ct.io.nifti_writer import encode_nifti
from lungbook.ct.io.volume_files import NIFTI
from lungbook.ct.scan import open_scan, resolve_scan_files
from lungbook.errors import InputError
from lungbook.utils.choices import check_choice
from lungbook.utils.files import write_atomically


def flip_scan(
    path: Path, axes: Sequence[str], output_path: Path, series: str | None = None
) -> None:
    """Write a NIfTI copy of a scan or mask that is mirrored about its centre.

    Only the affine changes. The voxels keep their values and their order.

    Args:
        path: A DICOM directory or a volume file.
        axes: The LPS axes to reverse: "x" (left-right), "y" (anterior-posterior) or "z"
            (superior-inferior).
        output_path: A new `.nii` or `.nii.gz` file.
        series: For a directory with several series, the one to read.
    """
    output_path = output_path.expanduser()
    if not output_path.name.lower().endswith(NIFTI):
        raise InputError(f"The output file must end in .nii or .nii.gz, got {output_path}.")
    if output_path.exists():
        raise InputError(f"{output_path} already exists. Choose a new file name.")
    indices = ["xyz".index(check_choice("axis", axis, list("xyz"))) for axis in axes]
    stored = open_scan(resolve_scan_files(path.expanduser())[0], series)
    centre = stored.affine @ [*(np.array(stored.shape[::-1]) - 1) / 2, 1]
    mirror = np.eye(4)
    mirror[indices, indices], mirror[indices, 3] = -1, 2 * centre[indices]
    compress = output_path.suffix.lower() == ".gz"
    with write_atomically(output_path) as temporary_path:
        content = encode_nifti(stored.read(), mirror @ stored.affine, compress=compress)
        temporary_path.write_bytes(content)
