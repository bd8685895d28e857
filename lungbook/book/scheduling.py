"""Scheduling of a build: which chapters are rendered from records, and which run concurrently."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any

from joblib import cpu_count

from lungbook.book import execution
from lungbook.datasets.sources.named_scans import TEN_SCANS

Plan = Mapping[str, Mapping[str, Any]]
RECORDS = {
    "data": "data-luna16-3d",
    "comparison": "comparison-luna16-3d",
    "radiologists": "radiologists-luna16-3d",
    "visualization": "visualization-luna16-3d",
    "adaptation": "adaptation-luna16-3d",
    "noisy_labels": "noisy-labels-luna16-3d",
    "measuring": "measuring-luna16-cubes",
    "your_scan": "your-scan-lidc-test-scans",
    "densitometry": "densitometry-ten-lidc-scans",
    "emphysema": "emphysema-semi-synthetic",
}
"""The recorded run of each study."""
REAL_DATASETS = {
    "nodules": "luna16-3d",
    "cubes": "luna16-cubes",
    "tissue": "emphysema-patches",
    "volumes": "semi-synthetic",
}
EXECUTION_OPTIONS = ("float32", "skip_unusable")
"""Setting one of these parameters does not make a study run."""
MAX_CONCURRENT_KERNELS = 4
"""Each kernel takes up to 2 GB of memory."""


def assign_real_datasets(plan: Plan) -> dict[str, dict[str, Any]]:
    """Use the small public datasets wherever the plan sets no data.

    Args:
        plan: the parameters of each chapter.

    Returns:
        A new plan, in which no chapter defaults to phantoms.
    """
    new_plan = {}
    for chapter, values in plan.items():
        datasets = {}
        for name, default in execution.read_declared_parameters(chapter).items():
            if default == "phantoms":
                datasets[name] = REAL_DATASETS[name]
            elif name in ("scan", "drawn_from"):
                datasets[name] = TEN_SCANS
        new_plan[chapter] = datasets | dict(values)
    return new_plan


def get_record_name(chapter: str, values: Mapping[str, Any]) -> str:
    """Select the recorded run from which to render a chapter.

    Args:
        chapter: the chapter's name.
        values: the parameters that were set for it.

    Returns:
        The record's name, or "" if the chapter is not a study or its parameters require a run.
    """
    requested = {name: value for name, value in values.items() if name not in EXECUTION_OPTIONS}
    return RECORDS.get(chapter, "") if requested in ({}, {"profile": "quick"}) else ""


def execute_plan(plan: Plan, scratch_directory: Path, *, live: bool) -> dict[str, bytes]:
    """Execute the planned chapters.

    A study that trains beyond the profile `smoke` runs alone, since it parallelises its own
    trainings. All other chapters then run concurrently.

    Args:
        plan: the parameters of each chapter.
        scratch_directory: where the chapters may write while they run.
        live: run every study, instead of rendering any from its record.

    Returns:
        The files of all the chapters, by their paths under an output directory.
    """
    files: dict[str, bytes] = {}
    jobs = []
    for chapter, values in plan.items():
        record = "" if live else get_record_name(chapter, values)
        job = partial(execution.execute_chapter, chapter, values, scratch_directory, record=record)
        if chapter in RECORDS and not record and values.get("profile") != "smoke":
            files |= job()
        else:
            jobs.append(job)

    core_count = _count_cores()
    worker_count = max(1, min(core_count, len(jobs), MAX_CONCURRENT_KERNELS))
    thread_count = core_count // worker_count if worker_count > 1 else 0
    with ThreadPoolExecutor(worker_count) as pool:
        futures = [pool.submit(job, thread_count=thread_count) for job in jobs]
        try:
            for future in as_completed(futures):
                files |= future.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            execution.stop_kernels()
            raise
    return files


def _count_cores() -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() and int(limit) else cpu_count(only_physical_cores=True)
