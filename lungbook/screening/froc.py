"""Free-response ROC by the rules of the LUNA16 challenge."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from lungbook.ct.candidates import POSITION_COLUMNS
from lungbook.data.readers.tables import Table
from lungbook.errors import InputError, raise_problems
from lungbook.metrics import Estimate, mean
from lungbook.metrics.bootstrap import SCAN_PERCENTILE, estimate_by_bootstrap
from lungbook.metrics.estimate import Sample
from lungbook.metrics.samples import has_enough_patients

FALSE_POSITIVE_RATES = (0.125, 0.25, 0.5, 1, 2, 4, 8)
"""False positives per scan. The CPM is the mean sensitivity at these rates."""
MAX_MARKS = 100
DEFAULT_DIAMETER_MM = 10.0
"""Replaces a negative diameter, which means "unknown" in LUNA16's tables."""


@dataclass(frozen=True)
class Froc:
    """The result of matching a detector's marks to reference nodules.

    Attributes:
        events: `scan` (its index), `score` and `hit`, in decreasing order of score. There is a row
            for each detected nodule, with its highest score, and for each false positive.
        nodules: The number of nodules in each scan, indexed by series.
        ignored: The number of marks on excluded findings, which are neither true nor false.
        doubles: The number of further marks on nodules that are already detected.
    """

    events: pd.DataFrame
    nodules: pd.Series
    ignored: int
    doubles: int

    def _compute_curve(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return false positives per scan and sensitivity at each threshold, for scan `weights`."""
        is_hit, scan_indices, threshold_indices, nodule_counts = self._arrays
        false_positives, true_positives = (
            np.append(0, (weights[scan_indices] * selection).cumsum()[threshold_indices])
            for selection in (~is_hit, is_hit)
        )
        return false_positives / weights.sum(), true_positives / (weights @ nodule_counts)

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        """The arrays that all resamples share. A threshold index is the last event of a score."""
        score, is_hit, scan = (self.events[name].to_numpy() for name in ("score", "hit", "scan"))
        threshold_indices = np.flatnonzero(np.diff(score, append=-np.inf))
        return is_hit, scan, threshold_indices, self.nodules.to_numpy()

    def estimate_sensitivity(self, rate: float) -> Estimate:
        """Estimate the sensitivity at one operating point.

        Args:
            rate: The maximum number of false positives per scan; `inf` counts every mark.

        Returns:
            The fraction of nodules that are detected. Its `n` is the number of nodules.
        """
        if np.isinf(rate):  # No threshold is estimated, so this is a plain proportion.
            counts = self.nodules.to_numpy()
            position = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
            detected = position < self._count_hits(rate).repeat(counts)
            return mean(detected, self.nodules.index.repeat(counts))

        def compute_sensitivity(weights: np.ndarray) -> float:
            rates, sensitivities = self._compute_curve(weights)
            return sensitivities[rates <= rate][-1]

        estimate = self._bootstrap_scans(compute_sensitivity, rate, rate)
        return replace(estimate, n=int(self.nodules.sum()))

    def estimate_operating_point(self, score: float) -> dict[str, Estimate]:
        """Estimate the operating point of a fixed threshold.

        Args:
            score: The threshold. Marks with at least this score count.

        Returns:
            The sensitivity `found_in_report`, and `false_in_report` in false positives per scan.
        """
        events = self.events[self.events["score"] >= score]
        false_counts = np.bincount(events.query("not hit")["scan"], minlength=len(self.nodules))
        return {
            "found_in_report": replace(self, events=events).estimate_sensitivity(np.inf),
            "false_in_report": mean(false_counts, self.nodules.index),
        }

    def estimate_cpm(self) -> Estimate:
        """Estimate LUNA16's competition performance metric.

        Returns:
            The mean sensitivity at `FALSE_POSITIVE_RATES`. Its `n` is the number of scans.
        """

        def compute_cpm(weights: np.ndarray) -> float:
            return np.interp(FALSE_POSITIVE_RATES, *self._compute_curve(weights)).mean()

        return self._bootstrap_scans(compute_cpm, FALSE_POSITIVE_RATES[0], FALSE_POSITIVE_RATES[-1])

    def _count_hits(self, rate: float) -> np.ndarray:
        """Count each scan's nodules that are detected within `rate` false positives per scan."""
        is_hit, scan_indices, threshold_indices, nodule_counts = self._arrays
        rates = (~is_hit).cumsum()[threshold_indices] / len(nodule_counts)
        end = threshold_indices[rates <= rate].max(initial=-1) + 1
        return np.bincount(scan_indices[:end][is_hit[:end]], minlength=len(nodule_counts))

    def _bootstrap_scans(
        self, statistic: Callable[[np.ndarray], float], min_rate: float, max_rate: float
    ) -> Estimate:
        """Estimate `statistic(scan weights)` by a percentile bootstrap, as LUNA16's script does."""
        scans, counts = self.nodules.index.to_numpy(), self.nodules.to_numpy()
        scans_with_misses = np.count_nonzero(self._count_hits(min_rate) < counts)
        sample = Sample(
            lambda weights: np.array([statistic(row) for row in weights]),
            scans,
            has_enough_patients(scans, counts > 0),
            int(min(scans_with_misses, np.count_nonzero(self._count_hits(max_rate)))),
        )
        return estimate_by_bootstrap(sample, SCAN_PERCENTILE)


def compute_froc(
    marks: pd.DataFrame,
    nodules: pd.DataFrame,
    scans: Sequence[str],
    excluded: pd.DataFrame | None = None,
) -> Froc:
    """Match marks to nodules. Only the `MAX_MARKS` highest-scoring marks of each scan count.

    Args:
        marks: A detector's output: `series`, `x, y, z` in LPS mm, and `score`.
        nodules: The reference: `series, x, y, z, diameter_mm`.
        scans: Every series that was processed, with or without nodules or marks.
        excluded: Findings on which a mark is ignored, with the columns of `nodules`.

    Returns:
        The matches, from which sensitivities and the CPM are estimated.
    """
    if duplicates := [series for series, count in Counter(scans).items() if count > 1]:
        raise InputError(
            f"Two scans have the same series UID or file name, {duplicates[0]!r}. "
            "Remove or rename one."
        )
    tables = (marks, nodules, nodules[:0] if excluded is None else excluded)
    groups = [(dict(list(table.groupby("series"))), table[:0]) for table in tables]
    events, nodule_counts, ignored_count, duplicate_count = [], {}, 0, 0
    for index, series in enumerate(scans):
        scan_marks, truth, scan_excluded = (group.get(series, empty) for group, empty in groups)
        if len(scan_marks) > MAX_MARKS:
            cutoff = scan_marks["score"].nlargest(MAX_MARKS + 1).iloc[-1]
            scan_marks = scan_marks[scan_marks["score"] > cutoff]
        scores, hits = scan_marks["score"].to_numpy(), compute_hit_matrix(scan_marks, truth)
        on_nodule, on_excluded = hits.any(1), compute_hit_matrix(scan_marks, scan_excluded).any(1)
        events += [(index, scores[hit].max(), True) for hit in hits.T if hit.any()]
        events += [(index, score, False) for score in scores[~on_nodule & ~on_excluded]]
        ignored_count += int((on_excluded & ~on_nodule).sum())
        duplicate_count += int(hits.sum() - hits.any(0).sum())
        nodule_counts[series] = len(truth)
    table = pd.DataFrame(events, columns=["scan", "score", "hit"])
    table = table.astype({"scan": int, "score": float, "hit": bool})
    table = table.sort_values("score", ascending=False)
    return Froc(table, pd.Series(nodule_counts), ignored_count, duplicate_count)


def compute_hit_matrix(marks: pd.DataFrame, nodules: pd.DataFrame) -> np.ndarray:
    """Test which marks lie within the radius of which nodules, in one scan.

    Args:
        marks: M rows with `x, y, z` in mm.
        nodules: N rows with `x, y, z, diameter_mm`.

    Returns:
        Booleans, shape (M, N).
    """
    diameter = nodules["diameter_mm"].to_numpy(float)
    distance = cdist(
        marks[POSITION_COLUMNS].to_numpy(float), nodules[POSITION_COLUMNS].to_numpy(float)
    )
    return distance < np.where(diameter < 0, DEFAULT_DIAMETER_MM, diameter) / 2


def find_best_scores(marks: pd.DataFrame, nodules: pd.DataFrame) -> pd.Series:
    """Find the highest score among the marks that hit each nodule.

    Args:
        marks: `series`, `x, y, z` in LPS mm, and `score`.
        nodules: `series, x, y, z, diameter_mm`, with a unique index.

    Returns:
        A score for each row of `nodules`; NaN if no mark hits it.
    """
    scores = pd.Series(np.nan, nodules.index)
    for series, scan_marks in marks.groupby("series"):
        truth = nodules[nodules["series"] == series]
        hits = compute_hit_matrix(scan_marks, truth)
        scores[truth.index] = (
            pd.DataFrame(np.where(hits, scan_marks[["score"]], np.nan)).max().array
        )
    return scores


def read_nodule_table(path: str | Path) -> pd.DataFrame:
    """Read a table of nodules in LUNA16's layout.

    Args:
        path: A table with `seriesuid` or `series`, `x, y, z` in LPS mm, and `diameter_mm`.

    Returns:
        The columns `series, x, y, z, diameter_mm`.
    """
    columns = [*POSITION_COLUMNS, "diameter_mm"]
    table = Table(Path(path).expanduser(), ["seriesuid", "series", *columns])
    series = "seriesuid" if "seriesuid" in table else "series"
    table.require_columns(series, *columns)
    numbers = {column: table.parse_numbers(column) for column in columns}
    marks = pd.DataFrame({"series": table.parse_text(series), **numbers})
    raise_problems(table.problems)
    return marks
