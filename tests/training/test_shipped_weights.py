"""The scripts that train the shipped networks, on synthetic crops."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import make_discs
from small_chest import make_chest

from lungbook.ct.scan import Scan
from lungbook.data.patch_set import PatchSet
from lungbook.utils.hardware import Hardware
from shipped_weights import classifier_training, detector_training, lesions
from shipped_weights.crops import Crop, View, make_offsets
from shipped_weights.patients import split_patients

NODULE = {"x": 45.0, "y": 6.0, "z": -4.0, "diameter_mm": 12.0}


@pytest.fixture(scope="module")
def crop():
    chest = make_chest(0, [(*NODULE.values(), 30)])
    return Crop(chest, pd.Series(NODULE), np.array([list(NODULE.values())]))


def test_reserved_patients_reach_neither_training_nor_validation():
    discs = make_discs(6, each=1)
    patients = [f"LIDC-IDRI-{number:04}" for number in (3, 12, 1009, 401, 100, 105)]
    index = discs.index.assign(patient=patients, split=["train"] * 3 + ["test", "train", "test"])
    training, validation = split_patients(PatchSet.of(discs.hu, index, discs.origin))
    assert (list(training.patient), list(validation.patient)) == ([patients[4]], [patients[5]])


def test_view_samples_the_scan_at_its_positions_and_reflects_at_the_bounds(crop):
    positions = crop.scan.voxel_to_world(np.moveaxis(np.indices(crop.scan.hu.shape), 0, -1))
    ramp = Scan((positions @ [1, 2, 3]).astype("f4"), crop.scan.affine)
    view = View.sample_random(np.array([0.0, 0, -56]), np.random.default_rng(0), zoom=0.25)
    offsets = make_offsets(12) * 1.5
    x, y, z = view.compute_positions(offsets).unbind(-1)
    assert z.min() < -62
    expected = x + 2 * y + 3 * ((z + 60).abs() - 60)
    assert view.sample_image(ramp, offsets, crop.bounds) == pytest.approx(expected, abs=0.01)


def test_detection_target_is_the_transformed_nodule(crop):
    task = detector_training._DetectionTask([crop], None, Hardware("cpu", False, 1))
    hu, negative_cells, lesion = task._sample_patch("nodule", np.random.default_rng(0))
    offsets, centre, diameter_mm = make_offsets(32) * 1.25, lesion[:3], float(lesion[3])
    is_nodule = (hu > -415) & ((offsets - centre).norm(dim=-1) < diameter_mm)
    assert offsets[is_nodule].mean(0) == pytest.approx(centre, abs=0.3)
    assert np.cbrt(6 / np.pi * int(is_nodule.sum())) * 1.25 == pytest.approx(diameter_mm, rel=0.08)
    distances = (make_offsets(16) * 2.5 - centre).norm(dim=-1).flatten()
    assert not negative_cells[distances < diameter_mm / 2].any()
    assert negative_cells[distances > diameter_mm].all()


@pytest.mark.parametrize("kind", lesions.TEXTURES)
def test_synthetic_lesion_has_its_diameter_and_attenuation(kind):
    lung, rng = torch.full((40, 40, 40), -850.0), np.random.default_rng(0)
    lesion = lesions.Lesion(kind, 20, 1)
    hu, occupancy = lesions.insert_lesion(lung, make_offsets(40), lesion, rng)
    assert np.cbrt(6 / np.pi * float(occupancy.sum())) == pytest.approx(20, rel=0.15)
    assert hu[0, 0, 0] == pytest.approx(-850, abs=1)
    inside = hu[occupancy > 0.9]
    assert (inside.max() > -100) == (kind != "ground-glass")
    assert (inside.quantile(0.05) < -900) == (kind == "cavity")
    assert (-760 < inside.quantile(0.3) < -350) == (kind in ("ground-glass", "part-solid"))


@pytest.mark.integration
def test_both_stages_learn_a_nodule(crop, monkeypatch):
    monkeypatch.setattr(detector_training, "ROUNDS", ((30, 4e-3), (2, 1e-4)))
    monkeypatch.setattr(detector_training, "SIDE", 24)
    monkeypatch.setattr(detector_training, "BATCH", {"nodule": 2, "hard negative": 1, "random": 1})
    monkeypatch.setattr(classifier_training, "ROUNDS", ((20, 2e-3), (2, 1e-4)))
    monkeypatch.setattr(classifier_training, "BATCH", {"nodule": 2, "negative": 2})
    detector = detector_training.fit_detector([crop])
    candidates = detector_training.find_candidates(detector, [crop])
    assert candidates["label"][0] == 1
    negatives = pd.DataFrame({"x": [-45.0, 0], "y": 0.0, "z": 0.0, "logit": 0.0, "label": 0})
    candidates = pd.concat([candidates[:1], negatives], ignore_index=True).assign(crop=0)
    classifier = classifier_training.fit_classifier(
        detector, candidates, [crop], make_discs(dims=3)
    )
    log_odds = classifier_training.score_candidates(classifier, candidates, [crop])
    assert log_odds[0] > 0 > log_odds[1:].max()
