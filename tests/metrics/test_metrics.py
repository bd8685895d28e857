"""Metric values, and the edge cases of their estimates."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, balanced_accuracy_score, roc_auc_score

from lungbook import InputError, Scores, metrics
from lungbook.metrics import Estimate


def make_scores(label, patient=None, **columns):
    patient = np.arange(len(label)) if patient is None else patient
    return Scores(pd.DataFrame({"label": label, "patient": patient}), pd.DataFrame(columns))


@given(st.integers(0, 10_000))
def test_weighted_metrics_match_scikit_learn_with_ties(seed):
    rng = np.random.default_rng(seed)
    label, score = np.arange(30) % 3 // 2, rng.integers(0, 6, 30) / 5
    weights = rng.integers(0, 4, (1, 30)).astype(float)
    weights[0, :3] = 1
    expected = {
        metrics.auc: roc_auc_score(label, score, sample_weight=weights[0]),
        metrics.average_precision: average_precision_score(label, score, sample_weight=weights[0]),
        metrics.balanced_error: 1
        - balanced_accuracy_score(label, score >= 0.5, sample_weight=weights[0]),
    }
    with np.errstate(invalid="ignore"):
        for metric, value in expected.items():
            assert metric(label, score, weights)[0] == pytest.approx(value)


def test_reweighting_gives_the_precision_at_another_prevalence():
    label, score = [1] * 10 + [0] * 100, [1.0] * 9 + [0.0] * 81 + [1.0] * 20
    scores = make_scores(label, a=score)
    assert scores.estimate(metrics.precision, "a").value == pytest.approx(9 / 29)
    expected = 0.56 * 0.9 / (0.56 * 0.9 + 0.44 * 0.2)
    assert scores.estimate(metrics.precision, "a", share=0.56).value == pytest.approx(expected)


def test_duplicated_cases_do_not_narrow_a_bootstrap_interval():
    values = np.random.default_rng(0).normal(size=200)
    once = metrics.mean(values, np.arange(200))
    tenfold = metrics.mean(values.repeat(10), np.arange(200).repeat(10))
    assert (tenfold.low, tenfold.high) == pytest.approx((once.low, once.high))
    assert once.high - once.low == pytest.approx(2 * 1.96 * values.std() / 200**0.5, rel=0.1)


def test_duplicated_cases_do_not_narrow_the_bound_of_a_perfect_auc():
    label = np.arange(240) % 2
    score = label + np.random.default_rng(0).random(240)
    copied = make_scores(label.repeat(3), np.arange(240).repeat(3), a=score.repeat(3))
    estimate = copied.estimate(metrics.auc, "a")
    assert (estimate.low, estimate.high) == pytest.approx((0.025 ** (1 / 120), 1))


def test_cross_errors_match_a_known_table():
    model = [1.0] * 70 + [1.0] * 20 + [0.0] * 4 + [0.0] * 6
    baseline = [1.0] * 70 + [0.0] * 20 + [1.0] * 4 + [0.0] * 6
    table = make_scores([1] * 100, a=model, b=baseline).cross_errors("a", "b")
    assert [e.value for e in table.values()] == pytest.approx([0.7, 0.2, 0.04, 0.06, 5, 2.6])


def test_all_successes_give_a_clopper_pearson_interval():
    assert f"{metrics.proportion(12, 12):.3f}" == "1.000 (0.735 to 1.000)"


@pytest.mark.parametrize("case_count", [1, 3, 6, 20, 200])
def test_zero_events_give_the_exact_binomial_interval(case_count):
    estimate = metrics.mean(np.zeros(case_count, bool), np.arange(case_count))
    assert (estimate.low, estimate.high) == pytest.approx((0, 1 - 0.025 ** (1 / case_count)))


@pytest.mark.parametrize("metric", ["auc", "average_precision", "f1", "balanced_error"])
@pytest.mark.parametrize("is_perfect", [False, True])
def test_models_with_identical_rankings_and_predictions_get_no_interval(metric, is_perfect):
    label = np.arange(200) % 2
    score = label if is_perfect else np.random.default_rng(0).random(200)
    difference = make_scores(label, a=score, b=0.25 + score / 2).difference(metric, "a", "b")
    assert f"{difference:.1f}" == "0.0 (no interval)"
    assert np.isnan(difference.p_value)


def test_cross_error_with_a_zero_denominator():
    scores = make_scores([1] * 40, a=[1.0] * 40, b=[1.0] * 30 + [0.0] * 10, c=[1.0] * 40)
    ratio = scores.cross_errors("a", "b")["cross_error"]
    assert (ratio.value, ratio.high) == (np.inf, np.inf)
    assert ratio.low == pytest.approx(0.6915 / 0.3085, rel=1e-3)  # The exact bound for 10 of 10.
    assert f"{scores.cross_errors('a', 'c')['cross_error']}" == "undefined"


def test_custom_log_loss_gets_an_interval():
    def compute_log_loss(label, score, weights):
        return weights @ -np.log(np.where(label == 1, score, 1 - score)) / weights.sum(1)

    estimate = make_scores([0, 1] * 20, a=[0.2, 0.8, 0.4, 0.6] * 10).estimate(compute_log_loss, "a")
    assert estimate.low < estimate.value < estimate.high < np.inf
    assert estimate.value == pytest.approx(-np.log(0.8 * 0.6) / 2)


@pytest.mark.parametrize(
    "make_estimate",
    [
        lambda: metrics.mean([2.0, 3.5, 7.0], ["a", "b", "c"]),
        lambda: metrics.mean(np.zeros(50), np.arange(50)),
        lambda: make_scores([0, 1, 1], a=[0.2, 0.1, 0.7]).difference(metrics.auc, "a", "a"),
        lambda: metrics.Estimate(1.0, 1.0, 1.0, 533),
    ],
    ids=[
        "small sample",
        "constant values",
        "identical models",
        "stored zero width",
    ],
)
def test_estimate_without_interval_is_marked_and_gives_no_verdict(make_estimate):
    estimate = make_estimate()
    assert np.isnan([estimate.low, estimate.high]).all()
    assert f"{estimate:.1f}" == f"{estimate.value:.1f} (no interval)"
    assert estimate.verdict("more", "less", "about as much", reference=0.5) == "no verdict"


def test_count_is_formatted_without_an_interval():
    assert f"{metrics.Estimate(2776769):,}" == "2,776,769"
    assert f"{metrics.Estimate(986, n=10):d}" == "986"


def test_empty_sample_is_undefined():
    empty = make_scores([0, 1], a=[0.1, 0.9]).where([False, False])
    assert f"{empty.estimate(metrics.auc, 'a')}" == f"{metrics.mean([], [])}" == "undefined"


def test_mean_rejects_invalid_range_or_length():
    with pytest.raises(InputError, match="-1 is not within 0 to 1"):
        metrics.mean([0, -1], ["a", "b"], within=metrics.SHARE)
    with pytest.raises(InputError, match="2 patient ids for 3 values"):
        metrics.mean([0, 1, 1], ["a", "b"])


def test_value_that_rounds_to_zero_has_no_minus_sign():
    assert f"{Estimate(-0.001, -0.02, 0.01):.2f}" == "0.00 (-0.02 to 0.01)"
    assert f"{Estimate(-0.0001):+.1%}" == "+0.0%"
    assert f"{Estimate(-0.01, -0.02, -0.001):.2f}" == "-0.01 (-0.02 to -0.00)"
