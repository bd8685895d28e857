"""The disk cache of trained networks, generated data, scores and the results of scans.

A key without a fingerprint is never looked up, and an entry that fails its checksum or does not
load is recomputed. So any part can be deleted at any time, and an unwritable cache is no error.
"""

import functools
import inspect
import os
import pickle
import shutil
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from filelock import FileLock

from lungbook.errors import WriteError, make_unknown_name_error
from lungbook.utils.files import (
    check_writable,
    get_home_directory,
    remove_abandoned_files,
    write_atomically,
)
from lungbook.utils.fingerprint import UnhashableError, compute_fingerprint, hash_environment
from lungbook.utils.progress import print_notice

P = ParamSpec("P")
T = TypeVar("T")
CACHE_VARIABLE = "LUNGBOOK_CACHE"
MODES = {"on": True, "true": True, "1": True, "off": False, "false": False, "0": False}
_IS_DISABLED = ContextVar("is_disabled", default=False)


def get_directory() -> Path:
    """Return the cache directory, which need not exist."""
    return get_home_directory() / "cache"


def _is_enabled() -> bool:
    setting = os.environ.get(CACHE_VARIABLE, "").strip().lower() or "on"
    if setting not in MODES:
        raise make_unknown_name_error(CACHE_VARIABLE, setting, MODES)
    return MODES[setting] and not _IS_DISABLED.get()


@dataclass
class Entry:
    """One cache entry.

    Attributes:
        name: its path under the cache directory; empty if it is not cached.
        reason: why `name` is empty.
        value: what was stored, if there is no `name` or the file could not be written.
    """

    name: str = ""
    reason: str = ""
    value: Any = None

    @classmethod
    def from_key(cls, kind: str, *key: object) -> "Entry":
        """Locate an entry.

        Args:
            kind: The subdirectory, which `lungbook cache` lists.
            *key: All values that determine the result.

        Returns:
            The entry. It is held in memory if the cache is off or the key has no fingerprint.
        """
        if not _is_enabled():
            return cls(reason="the cache is off")
        try:
            return cls(f"{kind}/{compute_fingerprint(hash_environment(), *key)}")
        except UnhashableError as error:
            return cls(reason=str(error))

    def load(self) -> Any:
        """Return the stored value, or None if it is missing or corrupt."""
        if not self.name or self.value is not None:
            return self.value
        try:
            data = memoryview((get_directory() / self.name).read_bytes())
            return pickle.loads(data[4:]) if data[:4] == _compute_checksum(data[4:]) else None
        except Exception:  # A pickle from another environment can fail in any way.
            return None

    def store(self, value: object) -> None:
        """Write a value to the cache or, failing that, keep it in this object for `load`.

        Args:
            value: Any picklable object other than None.
        """
        self.value = value
        if not self.name:
            return
        data = pickle.dumps(value, protocol=5)
        try:
            with (
                write_atomically(get_directory() / self.name, get_directory()) as path,
                path.open("wb") as file,
            ):
                file.write(_compute_checksum(data))
                file.write(data)
        except WriteError as error:
            print_notice(
                f"Continuing without the cache, since {get_directory()} cannot be written "
                f"({error.strerror}). Set LUNGBOOK_HOME to move it."
            )
        else:
            self.value = None


def _compute_checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4)


@contextmanager
def lock_entry(kind: str, *key: object) -> Iterator[Entry]:
    """Lock an entry, so that a concurrent process waits for its value instead of recomputing it.

    Args:
        kind: As for `Entry.from_key`.
        *key: As for `Entry.from_key`.

    Yields:
        The entry.
    """
    entry = Entry.from_key(kind, *key)
    with ExitStack() as stack:
        if entry.name:
            remove_abandoned_files(get_directory())
            with suppress(OSError):  # A read-only cache has no locks, and can still be read.
                stack.enter_context(FileLock(get_directory() / f"{entry.name}.lock"))
        yield entry


@contextmanager
def disable_cache() -> Iterator[None]:
    """Bypass the cache within the block, for work that is faster than hashing its key."""
    token = _IS_DISABLED.set(True)
    try:
        yield
    finally:
        _IS_DISABLED.reset(token)


def cached(function: Callable[P, T]) -> Callable[P, T]:
    """Cache a function's results on disk, keyed on its name and the content of its arguments.

    Args:
        function: A deterministic function that never returns None.

    Returns:
        The caching wrapper.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        call = inspect.signature(function).bind(*args, **kwargs)
        call.apply_defaults()
        key = (function.__name__.strip("_<>"), function, call.arguments)
        with lock_entry(*key) as entry:
            result: T = entry.load()
            if result is None:
                result = function(*args, **kwargs)
                if Entry.from_key(*key) == entry:  # No argument changed during the call.
                    entry.store(result)
            return result

    return wrapper


def get_sizes() -> dict[str, int]:
    """Return the total size in bytes of each kind of entry, in decreasing order."""
    sizes: Counter[str] = Counter()
    for file in get_directory().glob("*/**/*"):
        with suppress(FileNotFoundError):
            sizes[file.relative_to(get_directory()).parts[0]] += file.stat().st_size
    return dict(sizes.most_common())


def clear_cache() -> None:
    """Delete every entry. Raises `WriteError` if the cache is read-only."""
    remove_abandoned_files(get_directory())
    for directory in get_directory().glob("[!.]*/"):
        check_writable(directory)
        shutil.rmtree(directory, ignore_errors=True)  # Other processes may be adding entries.
