"""`luna16-cubes`, the 3D patches cropped from it, and the labels derived from its ratings."""

import hashlib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from conftest import make_discs
from dataset_helpers import make_zip, memoise_lidc_tables

from lungbook import InputError, load_nodules, write_patch_set
from lungbook.data import ratings
from lungbook.data.patch_set import PatchSet
from lungbook.datasets import downloads
from lungbook.datasets.manifests import load_manifest
from lungbook.datasets.sources import luna16_3d, luna16_cubes, luna22_crops
from lungbook.datasets.sources.luna16_cubes import CORNER_COLUMNS
from lungbook.screening.candidate_filter import evaluate_candidate_filter
from lungbook.utils.download import DownloadError

SERIES = "1.3.6.1.4.1.14519.5.2.1.6279.6001.170706757615202213033480003264"  # LIDC-IDRI-0003
NODULES = [(72.3, 76.9, -190.5, 21.5), (23.5, -47.6, -172.3, 8.8), (-47.4, -30.2, -169.6, 12.8)]
UNLISTED_VOXEL, EXCLUDED_VOXEL = (39, 25, 12), (11, 25, 38)
"""The (z, y, x) centres of two more blobs in every synthetic cube."""
EXCLUDED_POSITION = np.add(NODULES[1][:3], EXCLUDED_VOXEL[::-1]) - 25
"""The only excluded finding: the second blob in the cube of the smallest nodule."""
VOXELS = np.moveaxis(np.indices((50, 50, 50)), 0, -1)


def make_sphere_mask(centre, diameter):
    return np.linalg.norm(VOXELS - centre, axis=-1) <= diameter / 2


def encode_metaimage(array, corner, directory, mirrored):
    image = sitk.GetImageFromArray(array.astype(np.int16))
    image.SetOrigin(corner)
    sitk.WriteImage(sitk.DICOMOrient(image, "RAS" if mirrored else "LPS"), directory / "a.mha")
    return (directory / "a.mha").read_bytes()


@pytest.fixture
def cubes_manifest(server, monkeypatch, tmp_path, fresh_home):
    """Serve synthetic cubes at one real scan's nodules. The smallest one's is stored mirrored."""
    memoise_lidc_tables(monkeypatch)
    files, header = {}, "seriesuid,coordX,coordY,coordZ,diameter_mm\n"
    blobs = make_sphere_mask(UNLISTED_VOXEL, 4) | make_sphere_mask(EXCLUDED_VOXEL, 4)
    for number, (*centre, diameter) in enumerate(NODULES):
        mask = make_sphere_mask(25, diameter)
        hu = np.where(mask | blobs, 0, -900)
        hu[0, 0, 0] = -3024
        for kind, array in {"dcm": hu, "seg": mask}.items():
            content = encode_metaimage(array, np.subtract(centre, 25), tmp_path, number == 1)
            files[f"{SERIES}_{kind}_{number}.mha"] = content
    digest = hashlib.sha256(b"".join(name.encode() + files[name] for name in sorted(files)))
    annotations = "".join(f"{SERIES},{x},{y},{z},{d}\n" for x, y, z, d in NODULES)
    x, y, z = EXCLUDED_POSITION
    server.files |= {
        "/node21_generation_baseline.zip": make_zip(
            {f"a/nodule_patches/{name}": content for name, content in files.items()}
        ),
        "/annotations.csv": (header + annotations).encode(),
        "/evaluationScript.zip": make_zip(
            {"e/annotations_excluded.csv": f"{header}{SERIES},{x},{y},{z},-1"}
        ),
    }
    manifests = {}
    for name in ("luna16-cubes", "luna16-3d", "luna22-crops"):
        manifest = load_manifest(name)
        urls = {key: {"url": f"{server.url}/{key}"} for key in manifest.files}
        settings = manifest.settings | {"images_sha256": digest.hexdigest()}
        manifests[name] = replace(manifest, files=urls, settings=settings)
    for module in (downloads, luna16_3d, luna16_cubes, luna22_crops):
        monkeypatch.setattr(module, "load_manifest", manifests.get)
    return manifests["luna16-cubes"]


@pytest.mark.usefixtures("cubes_manifest")
def test_cubes_are_lps_with_masks_diameters_and_ratings():
    cubes = load_nodules("luna16-cubes")
    assert set(cubes.patient) == {"LIDC-IDRI-0003"}
    assert set(cubes.index["split"]) == {"train"}
    assert cubes.hu.min() == -1000
    for row, (*centre, diameter) in enumerate(NODULES):
        metadata = cubes.index.iloc[row]
        assert np.array_equal(cubes.mask[row], make_sphere_mask(25, diameter))
        assert cubes.hu[row][UNLISTED_VOXEL] == 0
        assert metadata[CORNER_COLUMNS].to_numpy(float) == pytest.approx(np.subtract(centre, 25))
        assert float(metadata["diameter_mm"]) == diameter
    # The mean ratings of these three nodules in LIDC's database.
    assert list(cubes.index["malignancy"].astype(float)) == [4.25, 3.25, 3.5]
    reader_ratings = cubes.index[ratings.COLUMNS].astype(float)
    assert list(reader_ratings.mean(axis=1)) == [4.25, 3.25, 3.5]


def test_held_out_patient_is_in_test_split(cubes_manifest):
    cubes_manifest.settings["test_patients"] = [3]
    assert set(load_nodules("luna16-3d").index["split"]) == {"test"}


@pytest.mark.usefixtures("cubes_manifest")
def test_luna16_3d_has_small_nodules_and_no_known_finding_as_negative():
    patches = load_nodules("luna16-3d")
    assert patches.shape == (18, 18, 18)
    assert np.bincount(patches.label).tolist() == [2, 1]
    nodule, negatives = patches[patches.label == 1], patches[patches.label == 0]
    assert nodule.index[["x", "y", "z"]].to_numpy(float)[0] == pytest.approx(NODULES[1][:3], abs=1)
    assert nodule.mask.sum() == make_sphere_mask(25, 8.8).sum()
    assert not negatives.mask.any()
    assert (patches.hu[:, 9, 9, 9] == 0).all()
    offsets = negatives.index[["x", "y", "z"]].to_numpy(float) - EXCLUDED_POSITION
    assert np.abs(offsets).max(1).min() > 9


@pytest.mark.usefixtures("cubes_manifest")
def test_crops_keep_their_geometry_and_a_crop_without_a_nodule_is_skipped(server, tmp_path):
    spacing, files = np.array([0.75, 0.75, 2.5]), {}
    centres = [NODULES[1][:3], np.add(NODULES[1][:3], 30), NODULES[2][:3]]
    for number, centre in enumerate(centres):
        hu = np.full((16, 32, 32), -900 + number, np.int16)
        hu[8, 16, 16], hu[0] = 40, -3024
        image = sitk.GetImageFromArray(hu)
        image.SetSpacing(spacing)
        image.SetOrigin(centre - spacing * (16, 16, 8))
        sitk.WriteImage(image, tmp_path / "a.nii.gz")
        files[f"LIDC-IDRI/{SERIES}_{number}_0000.nii.gz"] = (tmp_path / "a.nii.gz").read_bytes()
    server.files["/LIDC-IDRI_1176.zip"] = make_zip(files | {"LIDC-IDRI/labels.npy": b"pickle"})
    with pytest.raises(InputError, match="lungbook data get luna22-crops"):
        load_nodules("luna22-crops")
    downloads.download_dataset("luna22-crops")

    crops = load_nodules("luna22-crops")
    assert list(crops.get_numbers("diameter_mm")) == [8.8, 12.8]
    assert list(crops.get_numbers("malignancy")) == [3.25, 3.5]
    assert crops.hu.min() == -1000
    for row, (*centre, _) in enumerate(NODULES[1:]):
        scan = luna16_cubes.get_crop_scan(crops, row)
        [position] = scan.voxel_to_world(np.argwhere(scan.hu == 40))
        assert position == pytest.approx(centre, abs=1e-3)


def test_cubes_with_wrong_checksum_are_rejected(cubes_manifest):
    cubes_manifest.settings["images_sha256"] = "0"
    with pytest.raises(DownloadError, match="checksum of its images"):
        downloads.download_dataset("luna16-cubes")
    assert not cubes_manifest.is_ready


def test_masks_are_stored_and_follow_subsets_and_planes(tmp_path):
    discs = make_discs(3, dims=3)
    masked = PatchSet.of(discs.hu, discs.index, discs.origin, discs.hu > -450)
    write_patch_set(masked[3:], tmp_path / "set")
    for plane in ("axial", "sagittal"):
        subset = load_nodules(tmp_path / "set")[2:5].plane(plane)
        assert np.array_equal(subset.mask, subset.hu > -450)


def test_mask_array_with_wrong_shape_is_ignored(tmp_path, discs):
    write_patch_set(discs, tmp_path / "set")
    np.savez(tmp_path / "set" / "patches.npz", hu=discs.hu, mask=np.ones(3))
    patches = load_nodules(tmp_path / "set")
    with pytest.raises(InputError, match="has no masks"):
        _ = patches.mask


def make_rated_patches(*rows):
    discs = make_discs(patients=1)[: len(rows)]
    return replace(discs, index=discs.index.join(pd.DataFrame(rows, columns=ratings.COLUMNS)))


@pytest.mark.parametrize("seed", range(6))
def test_labelling_reader_is_excluded_from_consensus(seed):
    cubes = make_rated_patches(["5", "1", "", ""], ["3", "3", "3", ""], ["4", "4.0", "4,0", "4"])
    labelled, other_ratings = ratings.label_by_single_reader(cubes, seed)
    assert list(labelled.rows) == [0, 2]
    assert list(other_ratings["row"]) == [0, 2, 2, 2]
    assert list(ratings.compute_consensus(other_ratings)) == [1 - labelled.label[0], 1]


@pytest.mark.parametrize("rating", ["6", "high", "2.5"])
def test_invalid_rating_is_rejected(rating):
    with pytest.raises(InputError, match="data row 1"):
        ratings.label_by_single_reader(make_rated_patches(["1"] * 4, ["1", rating, "1", "1"]))


def test_candidate_filter_retains_ground_glass_only_at_low_threshold(discs):
    mask = make_sphere_mask(25, 8)
    hu = np.stack([np.where(mask, 0, -900), np.where(mask, -550, -900)])
    index = discs.index[:2].assign(spacing_xy=1.0, spacing_z=1.0)
    cubes = PatchSet.of(hu, index, discs.origin, np.stack([mask, mask]))
    is_retained = evaluate_candidate_filter(cubes)
    assert is_retained[[-200, -700]].to_numpy().tolist() == [[True, True], [False, True]]
