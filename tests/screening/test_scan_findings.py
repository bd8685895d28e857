"""The number, the measurements and the positions of findings, from each kind of input."""

import itertools
import json
from dataclasses import replace

import nibabel
import numpy as np
import pandas as pd
import pytest
from conftest import write_volume
from dicom_files import make_slice, save
from scipy.spatial.distance import cdist
from small_chest import limit_candidates, make_chest

import lungbook
from lungbook import InputError
from lungbook.ct.flip import flip_scan
from lungbook.ct.outline import Outline
from lungbook.ct.scan import Scan, read_scan
from lungbook.datasets.sources import lidc
from lungbook.screening import detection
from lungbook.screening.annotations import read_annotations
from lungbook.screening.report import AXIS_COLOUR, IMAGE_SIZE, render_planes
from lungbook.utils.files import WEIGHTS

pytestmark = pytest.mark.filterwarnings("ignore:.*The lung mask holds")
XYZ = ["x", "y", "z"]


@pytest.fixture(scope="module")
def chest_path(tmp_path_factory):
    return write_volume(make_chest(), tmp_path_factory.mktemp("chest") / "chest.nii")


def make_outline(*ellipsoids, step_mm=0.5, half_width_mm=15):
    """The union of ellipsoids, each a centre and radii along x, y and z."""
    offsets = np.arange(-half_width_mm, half_width_mm + step_mm, step_mm)
    points = np.stack(np.meshgrid(*[offsets] * 3, indexing="ij")[::-1], -1)
    depths = [1 - np.linalg.norm((points - c) / radii, axis=-1) for c, radii in ellipsoids]
    affine = np.diag([step_mm] * 3 + [1.0])
    affine[:3, 3] = -half_width_mm
    return Outline.of(Scan(np.max(depths, 0).astype("f4"), affine))


@pytest.mark.parametrize(
    ("radii", "expected"),
    [((2.5, 2.5, 5), (5, 5, 10)), ((10, 6, 4), (20, 12, 20)), ((4, 7, 12), (14, 8, 24))],
)
def test_axes_of_an_ellipsoid(radii, expected):
    outline = make_outline(((0, 0, 0), radii))
    assert (*outline.axes(), outline.max_diameter_mm) == pytest.approx(expected, rel=0.03)


def test_axes_come_from_the_largest_cross_section_and_are_drawn_on_it():
    """A thin lobe near the top is longer than the body, and has a smaller area."""
    body, lobe = ((0, 0, 0), (50, 40, 40)), ((0, 0, 36), (60, 10, 8))
    outline = make_outline(body, lobe, step_mm=2, half_width_mm=66)
    assert outline.axes() == pytest.approx((100, 80), rel=0.03)
    assert outline.max_diameter_mm == pytest.approx(120, rel=0.03)
    images, width_mm = render_planes(outline.depth, outline)
    axis_pixels = np.argwhere((images[0] == AXIS_COLOUR).all(-1))
    assert np.ptp(axis_pixels, axis=0) * width_mm / IMAGE_SIZE == pytest.approx((80, 100), abs=4)


def make_miliary_chest(step_mm):
    """Return a lattice of small nodules and a large faint one."""
    axes = (range(-limit, limit + 1, step_mm) for limit in (78, 36, 48))
    centres = np.array(list(itertools.product(*axes)), float)
    relative = np.column_stack([abs(centres[:, 0]) - 45, centres[:, 1:]]) / (32, 41, 51)
    is_clear = np.linalg.norm(centres - (45, 0, 0), axis=1) > 16
    centres = centres[(np.linalg.norm(relative, axis=1) < 1) & is_clear]
    nodules = [(*centre, 5.5, 30) for centre in centres] + [(45, 0, 0, 18, -550)]
    return make_chest(0, nodules), centres


@pytest.mark.parametrize("full_size", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_several_batches_of_nodules_are_all_listed_and_labelled(tmp_path, monkeypatch, full_size):
    """The full size has more labels than fit in 8 bits, and a prior that makes them all likely."""
    detector = lungbook.load_model(WEIGHTS / "detector.safetensors")
    if full_size:
        detector = replace(detector, calibration=(0.0, 6.0))
    else:
        limit_candidates(monkeypatch)
    chest, centres = make_miliary_chest(12 if full_size else 26)
    path = write_volume(chest, tmp_path / "miliary.nii")
    scans, findings = lungbook.scan(path, tmp_path, model=detector)
    likely = findings.query("score >= 0.5")
    assert np.mean(cdist(centres, likely[XYZ]).min(1) < 3) > 0.9
    assert scans["likely_findings"][0] == len(likely) > (255 if full_size else 16)
    assert likely["diameter_mm"].max() == pytest.approx(18, abs=2)
    mask = nibabel.load(tmp_path / scans["folder"][0] / "nodules.nii.gz")
    assert list(np.unique(mask.dataobj)) == [0, *likely["finding"]]


DENSE = pytest.mark.xfail(reason="The classifier rejects nodules 12 mm apart.", strict=True)


@pytest.mark.integration
@pytest.mark.parametrize("step_mm", [16, pytest.param(12, marks=DENSE)])
def test_crowded_nodules_are_likely(tmp_path, step_mm):
    chest, centres = make_miliary_chest(step_mm)
    findings = lungbook.find_nodules(None, write_volume(chest, tmp_path / "miliary.nii"))
    assert np.mean(cdist(centres, findings.query("score >= 0.5")[XYZ]).min(1) < 3) > 0.9


def test_largest_findings_are_listed_beyond_the_limit(tmp_path, monkeypatch, fresh_home):
    limit_candidates(monkeypatch)
    monkeypatch.setattr(detection, "MAX_FINDINGS", 2)
    nodules = [(45, 0, 0, 18, -500), (-45, 0, 0, 14, 30), (45, 0, 30, 7, 30), (-45, 0, 30, 7, 30)]
    scans, findings = lungbook.scan(
        write_volume(make_chest(0, nodules), tmp_path / "a.nii"), tmp_path
    )
    assert sorted(findings["diameter_mm"]) == pytest.approx([14, 18], abs=2)
    assert scans["likely_findings"][0] == 4
    note = "4 findings are likely. Only the 2 largest are listed."
    assert note in scans["notes"][0]
    assert note in (tmp_path / scans["folder"][0] / "report.html").read_text("utf-8")


def test_report_gives_the_instance_number_decimals_and_lossy_ratio(tmp_path, monkeypatch):
    limit_candidates(monkeypatch)
    chest = make_chest(0, [(45, 0, 20, 11, 30)])
    mirror = np.diag([-1.0, 1, 1, 1])
    mirror[0, 3] = chest.hu.shape[2] - 1
    mirrored = Scan(chest.hu[..., ::-1].copy(), chest.affine @ mirror)
    for index in range(60):
        tags = {"LossyImageCompression": "01", "LossyImageCompressionRatio": 20}
        image = make_slice(mirrored, index, InstanceNumber=60 - index, **tags)
        save(image, tmp_path / "dicom" / f"{index}.dcm")
    scans, findings = lungbook.scan(tmp_path / "dicom", tmp_path / "out")
    best, directory = findings.iloc[0], tmp_path / "out" / scans["folder"][0]
    assert (best["slice"], best["instance_number"]) == (40, 20)
    report = (directory / "report.html").read_text("utf-8")
    assert "centre in instance 20" in report
    assert f"axes {best['long_axis_mm']:.1f} by {best['short_axis_mm']:.1f} mm" in report
    [markup] = json.loads((directory / "findings.mrk.json").read_bytes())["markups"]
    assert markup["controlPoints"][0]["label"] == f"1: {best['diameter_mm']:.1f} mm"
    density = lungbook.lung_density(lungbook.read_ct(tmp_path / "dicom"))
    for text in (report, scans["notes"][0], density.attrs["notes"][0]):
        assert "lossy compression (ratio 20:1)" in text


def test_tensor_and_path_give_the_same_results(chest_path, tmp_path, monkeypatch):
    limit_candidates(monkeypatch)
    tensor = lungbook.read_ct(chest_path)
    pd.testing.assert_series_equal(lungbook.lung_density(tensor), lungbook.lung_density(chest_path))
    from_tensor, from_path = (lungbook.scan(scan, tmp_path) for scan in (tensor, chest_path))
    pd.testing.assert_frame_equal(from_tensor.findings, from_path.findings)
    with pytest.raises(InputError, match="got ndarray, which has no spacing"):
        lungbook.lung_density(tensor.numpy())


def test_outliner_takes_paths_and_tensors(chest_path):
    outliner = lungbook.load_model(WEIGHTS / "outliner.safetensors")
    tensor = lungbook.read_ct(chest_path)
    for scans in ([tensor], tensor, chest_path, [str(chest_path)]):
        [outline] = outliner.at(scans, [45, 0, 0])
        assert outline.diameter_mm == pytest.approx(11, abs=1)
        assert outline.centre == pytest.approx([45, 0, 0], abs=0.5)
    with pytest.raises(InputError, match=r"\[45.0, 0.0, 500.0\] is outside its scan"):
        outliner.at(tensor, [[45, 0, 0], [45, 0, 500]])


def test_whole_scan_models_score_a_tensor_like_its_path(chest_path):
    train = lungbook.load_volumes(profile="smoke").split()[0]
    network = lungbook.fit(lungbook.recipe("mil_max", train, "smoke"), train)
    for model in (network, lungbook.fit_profile(train)):
        assert model(lungbook.read_ct(chest_path)) == pytest.approx(model(chest_path))


def test_outline_is_rasterised_in_the_axis_order_of_the_tensor(chest_path):
    outline, tensor = make_outline(((0, 3, -6), (6, 6, 6))), lungbook.read_ct(chest_path)
    mask = outline.drawn(tensor)
    assert mask.shape == tensor.shape[1:]
    assert np.argwhere(mask).mean(0) == pytest.approx([66, 48, 27], abs=0.1)
    assert outline.voxels(chest_path).mean(0) == pytest.approx([66, 48, 27], abs=0.1)


def test_lung_density_of_a_table_has_a_row_for_each_scan(chest_path, tmp_path):
    table = tmp_path / "scans.csv"
    table.write_text(f"image,patient,expected_litres\n{chest_path},007,\n{chest_path},B,1\n")
    densities = lungbook.lung_density(table)
    assert list(densities["patient"]) == ["007", "B"]
    expected = lungbook.lung_density(chest_path, expected_litres=1)
    assert list(densities.loc[1, expected.index]) == pytest.approx(list(expected))
    with pytest.raises(InputError, match="a table and no scan"):
        lungbook.find_nodules(None, table)


def test_flip_mirrors_the_positions_about_the_centre(chest_path, tmp_path):
    flip_scan(chest_path, ["x", "z"], tmp_path / "flipped.nii.gz")
    original, flipped = (
        read_scan(chest_path),
        read_scan(tmp_path / "flipped.nii.gz").reorient_to_lps(),
    )
    assert np.array_equal(flipped.hu, original.hu[::-1, :, ::-1])
    assert flipped.affine == pytest.approx(original.affine)
    with pytest.raises(InputError, match="already exists"):
        flip_scan(chest_path, ["x"], chest_path)


BOUNDS = np.array([[0.0, 0, 0], [100, 100, 100]])


def write_annotations(path, *rows):
    path.write_text("\n".join(["seriesuid,coordX,coordY,coordZ,diameter_mm", *rows]))
    return path


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("typo,5,5,5,8", "data row 1: series 'typo' matches none of the 1 scan"),
        ("a,-50,-50,5,8", r"data row 1: \[-50.0, -50.0, 5.0\] is outside its scan"),
    ],
)
def test_annotation_that_matches_no_scan_is_an_error(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        read_annotations(write_annotations(tmp_path / "a.csv", "a,5,5,5,8", row), {"a": BOUNDS})


def test_complete_public_list_is_restricted_to_the_scans(tmp_path):
    series = list(lidc.load_scans().index[:600])
    path = write_annotations(tmp_path / "a.csv", *[f"{uid},5,5,5,8" for uid in series])
    assert list(read_annotations(path, {series[7]: BOUNDS})["series"]) == [series[7]]
    with pytest.raises(InputError, match="matches none"):
        read_annotations(path, {series[7]: BOUNDS, "converted": BOUNDS})
