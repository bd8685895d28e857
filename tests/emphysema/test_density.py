from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import use_manifest, write_volume
from scipy.io import savemat

import lungbook
from lungbook import InputError
from lungbook.ct.densitometry import compute_densities
from lungbook.ct.lungs.mask import find_lungs
from lungbook.ct.scan import Scan
from lungbook.data.readers.patch_files import read_patch_set
from lungbook.data.readers.scan_list import Source
from lungbook.datasets.downloads import download_dataset
from lungbook.datasets.manifests import load_manifest
from lungbook.datasets.sources import emphysema_patches
from lungbook.datasets.synthetic.chest import make_phantom_chest
from lungbook.datasets.synthetic.tissue import CLASSES, make_tissue_phantoms
from lungbook.emphysema import density, tissue
from lungbook.utils.download import compute_checksum


@pytest.fixture
def blocks():
    """Two uniform lungs of -900 HU. The top third of the left one is air."""
    hu, sides = np.full((6, 60, 120), -900, np.float32), np.ones((6, 60, 120), np.uint8)
    sides[..., 60:] = 2
    hu[4:, :, 60:] = -990
    return Scan(hu, np.diag([1, 1, 5, 1])), sides


def test_regional_densities_match_known_values(blocks):
    densities = compute_densities(*blocks, litres=6)
    expected = {"laa950": 1 / 6, "laa950_left": 1 / 3, "laa950_right": 0, "laa950_upper": 1 / 2}
    expected |= {"laa950_lower": 0, "litres_left": 3, "litres_middle": 2, "perc15": -990}
    assert {name: densities[name] for name in expected} == pytest.approx(expected)
    assert densities["laa950_normalised"] == pytest.approx(1 / 6, abs=0.005)
    assert np.isnan(densities["laa950_adjusted"])


def test_thirds_are_independent_of_slice_direction(blocks):
    scan, sides = blocks
    flipped = Scan(scan.hu[::-1], np.diag([1, 1, -5, 1]))
    assert compute_densities(flipped, sides[::-1], 6)["laa950_upper"] == pytest.approx(1 / 2)


def test_volume_adjustment_compensates_for_inspiration(blocks):
    scan, sides = blocks
    deeper = Scan(-1000 + (scan.hu + 1000) * 0.4, scan.affine)
    densities = compute_densities(deeper, sides, litres=7.5, expected_litres=3)
    assert densities["laa950_normalised"] == 1
    assert densities["laa950_adjusted"] == pytest.approx(1 / 6, abs=0.005)
    assert densities["perc15_adjusted_lower"] == pytest.approx(-900)


def test_normalised_laa_responds_only_to_holes(tmp_path):
    path = write_volume(make_phantom_chest()[0], tmp_path / "a.nii")
    changes = density.measure_robustness(Source(path)).changes
    differences = 100 * (changes - changes.loc["as it is"])
    assert differences.loc[["noisier", "sharper"], "laa950"].min() > 1
    assert differences.loc[["noisier", "sharper"], "laa950_normalised"].abs().max() < 1
    assert differences.loc["with holes", "laa950_normalised"] > 5
    pd.testing.assert_series_equal(
        lungbook.lung_density(path), changes.loc["as it is"], check_names=False
    )
    with pytest.raises(InputError, match=r"expected_litres must be in .* got 5000"):
        lungbook.lung_density(path, expected_litres=5000)


def test_phantom_grades_match_real_laa950():
    phantoms = make_tissue_phantoms(100)
    laa950 = pd.Series((phantoms.hu < -950).mean((1, 2))).groupby(phantoms.label).median()
    # The medians of emphysema-patches.
    assert list(laa950) == pytest.approx([0.01, 0.04, 0.28, 0.64, 0.88, 0.2], abs=0.06)


def test_emphysema_patches_keep_order_and_drop_duplicates(
    server, monkeypatch, fresh_home, tmp_path
):
    hu = make_tissue_phantoms(10).hu.reshape(6, 10, 31, 31)
    hu[1, 3] = hu[1, 2]
    stacks = np.empty(6, object)
    stacks[:] = [np.moveaxis(class_patches, 0, -1) for class_patches in hu[::-1]]
    codes = np.array(emphysema_patches.CLASS_CODES[::-1], object)
    savemat(tmp_path / "a.mat", {"EmphyPatch": stacks, "classLabel": codes})
    server.files["/a"] = (tmp_path / "a.mat").read_bytes()
    file = {"url": server.url + "/a", "checksum": compute_checksum(tmp_path / "a.mat")}
    local = replace(load_manifest("emphysema-patches"), files={"EmphysemaPatches.mat": file})
    use_manifest(monkeypatch, local)
    patches = read_patch_set(download_dataset("emphysema-patches"))
    assert patches.origin.classes == CLASSES
    np.testing.assert_array_equal(patches.hu, np.delete(hu.reshape(60, 31, 31), 13, 0))
    assert list(tissue.assign_contiguous_folds(patches)[:10]) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


def test_contiguous_folds_keep_patients_together():
    patches = make_tissue_phantoms(10)
    patches = replace(patches, index=patches.index.assign(patient=(patches.rows % 7).astype(str)))
    assert (
        pd.Series(tissue.assign_contiguous_folds(patches)).groupby(patches.patient).nunique().max()
        == 1
    )


def test_tissue_map_marks_diseased_lung():
    chest = make_phantom_chest()[0]
    lungs = find_lungs(chest)
    diseased = Scan(
        np.where(lungs.rasterise_sides(chest) == 2, chest.hu - 140, chest.hu), chest.affine
    )
    model = tissue.fit_tissue_classifiers(make_tissue_phantoms(30), "smoke")["laa950"]
    classes = tissue.map_tissue(model, diseased, lungs, 31, normalise=True).classes
    right, left = np.array_split(classes, 2, axis=2)
    assert np.mean(right[right >= 0] == 0) > 0.9
    assert np.mean(left[left >= 0] > 0) > 0.9
