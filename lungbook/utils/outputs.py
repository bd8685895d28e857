"""A user's output directory, in which lungbook replaces or deletes only its own files.

`.lungbook/written.json` lists each such file with a digest of its content, so a file that has been
modified since counts as the user's.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from lungbook.errors import InputError
from lungbook.utils.files import (
    STATE_DIRECTORY,
    check_writable,
    create_temporary_directory,
    report_write_errors,
    sync_file,
    write_text,
)


class Output:
    """An output directory, which any number of processes and threads may use at once.

    Files are named by their relative path, with forward slashes.

    Args:
        directory: Its path, which need not exist.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.digests_path = directory / STATE_DIRECTORY / "written.json"

    def read_unmodified(self, pattern: str = "**/*") -> dict[str, bytes]:
        """Read the files that are still as lungbook wrote them.

        Args:
            pattern: a glob pattern, relative to the directory.

        Returns:
            The content of each matching file, by name.
        """
        paths = {self._get_name(path): path for path in sorted(self.directory.glob(pattern))}
        with self._lock_for_reading():
            known_digests = self._load_digests()
            return {
                n: path.read_bytes()
                for n, path in paths.items()
                if self._is_unmodified(n, known_digests)
            }

    def check(self, names: Iterable[str]) -> None:
        """Check that files can be written, without creating the directory.

        Args:
            names: the files to be written.

        Raises:
            InputError: writing would overwrite a file of the user's.
            WriteError: the directory is read-only.
        """
        check_writable(self.directory)
        existing_names = self._find_existing(names)
        with self._lock_for_reading():
            self._check_ownership(existing_names, self._load_digests())

    def write(self, files: Mapping[str, bytes], *, replacing: tuple[str, ...] = ()) -> None:
        """Write files. None is replaced until all are on disk, so a full disk changes nothing.

        Args:
            files: the content of each file, by name.
            replacing: name prefixes. Other unmodified files of lungbook's under them are deleted.

        Raises:
            InputError: writing would overwrite a file of the user's.
            WriteError: the directory is read-only or full.
        """
        self.check(files)  # A refused call must not create the lock file.
        with report_write_errors(self.directory), self._get_lock(), ExitStack() as stack:
            known_digests = self._load_digests()
            self._check_ownership(self._find_existing(files), known_digests)
            contents = {self.directory / name: data for name, data in files.items()}
            # One for each parent, since a subdirectory may be on another file system.
            temporary_directories = {
                parent: stack.enter_context(create_temporary_directory(parent))
                for parent in {path.parent for path in contents}
            }
            staged = {path: temporary_directories[path.parent] / path.name for path in contents}
            for path, temporary_path in staged.items():
                temporary_path.write_bytes(contents[path])
                sync_file(temporary_path)
            digests = {name: [_compute_digest(data)] for name, data in files.items()}
            # Record both versions until the end, so that either is recognised after a kill.
            self._save_digests(
                known_digests | {n: new + known_digests.get(n, []) for n, new in digests.items()}
            )
            for path, temporary_path in staged.items():
                temporary_path.replace(path)
            for name in [n for n in known_digests if n.startswith(replacing) and n not in files]:
                if self._is_unmodified(name, known_digests):
                    (self.directory / name).unlink()
                del known_digests[name]
            self._save_digests(known_digests | digests)

    def _get_lock(self) -> BaseFileLock:
        return FileLock(self.digests_path.with_suffix(".lock"))

    @contextmanager
    def _lock_for_reading(self) -> Iterator[None]:
        """Exclude writers, if any has started.

        List files before calling this. A writer creates `STATE_DIRECTORY` before any file,
        so if that is missing now, no listed file is a concurrent writer's.
        """
        with ExitStack() as stack:
            if self.digests_path.parent.is_dir():
                with suppress(OSError):  # A read-only directory can still be read.
                    stack.enter_context(self._get_lock())
            yield

    def _find_existing(self, names: Iterable[str]) -> list[str]:
        """Return the `names` that exist, and refuse a file where a directory is needed."""
        paths = {name: self.directory / name for name in names}
        for path in (self.digests_path, *paths.values()):
            for parent in filter(Path.is_file, path.parents):
                raise _make_conflict_error(parent)
        return [name for name, path in paths.items() if path.exists()]

    def _check_ownership(
        self, names: Iterable[str], known_digests: Mapping[str, list[str]]
    ) -> None:
        for name in names:
            if (self.directory / name).exists() and not self._is_unmodified(name, known_digests):
                raise _make_conflict_error(self.directory / name)

    def _is_unmodified(self, name: str, known_digests: Mapping[str, list[str]]) -> bool:
        path = self.directory / name
        return (
            name in known_digests
            and path.is_file()
            and _compute_digest(path.read_bytes()) in known_digests[name]
        )

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self.directory).as_posix()

    def _save_digests(self, known_digests: Mapping[str, list[str]]) -> None:
        write_text(self.digests_path, json.dumps(known_digests, indent=0))

    def _load_digests(self) -> dict[str, list[str]]:
        try:
            return json.loads(self.digests_path.read_bytes())
        except (OSError, ValueError):
            return {}


def _make_conflict_error(path: Path) -> InputError:
    return InputError(
        f"{path} is in the way: lungbook did not write it, or it has been changed since. Move it, "
        "or give `out` another directory."
    )


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def is_run_metadata(path: Path) -> bool:
    """Check whether a JSON file is a chapter's run metadata.

    Args:
        path: The file.

    Returns:
        False for any other file, and for an unreadable one.
    """
    try:
        return "lungbook" in json.loads(path.read_bytes())["versions"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
