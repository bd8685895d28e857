"""External label maps: selection of the lung labels, and geometry."""

import nibabel
import numpy as np
import pytest
from conftest import write_volume
from synthetic_thorax import SyntheticThorax

from lungbook import InputError
from lungbook.ct.lungs.mask import read_lungs
from lungbook.ct.scan import Scan, read_scan

THORAX = SyntheticThorax(pixel_mm=4)
SCAN = THORAX.make_scan()
Z, Y, X = THORAX.z, THORAX.y, THORAX.x
SIDE_LABELS = THORAX.lung * (1 + (X > 0))
# As TotalSegmentator numbers them: left upper and lower, then right upper, middle and lower.
LOBE_LABELS = THORAX.lung * np.where(X > 0, 10 + (Z < -20), 12 + (Z < 30) + (Z < -20))


@pytest.fixture
def read_labels(tmp_path):
    def write_and_read(labels, scan=SCAN):
        return read_lungs(write_volume(Scan(labels, scan.affine), tmp_path / "mask.nii"), scan)

    return write_and_read


@pytest.mark.parametrize("lung_labels", [SIDE_LABELS, LOBE_LABELS], ids=["sides", "lobes"])
def test_other_organs_are_excluded_and_named(read_labels, lung_labels):
    labels = lung_labels.copy()
    labels[THORAX.abdomen & (X < 0)] = 3
    labels[THORAX.stomach] = 6
    labels[THORAX.heart] = 51
    lungs = read_labels(labels)
    assert np.array_equal(lungs.mask, read_labels(lung_labels).mask)
    assert lungs.notes == ("Labels of the given mask that are not lung are left out: 3, 6, 51.",)


def test_map_with_over_100_labels_is_read(read_labels):
    bone_labels = (THORAX.hu > 200) * (20 + np.arange(len(Z))[:, None, None] + 75 * (Y > 60))
    lungs = read_labels(np.where(THORAX.lung, LOBE_LABELS, bone_labels))
    assert np.array_equal(lungs.mask, read_labels(LOBE_LABELS).mask)
    assert "left out: 2" in lungs.notes[0]


@pytest.mark.parametrize(
    ("labels", "solid_labels"),
    [(LOBE_LABELS, [14]), (LOBE_LABELS, [11, 14]), (SIDE_LABELS, [2])],
    ids=["one lobe", "both lower lobes", "one lung"],
)
def test_consolidated_lung_stays_lung(read_labels, labels, solid_labels):
    lungs = read_labels(labels, THORAX.make_scan((np.isin(labels, solid_labels), 30)))
    assert np.array_equal(lungs.mask, read_labels(labels).mask)


def test_emphysematous_lobe_stays_lung(read_labels):
    scan = THORAX.make_scan(((LOBE_LABELS == 12) & (THORAX.hu < -800), -970))
    assert np.array_equal(read_labels(LOBE_LABELS, scan).mask, read_labels(LOBE_LABELS).mask)


@pytest.mark.parametrize(
    "island",
    [(X < -120) & (Y < -95), THORAX.stomach, THORAX.make_ellipsoid((-70, 0, -120), (20, 20, 20))],
    ids=["room air", "stomach", "liver"],
)
def test_island_is_excluded_and_measured(read_labels, island):
    island = np.broadcast_to(island, SIDE_LABELS.shape)
    lungs = read_labels(np.where(island, 1, SIDE_LABELS))
    assert np.array_equal(lungs.mask, read_labels(SIDE_LABELS).mask)
    [note] = lungs.notes
    assert f"left out: {island.sum() * THORAX.voxel_litres * 1000:.0f} ml" in note


def test_skewed_mask_is_read_like_its_scan(tmp_path, read_labels):
    affine = np.diag([-1, -1, 1, 1]) @ SCAN.affine
    affine[1, 2] = 0.004
    for name, voxels in ("scan.nii", SCAN.hu), ("mask.nii", SIDE_LABELS.astype("u1")):
        nibabel.save(nibabel.Nifti1Image(voxels.T, affine), tmp_path / name)
    lungs = read_lungs(tmp_path / "mask.nii", read_scan(tmp_path / "scan.nii"))
    assert lungs.litres == pytest.approx(read_labels(SIDE_LABELS).litres, rel=0.01)


def test_mask_is_background_beyond_its_extent(read_labels):
    lungs = read_labels(SIDE_LABELS[:50])
    assert lungs.mask[49].any()
    assert not lungs.mask[50:].any()


def test_unknown_file_format_is_rejected(tmp_path):
    (tmp_path / "mask.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"mask\.png is not a NIfTI, MetaImage or NRRD file"):
        read_lungs(tmp_path / "mask.png", SCAN)
