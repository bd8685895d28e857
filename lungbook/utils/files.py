"""The package's directories, and atomic writes."""

import errno
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from lungbook.errors import WriteError

PACKAGE = Path(__file__).resolve().parents[1]
WEIGHTS = PACKAGE / "screening" / "weights"
STATE_DIRECTORY = ".lungbook"
"""Within every output directory: the list of lungbook's files, locks and temporary files."""
TEMPORARY_PREFIX = ".draft-"
TEMPORARY_PATTERN = TEMPORARY_PREFIX + "[0-9a-f]" * 8
UNLOCKED_MAX_AGE_SECONDS = 600


def get_home_directory() -> Path:
    """Return the directory that contains `downloads/` and the disposable `cache/`."""
    directory = os.environ.get("LUNGBOOK_HOME") or user_cache_path("lungbook")
    return Path(directory).expanduser().absolute()  # A worker has another working directory.


def is_checkout() -> bool:
    """Return whether the package runs from the repository, and not from an installed wheel."""
    return not (PACKAGE / "_shipped").is_dir()


def get_shipped_directory(name: str) -> Path:
    """Locate a resource directory, in a checkout or in the wheel.

    Args:
        name: `notebooks`, `book` or `data_manifests`.

    Returns:
        Its path.
    """
    return (PACKAGE.parent if is_checkout() else PACKAGE / "_shipped") / name


def check_writable(directory: Path) -> None:
    """Raise `WriteError` if permissions or a read-only file system forbid writing.

    Args:
        directory: where files are to be written. It need not exist, and is not created.
    """
    candidates = (directory, *directory.absolute().parents)
    if not os.access(next(filter(os.path.exists, candidates), directory), os.W_OK):
        raise WriteError(errno.EACCES, os.strerror(errno.EACCES), str(directory))


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Raise any `OSError` of the block as a `WriteError`.

    Args:
        path: the path to name. The system's error names none, or a temporary one.
    """
    try:
        yield
    except OSError as error:
        raise WriteError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Create a hidden directory for the duration of the block, and remove abandoned ones.

    A lock file beside it marks it as in use. The system releases the lock if the process is killed.

    Args:
        parent: where to create it. This is created too, if necessary.

    Yields:
        The empty directory.
    """
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_files(parent)
    directory = parent / f"{TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}"
    with _lock_directory(directory, timeout=-1):
        directory.mkdir()
        yield directory


def remove_abandoned_files(parent: Path) -> None:
    """Remove the temporary files of killed processes, and keep those of running ones.

    Args:
        parent: the directory to search, without its subdirectories. It need not exist.
    """
    with suppress(OSError):
        for path in list(parent.glob(f"{TEMPORARY_PATTERN}[.-]*")):
            with suppress(OSError):  # Includes the timeout on a running process's lock.
                if path.match(f"{TEMPORARY_PATTERN}.lock"):
                    with _lock_directory(path.with_suffix(""), timeout=0):
                        pass
                elif time.time() - path.stat().st_mtime > UNLOCKED_MAX_AGE_SECONDS:
                    path.unlink()  # Releases up to 0.7.0 wrote `.draft-ID-NAME`, with no lock.


@contextmanager
def _lock_directory(directory: Path, timeout: float) -> Iterator[None]:
    """Hold the lock of a temporary directory, then remove the directory and its lock file."""
    lock_path = directory.with_suffix(".lock")
    lock = FileLock(lock_path)
    lock.acquire(timeout)
    try:
        yield
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            lock_path.unlink()


def sync_file(path: Path) -> None:
    """Flush a file to disk, so that a rename cannot expose incomplete content.

    Args:
        path: An existing file.
    """
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(target: Path, temporary_parent: Path | None = None) -> Iterator[Path]:
    """Replace a file or directory only once its new content is complete.

    Args:
        target: the path to create or replace.
        temporary_parent: where to write meanwhile, on the same file system. It is listed on every
            call, so give one if `target.parent`, the default, holds very many files.

    Yields:
        The temporary path at which to create the file or directory.

    Raises:
        WriteError: `target` cannot be written.
    """
    with (
        report_write_errors(target),
        create_temporary_directory(temporary_parent or target.parent) as directory,
    ):
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = directory / target.name
        yield temporary_path
        if temporary_path.is_file():
            sync_file(temporary_path)
        elif target.is_dir():  # A rename cannot replace a directory that has content.
            target.rename(directory / f"{target.name}.old")
        temporary_path.replace(target)


def write_text(target: Path, text: str) -> None:
    """Write a UTF-8 file atomically.

    Args:
        target: The file to create or replace.
        text: Its content.
    """
    with write_atomically(target) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")
