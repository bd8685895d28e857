"""Writers of small DICOM series, and assertions on what is read from them."""

import gdcm
import numpy as np
import pytest
from pydicom import Dataset, dcmread
from pydicom.dataset import FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from lungbook import InputError
from lungbook.ct.scan import Scan, read_scan

PATIENT_NAME, BIRTH_DATE = "Zzyzx^Test", "19310203"
AFFINE = np.array([[0.5, 0, 0, -10], [0, 0.75, 0, 20], [0, 0, 2.5, -300], [0, 0, 0, 1]])
SCAN = Scan(np.random.default_rng(0).integers(-500, 100, (8, 64, 48)).astype("f4") * 2, AFFINE)


def make_slice(scan, index, series="1.2.3.4.5", *, slope=1, intercept=-1024, **tags):
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    image.SOPClassUID, image.SOPInstanceUID = CTImageStorage, generate_uid()
    image.Modality, image.SeriesInstanceUID, image.SeriesDescription = "CT", series, "chest"
    image.PatientName, image.PatientBirthDate = PATIENT_NAME, BIRTH_DATE
    image.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL"]
    image.ImagePositionPatient = scan.voxel_to_world(np.array([index, 0, 0])).round(5).tolist()
    directions = scan.affine[:3, :2].T / scan.spacing[:0:-1, None]
    image.ImageOrientationPatient = directions.ravel().round(8).tolist()
    image.PixelSpacing, image.SliceThickness = scan.spacing[1:].round(6).tolist(), 9
    image.RescaleSlope, image.RescaleIntercept = slope, intercept
    stored = (scan.hu[index] - intercept) / slope
    stored = stored.astype(np.uint16 if stored.min() >= 0 else np.int16)
    image.set_pixel_data(stored, "MONOCHROME2", 16)
    for name, value in tags.items():
        setattr(image, name, value)
    return image


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save_as(path, enforce_file_format=True)
    return path


def write_series(scan, directory, series="1.2.3.4.5", **tags):
    return [
        save(make_slice(scan, index, series, **tags), directory / f"{series}-{index}.dcm")
        for index in range(len(scan.hu))
    ]


def compress_file(file, syntax):
    reader, writer = gdcm.ImageReader(), gdcm.ImageWriter()
    change = gdcm.ImageChangeTransferSyntax()
    reader.SetFileName(str(file))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(file))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    assert dcmread(file).file_meta.TransferSyntaxUID.is_compressed


def assert_reads_as(path, expected=SCAN, **options):
    scan = read_scan(path, **options).reorient_to_lps()
    assert np.array_equal(scan.hu, expected.hu)
    assert scan.affine == pytest.approx(expected.affine, abs=1e-4)


def get_error_message(path, read=read_scan, **options):
    with pytest.raises(InputError) as error:
        read(path, **options)
    text = " ".join(error.value.problems)
    assert "zzyzx" not in text.lower()
    assert BIRTH_DATE not in text
    return text
