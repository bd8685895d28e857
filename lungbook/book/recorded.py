"""Runs on real data, stored in `book/recorded/` with their command, commit and hardware."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from lungbook.book.results import COLUMNS, CURVE_COLUMNS, Choice, select_results
from lungbook.metrics import Estimate
from lungbook.utils.files import get_shipped_directory

INTERVAL_METHODS = "interval_methods"
"""The metadata key that lists a run's interval methods. Runs up to lungbook 0.7.0 lack it."""
LEGACY_INTERVALS = (
    "The 95% intervals are from lungbook's earlier, non-standard method: a Bayesian bootstrap over "
    "patients with an added worst-case and best-case patient and, with several seeds, the union "
    "of their intervals. They are usually wider than a fresh run's, above all near 0 and 1, and "
    "have no p-values."
)


def describe_intervals(metadata: Mapping[str, Any]) -> str:
    """Name the methods behind a run's intervals.

    Args:
        metadata: the content of the run's JSON file.

    Returns:
        Plain text, or "" if the run computed no interval.
    """
    if INTERVAL_METHODS not in metadata:
        return LEGACY_INTERVALS
    methods = "; ".join(metadata[INTERVAL_METHODS])
    return methods and f"The 95% intervals are from these methods: {methods}."


@dataclass(frozen=True)
class RecordedRun:
    """The stored output of one run of a chapter.

    Attributes:
        results: the tidy results table.
        metadata: the metadata from the run's JSON file, such as its parameters and datasets.
        curves: the points of its charts.
    """

    results: pd.DataFrame
    metadata: dict[str, Any]
    curves: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=CURVE_COLUMNS))

    @property
    def chapter(self) -> str:
        """The name of the chapter that was run."""
        return self.metadata.get("chapter") or self.metadata["command"].split()[3]

    @property
    def is_recorded(self) -> bool:
        """Whether the results come from `lungbook record` rather than from a build."""
        return "command" in self.metadata

    def select_results(
        self, metric: Choice = None, model: Choice = None, condition: Choice = "given"
    ) -> pd.DataFrame:
        """Select rows of the results, as `select_results` does.

        Args:
            metric: one or more metrics, or None for all.
            model: one or more models, or None for all.
            condition: one or more conditions, or None for all.

        Returns:
            The matching rows.
        """
        return select_results(self.results, metric, model, condition)

    def get_estimate(self, model: str, metric: str, condition: str = "given") -> Estimate:
        """Look up one result.

        Args:
            model: the result's model.
            metric: its metric.
            condition: its condition.

        Returns:
            The estimate in the last matching row.
        """
        return Estimate.of_row(self.select_results(metric, model, condition).iloc[-1])

    def __str__(self) -> str:
        metadata = self.metadata
        intervals = describe_intervals(metadata) if self.results["low"].notna().any() else ""
        return (
            f"**Recorded** by `{metadata['command']}`, "
            f"with lungbook {metadata['versions']['lungbook']} "
            f"at commit `{metadata['commit']}`, on {metadata['hardware']}. {intervals}"
        ).rstrip()


def list_records() -> list[str]:
    """List the recorded runs.

    Returns:
        Their names, sorted.
    """
    paths = get_shipped_directory("book").glob("recorded/*/run.json")
    return sorted(path.parent.name for path in paths)


def get_record_directory(name: str) -> Path:
    """Return the directory of a recorded run.

    Args:
        name: the record's name.

    Returns:
        A path under `book/recorded/`, which need not exist.
    """
    return get_shipped_directory("book") / "recorded" / name


def read_results(path: Path) -> pd.DataFrame:
    """Read a results or curves table.

    Args:
        path: a CSV file.

    Returns:
        The table. Keys such as "null" or "007" remain strings, and the apostrophe that escapes a
        spreadsheet formula is removed.
    """
    dtypes = dict.fromkeys(["chart", "dataset", "model", "condition", "metric"], str)
    table = pd.read_csv(path, dtype=dtypes, keep_default_na=False, na_values=[""])
    return table.replace("^'", "", regex=True)


def load_record(name: str) -> RecordedRun:
    """Load a recorded run.

    Args:
        name: one of `list_records()`.

    Returns:
        The run.
    """
    directory = get_record_directory(name)
    metadata = json.loads((directory / "run.json").read_bytes())
    tables = [read_results(directory / "results.csv").reindex(columns=COLUMNS)]
    if (directory / "curves.csv").exists():
        tables.append(read_results(directory / "curves.csv"))
    # "Your own data" meant the author's data, not the reader's. Rename it after the record.
    title = name.removeprefix(metadata["command"].split()[3].replace("_", "-") + "-")
    for dataset, kind in list(metadata["datasets"].items()):
        if kind == "your own data":
            del metadata["datasets"][dataset]
            metadata["datasets"][title] = "real CT"
            tables = [table.replace({"dataset": {dataset: title}}) for table in tables]
    return RecordedRun(tables[0], metadata, *tables[1:])
