"""Protocol values, slice order and compression, in classic and enhanced DICOM."""

from pathlib import Path

import numpy as np
import pytest
from dicom_files import SCAN, get_error_message, make_slice, save, write_series
from pydicom import Dataset, uid

from lungbook import InputError
from lungbook.ct.io.validation import check_shape
from lungbook.ct.scan import Scan, read_scan


def make_groups(**sequences):
    groups = Dataset()
    for sequence, tags in sequences.items():
        item = Dataset()
        item.update(tags)
        setattr(groups, f"{sequence}Sequence", [item])
    return groups


def write_enhanced(path, *stacks):
    """Each stack is a scan, and further functional groups for its frames."""
    frames, per_frame = [], []
    for scan, groups in stacks:
        for index in reversed(range(len(scan.hu))):
            frames.append(make_slice(scan, index))
            position = {"ImagePositionPatient": frames[-1].ImagePositionPatient}
            per_frame.append(make_groups(PlanePosition=position, **groups))
    image = make_slice(SCAN, 0, SOPClassUID=uid.EnhancedCTImageStorage, InstanceNumber=1)
    del image.SliceThickness
    image.set_pixel_data(np.stack([frame.pixel_array for frame in frames]), "MONOCHROME2", 16)
    shared = make_groups(
        PlaneOrientation={"ImageOrientationPatient": image.ImageOrientationPatient},
        PixelMeasures={"PixelSpacing": image.PixelSpacing, "SliceThickness": 5},
        CTReconstruction={"ConvolutionKernel": "B30f"},
    )
    image.SharedFunctionalGroupsSequence = [shared]
    image.PerFrameFunctionalGroupsSequence = per_frame
    return save(image, path)


def test_enhanced_ct_has_kernel_thickness_and_frame_numbers(tmp_path):
    metadata = read_scan(write_enhanced(tmp_path / "a.dcm", (SCAN, {}))).metadata
    assert (metadata.kernel, metadata.thickness_mm) == ("B30f", 5)
    assert metadata.instance_numbers == (8, 7, 6, 5, 4, 3, 2, 1)


@pytest.mark.parametrize(
    ("sequence", "keyword", "values", "query"),
    [
        ("FrameContent", "StackID", ("1", "2"), "stack 2"),
        ("FrameContent", "TemporalPositionIndex", (1, 2), "phase 2"),
        ("CTReconstruction", "ConvolutionKernel", ("B30f", "B70f"), "B70f"),
    ],
)
def test_stack_of_multi_frame_file_can_be_selected(tmp_path, sequence, keyword, values, query):
    scans = SCAN, Scan(SCAN.hu + 2, SCAN.affine)
    stacks = [(s, {sequence: {keyword: value}}) for s, value in zip(scans, values, strict=True)]
    path = write_enhanced(tmp_path / "a.dcm", *stacks)
    assert query in get_error_message(path)
    assert np.array_equal(read_scan(path, query).hu, scans[1].hu)


def test_projection_frames_are_ignored(tmp_path):
    frame_type = {"CTImageFrameType": {"FrameType": ["DERIVED", "PRIMARY", "VOLUME", "MAXIMUM"]}}
    stacks = (SCAN, {}), (Scan(SCAN.hu + 2, SCAN.affine), frame_type)
    assert np.array_equal(read_scan(write_enhanced(tmp_path / "a.dcm", *stacks)).hu, SCAN.hu)


@pytest.mark.parametrize("signs", [(1, 1), (-1, 1), (1, -1), (-1, -1)])
def test_slice_zero_is_at_the_feet_in_every_orientation(tmp_path, signs):
    write_series(Scan(SCAN.hu, SCAN.affine @ np.diag([*signs, 1, 1])), tmp_path)
    scan = read_scan(tmp_path)
    assert np.array_equal(scan.hu, SCAN.hu)
    assert scan.affine[2, 2] == 2.5


def test_constant_instance_number_is_not_reported(tmp_path):
    write_series(SCAN, tmp_path, InstanceNumber=1)
    assert read_scan(tmp_path).locate_slice(np.array([0, 0, -295])) == (2, None)


@pytest.mark.parametrize(
    ("name", "kernel", "expected"),
    [
        ("TAN^MEI", "STANDARD", "STANDARD"),
        ("DA SILVA^ANA", "STANDARD", "STANDARD"),
        ("LEE^STAN", "STANDARD", "STANDARD"),
        ("LUNG^WEI", "LUNG", "LUNG"),
        ("ED^IMRE", "iMR Medium", "iMR Medium"),
        ("TAN^MEI", "B30f TAN", ""),
        ("TAN^MEI", "MEITAN", ""),
        ("TAN^MEI", "chestTan", ""),
        ("DA SILVA^ANA", "STANDARD_dasilva", ""),
    ],
)
def test_kernel_is_withheld_only_if_it_contains_the_name(tmp_path, name, kernel, expected):
    write_series(SCAN, tmp_path, PatientName=name, ConvolutionKernel=kernel)
    assert read_scan(tmp_path).metadata.kernel == expected


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"LossyImageCompression": "00"}, None),
        ({"LossyImageCompression": "01"}, "ratio not stated"),
        ({"LossyImageCompression": "01", "LossyImageCompressionRatio": [8, 12.5]}, "ratio 12.5:1"),
    ],
)
def test_lossy_compression_of_any_slice_is_noted(tmp_path, tags, expected):
    files = write_series(SCAN, tmp_path)
    save(make_slice(SCAN, 3, **tags), files[3])
    notes = read_scan(tmp_path).metadata.notes
    assert expected in notes[0] if expected else notes == ()


def test_lossy_jpeg_2000_without_its_flag_is_noted(tmp_path):
    rng = np.random.default_rng(0)
    hu = np.where(np.arange(256) < 128, -900, 0) + rng.integers(-50, 50, (4, 256, 256))
    for index in range(4):
        image = make_slice(Scan(hu, SCAN.affine), index)
        image.compress(uid.JPEG2000, j2k_cr=[20])
        save(image, tmp_path / f"{index}.dcm")
    assert read_scan(tmp_path).metadata.lossy_ratio == pytest.approx(20, rel=0.2)


def test_oversized_scan_error_advises_downsampling():
    with pytest.raises(InputError, match=r"Keep the whole lungs in view.*512 x 512 matrix"):
        check_shape(Path("scan"), (1500, 1024, 1024))
