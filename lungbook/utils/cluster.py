"""Tasks on a Dask cluster. joblib's Dask backend is not used: it hangs if the scheduler is lost."""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

from lungbook.errors import ExecutionError, InputError

T = TypeVar("T")
TIMEOUT_SECONDS = 30.0
"""For connecting to the scheduler, and for a worker to join a cluster that has none."""
TASKS_PER_THREAD = 4
"""How many tasks are submitted ahead, which bounds the results that wait in memory."""


def run_on_cluster(tasks: Iterable[Callable[[], T]], address: str) -> Generator[T, None, None]:
    """Run tasks on a cluster. Dask retries the task of a worker that dies.

    Args:
        tasks: functions without arguments.
        address: the scheduler's, such as `tcp://HOST:8786`.

    Yields:
        The results, in the order of `tasks`. A task's own exception is raised unchanged.

    Raises:
        ExecutionError: the scheduler cannot be reached, or there is no worker to run a task.
    """
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A cluster needs Dask. Run `pip install 'dask[distributed]'`.") from None

    remaining_tasks = iter(tasks)
    futures: deque[Any] = deque()
    with _report_cluster_errors(address):
        client = Client(address, timeout=TIMEOUT_SECONDS, set_as_default=False)
    with _silence_client_log(), client:
        while True:
            with _report_cluster_errors(address):
                max_pending = TASKS_PER_THREAD * max(1, _count_threads(client))
                for task in islice(remaining_tasks, max(0, max_pending - len(futures))):
                    futures.append(client.submit(task, pure=False))
                if not futures:
                    return
                error = _wait_for_task(client, futures[0])
                result: Any = None if error else futures.popleft().result()
            if error:
                raise error
            yield result


def _count_threads(client: Any) -> int:
    if client.status != "running":
        raise ConnectionError(f"The Dask client is {client.status}.")
    return sum(client.nthreads().values())


def _wait_for_task(client: Any, future: Any) -> BaseException | None:
    """Wait until `future` is done, and return the exception that its task raised, if any."""
    from distributed import KilledWorker

    while True:
        try:
            error = future.exception(TIMEOUT_SECONDS)
        except TimeoutError:
            if not _count_threads(client):
                client.wait_for_workers(1, TIMEOUT_SECONDS)
        else:
            if isinstance(error, KilledWorker):
                raise ExecutionError(
                    "Each Dask worker that ran one job was killed, possibly for lack of memory. "
                    "The same command resumes."
                ) from error
            return error


@contextmanager
def _report_cluster_errors(address: str) -> Iterator[None]:
    from distributed.client import ClosedClientError

    try:
        yield
    except (OSError, CancelledError, ClosedClientError) as error:
        raise ExecutionError(
            f"The Dask scheduler at {address} cannot be reached, or has no workers. Once it is "
            "running, the same command resumes."
        ) from error


@contextmanager
def _silence_client_log() -> Iterator[None]:
    """The client logs a traceback when it is closed during an attempt to reconnect."""
    logger = logging.getLogger("distributed.client")
    previous_level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
