"""Reading and validation of CT scans."""

import shutil
import subprocess
import sys

import nibabel
import numpy as np
import pytest
from conftest import write_volume
from dicom_files import (
    AFFINE,
    SCAN,
    assert_reads_as,
    compress_file,
    get_error_message,
    make_slice,
    save,
    write_series,
)
from monai.transforms import LoadImage
from pydicom import Dataset, dcmread, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

from lungbook import read_ct
from lungbook.ct.io import dicom_files, validation
from lungbook.ct.scan import Scan, check_scan, read_scan, resolve_scan_files


def test_read_ct_matches_monai_and_omits_patient_name(tmp_path):
    write_series(SCAN, tmp_path / "dicom")
    expected = LoadImage(ensure_channel_first=True)(write_volume(SCAN, tmp_path / "a.nii.gz"))
    image = read_ct(tmp_path / "dicom")
    assert image.shape == (1, 48, 64, 8)
    assert np.array_equal(image, expected)
    assert np.allclose(image.affine, expected.affine)
    assert image.affine[:3, 3].tolist() == [10, -20, -300]
    assert "Zzyzx" not in str(image.meta)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".mhd", ".mha", ".nrrd", ".nhdr"])
@pytest.mark.parametrize("orientation", ["LPS", "RAI", "SLA"])
def test_every_format_and_axis_order_gives_the_same_scan(tmp_path, suffix, orientation):
    path = write_volume(SCAN, tmp_path / "a földer" / f"ct é{suffix}", orientation)
    assert_reads_as(path)
    assert read_scan(path.parent).compute_digest() == SCAN.compute_digest()


def test_slice_names_numbers_and_rescaling_do_not_change_scan(tmp_path):
    for index, name in enumerate("hbgacfed"):
        scale = {"slope": 1 + index % 2, "intercept": -1024 * (index % 3)}
        numbering = {"InstanceNumber": 8 - index} if index % 2 else {}
        save(make_slice(SCAN, index, **scale, **numbering), tmp_path / "ü ber" / name)
    assert_reads_as(tmp_path)


def test_unrelated_and_duplicate_files_are_ignored(tmp_path):
    files = write_series(SCAN, tmp_path / "study" / "series")
    shutil.copy(files[3], tmp_path / "copy")
    for name in ("069.xml", ".DS_Store", "._1.dcm"):
        (tmp_path / name).write_text("<not dicom/>")
    write_series(SCAN, tmp_path / "scout", "1.2.9", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(SCAN, tmp_path / "coronal", "1.2.8", ImageOrientationPatient=[1, 0, 0, 0, 0, -1])
    others = (uid.SegmentationStorage, uid.EnhancedSRStorage, uid.SecondaryCaptureImageStorage)
    for sop_class in (*others, uid.MediaStorageDirectoryStorage):
        save(make_slice(SCAN, 0, SOPClassUID=sop_class), tmp_path / sop_class)
    assert_reads_as(tmp_path)


def test_padding_becomes_air(tmp_path):
    padded, expected = SCAN.hu.copy(), SCAN.hu.copy()
    padded[:, 0], padded[:, 1], expected[:, :2] = -2048, -3024, -1000
    write_series(Scan(padded, AFFINE), tmp_path)
    assert_reads_as(tmp_path, Scan(expected, AFFINE))


def test_missing_slice_is_reported(tmp_path):
    write_series(SCAN, tmp_path)[3].unlink()
    assert "1 slice(s) missing between 1.2.3.4.5-2.dcm (z = -295) and" in get_error_message(
        tmp_path
    )


@pytest.mark.parametrize("byte_count", [0, 100, 140, 175, 300, 380, 420, 700, -100])
@pytest.mark.parametrize("file_index", [3, -1])
@pytest.mark.parametrize("suffix", [".dcm", ""])
def test_truncated_slice_is_rejected(tmp_path, byte_count, file_index, suffix):
    files = [
        f.rename(tmp_path / f"IM{n}{suffix}") for n, f in enumerate(write_series(SCAN, tmp_path))
    ]
    files[file_index].write_bytes(files[file_index].read_bytes()[:byte_count])
    assert f"{files[file_index].name} is cut off" in get_error_message(tmp_path)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.mha", "a.nrrd", "a.mhd"])
def test_truncated_volume_is_rejected(tmp_path, name):
    write_volume(SCAN, tmp_path / name)
    data = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    data.write_bytes(data.read_bytes()[:-3000])
    assert "cut off" in get_error_message(tmp_path / name)


def test_gantry_tilt_keeps_true_positions(tmp_path):
    tilted = AFFINE.copy()
    tilted[:3, 1] = 0.75 * np.array([0, np.cos(0.3), np.sin(0.3)])
    write_series(Scan(SCAN.hu, tilted), tmp_path)
    assert read_scan(tmp_path).affine == pytest.approx(tilted, abs=1e-4)


def test_uneven_spacing_and_conflicting_slices_are_rejected(tmp_path):
    files = write_series(SCAN, tmp_path)
    save(make_slice(SCAN, 7, ImagePositionPatient=[-10, 20, -281.5]), files[7])
    assert "uneven spacing" in get_error_message(tmp_path)
    save(make_slice(SCAN, 7, ImagePositionPatient=[-10, 20, -300]), files[7])
    assert "different images at one position" in get_error_message(tmp_path)


def test_enhanced_multi_frame_is_read(tmp_path):
    def make_groups(image, **sequences):
        groups = Dataset()
        for sequence, names in sequences.items():
            item = Dataset()
            for name in names:
                setattr(item, name, image.get(name))
            setattr(groups, f"{sequence}Sequence", [item])
        return groups

    frames = [make_slice(SCAN, index) for index in reversed(range(8))]
    image = make_slice(SCAN, 0, SOPClassUID=uid.EnhancedCTImageStorage)
    image.set_pixel_data(np.stack([frame.pixel_array for frame in frames]), "MONOCHROME2", 16)
    shared = make_groups(
        image,
        PlaneOrientation=["ImageOrientationPatient"],
        PixelMeasures=["PixelSpacing"],
        PixelValueTransformation=["RescaleSlope", "RescaleIntercept"],
    )
    image.SharedFunctionalGroupsSequence = [shared]
    per_frame = [make_groups(frame, PlanePosition=["ImagePositionPatient"]) for frame in frames]
    image.PerFrameFunctionalGroupsSequence = per_frame
    assert_reads_as(save(image, tmp_path / "all.dcm"))


@pytest.mark.parametrize(
    "syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless"]
)
@pytest.mark.parametrize(("intercept", "bits"), [(-1024, 16), (-1024, 12), (0, 16)])
def test_lossless_compression_is_decoded(tmp_path, syntax, intercept, bits):
    for file in write_series(
        SCAN, tmp_path, intercept=intercept, BitsStored=bits, HighBit=bits - 1
    ):
        compress_file(file, syntax)
    assert np.array_equal(read_scan(tmp_path).hu, SCAN.hu)


@pytest.mark.parametrize(
    "values",
    [
        SCAN.hu + 1024,
        (SCAN.hu + 1000) / 1200,
        (SCAN.hu + 1000) / 4.8,
        np.where(SCAN.hu < -950, -976, SCAN.hu + 1024),
    ],
)
def test_non_hounsfield_values_are_rejected(tmp_path, values):
    nibabel.save(nibabel.Nifti1Image(values.astype("f4"), np.eye(4)), tmp_path / "a.nii")
    assert "not CT in Hounsfield units" in get_error_message(tmp_path / "a.nii")


def test_mr_missing_path_and_oversized_scan_are_rejected(tmp_path, monkeypatch):
    write_series(SCAN, tmp_path / "mr", SOPClassUID=uid.MRImageStorage, Modality="MR")
    assert "it contains MR" in get_error_message(tmp_path / "mr")
    assert "does not exist" in get_error_message(tmp_path / "nothing")
    monkeypatch.setattr(validation, "MAX_VOXELS", 1000)
    assert "over the limit" in get_error_message(write_volume(SCAN, tmp_path / "a.mha"))


def test_check_scan_validates_headers_without_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(dicom_files, "pixel_array", None)
    files = write_series(SCAN, tmp_path)
    assert check_scan(tmp_path) == "1.2.3.4.5"
    assert "0 CT series that match 'bone'" in get_error_message(tmp_path, check_scan, series="bone")
    files[3].write_bytes(files[3].read_bytes()[:-100])
    assert f"{files[3].name} is cut off" in get_error_message(tmp_path, check_scan)
    files[3].unlink()
    assert "1 slice(s) missing" in get_error_message(tmp_path, check_scan)
    write_series(SCAN, tmp_path, PixelSpacing=[0.075, 0.05])
    assert "implausible for a chest" in get_error_message(tmp_path, check_scan)
    write_series(SCAN, tmp_path, Rows=16_000, Columns=8_000)
    assert "lacks some pixels" in get_error_message(tmp_path, check_scan)


@pytest.mark.parametrize("floor", [-2048, -5000])
@pytest.mark.parametrize("name", ["a.nii", "dicom"])
def test_double_intercept_is_rejected(tmp_path, name, floor):
    hu = SCAN.hu.copy()
    hu[:, :4], hu[:, 8] = -3024, 1000  # Padding, and bone that the offset moves to soft-tissue HU.
    write = write_series if name == "dicom" else write_volume
    write(Scan((hu - 1024).clip(floor), AFFINE), tmp_path / name)
    assert "intercept is applied twice" in get_error_message(tmp_path / name)


def make_padded_scan(value):
    hu = SCAN.hu.copy()
    hu[:, :20], hu[:, :, -3:] = value, value
    return Scan(hu, AFFINE)


@pytest.mark.parametrize(
    ("hu", "intercept", "padding_values"),
    [
        (-1500, 0, [-1500]),
        (-1200, 0, [-1200]),
        (-1200, 0, [64336]),  # The same bits.
        (-1200, 0, [-1100, -1300]),
        (62512, -1024, [63536]),
        (62512, -1024, [-2000]),
        (3071, -1024, [4095]),
        (0, 0, [0]),  # Water inside the body stays water.
    ],
)
def test_declared_padding_becomes_air(tmp_path, hu, intercept, padding_values):
    scan, expected = make_padded_scan(hu), make_padded_scan(-1000)
    for volume in (scan, expected):
        volume.hu[:, 20:, [0, -4]], volume.hu[:, 30, 20] = 40, 0
    for index in range(8):
        image = make_slice(scan, index, intercept=intercept)
        for tag, value in zip(dicom_files.PADDING_TAGS, padding_values, strict=False):
            image.add_new(tag, "SS" if value < 0 else "US", value)
        save(image, tmp_path / f"{index}.dcm")
    assert_reads_as(tmp_path, expected)


@pytest.mark.parametrize("hu", [-1500, 62512, np.nan])
def test_padding_in_nifti_becomes_air(tmp_path, hu):
    affine = np.diag([-1, -1, 1, 1]) @ AFFINE
    nibabel.save(nibabel.Nifti1Image(make_padded_scan(hu).hu.T, affine), tmp_path / "a.nii")
    assert_reads_as(tmp_path / "a.nii", make_padded_scan(-1000))


@pytest.mark.parametrize("step", [0.25, 0.625, 1.25])
def test_rounded_positions_are_accepted_and_gaps_detected(tmp_path, step):
    scan = Scan(np.tile(SCAN.hu, (3, 1, 1)), AFFINE)
    for index in range(24):
        position = [-10, 20, round(index * step, 1)]
        save(make_slice(scan, index, ImagePositionPatient=position), tmp_path / f"{index}.dcm")
    assert read_scan(tmp_path).spacing[0] == pytest.approx(step, abs=0.003)
    (tmp_path / "9.dcm").unlink()
    assert "1 slice(s) missing between 8.dcm" in get_error_message(tmp_path)


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 0, 1)])
def test_coronal_and_sagittal_series_are_read(tmp_path, order):
    columns = [2 - axis for axis in reversed(order)]
    write_series(Scan(SCAN.hu.transpose(order), AFFINE[:, [*columns, 3]]), tmp_path)
    assert_reads_as(tmp_path)


@pytest.mark.parametrize("implicit", [True, False])
def test_files_with_no_preamble_and_no_extension_are_read(tmp_path, implicit):
    for index in range(8):
        image = make_slice(SCAN, index)
        image.file_meta = FileMetaDataset()
        image.save_as(tmp_path / f"IM{index}", implicit_vr=implicit, little_endian=True)
    assert_reads_as(tmp_path)


def test_dicomdir_resolves_to_its_directory(tmp_path):
    write_series(SCAN, tmp_path / "DICOM")
    listing = make_slice(SCAN, 0, SOPClassUID=uid.MediaStorageDirectoryStorage)
    assert_reads_as(save(listing, tmp_path / "DICOMDIR"))
    assert resolve_scan_files(tmp_path / "DICOMDIR") == [tmp_path]


@pytest.mark.parametrize("tag", dicom_files.GEOMETRY_TAGS)
def test_image_without_geometry_is_ignored_or_reported(tmp_path, tag):
    write_series(SCAN, tmp_path / "dose", "1.2.999", **{tag: None})
    assert f"no valid {tag}" in get_error_message(tmp_path)
    write_series(SCAN, tmp_path / "chest")
    assert_reads_as(tmp_path)


def test_missing_slope_is_1_unless_other_slices_differ(tmp_path):
    files = write_series(SCAN, tmp_path, RescaleSlope=None)
    assert_reads_as(tmp_path)
    save(make_slice(SCAN, 0, slope=2), files[0])
    assert "has no rescale slope" in get_error_message(tmp_path)
    write_series(SCAN, tmp_path)
    save(make_slice(SCAN, 5, RescaleIntercept=None), files[5])
    assert f"{files[5].name} has no rescale intercept" in get_error_message(tmp_path)


def test_archive_single_slice_and_multiple_volumes_are_rejected(tmp_path):
    files = write_series(SCAN, tmp_path / "dicom")
    archive = shutil.make_archive(tmp_path / "zipped" / "scan", "zip", tmp_path / "dicom")
    assert "Unpack it" in get_error_message(archive)
    assert "Unpack it" in get_error_message(tmp_path / "zipped")
    assert "it contains 1 CT image" in get_error_message(files[0])
    for name in ("a.nii", "b.nii"):
        write_volume(SCAN, tmp_path / "volumes" / name)
    assert "Pass the path of one" in get_error_message(tmp_path / "volumes")


def test_lossy_12_bit_jpeg_is_rejected(tmp_path):
    for file in write_series(SCAN, tmp_path, BitsStored=12, HighBit=11):
        image = dcmread(file)
        image.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
        image.PixelData = encapsulate([b"\xff\xd8\xff\xd9"])
        save(image, file)
    assert "compressed as JPEG Extended" in get_error_message(tmp_path, check_scan)


@pytest.mark.parametrize("first", ["pass", "import nibabel"])
def test_jpeg_ls_is_read_without_pyjpegls_despite_local_dl_module(tmp_path, first):
    for name, intercept in (("signed", 0), ("unsigned", -1024)):
        for file in write_series(SCAN, tmp_path / name, intercept=intercept):
            compress_file(file, "JPEGLSLossless")
    np.save(tmp_path / "hu.npy", SCAN.hu)
    (tmp_path / "dl").mkdir()
    (tmp_path / "DLFCN.py").write_text("raise SystemExit('this was run')")
    script = f"""
import sys
sys.modules["jpeg_ls"] = None
{first}
import lungbook.ct.io.dicom
import numpy as np
from lungbook.ct.scan import read_scan
for name in ("signed", "unsigned"):
    assert np.array_equal(read_scan(name).hu, np.load("hu.npy"))
import dl
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
