"""Read and validate a CT scan from DICOM, NIfTI, MetaImage or NRRD."""

import hashlib
import itertools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import nibabel
import numpy as np

from lungbook.ct.hounsfield import replace_padding
from lungbook.ct.io import dicom, validation
from lungbook.ct.io.stored_scan import ScanMetadata, StoredScan
from lungbook.ct.io.volume_files import (
    LPS_TO_RAS,
    TextHeader,
    is_volume_file,
    open_volume,
)
from lungbook.errors import InputError

if TYPE_CHECKING:
    from monai.data import MetaTensor

ScanInput: TypeAlias = "str | Path | MetaTensor"


@dataclass(frozen=True, eq=False)
class Scan:
    """A volume in its stored axis order, with its geometry.

    Attributes:
        hu: Voxel values in HU, shape (slice, row, column).
        affine: From (column, row, slice) to LPS millimetres, shape (4, 4).
        series: The DICOM series UID, or an empty string.
        metadata: Protocol values from the DICOM header.
    """

    hu: np.ndarray = field(repr=False)
    affine: np.ndarray
    series: str = ""
    metadata: ScanMetadata = field(default_factory=ScanMetadata)

    def voxel_to_world(self, voxels: np.ndarray) -> np.ndarray:
        """Convert voxel indices to world coordinates.

        Args:
            voxels: (slice, row, column) indices, shape (..., 3).

        Returns:
            LPS (x, y, z) in mm, shape (..., 3).
        """
        return np.asarray(voxels)[..., ::-1] @ self.affine[:3, :3].T + self.affine[:3, 3]

    def world_to_voxel(self, positions: np.ndarray) -> np.ndarray:
        """Convert world coordinates to continuous voxel indices.

        Args:
            positions: LPS (x, y, z) in mm, shape (..., 3).

        Returns:
            Unrounded (slice, row, column) indices, shape (..., 3).
        """
        inverse = np.linalg.inv(self.affine)
        return (np.asarray(positions) @ inverse[:3, :3].T + inverse[:3, 3])[..., ::-1]

    def contains(self, positions: np.ndarray) -> np.ndarray:
        """Test whether points lie inside the volume.

        Args:
            positions: LPS coordinates in mm, shape (..., 3).

        Returns:
            Booleans, shape (...).
        """
        voxels = self.world_to_voxel(positions)
        return ((voxels >= -0.5) & (voxels <= np.array(self.hu.shape) - 0.5)).all(-1)

    def get_bounds(self) -> np.ndarray:
        """Compute the axis-aligned bounding box of the voxel centres.

        Returns:
            The minimum and maximum LPS corners in mm, shape (2, 3).
        """
        corners = self.voxel_to_world(
            np.array(list(itertools.product(*[(0, n - 1) for n in self.hu.shape])))
        )
        return np.array([corners.min(0), corners.max(0)])

    @property
    def spacing(self) -> np.ndarray:
        """The spacing of slices, rows and columns in mm, shape (3,)."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)[::-1]

    def reorient_to_lps(self) -> "Scan":
        """Permute and flip the axes to the nearest increasing (z, y, x) order.

        Returns:
            A view of the same voxels, without instance numbers.
        """
        orientation = nibabel.orientations.io_orientation(self.affine)
        hu = nibabel.orientations.apply_orientation(self.hu.T, orientation).T
        affine = self.affine @ nibabel.orientations.inv_ornt_aff(orientation, self.hu.T.shape)
        # Instance numbers refer to the stored slice order.
        return replace(
            self, hu=hu, affine=affine, metadata=replace(self.metadata, instance_numbers=())
        )

    def locate_slice(self, position: np.ndarray) -> tuple[int, int | None]:
        """Find the stored slice that is nearest to a point.

        Args:
            position: LPS coordinates in mm, shape (3,).

        Returns:
            The slice index, counted from 0, and its DICOM instance number or None.
        """
        index = int(np.clip(self.world_to_voxel(position)[0].round(), 0, len(self.hu) - 1))
        numbers = self.metadata.instance_numbers
        return index, numbers[index] if numbers else None

    def compute_digest(self) -> str:
        """Hash a subsample of the voxels, independently of file format and axis order.

        Returns:
            16 hexadecimal digits.
        """
        sample = self.reorient_to_lps().hu[::3, ::7, ::7].round().astype("<i2", "C")
        return hashlib.sha256(sample.data).hexdigest()[:16]


def read_ct(path: str | Path, series: str | None = None) -> "MetaTensor":
    """Read and validate a CT scan. Padding outside the field of view becomes air.

    Args:
        path: A directory of DICOM files, a multi-frame DICOM file, or a NIfTI, MetaImage or NRRD
            file.
        series: For a directory with several series, a substring of the UID, description, number,
            kernel or thickness that matches only one.

    Returns:
        A float32 tensor in HU, shape (1, i, j, k), with an affine from voxels to RAS millimetres.

    Raises:
        InputError: If the input is not one complete CT volume in HU with a plausible geometry.

    Example:
        >>> import nibabel
        >>> hu = np.zeros((64, 64, 16), np.int16)
        >>> hu[:16] = -1000
        >>> nibabel.save(nibabel.Nifti1Image(hu, np.diag([0.7, 0.7, 2.5, 1])), "ct.nii")
        >>> image = read_ct("ct.nii")
        >>> tuple(image.shape), float(image.min())
        ((1, 64, 64, 16), -1000.0)
    """
    import torch
    from monai.data import MetaTensor

    scan = read_scan(path, series)
    affine = torch.from_numpy(LPS_TO_RAS @ scan.affine)
    meta = {
        "space": "RAS",
        "original_channel_dim": 0,
        "lossy_ratio": float(scan.metadata.lossy_ratio),
    }
    return MetaTensor(torch.from_numpy(scan.hu.T)[None], affine=affine, meta=meta)


def from_tensor(image: "MetaTensor") -> Scan:
    """Convert a tensor to a `Scan`, and validate it, since a transform may have rescaled it.

    Args:
        image: A tensor in HU with an RAS affine, as `read_ct` returns it.

    Returns:
        A copy of the voxels, with their LPS geometry.
    """
    hu, name = image.detach().float().cpu().numpy().squeeze().T.copy(), Path("The tensor")
    affine = LPS_TO_RAS @ image.affine.cpu().numpy()
    validation.check_shape(name, hu.shape)
    validation.check_geometry(name, hu.shape, affine)
    _validate_intensities(name, hu)
    validation.check_not_default_spacing(name, hu, affine)
    return Scan(
        hu, affine, metadata=ScanMetadata(lossy_ratio=float(image.meta.get("lossy_ratio", 0)))
    )


def to_scan(scan: "ScanInput | Scan", series: str | None = None) -> Scan:
    """Convert any supported input to a `Scan`.

    Args:
        scan: A path, a `MetaTensor` in HU as `read_ct` returns it, or a `Scan`.
        series: For a directory with several series, the one to read.

    Returns:
        The validated scan.
    """
    from monai.data import MetaTensor

    if isinstance(scan, Scan):
        return scan
    if isinstance(scan, MetaTensor):
        return from_tensor(scan)
    if isinstance(scan, str | Path):
        return read_scan(scan, series)
    raise InputError(
        f"scan must be a path or a MetaTensor from read_ct, got {type(scan).__name__}, which has "
        "no spacing or orientation."
    )


def read_scan(path: str | Path, series: str | None = None) -> Scan:
    """Read and validate a CT scan as `read_ct` does, without importing torch.

    Args:
        path: A DICOM directory or a volume file.
        series: For a directory with several series, the one to read.

    Returns:
        The scan in HU, with its LPS geometry.
    """
    path = resolve_scan_files(Path(path).expanduser())[0]
    return _read_voxels(path, open_scan(path, series))


def check_scan(path: str | Path, series: str | None = None) -> str:
    """Run the validation of `read_scan` that needs only the headers.

    Args:
        path: A DICOM directory or a volume file.
        series: For a directory with several series, the one to check.

    Returns:
        The DICOM series UID, or an empty string.

    Raises:
        InputError: If the headers show that `read_scan` would reject the scan.
    """
    path = resolve_scan_files(Path(path).expanduser())[0]
    stored = open_scan(path, series)
    if is_volume_file(path) and validation.has_default_geometry(stored.shape, stored.affine):
        _read_voxels(
            path, stored
        )  # Only the voxels distinguish a default spacing from a true 1 mm.
    return stored.series


def resolve_scan_files(path: Path) -> list[Path]:
    """Resolve a path to the files that make up its scan.

    Args:
        path: A scan's directory or file. A DICOMDIR resolves to its directory, and a directory with
            a single volume to that file.

    Returns:
        The path to open, followed by the data file of a detached header, if there is one.

    Raises:
        InputError: If `path` does not exist.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        volumes = [p for p in path.iterdir() if is_volume_file(p)]
        stems = {p.name.partition(".")[0] for p in path.iterdir()} - {""}
        if len(volumes) == len(stems) == 1:
            path = volumes[0]
    elif path.name.upper() == "DICOMDIR":
        path = path.parent
    files = [path]
    if path.suffix.lower() in (".mhd", ".nhdr") and path.is_file():
        data_file = TextHeader.from_file(path).data_file
        if data_file and data_file != path:
            files.append(data_file)
    return files


def open_scan(path: Path, series: str | None) -> StoredScan:
    """Read and validate a volume's headers, without its voxels.

    Args:
        path: A DICOM directory or a volume file, as `resolve_scan_files` resolves it.
        series: For a directory with several series, the one to read.

    Returns:
        The geometry, and a function that reads the voxels.
    """
    stored = open_volume(path) if is_volume_file(path) else dicom.open_series(path, series)
    validation.check_geometry(path, stored.shape, stored.affine)
    return stored


def _read_voxels(path: Path, stored: StoredScan) -> Scan:
    try:
        hu = stored.read()
    except MemoryError:
        raise InputError(
            f"{path} has shape {stored.shape}, which does not fit in memory. "
            f"{validation.DOWNSAMPLE_ADVICE}"
        ) from None
    _validate_intensities(path, hu)
    if is_volume_file(path):  # DICOM has no default spacing: slices without one are ignored.
        validation.check_not_default_spacing(path, hu, stored.affine)
    return Scan(hu, stored.affine, stored.series, stored.metadata)


def _validate_intensities(path: Path, hu: np.ndarray) -> None:
    """Validate that `hu` is in HU, and replace its padding with air in place."""
    validation.check_double_intercept(path, hu)
    replace_padding(hu)
    validation.check_hounsfield(path, hu)
