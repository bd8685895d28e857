"""Errors that are reported in one line. Any other exception is a bug, and keeps its traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

EXPECTED_FAILURES = {
    *("ExecutionError", "WriteError", "DownloadError", "MemoryError", "OutOfMemoryError"),
    *("OSError", "PermissionError", "IsADirectoryError", "NotADirectoryError"),
}
"""Failures of the environment, by class name, which is all that a notebook's kernel reports.

`FileNotFoundError` is not among them: a missing input is an `InputError`, so it indicates a bug.
"""


class InputError(ValueError):
    """Invalid input, reported in one line that names the cause and the fix.

    Args:
        *problems: One sentence or more for each problem.
        listed: Put all problems in the message, because they were slow to find. By default it
            has the first, and a count of the rest.
    """

    def __init__(self, *problems: object, listed: bool = False) -> None:
        super().__init__(*problems)
        self.listed = listed

    @property
    def problems(self) -> list[str]:
        """Each problem as a single line."""
        return [" ".join(str(problem).splitlines()) for problem in self.args]

    def __str__(self) -> str:
        first, *others = self.problems
        if self.listed or not others:
            return " ".join(self.problems)
        return f"{first} (And {len(others)} more: `lungbook data check PATH` lists them all.)"

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows instead of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class SeriesChoiceError(InputError):
    """A directory contains several series, and `series` does not select exactly one."""


class ExecutionError(RuntimeError):
    """A worker process, a Dask cluster, a notebook's kernel or Jupyter Book failed."""


class WriteError(OSError):
    """A file or directory cannot be written. The arguments are `errno, strerror, filename`."""

    def __str__(self) -> str:
        return (
            f"Cannot write {self.filename}: {self.strerror}. Check the free space and the "
            "permissions there, or choose another path."
        )

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows instead of a traceback."""
        return [f"{type(self).__name__}: {self}"]


def raise_problems(problems: list[str]) -> None:
    """Raise `InputError` if there is any problem.

    Args:
        problems: The error messages, possibly none.
    """
    if problems:
        raise InputError(*problems)


def make_unknown_name_error(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """Create the error for an invalid name, suggesting the nearest valid one.

    Args:
        kind: What is being named, such as "profile".
        name: The invalid value.
        choices: The valid names.

    Returns:
        The error, for the caller to raise.
    """
    choices = list(choices)
    nearest = get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")
