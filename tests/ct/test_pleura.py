"""Pleural air is left out of the lungs, bullae are not, and pleural fluid gets a note."""

import re

import numpy as np
import pytest
from conftest import write_volume
from scipy import ndimage
from synthetic_thorax import SyntheticThorax

from lungbook.ct.densitometry import compute_laa_and_perc15
from lungbook.ct.lungs.mask import find_lungs, read_lungs
from lungbook.ct.lungs.notes import MASS_NOTE
from lungbook.ct.scan import Scan

THORAX = SyntheticThorax(pixel_mm=1.7)
Z, Y, X = THORAX.z, THORAX.y, THORAX.x
SUBPLEURAL = THORAX.lung & (THORAX.radius > 0.82)
SIDES = {"right": X < -30, "left": X > 30}


def compute_laa950(scan, lungs):
    return compute_laa_and_perc15(scan.hu, lungs.rasterise_sides(scan) > 0)[0]


def parse_litres(note):
    return {side: float(litres) for litres, side in re.findall(r"([\d.]+) l on the (\w+)", note)}


@pytest.mark.parametrize(
    ("sides", "region", "noise_hu"),
    [
        (["right"], Y < 0, 10),
        (["left"], Z > 40, 10),
        (["left"], (Z < -10) & (Y < 30), 10),
        (["right"], Y < 0, 35),
        (["right", "left"], Y < 0, 10),
    ],
    ids=["anterior", "apical", "basal", "sharp kernel", "bilateral"],
)
def test_pneumothorax_is_excluded_and_measured(sides, region, noise_hu):
    air = {side: SUBPLEURAL & SIDES[side] & region for side in sides}
    scan = THORAX.make_scan(*[(mask, -1000) for mask in air.values()], noise_hu=noise_hu)
    lungs = find_lungs(scan)
    [note] = lungs.notes
    assert "pleural air (pneumothorax)" in note
    expected = {side: mask.sum() * THORAX.voxel_litres for side, mask in air.items()}
    assert parse_litres(note) == pytest.approx(expected, rel=0.2)
    assert compute_laa950(scan, lungs) < 0.005


def test_pneumothorax_is_excluded_from_external_mask(tmp_path):
    scan = THORAX.make_scan((SUBPLEURAL & SIDES["right"] & (Y < 0), -1000))
    lungs = read_lungs(write_volume(Scan(THORAX.lung, scan.affine), tmp_path / "mask.nii"), scan)
    assert list(parse_litres(lungs.notes[0])) == ["right"]
    assert compute_laa950(scan, lungs) < 0.005


def test_trachea_in_external_mask_is_not_pleural_air(tmp_path):
    trachea = (np.hypot(X + 3, Y) < 10) & (Z > 0) & (Z < 130)
    scan = THORAX.make_scan((trachea, -1000))
    bronchus = (np.hypot(Y, Z - 4) < 6) & (np.abs(X) < 30)
    mask = Scan(THORAX.lung | trachea | bronchus, scan.affine)
    assert read_lungs(write_volume(mask, tmp_path / "mask.nii"), scan).source_notes == ()


def test_subpleural_bulla_is_lung_with_a_note():
    bulla = THORAX.lung & THORAX.make_ellipsoid((-110, 0, 30), (35, 35, 35))
    scan = THORAX.make_scan((bulla, -1000))
    lungs = find_lungs(scan)
    [note] = lungs.notes
    assert "bullae or a pneumothorax" in note
    assert list(parse_litres(note)) == ["right"]
    assert compute_laa950(scan, lungs) == pytest.approx(bulla.sum() / THORAX.lung.sum(), rel=0.1)


def test_confluent_emphysema_is_lung():
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=THORAX.hu.shape), 2)
    holes = THORAX.lung & (THORAX.hu < -800) & (Z > 0) & (texture > np.quantile(texture, 0.15))
    scan = THORAX.make_scan((holes, -990))
    lungs = find_lungs(scan)
    assert np.mean(lungs.rasterise_sides(scan)[holes] > 0) > 0.98


@pytest.mark.parametrize(
    ("sides", "level_y"),
    [(["right"], 40), (["left"], 62), (["left"], 0), (["right", "left"], 30)],
    ids=["moderate", "small", "large", "bilateral"],
)
def test_effusion_gets_a_note_for_each_side(sides, level_y):
    fluid = [(THORAX.lung & SIDES[side] & (level_y < Y), 10) for side in sides]
    notes = [note for note in find_lungs(THORAX.make_scan(*fluid)).notes if "fluid" in note]
    assert [re.search(r"behind the (\w+) lung", note)[1] for note in notes] == sides
    for note in notes:
        assert not note.startswith(MASS_NOTE)
        assert int(re.search(r"(\d+) mm", note)[1]) == pytest.approx(86 - level_y, rel=0.25)


def test_healthy_chest_has_no_notes():
    assert find_lungs(THORAX.make_scan()).notes == ()
