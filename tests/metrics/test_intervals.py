"""Each interval method against published values, SciPy, or a direct evaluation of its formula."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logit

from lungbook import Chapter, Scores, metrics
from lungbook.book import footer, recorded, verdicts
from lungbook.book.claims import CLAIMS
from lungbook.metrics.bootstrap import MULTI_BOOTSTRAP, RESAMPLE_COUNT
from lungbook.metrics.delong import BINOMIAL_BOUND, DELONG
from lungbook.screening.froc import Froc

Z = stats.norm.ppf(0.975)


def make_scores(label, patient=None, **columns):
    patient = np.arange(len(label)) if patient is None else patient
    return Scores(pd.DataFrame({"label": label, "patient": patient}), pd.DataFrame(columns))


def draw_clustered_scores(patient_count=40):
    rng = np.random.default_rng(0)
    patient = np.arange(patient_count).repeat(rng.integers(1, 7, patient_count))
    label = rng.integers(0, 2, len(patient))
    latent = label + rng.normal(size=patient_count)[patient]
    a, b = (np.round(latent + rng.normal(0, std, len(patient)), 1) for std in (0.5, 1.5))
    return make_scores(label, patient, a=a, b=b)


def compute_logit_standard_error(estimate):
    slope = estimate.value * (1 - estimate.value)
    return (logit(estimate.high) - logit(estimate.low)) / (2 * Z) * slope


def compute_obuchowski_covariance(scores, first, second):
    """The paper's formulas, from all pairs of cases and a loop over patients."""
    positive = scores.label == 1
    m, n, patients = positive.sum(), (~positive).sum(), np.unique(scores.patient)
    x_patient, y_patient = scores.patient[positive], scores.patient[~positive]
    x, y = {}, {}
    for model in (first, second):
        psi = (1 + np.sign(scores[model][positive, None] - scores[model][~positive])) / 2
        x[model] = np.array([(psi.mean(1) - psi.mean())[x_patient == i].sum() for i in patients])
        y[model] = np.array([(psi.mean(0) - psi.mean())[y_patient == i].sum() for i in patients])
    i10, i01, i = len(set(x_patient)), len(set(y_patient)), len(patients)
    s10 = i10 / ((i10 - 1) * m) * x[first] @ x[second]
    s01 = i01 / ((i01 - 1) * n) * y[first] @ y[second]
    s11 = i / (i - 1) * (x[first] @ y[second] + x[second] @ y[first])
    return s10 / m + s01 / n + s11 / (m * n)


def test_delong_on_the_ratings_of_hanley_and_mcneil_1982():
    rating = np.tile(np.arange(5), 2).repeat([33, 6, 6, 11, 2, 3, 2, 2, 11, 33])
    estimate = make_scores([0] * 58 + [1] * 51, a=rating).estimate("auc", "a")
    assert estimate.value == pytest.approx(0.8932, abs=5e-5)
    assert compute_logit_standard_error(estimate) == pytest.approx(0.0307, abs=5e-5)
    assert estimate.method == DELONG


def test_clustered_auc_and_difference_match_obuchowski_formulas():
    scores = draw_clustered_scores()
    aa, ab, bb = (compute_obuchowski_covariance(scores, *pair) for pair in ("aa", "ab", "bb"))
    assert compute_logit_standard_error(scores.estimate("auc", "a")) == pytest.approx(aa**0.5)
    difference, standard_error = scores.difference("auc", "a", "b"), (aa + bb - 2 * ab) ** 0.5
    assert difference.high - difference.value == pytest.approx(Z * standard_error)
    assert difference.p_value == pytest.approx(2 * stats.norm.sf(difference.value / standard_error))


def test_auc_near_one_has_a_narrow_interval_and_differs_from_a_weaker_model():
    rng, label = np.random.default_rng(0), np.arange(611) % 2
    a, b = (rng.normal(size=611) + 2**0.5 * stats.norm.ppf(auc) * label for auc in (0.999, 0.973))
    scores = make_scores(label, np.arange(611) % 115, a=a, b=b)
    assert scores.estimate("auc", "a").low > 0.99
    assert f"{scores.difference('auc', 'a', 'b')}".endswith("; p < 0.001)")


def test_small_sample_gets_a_binomial_auc_interval_and_no_difference_interval():
    scores = make_scores([0, 1] * 5, a=[0, 1] * 5, b=[0, 1] * 4 + [1, 0])
    estimate = scores.estimate("auc", "a")
    assert (estimate.low, estimate.method) == (pytest.approx(0.025**0.2), BINOMIAL_BOUND)
    assert scores.difference("auc", "a", "b").verdict("yes", "no", "unclear") == metrics.NO_VERDICT


@pytest.mark.parametrize(
    ("metric", "hits", "total"),
    [("recall", 27, 30), ("specificity", 60, 70), ("precision", 27, 37), ("error", 13, 100)],
)
def test_proportions_of_independent_cases_are_exact_binomial(metric, hits, total):
    scores = make_scores([1] * 30 + [0] * 70, a=[1] * 27 + [0] * 63 + [1] * 10)
    estimate = scores.estimate(metric, "a")
    expected = stats.binomtest(hits, total).proportion_ci()
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("hits", [0, 5, 50])
def test_duplicated_cases_have_the_effective_size_of_their_patients(hits):
    estimate = metrics.mean((np.arange(100) < hits).repeat(4), np.arange(100).repeat(4))
    expected = stats.binomtest(hits, 100).proportion_ci()
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), rel=0.03)


@pytest.mark.parametrize(("within", "method"), [(None, "BCa"), (metrics.DIFFERENCE, "percentile")])
def test_patient_bootstrap_equals_scipy(within, method):
    rng = np.random.default_rng(1)
    patient = np.arange(100, 150).repeat(rng.integers(1, 6, 50))
    values = rng.beta(0.5, 4, len(patient))
    totals = pd.Series(values).groupby(patient).agg(["sum", "size"]).to_numpy().T
    expected = stats.bootstrap(
        tuple(totals),
        lambda total, size, axis: total.sum(axis) / size.sum(axis),
        paired=True,
        method=method,
        n_resamples=RESAMPLE_COUNT,
        random_state=np.random.default_rng(0),
    ).confidence_interval
    estimate = metrics.mean(values, patient, within=within)
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), rel=0.005)
    assert estimate.method.startswith(method)


def test_bootstrap_p_value_is_close_to_a_t_test_and_is_printed():
    values = np.random.default_rng(0).normal(0, 0.2, 300)
    values += 0.02 - values.mean()
    estimate = metrics.mean(values, np.arange(300), within=metrics.DIFFERENCE)
    # The tolerance is three Monte Carlo standard errors.
    assert estimate.p_value == pytest.approx(stats.ttest_1samp(values, 0).pvalue, abs=0.03)
    assert f"{estimate}".endswith(f"; p = {estimate.p_value:.3f})")


@pytest.mark.parametrize(("discordant_count", "has_interval"), [(5, False), (6, True)])
def test_difference_needs_six_discordant_patients(discordant_count, has_interval):
    label = np.arange(100) % 2
    scores = make_scores(label, a=label, b=label ^ (np.arange(100) < discordant_count))
    assert scores.difference("error", "a", "b").has_interval == has_interval


def test_multi_bootstrap_adds_seed_variance_to_patient_variance():
    values, offsets = np.random.default_rng(0).normal(size=400), np.linspace(-0.2, 0.2, 8)
    estimate = metrics.over_seeds(metrics.mean(values + shift, range(400)) for shift in offsets)
    standard_error = np.sqrt(values.var() / 400 + offsets.var() / 8)
    assert estimate.high - estimate.low == pytest.approx(2 * Z * standard_error, rel=0.05)
    assert (estimate.value, estimate.method) == (pytest.approx(values.mean()), MULTI_BOOTSTRAP)


def test_multi_bootstrap_pairs_patients_by_id_if_seeds_have_different_cases():
    values, patient = np.random.default_rng(0).normal(size=400), np.arange(400)
    first, second = metrics.mean(values, patient), metrics.mean(values[:0:-1], patient[:0:-1])
    estimate = metrics.over_seeds([first, second])
    assert estimate.high - estimate.low == pytest.approx(first.high - first.low, rel=0.07)


def test_seeds_without_errors_keep_the_exact_bound():
    estimate = metrics.over_seeds([metrics.proportion(50, 50)] * 3)
    assert (estimate.low, estimate.high) == pytest.approx((0.025 ** (1 / 50), 1))


def test_pickled_estimate_keeps_its_values_and_no_patient_id():
    estimate = metrics.mean(np.arange(40.0), [f"id-{index}" for index in range(40)])
    assert pickle.loads(pickle.dumps(estimate)) == estimate
    assert b"id-" not in pickle.dumps(estimate)


def make_froc(detected_count, scan_count):
    events = pd.DataFrame({"scan": np.arange(detected_count), "score": 1.0, "hit": True})
    return Froc(events, pd.Series([1] * scan_count), 0, 0)


def test_cpm_without_false_positives_has_binomial_quantiles():
    estimate = make_froc(70, 100).estimate_cpm()
    expected = stats.binom.ppf([0.025, 0.975], 100, 0.7) / 100
    assert [estimate.low, estimate.high] == pytest.approx(expected, abs=0.011)


def test_ten_scans_get_an_exact_sensitivity_and_no_cpm_interval():
    froc = make_froc(10, 10)
    assert froc.estimate_operating_point(0.5)["found_in_report"].low == pytest.approx(0.025**0.1)
    assert f"{froc.estimate_cpm():.2f}" == "1.00 (no interval)"


def test_fresh_run_stores_p_values_and_names_its_methods(tmp_path):
    run = Chapter("mine", {"profile": "smoke", "seed": 0, "out": str(tmp_path)})
    difference = draw_clustered_scores().difference("auc", "a", "b")
    run.record("a", "auc", difference)
    assert run.estimate("a", "auc").method == DELONG
    run.record("b", "auc", difference)
    assert len(run.results()) == 2
    run.record("b", "auc", difference, seed=1)
    run.finish()
    results = pd.read_csv(tmp_path / "results" / "mine.csv")
    assert results["p_value"][0] == pytest.approx(difference.p_value)
    metadata = json.loads((tmp_path / "runs" / "mine.json").read_text())
    assert f"{DELONG}; {MULTI_BOOTSTRAP}." in footer.format_footer("mine", metadata, [], [])


@pytest.mark.parametrize("methods", [{}, {recorded.INTERVAL_METHODS: [DELONG]}])
def test_record_describes_its_intervals_from_its_metadata(methods):
    stored = recorded.load_record("comparison-luna16-3d")
    metadata = {k: v for k, v in stored.metadata.items() if k != recorded.INTERVAL_METHODS}
    record = recorded.RecordedRun(stored.results.drop(columns="p_value"), metadata | methods)
    for text in (str(record), verdicts.judge_claim(CLAIMS[0], [record]).interval_description):
        assert (DELONG in text) == bool(methods)
        assert ("Bayesian bootstrap" in text) != bool(methods)
