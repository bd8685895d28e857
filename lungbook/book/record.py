"""`lungbook record`: run one chapter and store its results with the book."""

import json
import re
import shlex
import subprocess
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lungbook.book import execution
from lungbook.book.recorded import get_record_directory
from lungbook.errors import InputError
from lungbook.utils.files import (
    check_writable,
    get_shipped_directory,
    is_checkout,
    write_atomically,
)


def record_chapter(
    name: str, chapter: str, values: Mapping[str, Any], commit: str | None = None
) -> Path:
    """Run a chapter and store its aggregate results. No image or per-case data is stored.

    Args:
        name: the record's name. An existing record of this name is replaced.
        chapter: the chapter to run.
        values: the notebook parameters to override.
        commit: the commit to record. By default it is HEAD, and the source must be unmodified.

    Returns:
        The record's directory.

    Raises:
        InputError: if `name` is invalid, lungbook is not a git clone, or the commit is unknown.
    """
    if not re.fullmatch(r"\w[\w-]*", name):
        raise InputError(f"name must contain only letters, digits, '-' and '_', got {name!r}.")
    if not is_checkout():
        raise InputError("Recording requires a git clone of lungbook, not an installed copy.")
    commit = commit or _get_clean_commit()
    directory = get_record_directory(name)
    check_writable(directory)
    with TemporaryDirectory() as temporary_directory:
        files = execution.execute_chapter(chapter, values, Path(temporary_directory))
    with write_atomically(directory) as temporary_path:
        metadata = json.loads(files[f"runs/{chapter}.json"])
        command = ["lungbook", "record", name, chapter]
        for key in values:
            flag = [f"--{key}"] if key in ("profile", "nodules", "volumes") else ["-p", key]
            command += [*flag, str(metadata["parameters"][key])]
        provenance = {"command": shlex.join(command), "commit": commit, "date": str(date.today())}
        temporary_path.mkdir()
        (temporary_path / "results.csv").write_bytes(files[f"results/{chapter}.csv"])
        if f"curves/{chapter}.csv" in files:
            (temporary_path / "curves.csv").write_bytes(files[f"curves/{chapter}.csv"])
        (temporary_path / "run.json").write_text(json.dumps(provenance | metadata, indent=1) + "\n")
    return directory


def _get_clean_commit() -> str:
    repository = get_shipped_directory("book").parent

    def run_git(*arguments: str) -> str:
        try:
            return subprocess.check_output(["git", *arguments], cwd=repository, text=True)
        except (FileNotFoundError, subprocess.CalledProcessError):
            raise InputError("git cannot identify the commit. Pass it with --commit.") from None

    if changes := run_git("status", "--porcelain", "lungbook", "notebooks", "book/claims.toml"):
        raise InputError(
            f"The working tree has uncommitted changes, such as {changes.splitlines()[0][3:]}. "
            "Commit them first, so that the record identifies the code that ran."
        )
    return run_git("rev-parse", "--short", "HEAD").strip()
