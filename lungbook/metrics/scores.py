"""Several models' scores on the same cases, and the estimates that compare them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lungbook.data.indexed import Indexed, restore_labels
from lungbook.errors import InputError, make_unknown_name_error
from lungbook.metrics import weighted
from lungbook.metrics.bootstrap import estimate_by_bootstrap
from lungbook.metrics.columns import align_scores, parse_scores
from lungbook.metrics.delong import estimate_auc
from lungbook.metrics.estimate import Estimate, Sample
from lungbook.metrics.proportions import Strata, estimate_proportion
from lungbook.metrics.resolve import resolve_metric
from lungbook.metrics.samples import count_event_patients, has_enough_patients
from lungbook.metrics.weighted import BALANCED, PROPORTIONS, THRESHOLD, Metric, is_wrong, reweight

THRESHOLDED = (*PROPORTIONS, weighted.f1, weighted.rates_harmonic_mean)
"""The metrics that depend on a score only through its prediction."""


class Scores:
    """Several models' scores on the same cases, with every comparison paired by patient.

    Args:
        cases: a table with `patient` and `label` (0 or 1), indexed by input row.
        scores: a column for each model, on the same index.

    Example:
        >>> import pandas as pd, lungbook
        >>> cases = pd.DataFrame({"patient": list("abcd"), "label": [0, 0, 1, 1]})
        >>> scores = lungbook.Scores(cases, pd.DataFrame({"mine": [0.1, 0.4, 0.35, 0.8]}))
        >>> print(scores.estimate("auc", "mine"))
        0.750 (0.061 to 1.000)
    """

    def __init__(self, cases: pd.DataFrame, scores: pd.DataFrame) -> None:
        cases = cases if cases.index.equals(scores.index) else cases.loc[scores.index]
        self.cases = restore_labels(cases)
        unlabelled = self.cases["label"][~self.cases["label"].isin([0, 1])]
        if len(unlabelled):
            raise InputError(
                f"Row {unlabelled.index[0]} has the label {unlabelled.iloc[0]}, but metrics need "
                f"labels 0 and 1 ({len(unlabelled)} of {len(scores)} are neither). "
                "Label those cases, or exclude them: `patches[patches.label >= 0]`."
            )
        self.label = self.cases["label"].to_numpy(int)
        self.patient = self.cases["patient"].to_numpy()
        self.frame = scores.apply(parse_scores)
        self.models = list(scores.columns)

    @classmethod
    def of(cls, patches: Indexed, /, **scores: ArrayLike) -> Scores:
        """Collect several models' scores for a patch set or a cohort.

        Args:
            patches: the cases, with their patients and labels.
            **scores: for each model, a list, array, tensor or Series of shape (cases,).

        Returns:
            The scores, with the keywords as model names.
        """
        columns = {
            name: align_scores(name, values, patches.rows) for name, values in scores.items()
        }
        return cls(patches.index, pd.DataFrame(columns, patches.rows))

    def __repr__(self) -> str:
        return (
            f"<Scores of {', '.join(map(repr, self.models)) or 'no model'}: "
            f"{len(self.label):,} cases ({self.label.sum():,} positive) "
            f"from {len(set(self.patient)):,} patients>"
        )

    def __getitem__(self, model: str) -> np.ndarray:
        if model not in self.models:
            raise make_unknown_name_error("model", model, map(str, self.models))
        return self.frame[model].to_numpy(float)

    def where(self, keep: ArrayLike) -> Scores:
        """Select a subset of the cases.

        Args:
            keep: a boolean mask, shape (cases,).

        Returns:
            All models' scores on those cases.
        """
        return Scores(self.cases[np.asarray(keep)], self.frame[np.asarray(keep)])

    def wrong(self, model: str) -> np.ndarray:
        """Find one model's misclassified cases, at the threshold 0.5.

        Args:
            model: the name of a column of scores.

        Returns:
            A boolean mask, shape (cases,).
        """
        return is_wrong(self.label, self[model])

    def estimate(self, metric: str | Metric, model: str, *, share: float | None = None) -> Estimate:
        """Estimate one model's metric.

        Args:
            metric: a function of `lungbook.metrics` or its name, such as "auc"; a function
                `(y_true, y_score)` or `(y_true, y_score, sample_weight)`, such as scikit-learn's;
                or a vectorised `(label, score, weights)`, whose weights have shape
                (resamples, cases) and whose result has shape (resamples,).
            model: the name of a column of scores.
            share: a prevalence in (0, 1) that the classes are reweighted to.

        Returns:
            The metric with its 95% confidence interval.
        """
        metric, share = _resolve_arguments(metric, share)
        score = self[model]
        if metric is weighted.auc:
            return estimate_auc(self.label, self.patient, score)
        if metric in PROPORTIONS:
            success, eligible = PROPORTIONS[metric](self.label == 1, score >= THRESHOLD)
            return estimate_proportion(success, self.patient, eligible, self._get_strata(share))
        outcome = self.wrong(model) if metric in THRESHOLDED else score
        event_count = count_event_patients(outcome, self.patient)
        return self._estimate_by_bootstrap(
            lambda w: metric(self.label, score, w), share, event_count
        )

    def difference(
        self, metric: str | Metric, model: str, other: str, *, share: float | None = None
    ) -> Estimate:
        """Estimate the paired difference of a metric between two models.

        Args:
            metric: as for `estimate`.
            model: the name of a column of scores.
            other: the name of the baseline's column.
            share: a prevalence in (0, 1) that the classes are reweighted to.

        Returns:
            `model` minus `other`, with its 95% confidence interval and two-sided p-value.
        """
        metric, share = _resolve_arguments(metric, share)
        score, baseline = self[model], self[other]
        if metric is weighted.auc:
            return estimate_auc(self.label, self.patient, score, baseline)

        def compute_difference(weights: np.ndarray) -> np.ndarray:
            return metric(self.label, score, weights) - metric(self.label, baseline, weights)

        outcome = score - baseline
        if metric in THRESHOLDED:
            outcome = 1.0 * self.wrong(model) - self.wrong(other)
        if metric in (weighted.recall, weighted.specificity):
            outcome *= self.label == (metric is weighted.recall)
        event_count = count_event_patients(outcome, self.patient)
        return self._estimate_by_bootstrap(compute_difference, share, event_count, null=0)

    def cross_errors(
        self, model: str, other: str, *, share: float | None = None
    ) -> dict[str, Estimate]:
        """Cross-tabulate two models' errors, as Table II of Mobiny et al. does.

        Args:
            model: the name of a column of scores.
            other: the name of the baseline's column.
            share: a prevalence in (0, 1) that the classes are reweighted to.

        Returns:
            The proportions `both_right`, `only_model_right`, `only_other_right` and `both_wrong`;
            `cross_error`, the second over the third; and `error_ratio`, the baseline's error
            rate over the model's.
        """
        _check_prevalence(share)
        wrong, other_wrong, strata = self.wrong(model), self.wrong(other), self._get_strata(share)
        cells = {
            "both_right": ~wrong & ~other_wrong,
            "only_model_right": ~wrong & other_wrong,
            "only_other_right": wrong & ~other_wrong,
            "both_wrong": wrong & other_wrong,
        }
        estimates = {
            name: estimate_proportion(cell, self.patient, strata=strata)
            for name, cell in cells.items()
        }
        discordant = estimate_proportion(other_wrong, self.patient, wrong != other_wrong, strata)
        event_count = min(
            count_event_patients(outcome, self.patient)
            for outcome in (wrong, other_wrong, 1.0 * wrong - other_wrong)
        )
        ratio = self._estimate_by_bootstrap(
            lambda w: w @ other_wrong / (w @ wrong), share, event_count, 1
        )
        return estimates | {"cross_error": _convert_to_odds(discordant), "error_ratio": ratio}

    def _get_strata(self, prevalence: float | None) -> Strata | None:
        return (
            None
            if prevalence is None
            else [(self.label == 1, prevalence), (self.label == 0, 1 - prevalence)]
        )

    def _estimate_by_bootstrap(
        self,
        statistic: Callable[[np.ndarray], np.ndarray],
        prevalence: float | None,
        event_count: int,
        null: float | None = None,
    ) -> Estimate:
        def compute_reweighted(weights: np.ndarray) -> np.ndarray:
            return statistic(
                weights if prevalence is None else reweight(self.label, weights, prevalence)
            )

        classes = [self.label == label for label in np.unique(self.label)]
        is_large = has_enough_patients(self.patient, *classes)
        return estimate_by_bootstrap(
            Sample(compute_reweighted, self.patient, is_large, event_count, null)
        )


def _check_prevalence(prevalence: float | None) -> None:
    if prevalence is not None and not 0 < prevalence < 1:
        raise InputError(f"share must be in (0, 1), got {prevalence}.")


def _resolve_arguments(
    metric: str | Metric, prevalence: float | None
) -> tuple[Metric, float | None]:
    _check_prevalence(prevalence)
    metric = resolve_metric(metric)
    return (BALANCED[metric], 0.5) if metric in BALANCED else (metric, prevalence)


def _convert_to_odds(estimate: Estimate) -> Estimate:
    """Map a proportion p, with its interval and its sample, to p / (1 - p)."""
    if (sample := estimate.sample) is None:
        return estimate

    def compute_odds(proportion: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return proportion / (1 - proportion)

    value, low, high = compute_odds(
        np.array([estimate.value, estimate.low, estimate.high])
    ).tolist()
    odds_sample = replace(
        sample, statistic=lambda w: compute_odds(sample.statistic(w)), effective_size=np.nan
    )
    return replace(estimate, value=value, low=low, high=high, sample=odds_sample)
