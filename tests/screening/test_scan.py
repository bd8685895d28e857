"""`lungbook scan`, with the shipped networks, on the synthetic chest."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from conftest import write_volume
from dicom_files import write_series
from small_chest import limit_candidates, make_chest

import lungbook
from lungbook import InputError, cli
from lungbook.ct.scan import Scan
from lungbook.datasets.synthetic.chest import make_phantom_chest
from lungbook.screening.detection import REPORT_THRESHOLD
from lungbook.utils import cache
from lungbook.utils.files import WEIGHTS

XYZ = ["x", "y", "z"]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Scan the chest as DICOM, a missing file, the chest reoriented and a truncated one."""
    directory = tmp_path_factory.mktemp("SMITH_JOHN")
    chest = make_phantom_chest()[0]
    write_series(chest, directory / "dicom")
    write_volume(chest, directory / "reoriented.nii", "SAL")
    (directory / "cut.nii").write_bytes((directory / "reoriented.nii").read_bytes()[:9999])
    rows = "dicom;<b>/=1;2\ngone;B;\nreoriented.nii;007;\ncut.nii;D;\n"
    (directory / "scans.csv").write_text("image;patient;expected_litres\n" + rows)
    assert cli.main(["scan", str(directory / "scans.csv"), "--out", str(directory / "out")]) == 2
    return directory


def read_table(workspace, name):
    return pd.read_csv(workspace / "out" / name, dtype={"patient": str})


def test_unusable_scans_are_skipped_and_keep_their_row(workspace):
    scans = read_table(workspace, "scans.csv")
    assert list(scans["patient"]) == ["<b>/=1", "B", "007", "D"]
    assert list(scans["folder"].notna()) == [True, False, True, False]
    assert list(scans["laa950_adjusted"].notna()) == [True, False, False, False]
    assert "could not be used" in scans["notes"][1]


def test_solid_nodules_rank_first_and_are_measured(workspace):
    findings = read_table(workspace, "findings.csv").query("row == 0")
    assert findings["score"].is_monotonic_decreasing
    for _, nodule in make_phantom_chest()[1].query("kind == 'solid'").iterrows():
        distance = np.linalg.norm(findings[XYZ] - nodule[XYZ].astype(float), axis=1)
        best = findings.iloc[distance.argmin()]
        assert distance.min() < 1.5
        assert best["finding"] <= 6
        assert best["diameter_mm"] == pytest.approx(nodule["diameter_mm"], abs=1.5)
        assert best["side"] == ("left" if nodule["x"] > 0 else "right")
        assert best["slice"] == round((best["z"] + 100) / 2)


def test_results_are_invariant_to_format_and_axis_order(workspace):
    findings, scans = read_table(workspace, "findings.csv"), read_table(workspace, "scans.csv")
    columns = [*XYZ, "diameter_mm", "score"]
    first, second = (findings.query(f"row == {row}")[columns][:5] for row in (0, 2))
    np.testing.assert_allclose(first, second, atol=0.05)
    densities = scans.filter(regex="^(litres|laa950|perc15)(?!_adjusted)")
    np.testing.assert_allclose(densities.loc[0], densities.loc[2], atol=1e-4)


@pytest.mark.parametrize("row", [0, 2])
def test_masks_and_markups_match_the_findings_in_simpleitk(workspace, row):
    scan_row = read_table(workspace, "scans.csv").loc[row]
    directory = workspace / "out" / scan_row["folder"]
    likely = read_table(workspace, "findings.csv").query(f"row == {row} and score >= 0.5")
    assert len(likely) == scan_row["likely_findings"] > 0
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(sitk.ReadImage(directory / "nodules.nii.gz"))
    assert list(shapes.GetLabels()) == list(likely["finding"])
    [markup] = json.loads((directory / "findings.mrk.json").read_text("utf-8"))["markups"]
    assert (markup["type"], markup["coordinateSystem"]) == ("Fiducial", "LPS")
    for (_, finding), point in zip(likely.iterrows(), markup["controlPoints"], strict=True):
        np.testing.assert_allclose(
            shapes.GetCentroid(finding["finding"]), list(finding[XYZ]), atol=0.7
        )
        assert shapes.GetPhysicalSize(finding["finding"]) == pytest.approx(
            finding["volume_mm3"], abs=2
        )
        assert point["position"] == list(finding[XYZ])

    lungs = sitk.ReadImage(directory / "lungs.nii.gz")
    assert lungs.GetSize() == ((260, 200, 100) if row == 0 else (100, 200, 260))
    shapes.Execute(lungs)
    assert shapes.GetCentroid(1)[0] < -40 < 40 < shapes.GetCentroid(2)[0]
    assert shapes.GetPhysicalSize(1) / 1e6 == pytest.approx(scan_row["litres_right"], rel=0.03)


def test_report_shows_each_likely_and_possible_finding(workspace, browser):
    scan_row = read_table(workspace, "scans.csv").loc[0]
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((workspace / "out" / scan_row["folder"] / "report.html").as_uri())
    assert page.inner_text("h1") == "<b>/=1"
    assert "Not for clinical use" in page.inner_text("body")
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    scores = read_table(workspace, "findings.csv").query("row == 0")["score"]
    assert widths == [160] * 3 * (scores >= REPORT_THRESHOLD).sum()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_outputs_contain_no_input_path(workspace):
    for file in (workspace / "out").rglob("*.*"):
        assert file.is_dir() or b"SMITH" not in file.read_bytes().upper()


def test_rerun_uses_the_cache_and_keeps_an_edited_mask(workspace, capsys):
    before = read_table(workspace, "findings.csv")
    edited = workspace / "out" / read_table(workspace, "scans.csv")["folder"][0] / "nodules.nii.gz"
    original, cache_stats = edited.read_bytes(), stat_cache_entries()
    edited.write_bytes(b"my corrections")
    scans, _ = lungbook.scan(workspace / "scans.csv", workspace / "out")
    assert edited.read_bytes() == b"my corrections"
    assert (workspace / "out" / scans["folder"][0] / edited.name).read_bytes() == original
    edited.write_bytes(original)
    lungbook.scan(workspace / "scans.csv", workspace / "out")
    assert stat_cache_entries() == cache_stats != {}
    pd.testing.assert_frame_equal(read_table(workspace, "findings.csv"), before)
    stderr = capsys.readouterr().err
    assert "gone" in stderr
    assert "cut.nii" in stderr


def stat_cache_entries():
    entries = (cache.get_directory() / "scans").glob("*")
    return {file: file.stat().st_mtime_ns for file in entries if file.suffix != ".lock"}


def test_each_large_lesion_is_one_finding_with_its_diameter(tmp_path):
    """The nodule is surrounded by lung, and the mass is attached to the chest wall."""
    lesions = {"nodule": (np.array([58, -5, 0]), 26), "mass": (np.array([-85, -5, 0]), 60)}
    chest = make_phantom_chest()[0]
    positions = chest.voxel_to_world(np.moveaxis(np.indices(chest.hu.shape), 0, -1))
    masks = {
        kind: np.linalg.norm(positions - centre, axis=-1) < diameter_mm / 2
        for kind, (centre, diameter_mm) in lesions.items()
    }
    tissue = np.random.default_rng(0).normal(30, 20, chest.hu.shape)
    hu = np.where(masks["nodule"] | masks["mass"], tissue, chest.hu)
    path = write_volume(Scan(hu.astype("f4"), chest.affine), tmp_path / "a.nii")
    scans, findings = lungbook.scan(path, tmp_path / "out")
    assert scans["patient"][0].startswith("scan-")
    for kind, (centre, diameter_mm) in lesions.items():
        inside = findings[np.linalg.norm(findings[XYZ] - centre, axis=1) < diameter_mm / 2]
        [finding] = inside.query("score >= 0.5").to_dict("records")
        assert finding["kind"] == kind
        assert finding["score"] > 0.9
        volume_mm3 = (masks[kind] & (chest.hu < -200)).sum() * chest.spacing.prod()
        assert finding["diameter_mm"] == pytest.approx(np.cbrt(6 * volume_mm3 / np.pi), rel=0.2)


def test_thick_slices_and_truncated_lungs_are_noted(tmp_path, monkeypatch):
    limit_candidates(monkeypatch)
    chest = make_phantom_chest()[0]
    thick = Scan(chest.hu[:60:3].copy(), chest.affine @ np.diag([1, 1, 3, 1]))
    scans, _ = lungbook.scan(write_volume(thick, tmp_path / "a.nii"), tmp_path / "out")
    assert "thick (6 mm)" in scans["notes"][0]
    assert "cut by the top of the scan" in scans["notes"][0]


def test_tilted_scan_keeps_its_shear_in_the_mask_and_is_noted(tmp_path, monkeypatch):
    limit_candidates(monkeypatch)
    chest = make_chest()
    tilted = chest.affine.copy()
    tilted[1, 2] = 0.5
    write_series(Scan(chest.hu, tilted), tmp_path / "scan")
    scans, findings = lungbook.scan(tmp_path / "scan", tmp_path / "out")
    mask = nibabel.load(tmp_path / "out" / scans["folder"][0] / "nodules.nii.gz")
    ras = nibabel.affines.apply_affine(mask.affine, np.argwhere(mask.get_fdata() == 1).mean(0))
    np.testing.assert_allclose(ras * [-1, -1, 1], findings.loc[0, XYZ].astype(float), atol=0.7)
    assert "gantry was tilted" in scans["notes"][0]


def test_synthetic_model_and_overwriting_the_input_table_are_rejected(workspace, tmp_path):
    phantoms = Path(__file__).parents[1] / "model-format-1.safetensors"
    with pytest.raises(InputError, match="synthetic images alone"):
        lungbook.scan(workspace / "dicom", tmp_path, model=phantoms)
    with pytest.raises(InputError, match=r"scans\.csv is in the way"):
        lungbook.scan(workspace / "scans.csv", workspace)


def test_shipped_weights_are_small_and_predict_texture_only():
    assert sum(file.stat().st_size for file in WEIGHTS.iterdir()) < 10e6
    assert lungbook.load_model(WEIGHTS / "outliner.safetensors").rated == ("texture",)
