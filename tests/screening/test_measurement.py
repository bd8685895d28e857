"""Lesion measurements, segmentation methods and their agreement with a reference."""

import numpy as np
import pandas as pd
import pytest
from conftest import run_chapter

import lungbook
from lungbook import InputError
from lungbook.ct.outline import Outline, compute_dice, compute_sphere_diameter
from lungbook.ct.scan import Scan
from lungbook.data import cubes as cube_data
from lungbook.datasets.registry import load_masked_nodules
from lungbook.screening import measurement


def make_ellipsoid(radii, step=0.5, side=61):
    """A level set that is positive inside, centred on the origin, with radii along z, y and x."""
    affine = np.diag([step, step, step, 1])
    affine[:3, 3] = -step * (side - 1) / 2
    points = (np.moveaxis(np.indices((side,) * 3), 0, -1) - (side - 1) / 2) * step
    return Scan((1 - np.linalg.norm(points / radii, axis=-1)).astype("f4"), affine)


def make_spheres(count=24, side=24, spacing=(1.0, 1.0, 1.0), excess_mm=0.0):
    """Noisy spheres of 6 to 14 mm, with masks that are `excess_mm` too wide."""
    rng = np.random.default_rng(0)
    diameter = rng.uniform(6, 14, count)
    points = (np.moveaxis(np.indices((side,) * 3), 0, -1) - (side - 1) / 2) * spacing
    depth = diameter[:, None, None, None] / 2 - np.linalg.norm(points, axis=-1)
    hu = -850 + 880 * np.clip(depth + 0.5, 0, 1) + rng.normal(0, 30, depth.shape)
    index = pd.DataFrame({"patient": [f"p{n}" for n in range(count)], "diameter_mm": diameter})
    index = index.assign(spacing_z=spacing[0], spacing_xy=spacing[1])
    return hu.astype(np.int16), depth > -excess_mm / 2, index


def write_cubes(directory, hu, mask, index):
    directory.mkdir()
    np.savez(directory / "patches.npz", hu=hu, mask=mask)
    index.to_csv(directory / "index.csv", index=False, sep=";", decimal=",")
    return directory


def test_ellipsoid_has_its_analytic_volume_axes_and_density():
    depth = make_ellipsoid([4, 5, 10])
    scan = Scan(np.where(depth.hu > -0.1, 30, -900), depth.affine)
    results = measurement.measure_lesion(Outline.of(depth), scan)
    assert results["volume_mm3"] == pytest.approx(4 / 3 * np.pi * 200, rel=0.02)
    assert results["long_axis_mm"] == pytest.approx(20, abs=0.6)
    assert results["short_axis_mm"] == pytest.approx(10, abs=0.6)
    assert results["mean_hu"] == 30


def test_rasterised_mask_preserves_volume_and_centre():
    outline = Outline(make_ellipsoid([6, 6, 6]), diameter_mm=10)
    affine = np.array([[0, -0.7, 0, 20], [0.7, 0, 0, -12], [0, 0, 2.5, -20], [0, 0, 0, 1]])
    grid = Scan(np.zeros((20, 60, 60)), affine)
    voxels = outline.voxels(grid)
    assert compute_sphere_diameter(len(voxels) * 0.7 * 0.7 * 2.5) == pytest.approx(10, abs=0.01)
    np.testing.assert_allclose(grid.voxel_to_world(voxels).mean(0), 0, atol=0.2)
    assert list(outline.contains(np.array([[4.7, 0, 0], [5.3, 0, 0]]))) == [True, False]


def test_outline_excludes_other_components_and_is_never_empty():
    depth = make_ellipsoid([3, 3, 3])
    depth.hu[:10, :10, :10] = 1
    assert Outline.of(depth).diameter_mm == pytest.approx(6, abs=0.1)
    assert Outline.of(Scan(np.full((8, 8, 8), -5.0), np.eye(4))).diameter_mm > 0


def test_agreement_reports_error_bias_and_guideline_crossings():
    sizes = {"diameter_mm": [5.5, 7, 8.5, 20], "measured_mm": [6.5, 7, 7.5, 18]}
    results = measurement.estimate_agreement(
        pd.DataFrame(sizes).assign(patient=list("abcd"), dice=0.5)
    )
    values = {name: estimate.value for name, estimate in results.items()}
    assert values == pytest.approx(
        {"dice": 0.5, "error_mm": 1, "bias_mm": -0.5, "across_6_mm": 0.25, "across_8_mm": 0.25}
    )


def test_mean_absolute_error_interval_is_positive():
    sizes = {"diameter_mm": 10, "measured_mm": [10.1] * 33 + [10.2] * 6 + [25]}
    table = pd.DataFrame(sizes).assign(patient=range(40), dice=0.5)
    assert 0.1 < measurement.estimate_agreement(table)["error_mm"].low < 0.2


def test_mean_recall_weights_textures_equally():
    ratings = {"texture": [1, 3, 5, 5, 5, 5], "rated_texture": [2, 5, 4, 5, 5, 1]}
    results = measurement.estimate_texture_recalls(
        pd.DataFrame(ratings).assign(patient=list("abcdef"))
    )
    assert results["mean_recall"].value == pytest.approx((1 + 0 + 0.75) / 3)


def test_unet_corrects_the_diameter_of_oversized_masks(tmp_path):
    hu, mask, index = make_spheres(spacing=(1.5, 0.8, 0.8), excess_mm=2)
    cubes = load_masked_nodules(write_cubes(tmp_path / "set", hu, mask, index))
    outliner = lungbook.fit_outliner(cubes[:18], steps=80)
    table = measurement.compare_with_truth(outliner(cubes[18:]), cubes[18:])
    assert table["dice"].mean() > 0.8
    assert (table["measured_mm"] - table["diameter_mm"]).abs().mean() < 0.8
    assert table["rated_texture"].isna().all()

    lungbook.save_model(outliner, tmp_path / "mine")
    reloaded = lungbook.load_model(tmp_path / "mine")(cubes[18:])
    assert [outline.diameter_mm for outline in reloaded] == pytest.approx(
        list(table["measured_mm"])
    )


@pytest.mark.integration
def test_chapter_predictions_do_not_depend_on_test_labels(tmp_path):
    hu, mask, index = make_spheres()
    index["split"] = ["train"] * 19 + ["test"] * 5
    cases = []
    for name in ("true", "corrupted"):
        directory = write_cubes(tmp_path / name, hu, mask, index)
        run_chapter("measuring", {"profile": "smoke", "cubes": str(directory)}, tmp_path / "out")
        cases.append(pd.read_csv(tmp_path / "out" / "cases" / "measuring.csv"))
        mask[19:] = np.roll(mask[19:], 4, axis=1)
        index.loc[19:, "diameter_mm"] = 25.0
    assert list(cases[0]) == ["row", "diameter_mm", "volume_mm3"]
    assert list(cases[0]["row"]) == [19, 20, 21, 22, 23]
    pd.testing.assert_frame_equal(*cases)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.assign(texture="solid"), "data row 0: texture is 'solid'"),
        (lambda index: index.drop(columns=["spacing_z", "spacing_xy"]), "needs the columns"),
        (lambda index: index.assign(label=0), "holds no nodule"),
    ],
)
def test_invalid_cubes_are_rejected(tmp_path, change, message):
    hu, mask, index = make_spheres(6)
    with pytest.raises(InputError, match=message):
        cube_data.get_ground_truth(
            load_masked_nodules(write_cubes(tmp_path / "set", hu, mask, change(index)))
        )


def test_threshold_and_rays_measure_an_isolated_sphere(tmp_path):
    cubes = load_masked_nodules(write_cubes(tmp_path / "set", *make_spheres(4)))
    diameters = cube_data.get_ground_truth(cubes)["diameter_mm"]
    for scan, mask, size in zip(cube_data.as_scans(cubes), cubes.mask, diameters, strict=True):
        for outline in (
            measurement.segment_by_threshold(scan, -400),
            measurement.segment_by_rays(scan),
        ):
            assert outline.diameter_mm == pytest.approx(size, abs=0.6)
            assert compute_dice(outline.drawn(scan), mask) > 0.85
