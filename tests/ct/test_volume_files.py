"""NIfTI, MetaImage and NRRD: geometry, units and size validation."""

import gzip
import re
import tracemalloc
import zlib

import nibabel
import numpy as np
import pytest
import torch
from conftest import write_volume
from dicom_files import AFFINE, SCAN, assert_reads_as, get_error_message
from monai.data import MetaTensor

from lungbook.ct.scan import Scan, check_scan, from_tensor, read_scan

VOXELS = SCAN.hu.astype("<i2").tobytes()
NRRD = "NRRD0004\ntype: short\ndimension: 3\nsizes: 48 64 8\nendian: little\nencoding: raw\n{}\n"
META = "NDims = 3\nDimSize = 48 64 8\nElementType = MET_SHORT\n{}ElementDataFile = LOCAL\n"
NRRD_IN_CM = """space: left-posterior-superior
space directions: (0.05,0,0) (0,0.075,0) (0,0,0.25)
space origin: (-1,2,-30)
"""
META_IN_CM = "ElementSpacing = 0.05 0.075 0.25\nOffset = -1 2 -30\n"


def write_with_header(path, fields):
    header = NRRD if path.suffix == ".nrrd" else META
    path.write_bytes(header.format(fields).encode() + VOXELS)
    return path


def make_chest(shape, spacing):
    """Two lungs, 260 mm across and 220 mm high, in a body, in a round field of 440 mm."""
    z, y, x = (
        (axis - side / 2).astype("f4") * step
        for axis, side, step in zip(np.ogrid[tuple(map(slice, shape))], shape, spacing, strict=True)
    )
    plane = np.random.default_rng(0).normal(-1000, 10, shape[1:])
    plane[np.hypot(y, x)[0] > 220] = -3024
    plane[np.hypot(y / 110, x / 165)[0] < 1] = 30
    lungs = (z / 110) ** 2 < 1 - (y / 80) ** 2 - ((np.abs(x) - 75) / 55) ** 2
    return np.where(lungs, np.int16(-850), plane.astype("i2"))


def write_nifti(path, hu, affine):
    nibabel.save(nibabel.Nifti1Image(hu.T, affine), path)
    return path


@pytest.mark.parametrize(
    ("name", "fields"), [("a.nrrd", ""), ("a.nrrd", "spacings: 0.5 0.75 2.5\n"), ("a.mha", "")]
)
def test_missing_geometry_is_rejected(tmp_path, name, fields):
    assert "states no spacing" in get_error_message(
        write_with_header(tmp_path / name, fields), check_scan
    )


def test_nifti_zero_spacing_is_rejected(tmp_path, caplog):
    image = nibabel.Nifti1Image(SCAN.hu.T, None)
    image.header["qform_code"], image.header["pixdim"][3] = 1, 0
    (tmp_path / "a.nii").write_bytes(image.header.binaryblock + bytes(4) + SCAN.hu.tobytes())
    assert "states no spacing" in get_error_message(tmp_path / "a.nii")
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "fields", "unit"),
    [
        ("a.nrrd", NRRD_IN_CM, 'space units: "cm" "cm" "cm"\n'),
        ("a.mha", META_IN_CM, "DistanceUnits = cm\n"),
    ],
)
def test_centimetres_are_converted_if_declared_and_otherwise_rejected(tmp_path, name, fields, unit):
    assert_reads_as(write_with_header(tmp_path / name, fields + unit))
    assert "implausible for a chest" in get_error_message(
        write_with_header(tmp_path / name, fields), check_scan
    )


@pytest.mark.parametrize(("code", "millimetres"), [(1, 1000), (2 + 56, 1), (7, 1), (255, 1)])
def test_nifti_units_are_converted_and_unknown_codes_ignored(tmp_path, code, millimetres):
    scale = np.diag([-1 / millimetres, -1 / millimetres, 1 / millimetres, 1])
    image = nibabel.Nifti1Image(SCAN.hu.T, scale @ AFFINE)
    image.header["xyzt_units"] = code
    nibabel.save(image, tmp_path / "a.nii")
    assert_reads_as(tmp_path / "a.nii")


def test_permuted_spacing_is_rejected(tmp_path):
    path = write_nifti(
        tmp_path / "a.nii", make_chest((4, 512, 512), (2.5, 0.8, 0.8)), np.diag([2.5, 1, 1, 1])
    )
    assert "spans 1280 x 512 x 4 mm" in get_error_message(path, check_scan)


@pytest.mark.parametrize("name", ["a.nii", "a.mha", "a.nrrd"])
def test_scanner_matrix_with_default_geometry_is_rejected(tmp_path, name):
    path = write_volume(
        Scan(make_chest((8, 512, 512), (2.5, 0.8, 0.8)), np.eye(4)), tmp_path / name
    )
    assert "true spacing was lost" in get_error_message(path, check_scan)


def test_default_geometry_is_rejected_when_transposed_or_a_tensor(tmp_path):
    hu = make_chest((8, 512, 512), (2.5, 0.8, 0.8))
    assert "true spacing was lost" in get_error_message(
        write_nifti(tmp_path / "a.nii", hu.T, np.eye(4))
    )
    assert "true spacing was lost" in get_error_message(
        MetaTensor(torch.from_numpy(hu.T)), from_tensor
    )


@pytest.mark.parametrize("in_plane", [1, 1.2])
def test_default_slice_spacing_is_detected_from_lung_shape(tmp_path, in_plane):
    hu = make_chest((120, 220, 320), (2.5, 1.2, 1.2))
    path = write_nifti(tmp_path / "a.nii", hu, np.diag([in_plane, in_plane, 1, 1]))
    assert "mm high, which is implausible" in get_error_message(path)


@pytest.mark.parametrize("shape", [(260, 240, 350), (8, 512, 512), (40, 200, 200)])
def test_true_1_mm_scan_with_zero_origin_is_read(tmp_path, shape):
    path = write_nifti(tmp_path / "a.nii", make_chest(shape, (1, 1, 1)), np.eye(4))
    check_scan(path)
    assert read_scan(path).spacing.tolist() == [1, 1, 1]


def encode_oversized_header(name):
    """A file that declares 1,000 x 1,000 x 1,000 voxels."""
    if ".nii" in name:
        header = nibabel.Nifti1Image(SCAN.hu.T, AFFINE).header
        header.set_data_shape((1000, 1000, 1000, 1))
        content = header.binaryblock + bytes(4) + VOXELS
        return gzip.compress(content) if name.endswith(".gz") else content
    if name.endswith(".nrrd"):
        header, compress = NRRD.format(NRRD_IN_CM), gzip.compress
    else:
        header, compress = META.format(META_IN_CM), zlib.compress
    header = header.replace("48 64 8", "1000 1000 1000")
    if name.startswith("packed"):
        header = header.replace("raw", "gzip").replace("DimSize", "CompressedData = True\nDimSize")
        return header.encode() + compress(VOXELS)
    return header.encode() + VOXELS


@pytest.mark.parametrize(
    "name", ["a.nii", "a.nii.gz", "a.mha", "packed.mha", "a.nrrd", "packed.nrrd"]
)
def test_oversized_header_is_rejected_before_allocation(tmp_path, name, capfd):
    (tmp_path / name).write_bytes(encode_oversized_header(name))
    tracemalloc.start()
    message = get_error_message(tmp_path / name, check_scan)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert re.search(r"declares [24],000,000,\d+ bytes, and it holds 49,", message)
    assert peak < 50e6
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["a.nii.gz", "a.mha", "a.nrrd"])
def test_corrupt_compressed_volume_is_rejected(tmp_path, name):
    import SimpleITK as sitk

    path = write_volume(SCAN, tmp_path / name)
    sitk.WriteImage(sitk.ReadImage(path), path, useCompression=True)
    assert_reads_as(path)
    content = path.read_bytes()
    path.write_bytes(content[:-3000] + bytes(500) + content[-2500:])
    assert re.search("cut off|damaged", get_error_message(path))


def test_missing_data_file_is_reported(tmp_path):
    write_volume(SCAN, tmp_path / "a.mhd")
    (tmp_path / "a.raw").unlink()
    assert "a.raw, which is missing" in get_error_message(tmp_path / "a.mhd", check_scan)
