"""The results of one run of a chapter: estimates by seed, curves, and their datasets."""

from dataclasses import dataclass, field

import pandas as pd

from lungbook.book.recorded import RecordedRun
from lungbook.book.results import COLUMNS, KEY_COLUMNS
from lungbook.metrics import Estimate, over_seeds


@dataclass
class ResultStore:
    """The results that a chapter has recorded.

    Attributes:
        datasets: the kind of each dataset, such as "synthetic", by name.
        estimates: by the values of `KEY_COLUMNS`, and then by seed.
        curves: the points of each chart, by chart name.
    """

    datasets: dict[str, str] = field(default_factory=dict)
    estimates: dict[tuple[str, ...], dict[int, Estimate]] = field(default_factory=dict)
    curves: dict[str, pd.DataFrame] = field(default_factory=dict)
    _seed_average_cache: dict[tuple[str, ...], Estimate] = field(default_factory=dict)

    @classmethod
    def from_record(cls, record: RecordedRun) -> "ResultStore":
        """Load the results of a recorded run.

        Args:
            record: the run.

        Returns:
            A store that holds each of its estimates under seed 0.
        """
        store = cls(dict(record.metadata["datasets"]))
        for _, row in record.results.iterrows():
            store.add_estimate(tuple(row[KEY_COLUMNS]), 0, Estimate.of_row(row))
        for chart, points in record.curves.groupby("chart", sort=False):
            store.curves[str(chart)] = points
        return store

    def add_estimate(self, key: tuple[str, ...], seed: int, estimate: Estimate) -> None:
        """Store one seed's estimate, replacing any earlier one.

        Args:
            key: the values of `KEY_COLUMNS`.
            seed: the training seed.
            estimate: that seed's result.
        """
        self.estimates.setdefault(key, {})[seed] = estimate
        self._seed_average_cache.pop(key, None)

    def get_estimate(self, key: tuple[str, ...]) -> Estimate:
        """Look up a result.

        Args:
            key: the values of `KEY_COLUMNS`.

        Returns:
            Its average over the seeds.
        """
        if key not in self._seed_average_cache:
            self._seed_average_cache[key] = over_seeds(self.estimates[key].values())
        return self._seed_average_cache[key]

    def list_interval_methods(self) -> list[str]:
        """Return the distinct methods of the confidence intervals, sorted."""
        return sorted({self.get_estimate(key).method for key in self.estimates} - {""})

    def to_frame(self) -> pd.DataFrame:
        """Return the estimates, averaged over seeds, as a table with `COLUMNS`."""
        rows = [(*key, *self.get_estimate(key).row().values()) for key in self.estimates]
        return pd.DataFrame(rows, columns=COLUMNS)
