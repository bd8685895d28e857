"""The header's orientation is checked against the anatomy."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from conftest import write_volume
from synthetic_thorax import SyntheticThorax

from lungbook import InputError
from lungbook.ct.lungs.mask import find_lungs, read_lungs
from lungbook.ct.scan import Scan
from lungbook.datasets.synthetic.chest import make_phantom_chest

THORAX = SyntheticThorax(pixel_mm=4)
SCAN = THORAX.make_scan()
AXIS_NAMES = {"x": "left-right", "y": "anterior-posterior", "z": "superior-inferior"}


def flip_voxels(scan, axes):
    return Scan(np.flip(scan.hu, ["zyx".index(axis) for axis in axes]), scan.affine)


def test_correct_scan_has_no_notes():
    assert find_lungs(SCAN).notes == ()


@pytest.mark.parametrize("axes", ["x", "y", "z", "xy", "xz", "yz", "xyz"])
def test_reversed_axes_are_rejected_by_name(axes):
    with pytest.raises(InputError) as error:
        find_lungs(flip_voxels(SCAN, axes), Path("my scan.nii"))
    message = str(error.value)
    assert f"`lungbook data flip 'my scan.nii' --axes {' '.join(axes)} --save" in message
    assert "".join(axis for axis, name in AXIS_NAMES.items() if name in message) == axes
    assert "--trust-orientation" in message


@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[1:])
def test_transposed_axes_are_rejected_by_name(order):
    with pytest.raises(InputError, match="transposed") as error:
        find_lungs(Scan(SCAN.hu.transpose(order), SCAN.affine))
    named = [AXIS_NAMES[axis] in str(error.value) for axis in "zyx"]
    assert named == [source != target for target, source in enumerate(order)]


def test_trust_orientation_accepts_situs_inversus():
    lungs = find_lungs(flip_voxels(SCAN, "x"), trust_orientation=True)
    assert lungs.litres == pytest.approx(find_lungs(SCAN).litres, rel=0.03)
    assert lungs.notes == ()


def test_orientation_is_checked_with_external_mask(tmp_path):
    scan, mask = (flip_voxels(volume, "y") for volume in (SCAN, Scan(THORAX.lung, SCAN.affine)))
    path = write_volume(mask, tmp_path / "mask.nii")
    with pytest.raises(InputError, match=r"^Scan 7 .* anterior-posterior axis is reversed"):
        read_lungs(path, scan, "Scan 7")
    lungs = read_lungs(path, scan, trust_orientation=True)
    assert lungs.litres == pytest.approx(THORAX.lung.sum() * THORAX.voxel_litres, rel=0.03)


def test_prone_scan_with_correct_header_is_accepted():
    table = (np.abs(THORAX.y + 124) < 5) & (np.abs(THORAX.x) < 140)
    dependent_density = THORAX.lung & (THORAX.y < -40) & (THORAX.hu < -800)
    prone = THORAX.make_scan((table, 300), (dependent_density, -700))
    # Stored as the scanner sees it, turned by 180 degrees.
    affine = prone.affine @ np.diag([-1, -1, 1, 1])
    assert find_lungs(Scan(prone.hu[:, ::-1, ::-1], affine)).notes == ()


def test_right_sided_aorta_alone_is_not_rejected():
    posterior_mediastinum = (THORAX.y > -10) & (np.abs(THORAX.x) < 45) & (THORAX.z > -50)
    mirrored = np.roll(THORAX.hu[..., ::-1], 1, axis=2)
    lungs = find_lungs(THORAX.make_scan((posterior_mediastinum, mirrored)))
    assert lungs.litres == pytest.approx(find_lungs(SCAN).litres, rel=0.03)


@pytest.mark.parametrize(
    "crop",
    [np.s_[50:], np.s_[:35], np.s_[..., :45], np.s_[25:55, :46]],
    ids=["apex", "base", "one lung", "without spine"],
)
def test_partial_view_is_accepted(crop):
    assert find_lungs(Scan(SCAN.hu[crop], SCAN.affine)).source_notes == ()


def test_weak_evidence_gives_a_note():
    upper_half = flip_voxels(Scan(SCAN.hu[46:], SCAN.affine), "z")
    assert "superior-inferior axis is reversed" in find_lungs(upper_half).notes[0]


def test_phantom_without_a_spine_is_never_rejected():
    assert find_lungs(flip_voxels(make_phantom_chest()[0], "xyz")).notes == ()
