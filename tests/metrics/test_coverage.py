"""A quick run of `scripts/simulate_coverage.py`, with fewer scenarios and repetitions."""

import numpy as np
import pytest
from scipy.stats import binom

from lungbook.metrics import bootstrap, delong
from simulate_coverage import draw_scores, simulate_scenario


@pytest.mark.parametrize(
    ("scenario", "patient_count", "repetitions"),
    [
        ("auc, AUC 0.7", 30, 200),
        ("auc, AUC 0.7", 100, 200),
        ("auc, AUC 0.98", 6, 100),
        ("auc, AUC 0.995", 50, 100),
        ("auc, AUC 0.995", 100, 200),
        ("auc, AUC 0.8 - 0.75", 100, 200),
        ("proportion 0.01", 100, 200),
        ("proportion 0.5", 5, 200),
        ("proportion 0.5", 100, 200),
        ("proportion 0.97", 100, 200),
        ("balanced_error, AUC 0.995", 100, 200),
        ("balanced_error, AUC 0.9 - 0.85", 100, 100),
        ("exponential mean", 100, 100),
        ("CPM 0.63", 100, 60),
        ("3 seeds, auc 0.9", 100, 60),
    ],
)
def test_coverage_is_consistent_with_95_percent(scenario, patient_count, repetitions, monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 400)
    table = simulate_scenario(scenario, patient_count, repetitions)
    assert len(table) == repetitions
    assert table["covers"].sum() >= binom.ppf(0.01, repetitions, 0.95)


def test_interval_at_auc_0995_is_at_most_13_tenths_of_the_wald_width():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(50):
        scores = draw_scores(rng, 115, 0.995)
        estimate, positive = scores.estimate("auc", "0"), scores.label == 1
        residuals = delong.compute_placements(positive, scores["0"]) - estimate.value
        variance = delong.compute_variance(residuals, positive, scores.patient)
        ratios.append((estimate.high - estimate.low) / (2 * 1.96 * variance**0.5))
    assert np.mean(ratios) <= 1.3


def test_power_at_auc_0995_against_098():
    assert (simulate_scenario("auc, AUC 0.995 - 0.98", 150, 100)["low"] > 0).sum() >= 90


def test_three_seeds_widen_the_interval_if_training_is_unstable(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 400)
    stable, unstable = (
        simulate_scenario(scenario, 100, 10).eval("high - low").mean()
        for scenario in ("3 seeds, auc 0.9", "3 unstable seeds, auc 0.9")
    )
    assert unstable > 1.3 * stable
