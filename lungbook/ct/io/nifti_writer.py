"""Write volumes as NIfTI files that 3D Slicer, ITK-SNAP and other viewers open."""

import gzip

import nibabel
import numpy as np

from lungbook.ct.io.volume_files import LPS_TO_RAS


def encode_nifti(
    voxels: np.ndarray, affine: np.ndarray, description: str = "", *, compress: bool = True
) -> bytes:
    """Encode a volume as the content of a NIfTI file.

    Args:
        voxels: Shape (slice, row, column).
        affine: From (column, row, slice) to LPS millimetres, shape (4, 4).
        description: ASCII text of up to 80 characters for the header field `descrip`.
        compress: Whether to encode `.nii.gz` instead of `.nii`.

    Returns:
        The file's bytes.
    """
    image = nibabel.Nifti1Image(voxels.T, LPS_TO_RAS @ affine)
    # A qform cannot represent the shear of gantry tilt, so it gets orthogonal axes, as in ITK.
    image.set_qform(LPS_TO_RAS @ remove_shear(affine), code="scanner")
    image.set_sform(LPS_TO_RAS @ affine, code="scanner")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = description
    content = image.to_bytes()
    return gzip.compress(content, compresslevel=1, mtime=0) if compress else content


def remove_shear(affine: np.ndarray) -> np.ndarray:
    """Project an affine's slice axis onto the normal of its slices.

    Args:
        affine: From (column, row, slice) to millimetres, shape (4, 4).

    Returns:
        A copy whose third axis is orthogonal to the first two.
    """
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    orthogonal = affine.copy()
    orthogonal[:3, 2] = normal * (normal @ affine[:3, 2]) / (normal @ normal)
    return orthogonal
