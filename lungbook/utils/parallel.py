"""Independent jobs: in turn, in local processes through joblib, or on a Dask cluster.

`LUNGBOOK_WORKERS` is a number of processes, or the address of a Dask scheduler whose workers see
`LUNGBOOK_HOME` at the same path. Jobs keep their work in the cache, so one that is run again
loses nothing.
"""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from joblib import Parallel, delayed
from joblib.externals.loky.process_executor import TerminatedWorkerError

from lungbook.errors import ExecutionError, InputError
from lungbook.utils.cluster import run_on_cluster
from lungbook.utils.files import get_home_directory
from lungbook.utils.hardware import Hardware, release_freed_memory
from lungbook.utils.progress import collect_notices, print_notice, track_progress

K = TypeVar("K")
T = TypeVar("T")
WORKERS_VARIABLE = "LUNGBOOK_WORKERS"
MAX_TRAININGS = 4
"""The default limit on concurrent trainings, each of which uses about 1 GB."""
JOBS_BETWEEN_RELEASES = 32
_JOB_LOCK = threading.RLock()
"""Threads of one worker would share torch's random state."""


def run_trainings(
    function: Callable[..., T], jobs: Mapping[K, Mapping[str, Any]], *, long: bool = True
) -> dict[K, T]:
    """Run independent trainings, dividing the CPU's cores between them.

    One thread for each training has a higher throughput than all threads on one training.

    Args:
        function: Called as `function(**job, hardware=...)`.
        jobs: The keyword arguments of each call, by any key.
        long: Whether a job takes long enough to amortise starting a process. If not, the jobs run
            serially.

    Returns:
        The results, by the keys of `jobs`.
    """
    hardware, core_count, workers = Hardware.detect(), torch.get_num_threads(), 1
    is_multicore = hardware.device == "cpu" and core_count > 1
    if long and is_multicore and len(jobs) > 1 and not _get_workers_setting():
        # With a remainder, one extra worker prevents an idle core at the end.
        workers = core_count if len(jobs) % core_count == 0 else core_count + 1
        workers = min(workers, MAX_TRAININGS)
        threads = max(1, core_count // min(workers, len(jobs)))
        hardware = replace(hardware, threads=threads)
    arguments = [{"hardware": hardware, **job} for job in jobs.values()]
    return dict(zip(jobs, run_jobs(function, arguments, "trainings", workers), strict=True))


def _get_workers_setting() -> str:
    return os.environ.get(WORKERS_VARIABLE, "").strip()


def run_jobs(
    function: Callable[..., T],
    jobs: Sequence[Mapping[str, Any]],
    description: str = "",
    workers: int = 1,
) -> Iterator[T]:
    """Call `function(**job)` for each job.

    Args:
        function: what to call.
        jobs: the keyword arguments of each call.
        description: the label of a progress bar; empty for none.
        workers: the number of processes, unless `LUNGBOOK_WORKERS` is set.

    Yields:
        The results, in the order of `jobs`.

    Raises:
        ExecutionError: a worker process was killed, or the cluster was lost.
    """
    setting = _get_workers_setting() or str(workers)
    # Bind the arguments: Dask would store a large one on a single worker, and lose it with that.
    tasks = (partial(_run_job, function, job, get_home_directory()) for job in jobs)
    if "://" in setting:
        results = run_on_cluster(tasks, setting)
    elif setting.isdecimal() and int(setting):
        results = _run_locally(tasks, int(setting) if len(jobs) > 1 else 1)
    else:
        raise InputError(
            f"{WORKERS_VARIABLE} is {setting!r}. Give a number of processes, or a Dask scheduler's "
            "address such as tcp://HOST:8786."
        )
    with closing(results):
        tracked_results = (
            track_progress(results, description, total=len(jobs)) if description else results
        )
        for done_count, (result, notices) in enumerate(tracked_results, 1):
            for notice in notices:
                print_notice(notice)
            yield result
            if done_count % JOBS_BETWEEN_RELEASES == 0:
                release_freed_memory()


def _run_locally(tasks: Iterable[Callable[[], T]], worker_count: int) -> Generator[T, None, None]:
    # No memory maps: a `np.memmap` has a different fingerprint from the same array.
    engine = Parallel(worker_count, batch_size=1, return_as="generator", max_nbytes=None)
    try:
        yield from engine(delayed(task)() for task in tasks)
    except TerminatedWorkerError as error:
        raise ExecutionError(
            "A worker process was killed, possibly for lack of memory. The same command resumes; "
            f"{WORKERS_VARIABLE}=1 uses the least memory."
        ) from error


def _run_job(
    function: Callable[..., T], arguments: Mapping[str, Any], home_directory: Path
) -> tuple[T, list[str]]:
    """Return the job's result and its notices, which the caller prints once for all workers."""
    with _JOB_LOCK, collect_notices() as notices:
        if get_home_directory() != home_directory:
            os.environ["LUNGBOOK_HOME"] = str(home_directory)
        # Rounding depends on the number of threads, so a worker takes the caller's.
        hardware = arguments.get("hardware")
        with hardware.limit_threads() if hardware else nullcontext():
            return function(**arguments), notices
