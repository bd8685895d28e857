"""Measure the coverage of the 95% intervals on synthetic patients whose true metrics are known.

Usage: python scripts/simulate_coverage.py [REPETITIONS] [PATIENT_COUNT ...]
"""

import sys
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri

from lungbook import metrics
from lungbook.metrics import Estimate, Scores
from lungbook.screening.froc import FALSE_POSITIVE_RATES, Froc

CORRELATION = 0.5
"""Between the latent values of two cases of one patient and class."""
PREVALENCE = 0.3
POPULATION_SIZE = 200_000

Trial = Callable[[np.random.Generator, int], Estimate]
"""Draws a sample of that many patients, and estimates one metric."""


def draw_patients(rng: np.random.Generator, patient_count: int) -> np.ndarray:
    """Return the patient index of each case. A patient has 5 cases on average, and at least 1."""
    return np.arange(patient_count).repeat(1 + rng.poisson(4, patient_count))


def draw_noise(rng: np.random.Generator, cluster: np.ndarray) -> np.ndarray:
    """Draw standard normal values, with `CORRELATION` inside each cluster."""
    shared = rng.normal(size=cluster.max() + 1)[cluster]
    return CORRELATION**0.5 * shared + (1 - CORRELATION) ** 0.5 * rng.normal(size=len(cluster))


def draw_scores(rng: np.random.Generator, patient_count: int, *aucs: float) -> Scores:
    """Draw binormal scores of models "0", "1", ... with these true AUCs, and correlated errors."""
    patient = draw_patients(rng, patient_count)
    label = (rng.random(len(patient)) < PREVALENCE).astype(int)
    shared, columns = draw_noise(rng, 2 * patient + label), {}
    for index, auc in enumerate(aucs):
        noise = (shared + draw_noise(rng, 2 * patient + label)) / 2**0.5
        separation = 2**0.5 * ndtri(auc)
        columns[str(index)] = expit(separation * (noise + separation * (label - 0.5)))
    return Scores(pd.DataFrame({"label": label, "patient": patient}), pd.DataFrame(columns))


def draw_detections(rng: np.random.Generator, scan_count: int, separation: float) -> Froc:
    """Draw 1.3 nodules and 10 false positives per scan. One nodule in 20 is never detected."""
    nodule_counts = rng.poisson(1.3, scan_count)
    hit_scan = np.arange(scan_count).repeat(rng.binomial(nodule_counts, 0.95))
    false_scan = np.arange(scan_count).repeat(rng.negative_binomial(4, 4 / 14, scan_count))
    scan = np.concatenate([hit_scan, false_scan])
    hit = np.arange(len(scan)) < len(hit_scan)
    score = draw_noise(rng, 2 * scan + hit) + separation * hit
    events = pd.DataFrame({"scan": scan, "score": score, "hit": hit})
    return Froc(events.sort_values("score", ascending=False), pd.Series(nodule_counts), 0, 0)


@cache
def compute_truth(metric: str, auc: float) -> float:
    """Compute the metric of a model with this AUC, on a very large sample."""
    population = draw_scores(np.random.default_rng(1), POPULATION_SIZE, auc)
    return getattr(metrics, metric)(population.label, population["0"])


def make_metric_scenario(metric: str, *aucs: float) -> tuple[float, Trial]:
    """Return the truth and a trial for a metric or, with two AUCs, its paired difference."""

    def run_trial(rng: np.random.Generator, patient_count: int) -> Estimate:
        scores = draw_scores(rng, patient_count, *aucs)
        return scores.difference(metric, "0", "1") if aucs[1:] else scores.estimate(metric, "0")

    truths = [auc if metric == "auc" else compute_truth(metric, auc) for auc in aucs]
    return truths[0] - sum(truths[1:]), run_trial


def make_mean_scenario(truth: float, transform: Callable) -> tuple[float, Trial]:
    """Return the truth and a trial for the mean of `transform` of the latent values."""

    def run_trial(rng: np.random.Generator, patient_count: int) -> Estimate:
        patient = draw_patients(rng, patient_count)
        return metrics.mean(transform(draw_noise(rng, patient)), patient)

    return truth, run_trial


def make_cpm_scenario(separation: float) -> tuple[float, Trial]:
    """Return the true CPM and a trial, for nodules that score `separation` above the rest."""
    truth = 0.95 * ndtr(separation + ndtri(np.array(FALSE_POSITIVE_RATES) / 10)).mean()
    return truth, lambda rng, count: draw_detections(rng, count, separation).estimate_cpm()


def make_seed_scenario(metric: str, auc: float, seed_std: float) -> tuple[float, Trial]:
    """Return the truth and a trial for three seeds, whose probit AUC varies by `seed_std`."""

    def run_trial(rng: np.random.Generator, patient_count: int) -> Estimate:
        scores = draw_scores(rng, patient_count, *ndtr(rng.normal(ndtri(auc), seed_std, 3)))
        return metrics.over_seeds(scores.estimate(metric, model) for model in scores.models)

    # The expectation of ndtr(X), for normal X, is ndtr(mean / sqrt(1 + variance)).
    scale = {"auc": 1, "balanced_accuracy": 0.5**0.5}[metric]
    return ndtr(scale * ndtri(auc) / np.hypot(1, scale * seed_std)), run_trial


SCENARIOS: dict[str, Callable[[], tuple[float, Trial]]] = {
    **{
        f"{metric}, AUC {' - '.join(map(str, aucs))}": partial(make_metric_scenario, metric, *aucs)
        for metric, models in [
            ("auc", [[0.7], [0.9], [0.98], [0.995], [0.8, 0.75], [0.95, 0.95], [0.995, 0.98]]),
            ("recall", [[0.995]]),
            ("precision", [[0.9]]),
            ("balanced_error", [[0.8], [0.995], [0.9995]]),
            ("balanced_error", [[0.9, 0.85], [0.995, 0.98], [0.995, 0.995]]),
            *[(name, [[0.9], [0.995]]) for name in ("f1", "average_precision", "brier")],
        ]
        for aucs in models
    },
    **{
        f"proportion {p}": partial(make_mean_scenario, p, partial(np.greater, ndtri(p)))
        for p in (0.01, 0.5, 0.97)
    },
    "normal mean": partial(make_mean_scenario, 0, np.positive),
    "exponential mean": partial(make_mean_scenario, 1, lambda z: -np.log(ndtr(z))),
    "CPM 0.63": partial(make_cpm_scenario, 1.75),
    "CPM 0.88": partial(make_cpm_scenario, 3),
    "3 seeds, auc 0.9": partial(make_seed_scenario, "auc", 0.9, 0.05),
    "3 seeds, auc 0.995": partial(make_seed_scenario, "auc", 0.995, 0.05),
    "3 seeds, balanced_accuracy": partial(make_seed_scenario, "balanced_accuracy", 0.995, 0.05),
    "3 unstable seeds, auc 0.9": partial(make_seed_scenario, "auc", 0.9, 0.3),
}


def simulate_scenario(scenario: str, patient_count: int, repetitions: int) -> pd.DataFrame:
    """Return a row for each repetition with an interval: its estimate, and whether it `covers`."""
    truth, run_trial = SCENARIOS[scenario]()
    rng = np.random.default_rng(0)
    table = pd.DataFrame(run_trial(rng, patient_count).row() for _ in range(repetitions))
    table = table.dropna(subset="low")
    return table.assign(covers=(table["low"] <= truth) & (truth <= table["high"]))


def print_coverage(repetitions: int = 1000, *patient_counts: int) -> None:
    """Print the coverage among the intervals given and, in brackets, how often one was given."""
    patient_counts = patient_counts or (20, 30, 50, 100, 300)
    print("scenario", *patient_counts, sep=" | ")
    for scenario in SCENARIOS:
        tables = [simulate_scenario(scenario, count, repetitions) for count in patient_counts]
        cells = [f"{t['covers'].mean():.1%} ({len(t) / repetitions:.0%})" for t in tables]
        print(scenario, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    print_coverage(*map(int, sys.argv[1:]))
