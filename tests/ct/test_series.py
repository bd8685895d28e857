"""Selection of one DICOM series from a directory."""

import warnings

import numpy as np
import pytest
from dicom_files import (
    AFFINE,
    BIRTH_DATE,
    PATIENT_NAME,
    SCAN,
    assert_reads_as,
    get_error_message,
    make_slice,
    save,
    write_series,
)

from lungbook.ct.scan import Scan, read_scan

OTHER = Scan(SCAN.hu + 2, AFFINE)
DERIVED = ["DERIVED", "SECONDARY", "AXIAL"]


def translate_scan(scan, offset_mm):
    affine = scan.affine.copy()
    affine[2, 3] += offset_mm
    return Scan(scan.hu, affine)


@pytest.fixture(scope="module")
def two_series(tmp_path_factory):
    """Two series with one description."""
    directory = tmp_path_factory.mktemp("twins")
    shared = {"SeriesDescription": "Thorax  Routine"}
    sharp = {"SeriesNumber": 3, "ConvolutionKernel": "B70f", "SliceThickness": "5.000"}
    soft = {"SeriesNumber": 30, "ConvolutionKernel": ["B30f", "3"], "SliceThickness": 2.5}
    write_series(SCAN, directory, "1.2.840.7777", **shared, **sharp)
    write_series(OTHER, directory, "1.2.840.77778", **shared, **soft)
    return directory


@pytest.mark.parametrize("query", [None, "thorax routine", "bone"])
def test_series_are_listed_with_number_kernel_and_thickness(two_series, query):
    listing = get_error_message(two_series, series=query)
    assert (
        "series 3, Thorax Routine, kernel B70f, 5 mm, 8 axial images, UID 1.2.840.7777" in listing
    )
    assert "series 30, Thorax Routine, kernel B30f 3, 2.5 mm" in listing


@pytest.mark.parametrize("query", ["B70f", " b70 ", "3", 3, "series 3", "5 mm", "1.2.840.7777"])
def test_exact_match_takes_precedence_and_numbers_match_whole(two_series, query):
    assert_reads_as(two_series, series=query)


@pytest.mark.parametrize("query", ["B30", "30", "2.5", "77778"])
def test_unique_substring_selects_series(two_series, query):
    assert_reads_as(two_series, OTHER, series=query)


def test_exact_description_takes_precedence(tmp_path):
    write_series(SCAN, tmp_path, "1.2.3", SeriesDescription="Lung")
    write_series(OTHER, tmp_path, "1.2.4", SeriesDescription="Lung thin")
    assert_reads_as(tmp_path, series="lung")
    assert_reads_as(tmp_path, OTHER, series="thin")


@pytest.mark.parametrize(
    "identifier", [PATIENT_NAME, "ZZYZX", BIRTH_DATE, "03.02.1931", "1931-02-03"]
)
def test_patient_name_and_birth_date_are_not_listed(tmp_path, identifier):
    write_series(SCAN, tmp_path, "1.2.3", SeriesDescription=f"{identifier} soft")
    write_series(OTHER, tmp_path, "1.2.4", ConvolutionKernel=identifier)
    listing = get_error_message(tmp_path)
    assert "description withheld" in listing
    assert identifier not in listing
    assert_reads_as(tmp_path, series="soft")


@pytest.mark.parametrize("offset", [0, 1.25, 100])
def test_two_acquisitions_in_one_series_can_be_selected(tmp_path, offset):
    write_series(SCAN, tmp_path / "in", AcquisitionNumber=1)
    write_series(translate_scan(OTHER, offset), tmp_path / "out", AcquisitionNumber=2)
    assert "acquisition 2, chest, 9 mm, 8 axial images" in get_error_message(tmp_path)
    assert_reads_as(tmp_path, series="acquisition 1")
    assert_reads_as(tmp_path, translate_scan(OTHER, offset), series="acquisition 2")


def test_two_kernels_in_one_series_can_be_selected(tmp_path):
    write_series(SCAN, tmp_path / "a", ConvolutionKernel="LUNG")
    write_series(OTHER, tmp_path / "b", ConvolutionKernel="STANDARD")
    assert_reads_as(tmp_path, OTHER, series="standard")


@pytest.mark.parametrize("slab", [1, 4])
def test_step_and_shoot_slabs_form_one_scan(tmp_path, slab):
    for index in range(8):
        save(make_slice(SCAN, index, AcquisitionNumber=index // slab), tmp_path / f"{index}.dcm")
    assert_reads_as(tmp_path)


@pytest.mark.parametrize("word", ["MIP", "MINIP", "MIN IP", "CT_SOM5 MIP", "MAXIMUM"])
@pytest.mark.parametrize("uid", ["1.2.3", "1.2.3.4.5"])
def test_projection_is_rejected_alone_and_ignored_beside_original(tmp_path, word, uid):
    write_series(OTHER, tmp_path / "slabs", uid, ImageType=[*DERIVED, word], SeriesNumber=501)
    assert "is a projection" in get_error_message(tmp_path)
    write_series(SCAN, tmp_path / "original")
    assert_reads_as(tmp_path)
    assert "is a projection" in get_error_message(tmp_path, series="501")


def test_derived_series_is_read_alone_or_by_query(tmp_path):
    write_series(OTHER, tmp_path, "1.2.3", ImageType=DERIVED, SeriesDescription="MPR")
    assert_reads_as(tmp_path, OTHER)
    write_series(SCAN, tmp_path)
    assert_reads_as(tmp_path)
    assert_reads_as(tmp_path, OTHER, series="mpr")


def test_derived_series_is_not_superseded_by_unrelated_original(tmp_path):
    for name in ("patients", "short"):
        write_series(OTHER, tmp_path / name, "1.2.3", ImageType=DERIVED)
    write_series(SCAN, tmp_path / "patients", PatientID="another")
    write_series(Scan(SCAN.hu[:4], AFFINE), tmp_path / "short")
    assert "holds 2 CT series" in get_error_message(tmp_path / "patients")
    assert "holds 2 CT series" in get_error_message(tmp_path / "short")


@pytest.mark.parametrize("uid_defect", ["removed", "one for each file"])
def test_series_are_separated_without_valid_uids(tmp_path, uid_defect):
    def write_anonymised(scan, series):
        for index in range(8):
            image = make_slice(scan, index, f"1.2.{series}.{index}", SeriesNumber=series)
            if uid_defect == "removed":
                del image.SeriesInstanceUID
            save(image, tmp_path / f"{series}-{index}.dcm")

    write_anonymised(SCAN, 1)
    assert_reads_as(tmp_path)
    assert read_scan(tmp_path).series == ""
    write_anonymised(translate_scan(OTHER, 20), 2)  # It would continue the first without a gap.
    assert "holds 2 CT series" in get_error_message(tmp_path)
    assert_reads_as(tmp_path, series="1")


def test_slice_without_uid_stays_in_its_series(tmp_path):
    save(make_slice(SCAN, 7, series=None), write_series(SCAN, tmp_path)[7])
    assert_reads_as(tmp_path)


def test_invalid_uid_raises_no_warning(tmp_path):
    uuid = "00000000-aaaa-4bbb-8ccc-000000000000"
    with warnings.catch_warnings(action="ignore"):
        write_series(SCAN, tmp_path, uuid)
    with warnings.catch_warnings(record=True, action="always") as caught:
        scan = read_scan(tmp_path)
    assert not caught
    assert scan.series == uuid
    assert np.array_equal(scan.hu, SCAN.hu)
