"""Decide each claim by comparing a result's confidence interval with the claim's bounds."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lungbook.book import recorded
from lungbook.book.claims import Claim, ResultKey
from lungbook.book.recorded import RecordedRun
from lungbook.data.origin import Origin
from lungbook.metrics import Estimate
from lungbook.utils.outputs import is_run_metadata

HOLDS, FAILS, INCONCLUSIVE, UNTESTED = "holds", "does not hold", "inconclusive", "cannot be tested"
VERDICTS = (HOLDS, FAILS, INCONCLUSIVE, UNTESTED)
MIN_IMPROVEMENT = 0.005
"""A smaller improvement would be lost to rounding in the table."""


@dataclass(frozen=True)
class Finding:
    """A claim with the result that tests it.

    Attributes:
        claim: the claim.
        obstacle: why the result cannot decide the claim, or "" if it can.
        estimate: the result, if any run has one.
        better: the result of the claim's alternative method, if that performed better.
        key: the entry of `claim.evidence` that was used.
        dataset: the name of the result's dataset.
        kind: that dataset's `Origin.kind`.
        source: a description of the run.
        interval_description: a description of the run's interval methods.
    """

    claim: Claim
    obstacle: str = "no run has measured it"
    estimate: Estimate | None = None
    better: Estimate | None = None
    key: ResultKey | None = None
    dataset: str = ""
    kind: str = ""
    source: str = ""
    interval_description: str = ""

    @property
    def origin(self) -> Origin:
        """The provenance of the result's dataset."""
        modality = self.kind.removeprefix("real ")
        public = self.kind != "your own data"
        name = self.dataset or "none"
        return Origin(name, self.kind == "synthetic", public=public, modality=modality)

    @property
    def interval_verdict(self) -> str:
        """The verdict from the confidence interval alone, ignoring `obstacle`."""
        low, high = self.claim.bounds
        if self.estimate and low <= self.estimate.low and self.estimate.high <= high:
            return HOLDS
        if self.estimate and (self.estimate.high < low or self.estimate.low > high):
            return FAILS
        return INCONCLUSIVE

    @property
    def verdict(self) -> str:
        """One of `VERDICTS`."""
        return UNTESTED if self.obstacle else self.interval_verdict


def load_runs(output_directory: Path) -> list[RecordedRun]:
    """Load the runs of a build and the book's recorded runs.

    Args:
        output_directory: the build's directory. It need not exist.

    Returns:
        The build's runs and then the recorded ones, except those with the profile `smoke`.
    """
    runs = []
    for path in sorted((output_directory / "runs").glob("*.json")):
        results_path = output_directory / "results" / f"{path.stem}.csv"
        if is_run_metadata(path) and results_path.exists():
            metadata = json.loads(path.read_bytes()) | {"chapter": path.stem}
            runs.append(RecordedRun(recorded.read_results(results_path), metadata))
    return append_records([run for run in runs if not run.is_recorded])


def append_records(runs: Sequence[RecordedRun]) -> list[RecordedRun]:
    """Combine runs with the book's recorded runs.

    Args:
        runs: runs of the current build.

    Returns:
        `runs` and then the recorded runs, except those with the profile `smoke`.
    """
    all_runs = [*runs, *map(recorded.load_record, recorded.list_records())]
    return [run for run in all_runs if run.metadata["parameters"]["profile"] != "smoke"]


def judge_claim(claim: Claim, runs: Sequence[RecordedRun]) -> Finding:
    """Select the best evidence for a claim.

    Results are ranked by these criteria in turn: able to decide the claim, real data, the user's
    own data, the profile `paper`, and the number of seeds.

    Args:
        claim: the claim to test.
        runs: the available runs, of any chapter.

    Returns:
        The top-ranked finding, or one without an estimate if no run has the evidence.
    """
    chapter_runs = sorted((run for run in runs if run.chapter == claim.chapter), key=_rank_run)
    findings = [finding for run in chapter_runs for finding in _iterate_findings(claim, run)]
    return min(
        findings, key=lambda f: (bool(f.obstacle), f.kind == "synthetic"), default=Finding(claim)
    )


def _rank_run(run: RecordedRun) -> tuple[bool, bool, int]:
    has_user_data = not run.is_recorded and "your own data" in run.metadata["datasets"].values()
    parameters = run.metadata["parameters"]
    return not has_user_data, parameters["profile"] != "paper", -parameters.get("seeds", 0)


def _iterate_findings(claim: Claim, run: RecordedRun) -> Iterator[Finding]:
    results, metadata = run.results, run.metadata
    if claim.dataset:
        results = results[results["dataset"] == claim.dataset]
    rows = {
        (row["model"], row["metric"], row["condition"]): row
        for row in results.dropna(subset="value").to_dict("records")
    }
    for key in (key for key in claim.evidence if key in rows):
        baseline = rows.get((key[2].removeprefix("minus "), "auc", "given"))
        if baseline and not Estimate.of_row(baseline).low > 0.5:
            continue  # Outperforming a baseline that is at chance level is no evidence.
        dataset, estimate = rows[key]["dataset"], Estimate.of_row(rows[key])
        kind = metadata["datasets"].get(dataset, "synthetic")
        is_other_task = metadata.get("other_task") and not claim.dataset
        obstacles = {
            "the data is synthetic": kind == "synthetic",
            "the data's classes are not the paper's": is_other_task,
            "a 2D network stands in for a 3D one": claim.needs_3d and metadata.get("dims") != 3,
            "the figure has no interval": not estimate.has_interval,
        }
        obstacle = next((reason for reason, applies in obstacles.items() if applies), "")
        better = Estimate.of_row(rows[claim.better]) if claim.better in rows else None
        if better and not _is_improvement(better, estimate, lower_is_better=claim.bounds[0] < 0):
            better = None
        source = "recorded" if run.is_recorded else "this build"
        source += f", profile {metadata['parameters']['profile']}"
        if estimate.has_interval and recorded.INTERVAL_METHODS not in metadata:
            source += ", earlier interval method"
        intervals = recorded.describe_intervals(metadata) if estimate.has_interval else ""
        yield Finding(claim, obstacle, estimate, better, key, dataset, kind, source, intervals)


def _is_improvement(candidate: Estimate, baseline: Estimate, *, lower_is_better: bool) -> bool:
    gain = (candidate.value - baseline.value) * (-1 if lower_is_better else 1)
    return candidate.has_interval and baseline.has_interval and gain >= MIN_IMPROVEMENT
