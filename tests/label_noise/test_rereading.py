import numpy as np
import pandas as pd
import pytest
from notebook_code import load_definitions
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import norm

from lungbook import InputError
from lungbook.datasets.sources import lidc
from lungbook.label_noise.rereading import select_errors_and_controls
from lungbook.screening import agreement
from lungbook.training.calibration import adjust_to_prevalence

notebook = load_definitions("radiologists")


def test_p_values_and_power_match_known_values():
    p = notebook.compute_p_values(np.array([0, 1, 2]), np.array(2), np.array(0.9))
    assert p == pytest.approx([0.01, 0.18, 0.81])
    assert notebook.compute_power(2, 0.9, np.array([0, 0.5, 0.9])) == pytest.approx([1, 0.25, 0.01])
    assert adjust_to_prevalence(np.array([0.5, 0.9]), 0.1) == pytest.approx([0.1, 0.5])


def test_q_values_match_known_values():
    p = np.array([0.001, 0.02, 0.021, 0.04, 0.1, 0.2, 0.3, 0.8])  # Half are estimated to be null.
    expected = [0.004, 0.028, 0.028, 0.04, 0.08, 0.8 / 6, 1.2 / 7, 0.4]
    assert notebook.compute_q_values(p) == pytest.approx(expected)
    assert notebook.flag_significant(p).sum() == 4


def test_null_model_mismatch_rate_matches_integral():
    d = norm.isf(0.1)

    def compute_mismatch_density(x):
        return (norm.pdf(x - d) + norm.pdf(x + d)) * expit(2 * d * x) * expit(-2 * d * x)

    null_model = notebook.simulate_null_model(0.1, 200_000, seed=0)
    assert null_model["wrong"].mean() == pytest.approx(0.1, abs=0.003)
    expected = quad(compute_mismatch_density, 0, 12)[0] / 0.1
    assert null_model["mismatch"][null_model["wrong"]].mean() == pytest.approx(expected, abs=0.01)


def test_controls_are_matched_by_label():
    label = np.arange(200) % 2
    is_error = (np.arange(200) < 40) & (label == 1)
    selected = select_errors_and_controls(is_error, label)
    assert selected[is_error].all()
    assert np.bincount(label[selected & ~is_error]).tolist() == [5, 20]


def test_reader_agreement_matches_known_values():
    contours = pd.DataFrame({"nodule": [0, 0, 1, 1, 2, 2, 3], "r": [1, 1, 2, 4, 5, 5, 3]})
    estimates = agreement.estimate_reader_agreement(
        contours.assign(patient=contours["nodule"]), "r"
    )
    assert estimates["same_rating"].value == pytest.approx(2 / 3)
    assert estimates["intraclass_correlation"].value == pytest.approx((34 / 3 - 9) / (12 - 9))


def test_lidc_nodules_have_at_most_four_readers():
    nodules = lidc.load_nodule_groups()
    assert nodules["readers"].sum() == 6859
    assert nodules["readers"].max() == 4
    assert sorted(nodules["readers"][nodules["patient"] == "LIDC-IDRI-0003"]) == [1, 4, 4, 4]


def test_locate_nodules_supports_flipped_scans(tmp_path):
    rows = [
        "series,origin,direction",
        "a,-10 -20 0,1 0 0 0 1 0 0 0 1",
        "b,10 20 0,-1 0 0 0 -1 0 0 0 1",
    ]
    (tmp_path / "g.csv").write_text("\n".join(rows))
    shared = {"column": 4, "row": 8, "z": 7, "spacing_xy": 0.5, "diameter_mm": 6, "subtlety": 2}
    nodules = pd.DataFrame({"series": ["a", "b", "c"], "readers": [3, 4, 4]} | shared)
    located = agreement.locate_nodules(nodules, tmp_path / "g.csv")
    assert located[["x", "y"]].to_numpy().tolist() == [[-8, -16], [8, 16]]
    cases = pd.DataFrame({"series": ["b", "a"], "x": 9, "y": 16, "z": 7})
    assert agreement.get_matched_ratings(cases, located)["readers"].fillna(0).tolist() == [4, 0]
    (tmp_path / "g.csv").write_text("\n".join(rows).replace("-10 -20 0", "-10 -20"))
    with pytest.raises(InputError, match="3 numbers"):
        agreement.locate_nodules(nodules, tmp_path / "g.csv")


def test_correlation_from_one_patient_has_no_interval():
    contours = pd.DataFrame({"nodule": [0, 0, 1, 1], "patient": "a", "r": [1, 2, 4, 4]})
    assert (
        "no interval"
        in f"{agreement.estimate_reader_agreement(contours, 'r')['intraclass_correlation']}"
    )
