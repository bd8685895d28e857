"""Bootstrap intervals that resample patients, and seeds with them.

The BCa and percentile intervals are those of `scipy.stats.bootstrap`, and a test holds them equal.
They are computed here because SciPy's jackknife is quadratic in the number of patients, and because
seeds with different cases must share one draw of patients.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from lungbook.metrics.estimate import TAILS, Estimate, Sample
from lungbook.metrics.proportions import compute_clopper_pearson
from lungbook.metrics.samples import MIN_EVENT_PATIENTS, index_patients

BCA = "BCa bootstrap over patients"
PERCENTILE = "percentile bootstrap over patients"
SCAN_PERCENTILE = "percentile bootstrap over scans"
MULTI_BOOTSTRAP = "Multi-Bootstrap over seeds and patients"
RESAMPLE_COUNT = 2000
MAX_JACKKNIFE_GROUPS = 500
"""With more patients, the jackknife deletes them in this many groups."""
BATCH_ELEMENTS = 2_000_000
"""The size of one batch of case weights, which bounds the memory."""


def estimate_by_bootstrap(sample: Sample, method: str | None = None) -> Estimate:
    """Estimate a statistic, with an interval from patients that are drawn with replacement.

    Args:
        sample: the statistic and its cases.
        method: by default `BCA`, or `PERCENTILE` for a comparison, where BCa rejects a true null
            hypothesis too often if few patients are discordant.

    Returns:
        The estimate, with a p-value if `sample.null` is set. It has no interval if the sample is
        too small, or if the statistic does not vary between resamples.
    """
    method = method or (BCA if sample.null is None else PERCENTILE)
    case_count = len(sample.patient)
    if not case_count:
        return Estimate(np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(sample.statistic(np.ones((1, case_count)))[0])
        if not np.isfinite(value) or not _can_resample([sample]):
            return Estimate(value, n=case_count, sample=sample)
        replicates = _resample_patients([sample], np.random.default_rng(0))[:, 0]
        levels = _compute_bca_levels(sample, replicates, value) if method == BCA else TAILS
    limits, p_value = _compute_limits(replicates, levels), _compute_p_value(replicates, sample.null)
    return Estimate(value, *limits, case_count, p_value, method, sample)


def over_seeds(estimates: Iterable[Estimate]) -> Estimate:
    """Average one metric over training seeds, by the Multi-Bootstrap of Sellam et al. (2022).

    Each resample draws the seeds and the patients with replacement. All seeds share the patients.

    Args:
        estimates: one for each seed, as `Scores` or a function of this package returned it.
            Undefined ones are ignored.

    Returns:
        The mean and its percentile interval. A proportion or an AUC that cannot be resampled gets
        a Clopper-Pearson interval at the seeds' smallest effective sample size.
    """
    estimates = list(estimates)
    defined = [estimate for estimate in estimates if not np.isnan(estimate.value)]
    if len(defined) < 2:
        return (defined or estimates)[0]
    value, case_count = float(np.mean([estimate.value for estimate in defined])), defined[0].n
    samples = [estimate.sample for estimate in defined if estimate.sample]
    if len(samples) < len(defined):
        return Estimate(value, n=case_count)
    if not _can_resample(samples):
        effective_size = np.min([sample.effective_size for sample in samples])
        return compute_clopper_pearson(value, effective_size, case_count)
    rng = np.random.default_rng(0)
    with np.errstate(divide="ignore", invalid="ignore"):
        by_seed = _resample_patients(samples, rng)
        seed_indices = rng.integers(len(samples), size=by_seed.shape)
        replicates = np.take_along_axis(by_seed, seed_indices, axis=1).mean(axis=1)
    p_value = _compute_p_value(replicates, samples[0].null)
    return Estimate(
        value, *_compute_limits(replicates, TAILS), case_count, p_value, MULTI_BOOTSTRAP
    )


def _can_resample(samples: Sequence[Sample]) -> bool:
    return all(sample.has_enough_patients for sample in samples) and any(
        sample.event_count >= MIN_EVENT_PATIENTS for sample in samples
    )


def _resample_patients(samples: Sequence[Sample], rng: np.random.Generator) -> np.ndarray:
    """Each sample's statistic on the same draws of patients, shape (resamples, samples)."""
    ids = [np.asarray(sample.patient, dtype=str) for sample in samples]
    all_indices = index_patients(np.concatenate(ids))
    patient_count = all_indices.max() + 1
    indices = np.split(all_indices, np.cumsum([len(part) for part in ids[:-1]], dtype=int))

    def evaluate_batch(rows: np.ndarray) -> np.ndarray:
        draws = rng.integers(patient_count, size=(len(rows), patient_count))
        draws += patient_count * np.arange(len(rows))[:, None]
        counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)
        pairs = zip(samples, indices, strict=True)
        return np.column_stack([sample.statistic(counts.take(index, 1)) for sample, index in pairs])

    return _evaluate_in_batches(evaluate_batch, RESAMPLE_COUNT, len(all_indices))


def _compute_bca_levels(sample: Sample, replicates: np.ndarray, value: float) -> np.ndarray:
    """The bias-corrected and accelerated quantile levels (Efron and Tibshirani 1993, 14.3)."""
    tied = np.isclose(replicates, value, rtol=1e-9, atol=1e-12)
    bias = ndtri(np.where(tied, 0.5, replicates < value).mean())
    group = index_patients(sample.patient) % MAX_JACKKNIFE_GROUPS
    jackknife = _evaluate_in_batches(
        lambda rows: sample.statistic(1.0 * (group != rows[:, None])), group.max() + 1, len(group)
    )
    influence = jackknife.mean() - jackknife
    # A step function, such as a median, can be constant under the jackknife.
    acceleration = np.nan_to_num((influence**3).sum() / (6 * (influence**2).sum() ** 1.5))
    z = bias + ndtri(TAILS)
    return ndtr(bias + z / (1 - acceleration * z))


def _evaluate_in_batches(
    evaluate_batch: Callable[[np.ndarray], np.ndarray], row_count: int, case_count: int
) -> np.ndarray:
    batch_count = min(row_count, 1 + row_count * case_count // BATCH_ELEMENTS)
    batches = np.array_split(np.arange(row_count), batch_count)
    return np.concatenate([evaluate_batch(rows) for rows in batches])


def _compute_limits(replicates: np.ndarray, levels: np.ndarray) -> tuple[float, float]:
    """The replicates' quantiles, or NaN if they coincide or over 2.5% are undefined."""
    if np.isnan(replicates).mean() > TAILS[0] or np.isnan(levels).any():
        return np.nan, np.nan
    # No interpolation, since a ratio's replicates may be infinite.
    low, high = np.nanquantile(replicates, levels, method="inverted_cdf").tolist()
    return (np.nan, np.nan) if np.isclose(low, high, rtol=1e-9, atol=1e-12) else (low, high)


def _compute_p_value(replicates: np.ndarray, null: float | None) -> float:
    """Twice the smaller tail at `null`: under 0.05 if the percentile interval excludes it."""
    if null is None:
        return np.nan
    tail_count = min((replicates <= null + 1e-12).sum(), (replicates >= null - 1e-12).sum())
    return float(min(1, 2 * (tail_count + 1) / (len(replicates) + 1)))
