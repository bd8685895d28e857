"""The lung mask, candidate generation and leakage detection, on the synthetic chest."""

import numpy as np
import pandas as pd
import pytest
from conftest import write_volume

from lungbook import InputError
from lungbook.ct.candidates import (
    POSITION_COLUMNS,
    detect_blobs,
    detect_dense_components,
    resample_lungs,
)
from lungbook.ct.lungs.mask import find_lungs
from lungbook.ct.resample import extract_patches, resample_scan
from lungbook.ct.scan import Scan, read_scan
from lungbook.data.origin import Origin
from lungbook.data.padded_boxes import PADDING_MM, as_padded_boxes
from lungbook.data.patch_set import PatchSet
from lungbook.datasets.synthetic import chest
from lungbook.screening.analysis import find_scan_patients
from lungbook.screening.froc import compute_hit_matrix


@pytest.fixture(scope="module")
def phantom():
    scan, nodules = chest.make_phantom_chest()
    return scan, nodules, find_lungs(scan)


def test_lung_mask_includes_pleural_nodules_and_excludes_trachea_bowel_and_table(phantom):
    _, nodules, lungs = phantom
    assert lungs.contains(nodules[POSITION_COLUMNS].to_numpy()).all()
    air_pockets = (
        np.array([chest.TRACHEA_CENTRE, chest.BOWEL_CENTRE, chest.TABLE_CENTRE])
        - np.array(chest.SHAPE) / 2
    )
    assert not lungs.contains(air_pockets[:, ::-1]).any()
    true_litres = 2 * 4 / 3 * np.pi * chest.LUNG_RADII.prod() / 1e6
    assert true_litres < lungs.litres < 1.2 * true_litres


def test_truncated_lung_is_kept_and_padding_is_excluded(phantom):
    scan = phantom[0]
    rows, columns = np.ogrid[:200, :260]
    padded = np.where(np.hypot(rows - 95, columns - 130) < 85, scan.hu, np.float32(-1000))
    lungs = find_lungs(Scan(padded, scan.affine))
    inside, outside = [[-70.0, -5, 5], [70, -5, 5]], [[-95.0, -5, 5], [95, -5, 5]]
    assert lungs.contains(np.array(inside)).all()
    assert not lungs.contains(np.array(outside)).any()


def test_low_density_mattress_at_the_border_is_not_lung(phantom):
    scan, _, lungs = phantom
    hu = scan.hu.copy()
    hu[:, 150:] = np.maximum(hu[:, 150:], -880)
    hu[:, 150:153] = 30  # Disconnect it from the outside air, as a small field of view does.
    assert find_lungs(Scan(hu, scan.affine)).litres == pytest.approx(lungs.litres, rel=0.05)


def test_scan_without_lungs_is_rejected(phantom):
    scan = phantom[0]
    with pytest.raises(InputError, match="no lungs"):
        find_lungs(Scan(scan.hu[:13], scan.affine))


@pytest.fixture(scope="module")
def blobs(phantom):
    scan, _, lungs = phantom
    return detect_blobs(resample_lungs(scan, lungs), lungs)


def test_blobs_cover_every_nodule_and_the_threshold_misses_ground_glass(phantom, blobs):
    scan, nodules, lungs = phantom
    grid = resample_lungs(scan, lungs)
    hits = compute_hit_matrix(blobs, nodules)
    assert hits.any(0).all()
    measured = blobs["diameter_mm"].to_numpy()[hits.argmax(0)]
    is_free = nodules["kind"] != "sub-pleural"  # The wall hides part of that one.
    # Consecutive scales differ by a factor of 1.45.
    assert measured[is_free] == pytest.approx(nodules["diameter_mm"][is_free].to_numpy(), rel=0.3)
    is_detected = compute_hit_matrix(detect_dense_components(grid, lungs), nodules).any(0)
    assert is_detected.any()
    assert not is_detected[nodules["kind"] == "ground-glass"].any()


def test_candidates_are_invariant_to_axis_order(phantom, blobs, tmp_path):
    reoriented = read_scan(write_volume(phantom[0], tmp_path / "a.nrrd", "IRP"))
    lungs = find_lungs(reoriented)
    actual = detect_blobs(resample_lungs(reoriented, lungs), lungs)
    pd.testing.assert_frame_equal(actual, blobs, atol=1e-2)


@pytest.mark.parametrize("tilt", [0, 0.2])
def test_resampling_preserves_values_at_world_positions(tilt):
    affine = np.array([[-0.7, 0, 0, 9], [0, 0.7, 0, -8], [0, tilt, 2, 5], [0, 0, 0, 1]])
    scan = Scan(np.zeros((12, 30, 30), "f4"), affine)
    scan.hu[:] = scan.voxel_to_world(np.moveaxis(np.indices(scan.hu.shape), 0, -1)) @ [10, 20, 30]
    grid, voxel = resample_scan(scan, 2.0), np.array([6, 4, 5])
    assert grid.hu[tuple(voxel)] == pytest.approx(grid.voxel_to_world(voxel) @ [10, 20, 30], abs=2)
    [patch] = extract_patches(scan, np.array([[0.0, 1, 15]]), 1.0, (3, 3, 3))
    assert [patch[1, 1, 1], patch[2, 1, 1], patch[1, 2, 1], patch[1, 1, 2]] == [470, 500, 490, 480]


def test_padded_box_scales_with_the_nodule_diameter(phantom):
    scan, nodules, _ = phantom
    index = nodules.assign(spacing_xy=1, spacing_z=1)
    patches = PatchSet.of(
        extract_patches(scan, nodules[POSITION_COLUMNS].to_numpy()), index, Origin("x")
    )
    field_mm = 32 / as_padded_boxes(patches).spacing[:, 0]
    assert field_mm == pytest.approx(nodules["diameter_mm"] + 2 * PADDING_MM, abs=2)


def test_training_scan_is_matched_by_uid_or_by_pixels(phantom):
    scan, nodules, _ = phantom
    hu = extract_patches(scan, nodules[POSITION_COLUMNS].to_numpy(), 1.0, (1, 33, 33))[:, 0]
    index = nodules.assign(patient="p", spacing_xy=1, series="1.2.3")
    training = PatchSet.of(hu, index, Origin("x"))
    assert find_scan_patients(scan, training) == {"p"}
    with_commas = {
        axis: index[axis].map("{:.1f}".format).str.replace(".", ",") for axis in POSITION_COLUMNS
    }
    comma_training = PatchSet.of(hu, index.assign(**with_commas), Origin("x"))
    assert find_scan_patients(scan, comma_training) == {"p"}
    flipped_hu = scan.hu[::-1]
    assert not find_scan_patients(Scan(flipped_hu, scan.affine), training)
    assert find_scan_patients(Scan(flipped_hu, scan.affine, "1.2.3"), training) == {"p"}
