"""Tables of points in whole scans."""

import re
import shutil

import numpy as np
import pytest
from conftest import write_volume
from dicom_files import write_series

from lungbook import InputError, cli, load_nodules
from lungbook.ct.scan import Scan, read_scan
from lungbook.data.readers import point_table, scan_list
from lungbook.datasets.synthetic.chest import make_phantom_chest

AFFINE = np.array([[1.0, 0, 0, -20], [0, 1, 0, -25], [0, 0, 2, 100], [0, 0, 0, 1]])
TABLE = """image,patient,label,x,y,z
scans/a.nii.gz,007,1,10,-5,110
scans\\b,7,1,10,-5,110
scans/a.nii.gz,007,0,-19,0,120
scans/c.mhd,NA,1,10,-5,110
"""


@pytest.fixture
def directory(tmp_path, fresh_home):
    """Three scans, each with a bright cube at LPS (10, -5, 110): slice 5, row 20, column 30."""
    for seed, name in enumerate(["a.nii.gz", "b", "c.mhd"]):
        hu = np.random.default_rng(seed).integers(-870, -830, (20, 50, 50)).astype("f4")
        hu[4:7, 18:23, 28:33] = 50
        write = write_series if name == "b" else write_volume
        write(Scan(hu, AFFINE), tmp_path / "scans" / name)
    return tmp_path


def load_table(directory, text=TABLE):
    (directory / "table.csv").write_text(text)
    return load_nodules(directory / "table.csv")


def test_patches_are_centred_and_padded_with_air(directory):
    patches = load_table(directory)
    assert patches.hu.shape == (4, 32, 32, 32)
    assert (patches.hu[[0, 1, 3], 15:17, 15:17, 15:17] == 50).all()
    assert (patches.hu[2, :, :, :14] == -1000).all()
    assert (patches.hu[2, :, :, 15:] > -900).all()
    assert list(patches.patient) == ["007", "7", "007", "NA"]


def test_voxel_indices_and_luna16_headers_give_the_same_patches(directory):
    expected = load_table(directory).hu
    by_voxel = TABLE.replace("x,y,z", "Slice,Row,Column").replace("10,-5,110", "5,20,30")
    assert np.array_equal(
        load_table(directory, by_voxel.replace("-19,0,120", "10,25,1")).hu, expected
    )
    luna = "seriesuid,coordX,coordY,coordZ,class\nc,10,-5,110,1\na,-19,0,120,0\n"
    assert np.array_equal(load_table(directory, luna).hu, expected[[3, 2]])


def test_scan_is_reread_only_when_its_files_change(directory, monkeypatch):
    log = directory / "reads"

    def read_and_log(path, series):
        with log.open("a") as file:
            print(path.name, file=file)
        return read_scan(path, series)

    monkeypatch.setattr(scan_list, "read_scan", read_and_log)
    before = load_table(directory).hu
    load_table(directory)
    assert log.read_text().split() == ["a.nii.gz", "b", "c.mhd"]
    raw = directory / "scans" / "c.raw"
    raw.write_bytes((np.frombuffer(raw.read_bytes(), "i2") + 7).tobytes())
    assert load_table(directory).hu[3, 16, 16, 16] == before[3, 16, 16, 16] + 7
    assert log.read_text().split()[3:] == ["c.mhd"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-19,0,120", "-25,0,120", r"line 4 .*\(-25, 0, 120\) is outside .* Give LPS, not RAS"),
        ("-19,0,120", "0,0,-120", r"outside the scan, which spans \(-20, -25, 100\)"),
        ("10,-5,110", "-10,5,110", "only 0 of 3 nodules .* x and y negated"),
        ("-19,0", "left,0", "x is 'left'"),
        ("007,0", "8,0", "under the patients '007' and '8'"),
        ("scans/c.mhd", "scans/copy.nii.gz", "under the patients '007' and 'NA'"),
        ("c.mhd", "d.mhd", "line 5 .*'scans/d.mhd' is not at"),
        ("x,y,z", "x,y,height", "no column 'z'"),
    ],
)
def test_invalid_table_raises_with_its_cause(directory, old, new, message):
    shutil.copy(directory / "scans" / "a.nii.gz", directory / "scans" / "copy.nii.gz")
    with pytest.raises(InputError) as caught:
        load_table(directory, TABLE.replace(old, new))
    assert re.search(message, " ".join(caught.value.problems))


def test_data_check_reports_all_problems_together(directory, capsys):
    next((directory / "scans" / "b").glob("*-9.dcm")).unlink()
    (directory / "t.csv").write_text(TABLE.replace("007,0,-19", "007,maybe,-99"))
    assert cli.main(["data", "check", str(directory / "t.csv")]) == 2
    report = capsys.readouterr().out
    for fragment in ("3 rows from 3 patients", "'maybe'", "outside", "missing", "3 problem(s)"):
        assert fragment in report


def test_negatives_are_sampled_if_only_nodules_are_listed(tmp_path, capsys):
    scan, nodules = make_phantom_chest()
    path = write_volume(scan, tmp_path / "chest.mha")
    patches = load_table(tmp_path, nodules.assign(image=path.name, patient="p", label=1).to_csv())
    negatives = patches.index[5:]
    assert list(patches.label) == [1] * 5 + [0] * len(negatives)
    assert len(negatives) >= 10
    assert list(patches.index["reviewed"]) == list(patches.label == 1)
    offsets = negatives[list("xyz")].to_numpy(float)[:, None] - nodules[list("xyz")].to_numpy()
    assert np.linalg.norm(offsets, axis=2).min() > 20
    assert cli.main(["data", "check", str(path)]) == 0
    assert "260 x 200 x 100 voxels of 1 x 1 x 2 mm" in capsys.readouterr().out


def test_skip_unusable_drops_unreadable_scans(directory, capsys):
    complete = load_table(directory)
    next((directory / "scans" / "b").glob("*-9.dcm")).unlink()
    with pytest.raises(InputError, match="skip_unusable"):
        load_table(directory, TABLE + "scans/gone.nii,9,0,1,1,110\n")
    patches = load_nodules(directory / "table.csv", skip_unusable=True)
    assert (list(patches.rows), patches.origin.left_out) == ([0, 2, 3], 2)
    assert np.array_equal(patches.hu, complete.hu[[0, 2, 3]])
    assert capsys.readouterr().err.count("Left out data row") == 2


def test_ambiguous_series_raises_before_any_scan_is_read(directory, monkeypatch):
    other = Scan(read_scan(directory / "scans" / "b").hu + 9, AFFINE)
    write_series(other, directory / "scans" / "b", "1.2.9", ConvolutionKernel="B70f")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="kernel B70f"):
        patch.setattr(scan_list, "read_scan", None)
        load_table(directory)
    with_series = TABLE.replace("z\n", "z,series\n", 1).replace(
        "7,1,10,-5,110\nscans/a", "7,1,10,-5,110,b70\nscans/a"
    )
    assert load_table(directory, with_series).hu[1, 16, 16, 16] == 59


def test_missing_scans_raise_before_patches_are_allocated(directory, monkeypatch):
    monkeypatch.setattr(point_table, "PATCH_SIZE", 10**5)
    rows = "".join(f"gone/{row}.nii,{row},1,0,0,0\n" for row in range(5000))
    with pytest.raises(InputError, match="And 4999 more"):
        load_table(directory, "image,patient,label,x,y,z\n" + rows)


def test_unlabelled_points_load_for_inference(directory):
    (directory / "new.csv").write_text("image,patient,x,y,z,diameter_mm\nscans/b,7,10,-5,110,5\n")
    patches = load_nodules(directory / "new.csv", labelled=False)
    assert list(patches.label) == [-1]
    assert np.array_equal(patches.hu[0], load_table(directory).hu[1])
