"""The detector's decoding, the combination of the two stages, and the merging of findings."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import write_volume
from scipy.special import expit
from small_chest import limit_candidates, make_chest
from torch import nn

import lungbook
from lungbook.ct.lungs.mask import find_lungs
from lungbook.ct.outline import Outline
from lungbook.ct.scan import Scan
from lungbook.screening import detection
from lungbook.screening.froc import find_best_scores
from lungbook.screening.networks import Networks
from lungbook.training import serialization
from lungbook.training.detector import Detector
from lungbook.utils.hardware import Hardware

XYZ = ["x", "y", "z"]


@pytest.fixture(scope="module")
def networks():
    return Networks.load_shipped()


class FixedMaps(nn.Module):
    """Returns each cell's given (logit, z, y, x offsets, log diameter), and -20 elsewhere."""

    def __init__(self, cells):
        super().__init__()
        self.cells = cells

    def forward(self, image):
        maps = torch.full((1, 5, *[side // 2 for side in image.shape[2:]]), -20.0)
        for cell, values in self.cells.items():
            maps[0, :, *cell] = torch.tensor(values)
        return maps


def test_cells_are_decoded_to_millimetres_and_duplicates_are_suppressed():
    cells = {
        (0, 4, 6): (3, 0.2, 0, -0.4, np.log(4)),
        (0, 4, 8): (2, 0, 0, -2, np.log(4)),  # A vote for the same nodule.
        (5, 1, 1): (-1, 0, 0, 0, np.log(2)),
        (7, 7, 7): (-7, 0, 0, 0, 0),  # Below the minimum logit.
    }
    affine = np.diag([1.25, 1.25, 1.25, 1])
    affine[:3, 3] = 100, 200, 300
    detector = Detector(FixedMaps(cells), Hardware("cpu", False, 1))
    table = detector(Scan(np.zeros((19, 20, 21), "f4"), affine))
    expected = [[114.625, 210.625, 301.125, 10, 3], [103.125, 203.125, 313.125, 5, -1]]
    np.testing.assert_allclose(table[[*XYZ, "diameter_mm", "logit"]], expected, atol=1e-4)


def test_score_adds_the_calibrated_logit_and_the_log_odds(networks, monkeypatch):
    """The classifier is a stub that returns x. Scoring stops at the second rejection."""
    monkeypatch.setattr(detection, "MIN_REJECTED", 2)
    monkeypatch.setattr(detection, "compute_log_odds", lambda _, __, points: points[:, 0])
    networks = replace(networks, detector=replace(networks.detector, calibration=(0.5, -1)))
    table = pd.DataFrame({"x": [-4, 3, 1, -2, 9], "y": 0, "z": 0, "logit": [6, 4, 2, 0, -2]})
    scored = detection.score_candidates(None, table, networks)
    assert list(scored["score"]) == pytest.approx(expit([4, 1, -2, -3]))
    assert detection.score_candidates(None, table[:0], networks).empty


def make_detection(x, diameter_mm, score):
    offsets = np.moveaxis(np.indices((49, 49, 49)), 0, -1) - 24
    affine = np.eye(4)
    affine[:3, 3] = x - 24, -24, -24
    depth = Scan(diameter_mm / 2 - np.linalg.norm(offsets, axis=-1), affine)
    return detection.Detection(Outline(depth, diameter_mm), score)


def test_lesion_keeps_its_largest_likely_mask_and_its_best_score():
    whole, part = make_detection(0, 40, 0.7), make_detection(10, 12, 0.99)
    nodule, unlikely_mass = make_detection(100, 8, 0.6), make_detection(100, 36, 0.4)
    merged = detection._merge_overlaps([part, unlikely_mass, nodule, whole])
    assert [(outline.diameter_mm, score) for outline, score in merged] == [(40, 0.99), (8, 0.6)]


@pytest.mark.parametrize(
    "spheres",
    [
        [(45, 0, 0, 15, 30), (45, 0, 0, 10.5, -980)],
        [(45, 0, 0, 28, 30), (45, 0, 0, 20, -980)],
        [(45, 0, 0, 50, 30), (45, 0, 0, 36, -980)],
        [(45, 0, 0, 20, -600)],
        [(45, 0, 0, 40, -600)],
    ],
    ids=["cavity", "large cavity", "cavitating mass", "ground glass", "ground-glass mass"],
)
def test_cavity_or_ground_glass_is_one_finding_with_its_diameter(networks, spheres, monkeypatch):
    limit_candidates(monkeypatch)
    chest = make_chest(0, spheres)
    likely = detection.detect_findings(chest, find_lungs(chest), networks).likely
    [finding] = likely.to_dict("records")
    assert [finding[axis] for axis in XYZ] == pytest.approx(spheres[0][:3], abs=2)
    assert finding["diameter_mm"] == pytest.approx(spheres[0][3], rel=0.15)


def test_report_separates_likely_from_possible_findings(tmp_path, monkeypatch, fresh_home):
    spheres = [(45, 0, 0, 14, 30), (-45, 0, 0, 10, 30), (45, 0, 30, 7, 30)]
    ranked = pd.DataFrame([sphere[:3] for sphere in spheres], columns=XYZ)
    monkeypatch.setattr(
        detection, "score_candidates", lambda *_: ranked.assign(score=[0.9, 0.3, 0.05])
    )
    scans, findings = lungbook.scan(
        write_volume(make_chest(0, spheres), tmp_path / "a.nii"), tmp_path
    )
    report = (tmp_path / scans["folder"][0] / "report.html").read_text("utf-8")
    likely, possible = report.split("Possible findings: 1<")
    assert scans["likely_findings"][0] == 1
    assert (likely.count("<img"), possible.count("<img")) == (3, 3)
    assert f"{findings['diameter_mm'][1]:.1f} mm" in possible


def test_chest_without_lesions_has_no_likely_finding(networks):
    chest = make_chest(0, [])
    assert detection.detect_findings(chest, find_lungs(chest), networks).likely.empty


def test_detector_is_saved_with_its_calibration(networks, tmp_path):
    lungbook.save_model(replace(networks.detector, calibration=(2.0, -3.0)), tmp_path / "a")
    loaded, chest = lungbook.load_model(tmp_path / "a"), make_chest()
    assert loaded.calibration == (2, -3)
    pd.testing.assert_frame_equal(loaded(chest), networks.detector(chest))


def test_mass_finder_without_a_stored_calibration_keeps_its_scores(networks, tmp_path, monkeypatch):
    """Releases up to 0.8.0 scored a lesion as expit(2 * (logit - 7))."""
    metadata = serialization._describe_model(networks.masses)
    del metadata["calibration"]
    monkeypatch.setattr(serialization, "_describe_model", lambda _: metadata)
    lungbook.save_model(networks.masses, tmp_path / "a")
    assert lungbook.load_model(tmp_path / "a").calibration == (2, -14)


def test_each_nodule_gets_the_best_score_of_the_marks_within_its_radius():
    nodules = pd.DataFrame({"series": ["a", "a", "b", "c"], "x": [0, 50, 0, 0], "y": 0, "z": 0})
    marks = pd.DataFrame({"series": ["a", "a", "a", "b", "d"], "x": [1, 4, 56, 0, 0], "y": 0})
    marks = marks.assign(z=0, score=[0.2, 0.7, 0.9, 0.4, 1.0])
    scores = find_best_scores(marks, nodules.assign(diameter_mm=10))
    np.testing.assert_array_equal(scores, [0.7, np.nan, 0.4, np.nan])
