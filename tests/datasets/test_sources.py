"""The public sources, downloaded from a loopback server that serves their documented formats."""

import hashlib
import io
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import serve_bucket, use_manifest, write_volume
from dataset_helpers import LIDC_0001_SERIES, make_zip, memoise_lidc_tables, serve_dataset
from dicom_files import write_series
from PIL import Image

from lungbook import InputError, cli, load_nodules, load_volumes
from lungbook.ct.scan import Scan
from lungbook.data.readers.scan_list import ScanTable
from lungbook.datasets.downloads import download_dataset
from lungbook.datasets.manifests import load_manifest
from lungbook.datasets.sources import lidc, lidc_idri
from lungbook.utils.download import DownloadError

PATIENTS = ["LIDC-IDRI-0001", "LIDC-IDRI-0002", "LIDC-IDRI-0123"]


@pytest.fixture(autouse=True)
def empty_home(fresh_home, monkeypatch):
    memoise_lidc_tables(monkeypatch)


@pytest.mark.parametrize(
    ("load", "name", "profile", "message"),
    [
        (load_nodules, "phantom", "smoke", "No such file.*Did you mean 'phantoms'"),
        (load_volumes, "nslt", "smoke", "No such file.*Did you mean 'nlst'"),
        (load_volumes, "nlst", "smoke", "lungbook data get nlst"),
        (load_nodules, "phantoms", "smok", "Did you mean 'smoke'"),
        (load_volumes, "phantoms", "smok", "Did you mean 'smoke'"),
    ],
)
def test_loaders_suggest_a_fix_for_an_unusable_name(load, name, profile, message):
    with pytest.raises(InputError, match=message):
        load(name, profile=profile)


def test_nodulemnist3d_keeps_official_split_and_classes(server, monkeypatch):
    rng, arrays, buffer = np.random.default_rng(0), {}, io.BytesIO()
    for split in ["train", "val", "test"]:
        arrays[f"{split}_images"] = rng.integers(0, 256, (2, 28, 28, 28), "u1")
        arrays[f"{split}_labels"] = np.array([[0], [1]], "u1")
    np.savez(buffer, **arrays)
    serve_dataset(server, monkeypatch, "nodulemnist3d", {"nodulemnist3d.npz": buffer.getvalue()})
    download_dataset("nodulemnist3d")
    patches = load_nodules("nodulemnist3d")
    assert [list(subset.rows) for subset in patches.split()] == [[0, 1], [2, 3], [4, 5]]
    assert list(patches.label) == [0, 1] * 3
    assert patches.origin.classes == ("benign", "malignant")


def make_jpeg(width, white_row_count):
    pixels, buffer = np.zeros((50, width), np.uint8), io.BytesIO()
    pixels[:white_row_count] = 255
    Image.fromarray(pixels).save(buffer, "jpeg")
    return buffer.getvalue()


def test_luna16_slices_has_listed_full_size_images(server, monkeypatch):
    # Row 1 is not listed, and row 3 is too narrow.
    jpegs = [make_jpeg(width, 8 * (row + 1)) for row, width in enumerate([50, 50, 50, 41])]
    members = {f"r/src/data/val/image_{row}.jpg": jpeg for row, jpeg in enumerate(jpegs)}
    members["r/src/data/valdatalabels.txt"] = "".join(f"val/image_{n}.jpg 0\n" for n in (2, 0, 3))
    rows = "".join(f"{LIDC_0001_SERIES},{row},2,3,{int(row == 2)}\n" for row in range(4))
    files = {
        "LungCancerDetection.zip": make_zip(members),
        "candidates.csv": f"seriesuid,coordX,coordY,coordZ,class\n{rows}".encode(),
    }
    manifest = serve_dataset(server, monkeypatch, "luna16-slices", files)
    with pytest.raises(DownloadError, match="checksum of its images"):
        download_dataset("luna16-slices")
    assert not manifest.is_ready

    content = b"".join(b"%d:%b" % (row, jpegs[row]) for row in (0, 2, 3))
    manifest.settings["images_sha256"] = hashlib.sha256(content).hexdigest()
    manifest.directory.mkdir()
    (manifest.directory / "notes.txt").write_text("user's notes")
    assert load_nodules("luna16-slices").origin.public  # It is downloaded on first use.
    assert (manifest.directory / "notes.txt").read_text() == "user's notes"
    patches = load_nodules("luna16-slices")
    assert list(patches.label) == [0, 1]
    assert list(patches.patient) == ["LIDC-IDRI-0001"] * 2
    assert list(patches.index["spacing_z"]) == [2.5, 2.5]
    assert list(patches.hu[:, 12, 0]) == [-1000, 400]
    assert "Setio" in patches.origin.credit


@pytest.fixture
def luna16_manifest(server, monkeypatch, tmp_path):
    """Serve two subsets of one scan each, with one positive and 14 negative candidates per scan."""
    files = {
        "annotations.csv": b"a",
        "evaluationScript.zip": make_zip({"e/annotations_excluded.csv": "b"}),
    }
    rows = ["seriesuid,coordX,coordY,coordZ,class"]
    for number, series in enumerate([LIDC_0001_SERIES, lidc.load_scans().index[0]]):
        hu = np.random.default_rng(number).integers(-1000, 100, (20, 20, 20))
        header_path = write_volume(Scan(hu, np.eye(4)), tmp_path / str(number) / f"{series}.mhd")
        files[f"subset{number}.zip"] = make_zip(
            {f"subset{number}/{p.name}": p.read_bytes() for p in header_path.parent.iterdir()}
        )
        rows += [f"{series},{x},9,9,{int(x == 0)}" for x in range(15)]
    files["candidates.csv"] = "\n".join(rows).encode()
    return serve_dataset(server, monkeypatch, "luna16", files)


def count_series(table_path):
    return pd.read_csv(table_path)["series"].nunique()


@pytest.mark.usefixtures("luna16_manifest")
def test_luna16_subsets_accumulate():
    with pytest.raises(InputError, match="data get luna16"):
        load_nodules("luna16")
    with pytest.raises(InputError, match="Unknown part 'subset10'"):
        download_dataset("luna16", ["subset10"])
    assert cli.main(["data", "get", "luna16", "--part", "subset0"]) == 0
    assert list(load_nodules("luna16").patient) == ["LIDC-IDRI-0001"] * 9
    directory = download_dataset("luna16", ["subset1"])
    assert np.bincount(load_nodules("luna16").label).tolist() == [16, 2]
    assert (directory / "annotations_excluded.csv").read_text() == "b"


@pytest.mark.usefixtures("luna16_manifest")
@pytest.mark.parametrize("written_by_0_3_0", [False, True])
@pytest.mark.parametrize("edited", [False, True])
def test_download_preserves_user_files(capsys, edited, written_by_0_3_0):
    directory = download_dataset("luna16", ["subset0"])
    if written_by_0_3_0:
        (directory / ".written").unlink()
    table_path = directory / "nodules.csv"
    user_files = {directory / "notes.txt": b"notes", directory / "nodules.new.csv": b"a table"}
    if edited:
        user_files[table_path] = b"".join(table_path.read_bytes().splitlines(keepends=True)[:-1])
    for path, content in user_files.items():
        path.write_bytes(content)
    for _ in range(2):
        download_dataset("luna16", ["subset1"])
    assert {path: path.read_bytes() for path in user_files} == user_files
    assert count_series(directory / "nodules.new.new.csv" if edited else table_path) == 2
    assert len(list(directory.glob("nodules.*"))) == 2 + edited
    assert (f"{table_path} is kept" in capsys.readouterr().err) == edited


def test_manually_saved_luna16_files_are_validated_and_preserved(luna16_manifest, server):
    originals = luna16_manifest.originals_directory
    originals.mkdir(parents=True)
    for path, content in server.files.items():
        if path.endswith("/content"):
            (originals / path.split("/")[-2]).write_bytes(content)
    truncated_path = originals / "subset1.zip"
    truncated_path.write_bytes(truncated_path.read_bytes()[:-100])
    luna16_manifest.files["candidates.csv"]["rows"] = 31
    with pytest.raises(DownloadError, match=r"candidates\.csv is truncated.*30 rows, not 31"):
        download_dataset("luna16", ["subset0"])
    luna16_manifest.files["candidates.csv"]["rows"] = 30
    with pytest.raises(DownloadError, match=r"subset1\.zip is truncated"):
        download_dataset("luna16", ["subset0", "subset1"])
    assert count_series(luna16_manifest.main_file) == 1
    assert (originals / "subset0.zip").exists()
    assert not server.requests


@pytest.fixture(scope="module")
def lidc_series():
    return lidc_idri.load_all_series()


def test_lidc_idri_unusable_scans_are_known_before_download(lidc_series):
    by_reason = lidc_series["PatientID"].str[-4:].groupby(lidc_series["exclusion_reason"])
    patient_numbers = by_reason.agg(sorted).to_dict()
    assert len(patient_numbers.pop("")) == 1009
    assert patient_numbers == {
        "unevenly spaced slices": ["0123", "0267", "0514", "0672"],
        "two images at one position": ["0085", "0146", "0418", "0572", "0979"],
    }


def test_lidc_idri_tables_list_usable_scans_and_their_nodules(
    lidc_series, server, monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(lidc_idri, "load_all_series", lambda: lidc_series.assign(instanceCount=4))
    manifest = replace(load_manifest("lidc-idri"), settings={"bucket_url": server.url + "/{}/"})
    use_manifest(monkeypatch, manifest)
    with pytest.raises(InputError, match="0123 has unevenly spaced slices"):
        download_dataset("lidc-idri", ["LIDC-IDRI-0123"])
    assert not server.requests

    affine = np.array([[2.0, 0, 0, -600], [0, 2, 0, -700], [0, 0, 2, -200], [0, 0, 0, 1]])
    paths = write_series(Scan(np.zeros((4, 8, 8)), affine), tmp_path / "dicom", LIDC_0001_SERIES)
    served, missing = lidc_series.set_index("PatientID").loc[PATIENTS[:2]].itertuples()
    files = {path.name: path.read_bytes() for path in paths}
    serve_bucket(server, served.aws_bucket, f"{served.crdc_series_uuid}/", files)
    with pytest.raises(DownloadError, match=r"1 scan\(s\) are ready.*HTTP 404") as error:
        download_dataset("lidc-idri", PATIENTS)
    assert "Excluded 1 unusable series, of LIDC-IDRI-0123." in capsys.readouterr().err
    excluded = pd.read_csv(manifest.directory / "left_out.csv").set_index("patient")["reason"]
    assert (len(excluded), excluded["LIDC-IDRI-0123"]) == (9, "unevenly spaced slices")
    [source] = ScanTable(manifest.directory / "scans.csv").sources
    assert {path.name: path.read_bytes() for path in source.path.iterdir()} == files
    [nodule] = pd.read_csv(manifest.directory / "nodules.csv").to_dict("records")
    # The four readers' segmentations are centred near column 316, row 367, at z = -117 mm.
    assert [nodule[axis] for axis in "xyz"] == pytest.approx([32, 34, -117], abs=2)
    assert (nodule["readers"], nodule["label"]) == (4, 1)

    manual_directory = manifest.scan_directory / missing.SeriesInstanceUID
    assert str(manual_directory) in str(error.value)
    server.requests.clear()
    shutil.copytree(source.path, manual_directory, ignore=shutil.ignore_patterns(paths[0].name))
    with pytest.raises(DownloadError, match="3 of 4 files"):
        download_dataset("lidc-idri", PATIENTS)
    shutil.copy(paths[0], manual_directory)
    assert count_series(download_dataset("lidc-idri", PATIENTS) / "scans.csv") == 2
    assert not server.requests
